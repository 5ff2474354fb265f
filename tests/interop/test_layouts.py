"""Media on /inference/v1/generate, which prefill and decode get only as a layout."""

import pytest

from tests.interop import parts
from tests.interop.rig import KIND, MODEL, only
from tests.interop.test_exact_media import CASES, IS_PRUNED, TRACK
from tests.interop.test_fields import assert_alike, call
from tests.interop.test_handoffs import worker
from tests.recording import recording

pytestmark = only(
    "qwen3", "qwen2.5", "audio", "pruning", "sound", "smolvlm", "pull", "push", "mooncake", "ranks"
)
PATH = "/inference/v1/generate"
SOUND = "<|audio_bos|><|AUDIO|><|audio_eos|>"
MARKERS = {
    "audio": {
        "image": "<|vision_bos|><|IMAGE|><|vision_eos|>",
        "video": "<|vision_bos|><|VIDEO|><|vision_eos|>",
    },
    "smolvlm": {"image": "<image>"},
}.get(KIND, {kind: f"<|vision_start|><|{kind}_pad|><|vision_end|>" for kind in ("image", "video")})


@pytest.fixture
def pools(pools):
    """Some kinds of worker need more settings than a URL."""
    return {stage: [worker(stage)] for stage in pools} if "prefill" in pools else pools


async def generate(plain, chat_parts, question="What is it?", **options):
    text, given = "Please look closely at this.", []
    for part in chat_parts:
        kind = part["type"]
        given.append(part if kind == "input_audio" else {"type": kind, "url": part[kind]["url"]})
        text += MARKERS.get(kind.removesuffix("_url"), SOUND)
    text += "." * 130 * IS_PRUNED + question
    ids = (await call(plain, "/tokenize", {"model": MODEL, "prompt": text}))["tokens"]
    sampling = {"temperature": 0, "max_tokens": 6, "logprobs": 1}
    return {
        "model": MODEL,
        "token_ids": ids,
        "content_parts": given,
        "sampling_params": sampling,
        **options,
    }


async def assert_laid_out(proxy, plain, body, is_expected=True):
    """Returns the calls to encoders."""
    # With pruning, vLLM answers differently from its prefix cache, so this must not fill that.
    asked = body | {"return_prompt_features": True, "cache_salt": "apart"}
    has_layouts = "features" in await call(plain, PATH, asked)
    has_layouts &= not (IS_PRUNED and "prefill" in proxy.settings["fleets"]["real"])
    expected = await call(plain, PATH, body)
    with recording() as hops:
        ours = await call(proxy, PATH, body)
    assert_alike(ours, expected)
    sent = [hop["request"]["body"] for hop in hops if hop["request"]["path"] == PATH]
    later = [each for each in sent if not each.get("return_prompt_features")]
    assert all(("features" in each) == (has_layouts and is_expected) for each in later)
    return [each for each in sent if each not in later] if has_layouts else None


@only("qwen3", "qwen2.5", "audio", "pruning", "sound")
@pytest.mark.parametrize(("make", "options"), CASES)
async def test_the_answer_is_the_plain_servers(proxy, plain, make, options):
    has_track = options.get("mm_processor_kwargs", {}).keys() >= TRACK["mm_processor_kwargs"].keys()
    await assert_laid_out(proxy, plain, await generate(plain, make(), **options), not has_track)


async def test_later_items_are_encoded_apart_and_known_ones_not_at_all(proxy, plain):
    first, *others = [(parts.sound if KIND == "sound" else parts.image)() for _ in range(3)]
    await assert_laid_out(proxy, plain, await generate(plain, [first]))
    again = await assert_laid_out(proxy, plain, await generate(plain, [first], "And now?"))
    more = await assert_laid_out(
        proxy, plain, await generate(plain, [first, *others][: 2 if KIND == "smolvlm" else 3])
    )
    if more is not None and KIND != "mooncake":  # Each push serves only one request.
        assert (again, all("encode_media_fragment" in each for each in more)) == (
            [],
            KIND != "smolvlm",
        )
