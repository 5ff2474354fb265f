"""A small fault stays small, and no client can hurt another."""

import asyncio
import errno
import json
import socket
import threading

import pytest
from aiohttp import web

from epd_proxy import Proxy
from epd_proxy.fleet.transport.http import Transport
from epd_proxy.testing import Fault, SimulatedFleet, Timing
from tests.support import (
    CHAT,
    assert_right,
    calls,
    chat,
    client_of,
    configured,
    fleet_of,
    image,
    merged,
    open_stream,
    proxy_for,
    rig,
    scripted,
    token,
    until,
    video,
)

IN_TURN = {"decode": {"policy": "round_robin"}}
QUICK_PROBES = {"probes": {"interval": 0.05, "timeout": 0.5, "fail_threshold": 2}}
STAGES = ["encoders", "prefills", "decoders"]


async def states(client):
    workers = (await client.get("/status?data")).json["workers"]
    return {each["url"]: (each["state"], each["reason"]) for each in workers}


async def ejected(client):
    return [url for url, (state, _) in (await states(client)).items() if state == "ejected"]


async def statuses(client, bodies):
    return {reply.status for reply in await asyncio.gather(*map(client.post, bodies))}


def questions(count, *parts, **fields):
    return [chat(*parts, text=f"Question {n}", **fields) for n in range(count)]


@pytest.mark.parametrize("death", ["process", "engine"])
async def test_failing_requests_spend_nobodys_way_off_a_dead_worker(death):
    async with rig({"retries": {"budget": 3}}, IN_TURN, decoders=4) as (client, fleet):
        for worker in fleet.decoders:
            worker.inject(Fault(status=500, only="poison"), times=None)
        assert await statuses(client, [chat(text="poison")] * 40) == {502}
        victim = fleet.decoders[0]
        victim.inject(Fault(hang=True) if death == "process" else Fault(kill=True), times=None)
        running = asyncio.create_task(statuses(client, questions(100)))
        if death == "process":
            await until(lambda: victim.active == 25)
            await victim.stop()
        assert await running == {200}


async def test_one_key_cannot_spend_the_retries_of_another():
    async with rig({"retries": {"budget": 3}}) as (client, fleet):
        fleet.decoders[0].inject(Fault(status=500, only="poison"), times=None)
        for _ in range(20):
            await client.post(chat(text="poison"), headers={"x-api-key": "a"})
        fleet.decoders[0].inject(Fault(status=500), times=2)
        assert (await client.post(chat(), headers={"x-api-key": "b"})).status == 200


async def test_a_burst_past_the_time_outs_ejects_nobody_and_is_not_run_again():
    settings, timing = {"timeouts": {"decode": 0.5}}, Timing(decode_token=0.01, consumer_slots=1)
    async with rig(settings, decoders=4, timing=timing) as (client, fleet):
        assert 504 in await statuses(client, questions(100, max_tokens=5))
        assert await ejected(client) == []
        assert len(calls(fleet.decoders)) <= 100


async def test_one_request_of_slow_videos_ejects_no_encoder():
    async with rig({"timeouts": {"encode": 0.3}}, encoders=2) as (client, fleet):
        for encoder in fleet.encoders:
            encoder.inject(Fault(hang=True), times=None)
        assert (await client.post(chat(*map(video, range(12))))).status == 504
        assert await ejected(client) == []


async def test_a_request_leaves_a_worker_that_alone_delivers_nothing():
    async with rig({"timeouts": {"decode": 1}}, IN_TURN, decoders=2) as (client, fleet):
        fleet.decoders[0].inject(Fault(hang=True), times=None)
        assert await statuses(client, questions(12)) == {200}
        assert await ejected(client) == [fleet.decoders[0].url]


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize(("status", "words"), [(404, "404"), (401, "key"), (503, "503")])
async def test_a_worker_that_refuses_is_backed_off_with_its_reason(stage, status, words):
    async with rig({"retries": {"per_request": 0}}, **dict.fromkeys(STAGES, 4)) as (client, fleet):
        bad = getattr(fleet, stage)[0]
        bad.inject(Fault(status=status), times=None)
        for seed in range(1000):
            assert (await client.post(chat(image(seed, 8)))).status == 200
            state, reason = (await states(client))[bad.url]
            if state == "backed_off":
                break
        assert words in reason


