"""No request is lost before its first token, and only the guilty worker is ejected."""

import asyncio

import pytest
from aiohttp import web

from epd_proxy.testing import Fault, SimulatedFleet
from tests.support import (
    assert_right,
    calls,
    chat,
    configured,
    fleet_of,
    image,
    merged,
    open_stream,
    parts_of,
    plain_answer,
    proxy_for,
    rig,
    scripted,
    token,
    until,
    video,
)

STAGES = ["encoders", "prefills", "decoders"]
TWO_OF_EACH = dict.fromkeys(STAGES, 2)
IN_TURN = {stage: {"policy": "round_robin"} for stage in ("encode", "prefill", "decode")}
DECODE_IN_TURN = {"decode": IN_TURN["decode"]}
QUICK_PROBES = {"probes": {"interval": 0.05, "timeout": 1}}


async def evicted(client):
    listing = (await client.get("/instances")).json
    return [url for role in listing.values() for url in role["evicted"]]


async def until_evicted(client, *workers):
    async def holds():
        return await evicted(client) == [worker.url for worker in workers]

    await until(holds)


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "fault",
    [
        Fault(status=500),
        Fault(status=503),
        Fault(drop=True),
        Fault(drop=True, after_tokens=0),
        Fault(stream_error=True),
    ],
    ids=["500", "503", "drop", "drop after role", "error event"],
)
async def test_a_failing_worker_costs_no_request(stage, stream, fault):
    async with rig(fleet=IN_TURN, **TWO_OF_EACH) as (client, fleet):
        bad = getattr(fleet, stage)[0]
        bad.inject(fault, times=None)
        for seed in range(2):
            await assert_right(client, fleet, chat(image(seed), stream=stream))
        assert len(bad.requests)


@pytest.mark.parametrize("connector", ["shared_storage", "pull", "mooncake"])
async def test_killing_one_of_each_under_load_loses_nothing(connector):
    async with rig(connector=connector, **TWO_OF_EACH) as (client, fleet):
        victims = [getattr(fleet, stage)[0] for stage in STAGES]
        for victim in victims:
            victim.inject(Fault(hang=True), times=None)
        bodies = [chat(image(seed), stream=seed % 2 == 0) for seed in range(200)]
        requests = [client.start(body) for body in bodies]
        await until(lambda: all(victim.active for victim in victims))
        await asyncio.gather(*(victim.stop() for victim in victims))
        for body, reply in zip(bodies, await asyncio.gather(*requests), strict=True):
            assert reply.text == await plain_answer(client, fleet, body)


async def test_refused_connections_cost_no_retry_and_no_second_prefill():
    settings = {"retries": {"per_request": 0}, "probes": {"interval": 0}}
    async with rig(settings, IN_TURN, encoders=4, prefills=4, decoders=4) as (client, fleet):
        for stage in STAGES:
            for worker in getattr(fleet, stage)[:3]:
                await worker.stop()
        for seed in range(3):
            await assert_right(client, fleet, chat(image(seed)))
        assert len(calls(fleet.prefills)) == 3
        assert fleet.stranded() == 0


async def test_a_hand_off_that_a_decoder_has_seen_is_never_sent_again():
    async with rig(prefills=1) as (client, fleet):
        fleet.decoders[0].inject(Fault(drop=True, after_tokens=0))
        await assert_right(client, fleet, chat(image(), stream=True))
        first, second = (r.body["kv_transfer_params"] for r in calls(fleet.decoders))
        assert first != second
        assert len(calls(fleet.encoders)) == 1


async def test_failed_items_move_without_redoing_their_siblings():
    async with rig(fleet={"encode": IN_TURN["encode"]}, encoders=2) as (client, fleet):
        bad, good = fleet.encoders
        bad.inject(Fault(status=500), times=None)
        good.inject(Fault(delay=0.2), times=4)
        await assert_right(client, fleet, chat(*map(video, range(8))))
        assert (len(bad.requests), len(good.requests)) == (4, 8)
        assert not any(record.disconnected for record in good.requests)


@pytest.mark.parametrize(("fault", "status"), [(Fault(status=500), 502), (Fault(hang=True), 504)])
@pytest.mark.parametrize("stage", STAGES)
async def test_an_error_is_retried_twice_and_a_lone_workers_time_out_never(stage, fault, status):
    deadline = {stage[:-1].replace("coder", "code"): 0.3} if fault.hang else {}
    async with rig({"timeouts": deadline}, prefills=1) as (client, fleet):
        (worker,) = getattr(fleet, stage)
        worker.inject(fault, times=None)
        reply = await client.post(chat(image(), stream=True))
        raw_last_try = stage == "prefills" and status == 502
        assert (reply.status, len(worker.requests)) == (
            status,
            1 if fault.hang else 3 + raw_last_try,
        )


async def test_the_budget_keeps_retries_from_multiplying_an_outage():
    async with rig({"retries": {"budget": 5}}) as (client, fleet):
        fleet.decoders[0].inject(Fault(status=500), times=None)
        assert {(await client.post(chat())).status for _ in range(100)} == {502}
        assert len(calls(fleet.decoders)) < 150


