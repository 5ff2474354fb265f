"""Streams that go on when their worker fails, on simulated workers."""

import asyncio
import gc
import json
import tracemalloc

import grpc
import pytest

from epd_proxy.telemetry.status.requests import Query
from epd_proxy.testing import Fault, Timing, grpc_messages, picture
from tests.streams import BODIES, told
from tests.support import CHAT, calls, chat, configured, image, merged, until
from tests.support import rig as any_rig

DROP = Fault(drop=True, after_tokens=5)
PACED = Timing(decode_token=0.01)
ALL_APIS = pytest.mark.parametrize("path", BODIES)
ONE_MIB = {"limits": {"max_held_bytes": 2**20, "max_body_bytes": 2**20}}
STREAMED = {"stream": True, "max_tokens": 24}


def rig(settings=None, fleet=None, **options):
    fleet = merged({"resume_streams": True, "decode": {"policy": "round_robin"}}, fleet or {})
    return any_rig(settings, fleet, **{"decoders": 2, "takes_prompt_ids": True} | options)


async def assert_unbroken(client, workers, body, path=CHAT, reply=None):
    reply = reply or await client.post(body, path)
    assert told(reply) == told(await client.post(body, workers.plain.url + path))


async def outcomes(client):
    await client.settle()
    recent = client.proxy._server.runtime.observer.requests(Query())
    return [resume["outcome"] for request in recent for resume in request["resumes"]]


async def mid_answer(client, body, path=CHAT):
    """The reply, of which some tokens have come, and a call that reads the rest."""
    response = await client.session.post(client.url + path, json=body)
    start = b"".join([await response.content.readuntil(b"\n\n") for _ in range(6)])

    async def rest():
        reply = await client.get("/livez")
        reply.headers, reply.raw = response.headers, start + await response.content.read()
        return reply

    return rest


@ALL_APIS
@pytest.mark.parametrize("prefills", [0, 1])
@pytest.mark.parametrize("has_picture", [False, True])
async def test_the_client_sees_one_unbroken_answer(path, has_picture, prefills):
    async with rig(prefills=prefills) as (client, workers):
        workers.decoders[0].inject(DROP)
        await assert_unbroken(
            client, workers, BODIES[path](picture() if has_picture else None), path
        )
        has_media = has_picture and path != "/v1/completions"
        is_text = path in ("/v1/messages", "/v1/responses") or (has_media and path == CHAT)
        assert await outcomes(client) == ["by_text" if is_text else "by_tokens"]
        assert len(calls(workers.encoders)) == has_media
        assert sum(worker.stats.encodes for worker in workers.decoders + workers.prefills) == 0
        assert workers.stranded() == 0


@ALL_APIS
@pytest.mark.parametrize("after", [1, 23, 24])
async def test_a_break_at_either_end(path, after):
    async with rig() as (client, workers):
        workers.decoders[0].inject(Fault(drop=True, after_tokens=after))
        await assert_unbroken(client, workers, BODIES[path](None), path)


@pytest.mark.parametrize("path", [CHAT, "/v1/completions", "/v1/messages"])
@pytest.mark.parametrize("kind", ["abort", "stream_error", "hang"])
async def test_other_ways_of_failing(path, kind):
    async with rig({"timeouts": {"stream_idle": 1}} if kind == "hang" else {}) as (client, workers):
        workers.decoders[0].inject(Fault(after_tokens=5, **{kind: True}))
        await assert_unbroken(client, workers, BODIES[path](picture()), path)


@ALL_APIS
@pytest.mark.parametrize("after", [8, 9, 11, 12])
async def test_a_stop_string_is_found_across_the_break(path, after):
    async with rig() as (client, workers):
        whole = told(await client.post(BODIES[path](None), workers.plain.url + path))["text"]
        workers.decoders[0].inject(Fault(drop=True, after_tokens=after))
        reply = await client.post(body := BODIES[path](None, stop=[whole[8:13]]), path)
        assert told(reply)["text"] == whole[: 13 if "inference" in path else 8]
        await assert_unbroken(client, workers, body, path, reply)


async def test_a_completion_without_a_limit_keeps_the_default_one():
    async with rig() as (client, workers):
        workers.decoders[0].inject(DROP)
        path = "/v1/completions"
        await assert_unbroken(client, workers, BODIES[path](None, max_tokens=None), path)


@pytest.mark.parametrize("fields", [{}, {"return_token_ids": True}, {"stop": "NEVER"}])
async def test_only_a_client_that_asks_gets_ids_and_each_once(fields):
    async with rig() as (client, workers):
        workers.decoders[0].inject(Fault(drop=True, after_tokens=9))
        body = chat(**STREAMED, **fields, stop_token_ids=[], min_tokens=12)
        await assert_unbroken(client, workers, body)
        assert calls(workers.decoders)[-1].body["min_tokens"] == (7 if "stop" in fields else 3)