async def test_three_full_decoders_of_eight_lose_nothing():
    async with rig(prefills=1, decoders=8) as (client, fleet):
        for worker in fleet.decoders[:3]:
            worker.inject(Fault(status=503), times=None)
        assert await statuses(client, questions(200)) == {200}
        assert calls(fleet.decoders[:3])


async def test_a_model_that_nobody_serves_backs_nobody_off():
    async with rig(decoders=4) as (client, _):
        assert await statuses(client, questions(20, model="other")) == {404}
        assert {state for state, _ in (await states(client)).values()} == {"up"}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("stage", ["prefills", "decoders"])
async def test_an_aborted_request_goes_elsewhere(stage, stream):
    in_turn = {**IN_TURN, "prefill": IN_TURN["decode"]}
    async with rig(fleet=in_turn, prefills=2, decoders=2) as (client, fleet):
        getattr(fleet, stage)[0].inject(Fault(abort=True), times=None)
        await assert_right(client, fleet, chat(stream=stream))
        assert getattr(fleet, stage)[0].requests


async def test_requests_leave_a_paused_engine_whose_health_stays_200():
    async def paused(request):
        if request.path == "/health_generate":
            return web.json_response({"status": "not_ready", "reason": "sleeping"}, status=503)
        return await asyncio.Event().wait()

    async with SimulatedFleet() as fleet, scripted(paused) as url:
        pool = {"workers": [url, fleet.decoders[0].url], "policy": "round_robin"}
        async with proxy_for({"fleets": {"f": {"decode": pool}}} | QUICK_PROBES) as client:
            assert await statuses(client, questions(4)) == {200}
            assert (await states(client))[url] == ("backed_off", "its engine is paused or asleep")


async def test_a_worker_that_streams_is_alive_however_late_its_probes():
    timing = Timing(decode_token=0.01)
    async with rig(QUICK_PROBES, IN_TURN, decoders=2, timing=timing) as (client, fleet):
        running = client.start(chat(stream=True, max_tokens=300))
        await until(lambda: fleet.decoders[0].active)
        fleet.decoders[0].inject(Fault(hang=True, health=True), times=None)
        assert len((await running).text) == 300
        assert len(fleet.decoders[0].probes) > 3


async def test_a_frozen_workers_streams_end_at_its_ejection():
    async with rig(QUICK_PROBES, IN_TURN, decoders=2) as (client, fleet):
        fleet.decoders[0].inject(Fault(hang=True, after_tokens=2, health=True), times=None)
        assert (await client.post(chat(stream=True))).error["code"] == 504
        assert "neither" in (await states(client))[fleet.decoders[0].url][1]


async def test_requests_leave_frozen_workers_even_if_too_many_are_frozen_to_eject():
    async with rig(QUICK_PROBES, IN_TURN, decoders=3) as (client, fleet):
        for worker in fleet.decoders[:2]:
            worker.inject(Fault(hang=True, health=True), times=None)
        assert await statuses(client, questions(30)) == {200}
        assert len(await ejected(client)) == 1


async def test_a_request_that_every_worker_refuses_backs_few_of_them_off():
    async with rig(decoders=10) as (client, fleet):
        for worker in fleet.decoders:
            worker.inject(Fault(status=429, only="poison"), times=None)
        assert (await client.post(chat(text="poison"))).status == 429
        assert [state for state, _ in (await states(client)).values()].count("up") >= 8


async def test_uploads_that_stop_halfway_keep_only_what_they_sent():
    async with rig() as (client, _):
        stalled = [await client.connect() for _ in range(8)]
        for _, writer in stalled:
            head = f"POST {CHAT} HTTP/1.1\r\nHost: x\r\nContent-Length: {2**27}\r\n\r\n"
            writer.write(head.encode() + b" " * 2**23)

        async def hold_what_they_sent():
            return (await client.load())["held_bytes"] == 8 * 2**23

        await until(hold_what_they_sent, 6)
        assert (await client.post(chat())).status == 200
        for _, writer in stalled:
            writer.close()


