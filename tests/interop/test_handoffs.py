"""Sound, each connector and data-parallel ranks. The last test kills one worker of each stage.

Consumers are sent metadata and no media, and only prefill workers can load embeddings. So a right
answer shows that the embedding reached prefill, and that its KV cache reached the decoder.
"""

import asyncio
from collections import Counter
from contextlib import asynccontextmanager

import aiohttp
import pytest
from yarl import URL

from tests.interop.breaks import assert_resumed
from tests.interop.parts import image, mp4_with_sound, picture_url, sound, sound_url, video
from tests.interop.rig import (
    KIND,
    MODEL,
    ask,
    capture,
    counter,
    kill_while_called,
    only,
    setting,
    through_proxy,
    user,
)
from tests.recording import by_stage, recording
from tests.streams import BODIES
from tests.support import CHAT

pytestmark = only("audio", "pull", "push", "mooncake", "ranks")
TRACK = {"mm_processor_kwargs": {"use_audio_in_video": True}}
NAMES = {"encode": "ENCODER", "prefill": "PREFILL", "decode": "DECODE"}
CASES = {
    "picture": lambda: ([image(picture_url((56, 56)))], {}),
    "pictures": lambda: ([first := image(), image(picture_url((160, 64))), first], {}),
    "video": lambda: ([video()], {}),
}
if KIND == "audio":
    CASES |= {
        "sound": lambda: ([sound(0.2)], {}),
        "sounds": lambda: ([sound(1), sound_url(), image()], {}),
        "track": lambda: ([mp4_with_sound()], TRACK),
    }


def worker(stage, *, is_spare=False):
    name = f"EPD_{'SPARE_' * is_spare}{NAMES[stage]}_URL"
    entry = {"url": setting(name + "S" * (name == "EPD_ENCODER_URL"))}
    if KIND == "ranks" and not is_spare:
        entry["dp_size"] = 2
    if KIND == "mooncake" and stage == "prefill":
        # The rig puts a prefill worker's other ports at fixed distances from its HTTP port.
        port = URL(entry["url"]).port
        entry |= {"ec_zmq_addrs": f"tcp://127.0.0.1:{port + 140}", "bootstrap_port": port + 142}
    return entry


@pytest.fixture(params=["E+PD", "E+P+D"])
def pools(request):
    pools = {stage: [worker(stage)] for stage in NAMES}
    if request.param == "E+PD":  # A prefill worker answers whole requests too.
        pools["decode"] = pools.pop("prefill")
    return pools


@asynccontextmanager
async def strict_proxy(pools, retries=0, **settings):
    """It has no fallback to raw media, which would hide a hand-off that failed."""
    general = {"retries": {"per_request": retries}, "probes": {"timeout": 10}}
    async with through_proxy(pools, "json", general=general, **settings) as proxy:
        yield proxy


def assert_metadata_only(hops, pools):
    bodies = [hop["request"]["body"] for hop in by_stage(hops, pools) if hop["hop"] != "encode"]
    parts = [part for body in bodies for part in body["messages"][0]["content"][:-1]]
    assert parts
    assert all(part["type"].endswith("_embeds") for part in parts)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("case", CASES)
async def test_metadata_alone_gives_the_plain_answer(pools, plain, case, stream):
    parts, options = CASES[case]()
    expected = await ask(plain, user(*parts), **options)
    async with strict_proxy(pools) as proxy:
        for _ in range(2):  # The second time, caches and earlier replies come into it.
            with recording() as hops:
                assert await ask(proxy, user(*parts), stream=stream, **options) == expected
            assert_metadata_only(hops, pools)


@pytest.mark.parametrize("pools", ["E+P+D"], indirect=True)
@pytest.mark.parametrize("case", ["sound", "track"] if KIND == "audio" else ["picture"])
async def test_one_call_goes_to_each_stage(pools, case):
    parts, options = CASES[case]()
    body = {"model": MODEL, "messages": user(*parts), "max_tokens": 4, **options}
    async with strict_proxy(pools) as proxy:
        with recording() as hops:
            await proxy.post("/chat/completions", cast_to=object, body=body)
    assert [hop["hop"] for hop in by_stage(hops, pools)] == [*NAMES]
    capture(case, body, hops, pools)