@ALL_APIS
async def test_three_breaks_are_mended_and_the_fourth_is_not(path):
    body = BODIES[path](picture())
    async with rig(decoders=1) as (client, workers):
        fault = Fault(drop=True, after_tokens=3, only='"stream"')
        workers.decoders[0].inject(fault, 3)
        await assert_unbroken(client, workers, body, path)
        workers.decoders[0].inject(fault, None)
        reply = await client.post(body, path)
        assert (len(told(reply)["text"]), "dropped" in reply.error["message"]) == (12, True)


@pytest.mark.parametrize(
    "options", [{"connector": "pull"}, {"connector": "mooncake"}, {"forms": ()}]
)
async def test_other_ways_of_sending_media(options):
    async with rig(**options) as (client, workers):
        workers.decoders[0].inject(DROP, None)
        await assert_unbroken(client, workers, chat(image(), **STREAMED))
        assert (await outcomes(client), workers.encoders[0].stats.encodes) == (["by_text"], 1)
        await until(lambda: not workers.stranded())


async def test_a_dead_worker_with_many_streams():
    bodies = [(path, make(picture(n))) for n in range(4) for path, make in BODIES.items()]
    async with rig(timing=Timing(decode_token=0.1), prefills=1) as (client, workers):
        rests = await asyncio.gather(*(mid_answer(client, body, path) for path, body in bodies))
        await workers.decoders[0].stop()
        await workers.encoders[0].stop()
        await asyncio.gather(
            *[
                assert_unbroken(client, workers, body, path, await rest())
                for (path, body), rest in zip(bodies, rests, strict=True)
                if path in (CHAT, "/v1/completions")
            ]
        )
        await asyncio.gather(*(rest() for rest in rests))
        metrics = (await client.get("/metrics")).raw.decode()
        assert 'epd_resumes_total{fleet="sim",outcome="by_text"}' in metrics
        assert 'epd_resume_seconds_count{fleet="sim"}' in metrics


async def test_a_request_that_kills_workers_meets_only_two():
    async with rig(decoders=4, timing=PACED) as (client, workers):
        rest = await mid_answer(client, chat(stream=True, max_tokens=5000))
        for worker in workers.decoders[1:]:
            worker.inject(Fault(kill=True, only='"stream"'))
        await workers.decoders[0].stop()
        assert "Two decode workers died" in (await rest()).error["message"]
        assert sum(worker.dead for worker in workers.decoders) == 1


async def test_without_another_worker_the_error_is_the_breaks():
    async with rig(decoders=1, timing=PACED) as (client, workers):
        rest = await mid_answer(client, chat(stream=True, max_tokens=5000))
        await workers.decoders[0].stop()
        assert "dropped the connection" in (await rest()).error["message"]
        assert await outcomes(client) == ["failed"]


async def test_a_removed_worker_has_until_the_drain_time():
    async with rig({"timeouts": {"drain": 0.1}}, timing=PACED) as (client, workers):
        rest = await mid_answer(client, body := chat(image(), stream=True, max_tokens=300))
        left = {"fleets": {"sim": {"decode": {"workers": [workers.decoders[1].url]}}}}
        await client.proxy.reload(configured(merged(client.settings, left)))
        await until(lambda: not workers.decoders[0].active)
        right = asyncio.create_task(client.post(body, workers.plain.url + CHAT))
        assert told(await rest()) == told(await right)
        assert await outcomes(client) == ["by_text"]


@pytest.mark.parametrize(
    ("fields", "outcome"),
    [
        ({"response_format": {"type": "json_object"}}, "grammar"),
        ({"structured_outputs": {"regex": "a+"}}, "grammar"),
        ({"tool_choice": "required", "tools": [{}]}, "grammar"),
        ({"presence_penalty": 0.5}, "penalties"),
        ({"n": 2}, "unsupported"),
        ({"echo": True}, "unsupported"),
    ],
)
async def test_what_cannot_be_continued_ends_with_an_error(fields, outcome):
    async with rig() as (client, workers):
        workers.decoders[0].inject(DROP)
        assert (await client.post(chat(**STREAMED, **fields))).error["code"] == 502
        [record] = calls(workers.decoders)
        assert (await outcomes(client), "return_token_ids" in record.body) == ([outcome], False)