@pytest.mark.parametrize("parts", [(), (image(),)])
async def test_a_request_that_kills_engines_stops_at_two(parts):
    async with rig(decoders=4) as (client, fleet):
        for worker in fleet.decoders:
            worker.inject(Fault(kill=True, only="poison"), times=None)
        reply = await client.post(chat(*parts, text="poison"))
        assert (reply.status, reply.headers["X-Should-Retry"]) == (502, "false")
        assert sum(worker.dead for worker in fleet.decoders) == 2


async def test_a_worker_that_returns_is_eased_in():
    async with rig(QUICK_PROBES, {"decode": {"policy": "least_loaded"}}, decoders=2) as (c, fleet):
        old, new = fleet.decoders
        await new.stop()
        await until(lambda: ejected(c))
        for worker in fleet.decoders:
            worker.inject(Fault(hang=True), times=None)
        running = [c.start(body) for body in questions(40)]
        await until(lambda: old.active == 40)
        await new.start()

        async def is_back():
            return not await ejected(c)

        await until(is_back)
        running += [c.start(body) for body in questions(40)]
        await until(lambda: old.active + new.active == 80)
        assert 0 < new.active < 30
        for request in running:
            request.cancel()


async def test_the_probes_path_is_a_setting():
    async with rig({"probes": {"path": "/version?deep=1"}}) as (client, fleet):
        assert (await client.post(chat())).status == 200
        assert fleet.decoders[0].probes[0].path == "/version"


@pytest.fixture
def slow_names(monkeypatch):
    """Names that start with "slow" do not resolve until the test ends; others are loopback."""
    done, asked = threading.Event(), []

    def getaddrinfo(host, *args, real=socket.getaddrinfo, **options):
        if host.startswith("slow") or "all" in asked:
            asked.append(host)
            done.wait(60)
            raise socket.gaierror(socket.EAI_AGAIN, "slow")
        return real("127.0.0.1", *args, **options)

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    yield asked
    done.set()


async def test_slow_media_hosts_and_a_slow_resolver_hold_up_no_worker(slow_names):
    async with SimulatedFleet() as fleet:
        named = fleet_of(decode=fleet.decoders[0].url.replace("127.0.0.1", "worker.test"))
        async with proxy_for(named | QUICK_PROBES | {"timeouts": {"worker_keep_alive": 0}}) as c:
            slow = c.start(chat(*({"image_url": f"http://slow{n}.test/a"} for n in range(16))))
            await until(lambda: len(slow_names) == 16)
            assert await statuses(c, questions(5)) == {200}
            slow_names.append("all")
            await until(lambda: "worker.test" in slow_names)
            assert await statuses(c, questions(5)) == {200}
            assert await ejected(c) == []
            slow.cancel()


async def test_running_out_of_descriptors_counts_against_no_worker(monkeypatch, caplog):
    caplog.set_level("WARNING", "epd_proxy")

    async def no_descriptor(*_):
        raise OSError(errno.EMFILE, "Too many open files")

    async with rig(QUICK_PROBES | {"timeouts": {"worker_keep_alive": 0}}) as (client, _):
        monkeypatch.setattr(Transport, "_open", no_descriptor)
        for _ in range(5):
            assert (await client.post(chat())).status == 429
            await asyncio.sleep(0.05)
        assert await ejected(client) == []
        assert "ulimit -n" in caplog.text


async def test_uploads_that_announce_much_and_send_nothing_hold_nothing():
    async with rig() as (client, _):
        stalled = [await client.connect() for _ in range(40)]
        for _, writer in stalled:
            writer.write(
                f"POST {CHAT} HTTP/1.1\r\nHost: x\r\nContent-Length: {2**27}\r\n\r\n{{".encode()
            )

        async def hold_a_byte_each():
            load = await client.load()
            return (load["in_flight"], load["held_bytes"]) == (40, 40)

        await until(hold_a_byte_each, 10)
        assert (await client.post(chat())).status == 200
        for _, writer in stalled:
            writer.close()