@pytest.mark.parametrize("fault", ["drop", "hang", "stream_error"])
async def test_a_stream_that_breaks_ends_with_an_error_and_repeats_nothing(fault):
    async with rig({"timeouts": {"stream_idle": 0.5}}, decoders=2) as (client, fleet):
        for worker in fleet.decoders:
            worker.inject(Fault(**{fault: True}, after_tokens=2))
        reply = await client.post(chat(stream=True))
        assert reply.text == (await plain_answer(client, fleet, chat()))[:2]
        assert reply.error["code"] == {"drop": 502, "hang": 504, "stream_error": 500}[fault]
        assert len(calls(fleet.decoders)) == 1


async def test_half_an_event_never_spoils_the_error_event():
    got_first = asyncio.Event()

    async def decoder(request):
        response = await open_stream(request)
        await response.write(token("a") + b'data: {"cho')
        await got_first.wait()
        request.transport.abort()
        return web.Response()

    async def has_token():
        return await client.load() == {**idle, "in_flight": 1, "worker_load": 1}

    async with scripted(decoder) as url, proxy_for(fleet_of(decode=url)) as client:
        idle = await client.load()
        request = client.start(chat(stream=True))
        await until(has_token)
        got_first.set()
        assert ((await request).text, (await request).error["code"]) == ("a", 502)


async def test_a_stream_has_no_total_limit():
    async def decoder(request):
        response = await open_stream(request)
        for _ in range(60):
            await response.write(token("a"))
            await asyncio.sleep(0.04)
        return response

    timeouts = {"timeouts": {"decode": 2, "stream_idle": 2}}
    async with scripted(decoder) as url, proxy_for(fleet_of(decode=url) | timeouts) as client:
        assert (await client.post(chat(stream=True))).text == "a" * 60


@pytest.mark.parametrize("status", [400, 429, 503])
async def test_refusals_and_overload_never_eject(status):
    async with rig(decoders=2) as (client, fleet):
        for worker in fleet.decoders:
            worker.inject(Fault(status=status), times=None)
        assert {(await client.post(chat())).status for _ in range(50)} == {status}
        assert await evicted(client) == []


@pytest.mark.parametrize("stage", STAGES)
async def test_a_run_of_500s_that_succeed_elsewhere_ejects(stage):
    async with rig(QUICK_PROBES, IN_TURN, **TWO_OF_EACH) as (client, fleet):
        bad, last = getattr(fleet, stage)
        bad.inject(Fault(status=500), times=None)
        for seed in range(12):
            await assert_right(client, fleet, chat(image(seed)))
        assert await evicted(client) == [bad.url]
        last.inject(Fault(status=500), times=None)
        assert {(await client.post(chat(image(99)))).status for _ in range(5)} == {502}
        assert await evicted(client) == [bad.url]


async def test_a_request_that_fails_everywhere_ejects_nobody():
    async with rig(decoders=2) as (client, fleet):
        for worker in fleet.decoders:
            worker.inject(Fault(status=500), times=None)
        assert {(await client.post(chat())).status for _ in range(10)} == {502}
        assert await evicted(client) == []


@pytest.mark.parametrize("stage", STAGES)
async def test_workers_may_be_down_at_the_start_and_come_and_go(stage):
    async with SimulatedFleet(prefills=1) as fleet:
        (worker,) = getattr(fleet, stage)
        await worker.stop()
        async with proxy_for(fleet.config() | QUICK_PROBES) as client:
            for seed in range(2):
                before = len(calls(fleet.encoders + fleet.prefills))
                reply = await client.post(chat(image(seed)))
                assert (reply.status, reply.headers["Retry-After"]) == (503, "1")
                assert len(calls(fleet.encoders + fleet.prefills)) == before
                health, text = await client.get("/health"), await client.post(chat())
                assert health.status == text.status == (200 if stage == "encoders" else 503)
                assert list(health.json.values()).count("unhealthy") == 1
                assert (await client.get("/livez")).status == 200
                await worker.start()
                await until_evicted(client)
                await assert_right(client, fleet, chat(image(seed)))
                await worker.stop()
                await until_evicted(client, worker)


async def test_requests_leave_a_frozen_worker_when_probes_eject_it():
    settings = {"probes": {"interval": 0.05, "timeout": 0.5, "fail_threshold": 2}}
    async with rig(settings, DECODE_IN_TURN, decoders=2) as (client, fleet):
        fleet.decoders[0].inject(Fault(hang=True, health=True), times=None)
        await asyncio.gather(*(assert_right(client, fleet, chat()) for _ in range(4)))
        assert len(fleet.decoders[0].requests)