@pytest.mark.parametrize("fleet", [{"resume_streams": False}, {}])
async def test_requests_that_will_not_be_resumed_are_forwarded_as_they_are(fleet):
    async with rig(fleet=fleet) as (client, workers):
        raw = json.dumps(chat(stream=bool(fleet)), indent=1).encode()
        assert (await client.post(raw)).status == 200
        assert calls(workers.decoders)[0].raw == raw


async def test_a_hang_up_in_the_pause_frees_everything():
    async with rig() as (client, workers):
        workers.decoders[0].inject(DROP)
        workers.decoders[1].inject(Fault(hang=True, only="prompt_token_ids"))
        running = client.start(chat(**STREAMED))
        await until(lambda: any(b"prompt_token_ids" in r.raw for r in calls(workers.decoders)))
        running.cancel()
        await until(lambda: not workers.decoders[1].active)


async def test_an_open_stream_keeps_its_metadata_and_not_its_media():
    bodies = [chat(image(seed, 512), stream=True, max_tokens=9000) for seed in range(8)]
    async with rig(timing=PACED) as (client, _):
        await client.post(chat(image(99), **STREAMED))
        tracemalloc.start()
        try:
            streams = [await client.session.post(client.url + CHAT, json=each) for each in bodies]
            gc.collect()
            ours = [
                tracemalloc.Filter(True, "*/epd_proxy/*"),
                tracemalloc.Filter(False, "*/testing/*"),
            ]
            kept = sum(t.size for t in tracemalloc.take_snapshot().filter_traces(ours).traces)
        finally:
            tracemalloc.stop()
        assert 0 < (await client.load())["held_bytes"] < 8 * 64 * 1024 > kept
        for stream in streams:
            stream.close()


async def test_a_stream_that_does_not_fit_runs_without():
    async with rig(ONE_MIB, {"metadata_format": "raw"}) as (client, workers):
        workers.decoders[0].inject(DROP)
        assert (await client.post(chat(image(1, 450), **STREAMED))).error["code"] == 502
        assert await outcomes(client) == ["memory"]


async def test_what_is_kept_gives_way_to_a_new_request():
    async with rig(ONE_MIB, {"metadata_format": "raw"}, timing=PACED) as (client, _):
        body = chat(image(1, 300), stream=True, max_tokens=50_000)
        async with client.session.post(client.url + CHAT, json=body):
            assert (await client.load())["held_bytes"] > 300_000
            assert (await client.post(chat(image(2, 450)))).status == 200
            assert (await client.load())["held_bytes"] == 0


@pytest.mark.parametrize("prefills", [0, 1])
@pytest.mark.parametrize("path", [CHAT, "/v1/completions", "/generate"])
async def test_sglang(path, prefills):
    asked = {"text": "Tell me", "stream": True, "sampling_params": {"max_new_tokens": 24}}
    async with rig(engine="sglang", prefills=prefills) as (client, workers):
        workers.decoders[0].inject(DROP)
        if path != "/generate":
            await assert_unbroken(client, workers, BODIES[path](picture()), path)
            return
        ours, right = [
            await client.post(asked | {"rid": "a"}, at + path) for at in ("", workers.plain.url)
        ]
        assert ours.events == right.events


@pytest.mark.parametrize("fault", [DROP, Fault(abort=True, after_tokens=5)])
@pytest.mark.parametrize("has_stop", [False, True])
@pytest.mark.parametrize("prefills", [0, 1])
@pytest.mark.parametrize(
    "prompt",
    [
        {"text": "Tell me"},
        {"token_ids": {"ids": [1, 2]}, "media": [{"modality": 1, "data_uri": picture()}]},
    ],
)
async def test_grpc(prompt, prefills, has_stop, fault):
    async def ask(address, *stops):
        request = grpc_messages.GenerateRequest(
            **prompt,
            stopping={"max_new_tokens": 12, "stop_strings": stops},
            response={"output_token_ids": True},
        )
        async with grpc.aio.insecure_channel(address) as channel:
            call = channel.unary_stream("/vllm.Inference/GenerateStream")
            replies = [each async for each in call(request.SerializeToString())]
        outputs = [grpc_messages.GenerateResponse.FromString(each).outputs for each in replies]
        ids = [token for output in outputs for token in output.token_ids]
        assert len(ids) == sum(output.num_tokens for output in outputs)
        return "".join(output.text for output in outputs), ids, outputs[-1].finish_info

    async with rig({"listen": {"grpc_port": 0}}, grpc=True, prefills=prefills) as (client, workers):
        stops = [(await ask(workers.plain.grpc_url))[0][3:7]] * has_stop
        workers.decoders[0].inject(fault)
        assert await ask(client.proxy.grpc_url, *stops) == await ask(workers.plain.grpc_url, *stops)
        assert await outcomes(client) == ["by_tokens"]