async def test_a_burst_of_uploads_larger_than_the_budget_waits_its_turn():
    limits = {"max_body_bytes": 2**21, "max_held_bytes": 2**23}
    async with rig({"limits": limits}) as (client, fleet):
        fleet.decoders[0].inject(Fault(delay=0.1), times=None)
        assert await statuses(client, [chat(image(n, 560)) for n in range(16)]) == {200}


async def test_parsed_token_ids_count_towards_the_budget():
    body = json.dumps({"model": "m", "prompt": [1000] * 50_000}).encode()
    limits = {"max_body_bytes": 2**20, "max_held_bytes": 2**23}
    async with rig({"limits": limits}) as (client, fleet):
        fleet.decoders[0].inject(Fault(hang=True), times=None)
        running = [client.start(body, path="/v1/completions") for _ in range(8)]
        done, _ = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
        assert done.pop().result().status == 429
        assert 50_000 * 40 < (await client.load())["held_bytes"] <= 1.25 * 2**23
        for request in running:
            request.cancel()


async def test_a_key_stays_ours_if_a_reload_drops_keys_during_the_upload():
    raw, go_on = json.dumps(chat()).encode(), asyncio.Event()

    async def upload():
        yield raw[:9]
        await go_on.wait()
        yield raw[9:]

    async def is_uploading():
        return (await client.load())["in_flight"]

    async with rig({"auth": {"api_keys": ["k"]}}) as (client, fleet):
        running = client.start(upload(), headers={"Authorization": "Bearer k"})
        await until(is_uploading)
        await client.proxy.reload(configured(merged(client.settings, {"auth": {"api_keys": []}})))
        go_on.set()
        assert (await running).status == 200
        assert "Authorization" not in fleet.decoders[0].requests[0].headers


async def test_a_stream_that_outlives_the_drain_ends_with_an_error_event():
    async def decoder(request):
        await (await open_stream(request)).write(token("a"))
        await asyncio.Event().wait()

    async with scripted(decoder) as url:
        proxy = await Proxy(
            configured(fleet_of(decode=url) | {"timeouts": {"drain": 0}})
        ).__aenter__()
        async with client_of(proxy.url) as client:
            response = await client.session.post(client.url + CHAT, json=chat(stream=True))
            await proxy.__aexit__(None)
            assert b"shutting down" in await response.read()


async def test_a_hand_off_dropped_on_a_kept_connection_is_not_sent_again():
    async with rig(prefills=1) as (client, fleet):
        await client.post(chat())
        fleet.decoders[0].inject(Fault(drop=True))
        await assert_right(client, fleet, chat())
        handoffs = [json.dumps(r.body["kv_transfer_params"]) for r in calls(fleet.decoders)]
        assert len(set(handoffs)) == len(handoffs) == 3


@pytest.mark.parametrize("stage", STAGES)
async def test_comments_flow_in_every_stage(stage):
    async with rig({"timeouts": {"stream_heartbeat": 0.05}}, prefills=1) as (client, fleet):
        getattr(fleet, stage)[0].inject(Fault(hang=True))
        async with client.session.post(client.url + CHAT, json=chat(image(), stream=True)) as reply:
            assert await reply.content.readexactly(28) == b": keep-alive\n\n" * 2


async def test_a_request_stops_waiting_for_a_dead_encoders_embedding():
    settings = QUICK_PROBES | {"cache": {"peer_ttl": 100}}
    async with rig(settings, connector="pull", encoders=2) as (client, fleet):
        await client.post(chat(image()))
        (holder,) = (encoder for encoder in fleet.encoders if encoder.requests)
        fleet.decoders[0].inject(Fault(hang=True))  # As a consumer waits for a silent peer.
        running = asyncio.create_task(assert_right(client, fleet, chat(image())))
        await until(lambda: fleet.decoders[0].active)
        await holder.stop()
        await running
        assert len(calls(fleet.encoders)) == 2


async def test_one_deadline_covers_all_attempts():
    settings = {"timeouts": {"request": 1}, "retries": {"per_request": 1000}}
    async with rig(settings) as (client, fleet):
        fleet.decoders[0].inject(Fault(status=500, delay=0.2), times=None)
        reply = await client.post(chat())
        assert (reply.status, "timeouts.request" in reply.error["message"]) == (504, True)
