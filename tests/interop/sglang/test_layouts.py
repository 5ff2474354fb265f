"""In every layout, SGLang's servers answer through the proxy as its plain server does."""

import asyncio
from pathlib import Path

import openai
import pytest

from tests.interop.breaks import assert_resumed, broken_and_right
from tests.interop.parts import image, mp4, photograph, picture_url
from tests.interop.rig import MODEL, ask, ask_all, capture, check_live, setting, user
from tests.interop.sglang.servers import GREEDY, SHOWN, close, generate, post, url
from tests.recording import recording
from tests.streams import BODIES
from tests.support import client_of

BOTH_WAYS = pytest.mark.parametrize("stream", [False, True])
OURS = pytest.mark.parametrize("layout", ["our E+PD", "our E+P+D"])
CHAT = "/v1/chat/completions"
ENUM = {"name": "a", "schema": {"enum": ["yes", "no"]}}
PARTS = {
    "text": list,
    "photograph": lambda: [photograph()],
    "pictures": lambda: [first := image(), image(picture_url((160, 64))), first],
    "video and picture": lambda: [mp4(), image()],
}


def encodes():
    logs = Path(setting("EPD_SGLANG_HOME"), "logs").glob("enc*.log")
    return sum(log.read_text().count("/encode completed") for log in logs)


@BOTH_WAYS
@pytest.mark.parametrize("case", PARTS)
async def test_a_chat(proxy, plain, layout, case, stream):
    messages, before = user(*PARTS[case]()), encodes()
    assert await ask(proxy, messages, stream=stream) == await ask(plain, messages)
    # A language server without an encoder does the work itself, and says nothing.
    assert (encodes() > before) == ("E" in layout and case != "text")


@BOTH_WAYS
async def test_generate(proxy, stream):
    body = {"text": f"See {SHOWN} and {SHOWN}.", "image_data": [picture_url(), picture_url()]}
    ours = await generate(proxy.proxy.url, {**body, "stream": stream})
    assert ours == close(await generate(url("mono"), body))


async def test_many_at_once_keep_their_own_pictures(proxy, plain):
    chats = [user(image()) for _ in range(10)]
    answers = await asyncio.gather(*(ask(proxy, messages) for messages in chats))
    assert answers == [await ask(plain, messages) for messages in chats]


@OURS
@BOTH_WAYS
@pytest.mark.parametrize(
    "fields",
    [
        lambda text: {"stop": [text[3:5]]},
        lambda text: {"stop": text[3:5], "no_stop_trim": True},
        lambda text: {"stop_token_ids": [ord(text[2]) - 33]},
        lambda _: {"max_completion_tokens": 3, "top_logprobs": 2},
        lambda _: {"max_tokens": None, "ignore_eos": False, "logit_bias": {"258": 100}},
        lambda _: {"repetition_penalty": 1.5, "frequency_penalty": 1, "presence_penalty": 1},
        lambda _: {"temperature": 1, "top_k": 1, "cache_salt": "a", "user": "u"},
        lambda _: {"regex": "[a-c]{5}"},
        lambda _: {"response_format": {"type": "json_schema", "json_schema": ENUM}},
    ],
)
async def test_a_chats_fields_mean_the_same_on_generate(proxy, plain, fields, stream):
    messages = [{"role": "system", "content": "Be brief."}, *user(image())]
    options = fields((await ask(plain, messages)).text)
    [ours] = await ask_all(proxy, messages, stream=stream, **options)
    [right] = await ask_all(plain, messages, stream=stream, **options)
    for answer in (ours, right) if stream else ():
        del answer.logprobs[len(answer.text) :]  # A stop's own come only if events are joined.
    assert ours == right


@OURS
async def test_a_pictures_own_options_are_taken(proxy, plain):
    part = image(picture_url((256, 256)))
    part["image_url"] |= {"detail": "low", "max_pixels": 64 * 64}
    assert await ask(proxy, user(part)) == await ask(plain, user(part))