async def test_probes_and_hops_carry_the_fleets_key():
    async with rig(fleet={"api_key": "k"}, api_key="k", prefills=1) as (client, fleet):
        assert (await client.post(chat(image()), headers={"Authorization": "Bearer x"})).text
        for worker in fleet.encoders + fleet.prefills + fleet.decoders:
            assert worker.probes[0].headers["Authorization"] == "Bearer k"


async def test_with_no_encoder_a_setting_sends_media_raw():
    async with rig(fleet={"encode": {"when_down": "raw"}}) as (client, fleet):
        await fleet.encoders[0].stop()
        await assert_right(client, fleet, chat(image()))
        assert fleet.decoders[0].stats.encodes == 1


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("prefills", [0, 1])
async def test_a_lost_embedding_is_repaired_once(stream, prefills):
    settings = {"retries": {"per_request": 0, "budget": 0}}
    async with rig(settings, encoders=3, prefills=prefills) as (client, fleet):
        consumer = (fleet.prefills or fleet.decoders)[0]
        await client.post(chat(image()))
        fleet.store.clear()
        for _ in range(2):
            await assert_right(client, fleet, chat(image(), stream=stream))
        plain, lost, repaired, later = (parts_of(record)[0]["uuid"] for record in consumer.requests)
        assert plain == lost
        assert repaired == later != plain
        assert repaired.startswith(plain)
        assert sorted(len(encoder.requests) for encoder in fleet.encoders) == [0, 0, 2]


async def test_raw_media_is_the_last_try_and_lost_embeddings_eject_nobody():
    async with SimulatedFleet(decoders=2) as fleet, SimulatedFleet() as other_store:
        settings = fleet.config()
        settings["fleets"]["sim"]["encode"]["workers"] = [other_store.encoders[0].url]
        async with proxy_for(settings) as client:
            for seed in range(8):
                await assert_right(client, fleet, chat(image(seed)))
            served = [record for record in calls(fleet.decoders) if record.status == 200]
            assert {parts_of(record)[0]["type"] for record in served} == {"image_url"}
            assert not any(b"uuid" in record.raw for record in served)
            assert not any("ec_transfer_params" in record.body for record in served)
            assert await evicted(client) == []


async def test_one_failure_in_every_stage_still_succeeds():
    async with rig(prefills=1) as (client, fleet):
        for worker in fleet.encoders + fleet.prefills + fleet.decoders:
            worker.inject(Fault(drop=True))
        await assert_right(client, fleet, chat(image()))


async def test_a_prefill_worker_whose_hand_offs_are_useless_is_ejected():
    async def useless(request):
        return web.json_response({"kv_transfer_params": {"do_remote_prefill": True}})

    async with SimulatedFleet(prefills=1, decoders=2) as fleet, scripted(useless) as url:
        settings = fleet.config()
        pool = settings["fleets"]["sim"]["prefill"]
        pool |= {"workers": [url, *pool["workers"]], "policy": "round_robin"}
        async with proxy_for(settings) as client:
            for _ in range(10):
                await assert_right(client, fleet, chat())
            assert await evicted(client) == [url]


async def test_repairs_on_one_broken_consumer_do_not_use_up_the_budget():
    async with rig({"retries": {"budget": 5}}, DECODE_IN_TURN, decoders=2) as (client, fleet):
        fleet.decoders[0].inject(Fault(status=500), times=None)
        await asyncio.gather(*(assert_right(client, fleet, chat(image(n))) for n in range(30)))


async def test_a_worker_that_breaks_every_stream_is_ejected():
    async with rig(fleet=DECODE_IN_TURN, decoders=2) as (client, fleet):
        fleet.decoders[0].inject(Fault(drop=True, after_tokens=1), times=None)
        for _ in range(8):
            await client.post(chat(stream=True))
            await client.get("/v1/models")
        assert await evicted(client) == [fleet.decoders[0].url]


async def test_requests_leave_a_frozen_worker_that_was_removed():
    probes = {"probes": {"interval": 0.05, "timeout": 0.5, "fail_threshold": 2}}
    async with SimulatedFleet(decoders=2) as fleet:
        frozen, new = fleet.decoders
        async with proxy_for(fleet_of(decode=frozen.url) | probes) as client:
            frozen.inject(Fault(hang=True, health=True), times=None)
            request = client.start(chat())
            await until(lambda: frozen.active)
            settings = merged(fleet_of(decode=new.url), {"fleets": {"f": {"api_key": "new"}}})
            await client.proxy.reload(configured(settings | probes))
            assert (await request).status == 200
            assert new.requests[0].headers["Authorization"] == "Bearer new"


@pytest.mark.parametrize("policy", ["round_robin", "least_loaded"])
async def test_a_retry_does_not_give_the_next_turn_to_the_worker_that_failed(policy):
    async with rig({"probes": {"interval": 0}}, {"decode": {"policy": policy}}, decoders=2) as (
        client,
        fleet,
    ):
        fleet.decoders[0].inject(Fault(status=500), times=None)
        assert {(await client.post(chat())).status for _ in range(20)} == {200}
        assert len(fleet.decoders[0].requests) <= 10
