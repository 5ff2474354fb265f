"""EPD_SPARE_CONSUMER_URL is a second consumer, in development mode. The last test kills it."""

import asyncio
import operator
import re

import aiohttp
import pytest

from tests.interop.parts import image, picture_url, video
from tests.interop.rig import (
    ADMIN,
    MODEL,
    ask,
    frozen,
    kill,
    listener,
    setting,
    through_proxy,
    user,
)
from tests.support import back_up

AUTO = {"bypass": "auto"}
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


async def exposed(proxy):
    async with (
        aiohttp.ClientSession() as session,
        session.get(f"{proxy.proxy.url}/metrics", headers=ADMIN) as got,
    ):
        return await got.text()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("has_prefill", "skipped"),
    [(False, "encode"), (True, "encode"), (True, "prefill"), (True, "encode prefill")],
)
async def test_every_bypass_gives_the_plain_answer(pools, plain, has_prefill, skipped, stream):
    if has_prefill:
        pools |= {"prefill": [setting("EPD_PREFILL_URL")], "decode": [setting("EPD_DECODE_URL")]}
    async with through_proxy(pools, **dict.fromkeys(skipped.split(), AUTO)) as proxy:
        back_up(proxy.proxy, *skipped.split())
        for messages in (user(image()), user(image(), image()), user(video())):
            assert await ask(proxy, messages, stream=stream) == await ask(plain, messages)
        text = await exposed(proxy)
    for stage in skipped.split():
        assert f'epd_bypasses_total{{fleet="real",stage="{stage}",why="backlog"}} 3' in text


async def test_a_decoder_that_holds_the_prompt_answers_alone(pools, plain):
    pools |= {"prefill": [setting("EPD_PREFILL_URL")], "decode": [setting("EPD_DECODE_URL")]}
    page = image(picture_url((448, 448)))
    async with through_proxy(pools, encode=AUTO, prefill=AUTO) as proxy:
        for question in range(3):
            messages = user(page, {"type": "text", "text": f"Question {question}."})
            assert await ask(proxy, messages) == await ask(plain, messages)
        assert 'stage="prefill",why="cached"} 2' in await exposed(proxy)


async def test_questions_about_shared_documents_hit_the_prefix_cache_more(pools, spare):
    async def hit_rate(policy):
        async def counts():
            names = ("prefix_cache_hits_total", "prefix_cache_queries_total")
            return [await counter(first, name) + await counter(spare, name) for name in names]

        # Only whole blocks of 128 tokens are cached, and the model's pictures are far smaller.
        pages = [(image(), {"type": "text", "text": "A long caption. " * 30}) for _ in range(12)]
        before = await counts()
        async with through_proxy(pools, decode={"policy": policy}) as proxy:
            for question in range(3):
                asked = [
                    user(*page, {"type": "text", "text": f"No. {question}."}) for page in pages
                ]
                for start in range(0, len(asked), 4):
                    await asyncio.gather(*(ask(proxy, each) for each in asked[start : start + 4]))
        hits, queries = map(operator.sub, await counts(), before)
        return hits / queries

    async with aiohttp.ClientSession(pools["decode"][0]) as first:
        ours, affinity = await hit_rate("least_work"), await hit_rate("affinity")
    print(f"Prefix hits: least_work {ours:.1%}, affinity {affinity:.1%}")
    assert ours > affinity


async def test_an_adapter_that_one_consumer_has(proxy, plain, spare):
    adapter = {"lora_name": "b", "lora_path": setting("EPD_ADAPTER_DIR")}
    await plain.post("/load_lora_adapter", cast_to=str, body=adapter)
    await spare.post("/v1/load_lora_adapter", json=adapter)
    try:
        for messages in (user(image()) for _ in range(6)):
            assert await ask(proxy, messages, model="b") == await ask(plain, messages, model="b")
        assert {model.id async for model in proxy.models.list()} == {MODEL, "a", "b"}
    finally:
        await plain.post("/unload_lora_adapter", cast_to=str, body=adapter)
        await spare.post("/v1/unload_lora_adapter", json=adapter)


async def test_a_consumer_that_wants_another_key_loses_nothing(pools, plain):
    pools["decode"][1] = setting("EPD_LOCKED_CONSUMER_URL")
    async with through_proxy(pools, decode={"policy": "round_robin"}) as proxy:
        for messages in (user(image()) for _ in range(6)):
            assert await ask(proxy, messages) == await ask(plain, messages)


async def test_stored_responses_are_found_on_either_consumer(proxy):
    for number in range(8):
        made = await proxy.responses.create(model=MODEL, input=f"No. {number}", max_output_tokens=2)
        assert (await proxy.responses.retrieve(made.id)).output_text == made.output_text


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
        ("/responses", lambda text: {"input": text, "max_output_tokens": 200}),
        (
            "/messages",
            lambda text: {"messages": [{"role": "user", "content": text}], "max_tokens": 200},
        ),
    ],
)
async def test_an_aborted_answer_is_asked_for_again(proxy, spare, path, fields):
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


async def test_requests_that_are_held_for_an_objective_get_the_plain_answer(pools, plain):
    chats = [user(image()) for _ in range(24)]
    async with through_proxy(pools, objective={"ttft": 0.2}) as proxy:
        for messages in chats[:4]:  # It learns the workers' speed from these.
            await ask(proxy, messages, stream=True)
        answers = await asyncio.gather(*(ask(proxy, each, stream=True) for each in chats))
        assert 'epd_hold_seconds_count{fleet="real"}' in await exposed(proxy)
    assert answers == [await ask(plain, messages) for messages in chats]


@pytest.mark.parametrize("fault", ["frozen", "slow"])
async def test_a_consumer_that_stands_still_loses_nothing(pools, plain, fault):
    async def stand_still():
        while True:
            with frozen(setting("EPD_SPARE_CONSUMER_URL")):
                await asyncio.sleep(600 if fault == "frozen" else 0.4)
            await asyncio.sleep(0.1)

    chats, probes = [user(image()) for _ in range(8)], {"probes": {"interval": 1}}
    async with through_proxy(pools, general=probes, decode={"policy": "round_robin"}) as proxy:
        standing = asyncio.create_task(stand_still())
        try:
            answers = await asyncio.gather(*(ask(proxy, messages) for messages in chats))
            is_ejected = re.search(r"^epd_worker_up\S+ 0", await exposed(proxy), re.MULTILINE)
        finally:
            standing.cancel()
    assert answers == [await ask(plain, messages) for messages in chats]
    assert bool(is_ejected) == (fault == "frozen")


async def test_a_killed_consumer_loses_nothing(proxy, plain, spare):
    process, chats = listener(setting("EPD_SPARE_CONSUMER_URL")), [user(image()) for _ in range(16)]
    answers = asyncio.gather(*(ask(proxy, messages, **LONG) for messages in chats))
    await until_generating(spare)
    kill(process)
    assert await answers == await asyncio.gather(*(ask(plain, each, **LONG) for each in chats))