async def test_many_requests_at_once_keep_their_own_media(pools, plain):
    chats = [user(sound() if KIND == "audio" else image()) for _ in range(10)] * 2
    async with strict_proxy(pools) as proxy:
        answers = await asyncio.gather(*(ask(proxy, messages) for messages in chats))
    assert answers == [await ask(plain, messages) for messages in chats]


@pytest.mark.parametrize("pools", ["E+P+D"], indirect=True)
@pytest.mark.parametrize("path", ["/v1/responses", "/v1/messages", "/v1/completions"])
async def test_the_other_apis_hand_their_cache_over(pools, path):
    text = picture_url()[-200:]
    body, read = {
        "/v1/responses": (
            {"input": text, "max_output_tokens": 8},
            lambda reply: reply["output"][0]["content"][0]["text"],
        ),
        "/v1/messages": (
            {"messages": [{"role": "user", "content": text}], "max_tokens": 8},
            lambda reply: reply["content"][0]["text"],
        ),
        "/v1/completions": (
            {"prompt": text, "max_tokens": 8},
            lambda reply: reply["choices"][0]["text"],
        ),
    }[path]

    async def answer(url):
        asked = {"model": MODEL, "temperature": 0, **body}
        async with aiohttp.request("POST", url + path, json=asked, raise_for_status=True) as reply:
            return read(await reply.json())

    def handed_over():
        return counter(pools["decode"][0]["url"], "vllm:external_prefix_cache_hits_total")

    async with strict_proxy(pools) as proxy:
        await ask(proxy, user())  # With NIXL push, later requests start both halves together.
        before = await handed_over()
        assert await answer(proxy.proxy.url) == await answer(setting("EPD_PLAIN_URL"))
    assert await handed_over() > before


async def test_a_broken_stream_goes_on(pools):
    parts, options = CASES["track" if KIND == "audio" else "picture"]()
    body = BODIES[CHAT](None, messages=user(*parts), temperature=0, **options)
    settings = {"kv_connector": "mooncake"} if KIND == "mooncake" else {}
    await assert_resumed(pools, setting("EPD_PLAIN_URL"), CHAT, body, 7, **settings)


@only("ranks")
@pytest.mark.parametrize("pools", ["E+P+D"], indirect=True)
async def test_every_rank_gets_the_requests_that_were_meant_for_it(pools):
    async def served():
        name = "vllm:request_success_total"
        return Counter(
            {
                (stage, rank): await counter(workers[0]["url"], name, f'engine="{rank}"')
                for stage, workers in pools.items()
                for rank in "01"
            }
        )

    before = await served()
    async with strict_proxy(pools) as proxy:
        with recording() as hops:
            await asyncio.gather(*(ask(proxy, user(image())) for _ in range(24)))
    meant = Counter((hop["hop"], hop["rank"]) for hop in by_stage(hops, pools))
    assert len(meant) == 6
    # Rank 0 also counts the proxy's probes, but a request that went astray shows on rank 1.
    surplus = await served() - before
    surplus.subtract(meant)
    assert all(count >= 0 if rank == "0" else count == 0 for (_, rank), count in surplus.items())


@pytest.mark.timeout(400)
async def test_a_killed_worker_of_each_stage_costs_no_request(plain):
    pools = {stage: [worker(stage), worker(stage, is_spare=True)] for stage in NAMES}
    in_turn = {stage: {"policy": "round_robin"} for stage in NAMES}
    async with strict_proxy(pools, retries=2, **in_turn) as proxy:
        for doomed in (None, *NAMES):  # In the first round, the workers meet one another.
            chats = [user(sound() if KIND == "audio" else image()) for _ in range(8)]
            calls = [ask(proxy, messages, stream=n % 3 == 0) for n, messages in enumerate(chats)]
            with recording() as hops:
                answers = await (
                    kill_while_called(worker(doomed)["url"], calls)
                    if doomed
                    else asyncio.gather(*calls)
                )
            assert answers == [await ask(plain, messages) for messages in chats], doomed
            assert_metadata_only(hops, pools)
