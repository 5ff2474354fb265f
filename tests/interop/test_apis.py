"""Responses, Messages, Completions and generate give the plain server's answers."""

import asyncio
import secrets
from contextlib import asynccontextmanager
from pathlib import Path

import aiohttp
import pytest
from aiohttp import web
from anthropic import AsyncAnthropic

from tests.interop.parts import b64, image, picture, picture_url
from tests.interop.rig import (
    ADMIN,
    MODEL,
    ask_all,
    is_probe,
    only,
    serving,
    setting,
    through_proxy,
    user,
)
from tests.interop.test_store import zero

# OpenAI's client calls Completions deprecated.
pytestmark = [only("qwen3"), pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")]
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "stream"])

# Messages has no log probabilities, so its text must be long enough not to agree by chance.
TOKENS = 16


def root(api):
    return str(api.base_url).removesuffix("/v1/")


async def post(api, path, body):
    async with aiohttp.request(
        "POST", root(api) + path, json={"model": MODEL, **body}, headers=ADMIN
    ) as reply:
        return reply.status, await reply.json()


def close(values):
    return pytest.approx(values, abs=2e-3)


async def respond(api, pictures, stream=False):
    """The text and its log probabilities. The last picture stands in a tool's result."""
    *shown, found = [
        {"type": "input_image", "detail": "auto", "image_url": f"data:image/png;base64,{b64(data)}"}
        for data in pictures
    ]
    reply = await api.responses.create(
        model=MODEL,
        input=[
            {"role": "user", "content": [*shown, {"type": "input_text", "text": "Look."}]},
            {"type": "function_call", "call_id": "c", "name": "look", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "c", "output": [found]},
        ],
        max_output_tokens=TOKENS,
        temperature=0,
        include=["message.output_text.logprobs"],
        stream=stream,
    )
    if stream:
        deltas = [event async for event in reply if event.type == "response.output_text.delta"]
        text, tokens = "".join(d.delta for d in deltas), [t for d in deltas for t in d.logprobs]
    else:
        text, tokens = reply.output_text, reply.output[0].content[0].logprobs
    return text, [token.logprob for token in tokens]


async def message(api, pictures, stream=False):
    *shown, found = [
        {
            "type": "image",
            "source": {"type": "base64", "media_type": "image/png", "data": b64(data)},
        }
        for data in pictures
    ]
    use = {"type": "tool_use", "id": "c", "name": "look", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "c", "content": [found]}
    request = {
        "model": MODEL,
        "max_tokens": TOKENS,
        "extra_body": {"temperature": 0},
        "messages": [
            {"role": "user", "content": [*shown, {"type": "text", "text": "Look."}]},
            {"role": "assistant", "content": [use]},
            {"role": "user", "content": [result]},
        ],
    }
    async with AsyncAnthropic(base_url=root(api), api_key="unused", max_retries=0) as sdk:
        if stream:
            async with sdk.messages.stream(**request) as events:
                reply = await events.get_final_message()
        else:
            reply = await sdk.messages.create(**request)
    return "".join(block.text for block in reply.content), [reply.usage.input_tokens]


async def complete(api, prompt, stream=False, **options):
    """The text of each choice, and all log probabilities."""
    reply = await api.completions.create(
        model=MODEL,
        prompt=prompt,
        max_tokens=8,
        logprobs=0,
        stream=stream,
        **{"temperature": 0} | options,
    )
    chunks = [chunk async for chunk in reply] if stream else [reply]
    choices = sorted((c for chunk in chunks for c in chunk.choices), key=lambda c: c.index)
    texts = {}
    for choice in choices:
        texts[choice.index] = texts.get(choice.index, "") + choice.text
    return texts, [value for c in choices if c.logprobs for value in c.logprobs.token_logprobs]


def same(answer, expected):
    assert expected[1]
    return answer[0] == expected[0] and answer[1] == close(expected[1])


@both_ways
@pytest.mark.parametrize("ask", [respond, message])
async def test_pictures_in_a_prompt_and_a_tool_result(proxy, plain, ask, stream):
    pictures = [picture(), picture((64, 128))]
    assert same(await ask(proxy, pictures, stream), await ask(plain, pictures, stream))


@asynccontextmanager
async def blanking(pools, blanked):
    """The same pools, with new store entries blanked before the consumer can read them."""
    store = Path(setting("EPD_STORE_DIR"))
    role = "prefill" if "prefill" in pools else "decode"
    [consumer], known = pools[role], set(store.iterdir())

    async def relay(request):
        body = await request.json() if request.can_read_body else None
        if is_probe(request):
            known.update(store.iterdir())
        for entry in set(store.iterdir()) - known if body else ():
            zero(entry / "encoder_cache.safetensors")
            blanked.append(entry.name)
        async with aiohttp.request(request.method, consumer + request.path, json=body) as reply:
            data = await reply.read()
        return web.Response(status=reply.status, body=data, content_type=reply.content_type)

    async with serving(relay) as url:
        yield pools | {role: [url]}


@pytest.mark.parametrize(("ask", "prefix"), [(respond, "uuid:"), (message, "content:")])
async def test_zeroing_the_stored_embedding_changes_the_answer(pools, plain, ask, prefix):
    pictures, blanked = [picture((224, 224))], []
    async with blanking(pools, blanked) as taps, through_proxy(taps) as proxy:
        assert not same(await ask(proxy, pictures), await ask(plain, pictures))
    [name] = blanked
    assert name.startswith(prefix)


@both_ways
async def test_completions(proxy, plain, stream):
    prompt = secrets.token_hex(80)
    assert same(await complete(proxy, prompt, stream), await complete(plain, prompt, stream))


async def test_generate(proxy, plain):
    _, prompt = await post(
        plain, "/tokenize", {"prompt": "<|vision_start|><|image_pad|><|vision_end|>Look."}
    )
    body = {
        "token_ids": prompt["tokens"],
        "content_parts": [{"type": "image_url", "url": picture_url()}],
        "sampling_params": {"max_tokens": TOKENS, "temperature": 0},
    }
    status, expected = await post(plain, "/inference/v1/generate", body)
    if status in (403, 404):
        pytest.skip("the workers need --enable-scale-out")
    _, reply = await post(proxy, "/inference/v1/generate", body)
    assert reply["choices"][0]["token_ids"] == expected["choices"][0]["token_ids"]


async def test_tokenizing_and_counting(proxy, plain):
    for path, body in [
        ("/tokenize", {"prompt": "Once upon"}),
        ("/tokenize", {"messages": user(image())}),
        ("/detokenize", {"tokens": [71, 72]}),
        ("/v1/messages/count_tokens", {"messages": [{"role": "user", "content": "Once"}]}),
    ]:
        assert await post(proxy, path, body) == (200, (await post(plain, path, body))[1])


@pytest.mark.parametrize("pools", ["E+P+D"], indirect=True)
async def test_several_sequences_are_right_under_load(proxy, plain):
    async def one_user():
        # vLLM refuses n > 1 at temperature 0; top_k: 1 is as deterministic.
        greedy = {"temperature": 1, "top_k": 1}
        messages, prompts = user(image()), [secrets.token_hex(80) for _ in range(3)]
        choices = await ask_all(proxy, messages, n=3, **greedy)
        assert choices == await ask_all(plain, messages, **greedy) * 3
        assert same(await complete(proxy, prompts), await complete(plain, prompts))
        # Ordinary hand-offs are what reuses the prefill worker's freed blocks.
        prompt = secrets.token_hex(80)
        assert same(await complete(proxy, prompt), await complete(plain, prompt))

    await asyncio.gather(*(one_user() for _ in range(8)))