async def test_several_sequences_are_right_or_our_own_400(proxy, layout):
    root, shown = proxy.proxy.url, picture_url()
    choices = {"messages": user(image(shown)), "n": 2, "temperature": 0, "max_tokens": 4}
    batch = {"text": [SHOWN, f"{SHOWN}?"], "image_data": [shown] * 2, **GREEDY}
    cases = [
        (CHAT, choices, "n", layout != "plain"),
        ("/generate", batch, "text", "E" in layout),
        ("/generate", {"text": ["One", "Two"], **GREEDY}, None, False),
    ]
    for path, body, field, is_refused in cases:
        reply, right = await post(root, path, body), await post(url("mono"), path, body)
        if is_refused:
            assert (reply.status, reply.error["param"]) == (400, field)
        elif path == CHAT:
            assert reply.json["choices"] == right.json["choices"]
        else:
            assert [each["text"] for each in reply.json] == [each["text"] for each in right.json]


@BOTH_WAYS
async def test_bad_requests_get_their_reason_and_harm_nothing(proxy, plain, stream):
    with pytest.raises(openai.BadRequestError, match="image"):
        await ask(proxy, user(image("data:image/png;base64,AAAA")), stream=stream)
    long = {"text": SHOWN + "a" * 1012, "image_data": picture_url(), "stream": stream}
    reply = await post(proxy.proxy.url, "/generate", long)
    assert (reply.status, "length" in reply.error["message"]) == (400, True), reply.raw
    given = {"input_ids": [1, 2], "image_data": {"format": "processor_output"}, "stream": stream}
    reply = await post(proxy.proxy.url, "/generate", given)
    assert (reply.status, "--engine sglang" in reply.error["message"]) == (400, True)
    assert await ask(proxy, messages := user(image())) == await ask(plain, messages)


@pytest.mark.parametrize("path", [CHAT, "/v1/completions", "/generate"])
async def test_a_broken_stream_goes_on(pools, path):
    shown = None if "encode" in pools else picture_url()
    scene, sampling = (pools, url("mono"), path), {"temperature": 0, "max_new_tokens": 24}
    if path != "/generate":
        await assert_resumed(*scene, BODIES[path](shown, temperature=0), 4, engine="sglang")
        return
    body = {"text": f"See {SHOWN * bool(shown)}", "image_data": shown, "stream": True}
    replies = await broken_and_right(
        *scene, body | {"sampling_params": sampling}, 4, engine="sglang"
    )
    ours, right = (reply.events[-1] for reply in replies)
    for key in ("prompt_tokens", "completion_tokens", "finish_reason"):
        assert ours["meta_info"][key] == right["meta_info"][key]
    assert (ours["text"], ours["output_ids"]) == (right["text"], right["output_ids"])


async def test_the_version(proxy):
    async with client_of(proxy.proxy.url) as client:
        assert list((await client.get("/version")).json) == ["version"]


@pytest.mark.parametrize("layout", ["P+D", "our E+PD", "our E+P+D"])
async def test_each_stage_is_called_once(proxy, pools, layout):
    body = {"model": MODEL, "messages": user(image(picture_url((64, 64)))), "max_tokens": 4}
    with recording() as hops:
        assert (await post(proxy.proxy.url, CHAT, body)).status == 200
    assert len([hop for hop in hops if hop["request"]["path"] != "/tokenize"]) == len(pools)
    capture(layout.lower().replace("+", "_").replace(" ", "_"), body, hops, pools)


def test_check_live_sends_a_picture(tmp_path, pools):
    status, output = check_live(tmp_path, pools, engine="sglang")
    assert (status, "takes pictures" in output) == (0, True), output


def test_check_live_says_which_side_lacks_the_handoff(tmp_path):
    status, output = check_live(tmp_path, {"decode": [url("handoff")]}, engine="sglang")
    assert (status, "as the encode pool" in output) == (1, True), output
    status, output = check_live(
        tmp_path, {"encode": [url("enc")], "decode": [url("mono")]}, engine="sglang"
    )
    assert (status, "SGLANG_RUST_SERVER=1" in output) == (1, True), output
