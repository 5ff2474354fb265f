"""EPD_SPARE_CONSUMER_URL is a second consumer, in development mode. The last test kills it."""

import asyncio

import aiohttp
import pytest

from tests.interop.parts import image
from tests.interop.rig import MODEL, ask, kill, listener, setting, user

LONG = {"max_tokens": 60, "ignore_eos": True}


@pytest.fixture
def pools():
    consumers = [setting("EPD_PREFILL_DECODE_URL"), setting("EPD_SPARE_CONSUMER_URL")]
    return {"encode": setting("EPD_ENCODER_URLS").split(","), "decode": consumers}


@pytest.fixture
async def spare():
    async with aiohttp.ClientSession(setting("EPD_SPARE_CONSUMER_URL")) as session:
        yield session


async def counter(worker, name):
    lines = (await (await worker.get("/metrics")).text()).splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(f"vllm:{name}{{"))


async def until_generating(worker):
    async with asyncio.timeout(60):
        while not await counter(worker, "num_requests_running"):
            await asyncio.sleep(0.02)


@pytest.mark.parametrize("mode", ["abort", "wait", "keep"])
async def test_a_paused_consumer_loses_nothing(proxy, plain, spare, mode):
    chats = [user(image()) for _ in range(24)]
    before = asyncio.gather(*(ask(proxy, messages, **LONG) for messages in chats[:12]))
    await until_generating(spare)
    try:
        assert (await spare.post(f"/pause?mode={mode}")).status == 200
        assert (await spare.get("/health")).status == 200
        after = asyncio.gather(*(ask(proxy, each, stream=True, **LONG) for each in chats[12:]))
        async with asyncio.timeout(120):
            answers = await before + await after
    finally:
        await spare.post("/resume")
    assert answers == await asyncio.gather(*(ask(plain, each, **LONG) for each in chats))


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/completions", lambda text: {"prompt": text, "max_tokens": 200}),
        (
            "/messages",
            lambda text: {"messages": [{"role": "user", "content": text}], "max_tokens": 200},
        ),
    ],
)
async def test_an_aborted_answer_is_asked_for_again(proxy, spare, path, fields):
    """/v1/responses is left out, because vLLM calls its aborted answers completed."""

    async def output_tokens(number):
        body = {"model": MODEL, "temperature": 0, **fields(f"Question {number}")}
        usage = (await proxy.post(path, cast_to=object, body=body))["usage"]
        return usage.get("output_tokens") or usage["completion_tokens"]

    whole = await asyncio.gather(*map(output_tokens, range(12)))
    counts = asyncio.gather(*map(output_tokens, range(12)))
    await until_generating(spare)
    await asyncio.sleep(0.1)
    try:
        await spare.post("/pause?mode=abort")
        assert await counts == whole
    finally:
        await spare.post("/resume")


async def test_a_killed_consumer_loses_nothing(proxy, plain, spare):
    process, chats = listener(setting("EPD_SPARE_CONSUMER_URL")), [user(image()) for _ in range(16)]
    answers = asyncio.gather(*(ask(proxy, messages, **LONG) for messages in chats))
    await until_generating(spare)
    kill(process)
    assert await answers == await asyncio.gather(*(ask(plain, each, **LONG) for each in chats))
