"""Reloads, registration, DNS and several fleets."""

import socket

import pytest
from yarl import URL

from epd_proxy.fleet import resolver
from epd_proxy.testing import Fault, SimulatedFleet
from tests.support import (
    assert_right,
    calls,
    chat,
    configured,
    fleet_of,
    image,
    merged,
    proxy_for,
    rig,
    until,
)

ADMIN = {"X-API-Key": "admin"}
DYNAMIC = {"auth": {"admin_key": "admin"}, "fleets": {"f": {"dynamic_registration": True}}}


async def register(client, role, url, **fields):
    return await client.post({"role": role, "url": url, **fields}, "/instances", ADMIN)


async def live(client, role):
    return (await client.get("/instances")).json[role]["live"]


async def until_live(client, role, urls):
    async def holds():
        return await live(client, role) == urls

    await until(holds)


async def test_a_reload_swaps_workers_and_keys_and_drops_nothing():
    async with SimulatedFleet(decoders=2) as fleet:
        old, new = fleet.decoders
        async with proxy_for(fleet_of(decode=old.url)) as client:
            old.inject(Fault(delay=0.3))
            running = client.start(chat())
            await until(lambda: len(old.requests))
            await client.proxy.reload(
                configured(fleet_of(decode=new.url) | {"auth": {"api_keys": "k"}})
            )
            assert (await client.post(chat())).status == 401
            assert (await client.post(chat(), headers={"x-api-key": "k"})).status == 200
            assert (await running).status == 200
            assert (len(old.requests), len(new.requests)) == (1, 1)


async def test_registration_as_with_the_example_proxy():
    async with SimulatedFleet(prefills=1) as fleet, proxy_for(DYNAMIC) as client:
        (encoder,), (prefiller,), (decoder,) = fleet.encoders, fleet.prefills, fleet.decoders
        assert (await client.get("/health")).json["instances"]["encode"] == {
            "live": [],
            "evicted": [],
        }
        assert (await register(client, "decode", decoder.url + "/")).json == {"registered": True}
        assert (await register(client, "decode", decoder.url)).json == {"registered": False}
        assert "prefill" in (await client.post(chat())).error["message"]
        await register(client, "prefill", prefiller.url)
        assert "encode" in (await client.post(chat(image()))).error["message"]
        await register(client, "encode", encoder.url)
        await client.proxy.reload(configured(DYNAMIC))
        await assert_right(client, fleet, chat(image()))

        decoder.inject(Fault(delay=0.3))
        running = client.start(chat())
        await until(lambda: len(decoder.requests) == 2)
        for expected in (True, False):
            reply = await client.request("DELETE", f"/instances?url={decoder.url}", headers=ADMIN)
            assert reply.json["removed"] is expected
        assert ((await running).status, (await client.post(chat())).status) == (200, 503)


@pytest.mark.parametrize(
    ("fields", "status"),
    [
        ({"role": "boss"}, 422),
        ({"url": "nonsense"}, 422),
        ({"role": "prefill_decode", "dp_size": 2, "ec_zmq_addrs": ["tcp://127.0.0.1:1"]}, 422),
        ({"ec_zmq_addrs": ["tcp://127.0.0.1:1"]}, 400),
        ({"fleet": "other"}, 400),
        ({"url": "http://127.0.0.1:1"}, 409),
        ({"role": "decode"}, 409),
    ],
)
async def test_registrations_that_are_refused(fields, status):
    async with proxy_for(DYNAMIC | {"probes": {"interval": 0}}) as client:
        await register(client, "prefill_decode", "http://127.0.0.1:1")
        body = {"role": "encode", "url": "http://127.0.0.1:2", **fields}
        assert (await client.post(body, "/instances")).status == 403
        reply = await client.post(body, "/instances", ADMIN)
        assert (reply.status, reply.json["detail"]) == (status, reply.error["message"])


async def test_a_registered_worker_that_stays_dead_is_forgotten():
    settings = DYNAMIC | {"probes": {"interval": 0.05, "evicted_ttl": 0.1}}

    async def is_forgotten():
        return (await client.get("/instances")).json["encode"] == {"live": [], "evicted": []}

    async with SimulatedFleet() as fleet, proxy_for(settings) as client:
        await register(client, "encode", fleet.encoders[0].url)
        await fleet.encoders[0].stop()
        await until(is_forgotten)


async def test_profiling_reaches_every_worker():
    async with rig({"auth": {"admin_key": "admin"}}, encoders=2, decoders=2) as (client, fleet):
        assert (await client.post({}, "/start_profile")).status == 403
        for path in ("/start_profile", "/stop_profile"):
            reply = await client.post(b"", path, ADMIN)
            assert reply.json == {"encode": [{}, {}], "prefill": None, "decode": [{}, {}]}
            assert [w.requests[-1].path for w in fleet.encoders + fleet.decoders] == [path] * 4


async def test_a_dns_entry_follows_its_name(monkeypatch):
    answers, asked = [["127.0.0.1"]], []

    async def resolve(host):
        asked.append(host)
        if answers[0] is None:
            raise socket.gaierror
        return answers[0]

    monkeypatch.setattr(resolver, "resolve", resolve)
    async with SimulatedFleet() as fleet:
        url = fleet.decoders[0].url
        settings = fleet_of(decode=f"dns+http://workers:{URL(url).port}")
        async with proxy_for(settings | {"probes": {"interval": 0.05}}) as client:
            await assert_right(client, fleet, chat())
            answers[0] = None
            asked.clear()
            await until(lambda: len(asked) > 2)
            assert await live(client, "prefill_decode") == [url]
            answers[0] = []
            await until_live(client, "prefill_decode", [])
            answers[0] = ["127.0.0.1"]
            await until_live(client, "prefill_decode", [url])


async def test_a_dns_entry_through_the_systems_resolver():
    async with SimulatedFleet() as fleet:
        entry = fleet.decoders[0].url.replace("http://127.0.0.1", "dns+http://localhost")
        async with proxy_for(fleet_of(decode=entry)) as client:
            await assert_right(client, fleet, chat())


async def test_fleets_are_chosen_by_model():
    async with SimulatedFleet(model="a") as a, SimulatedFleet(model="b") as b:
        fleets = {
            name: merged(workers.config()["fleets"]["sim"], {"models": [name]})
            for name, workers in (("a", a), ("b", b))
        }
        async with proxy_for({"fleets": fleets}) as client:
            await assert_right(client, b, chat(image(), model="b"))
            assert not calls(a.encoders + a.decoders)
            assert (await client.post(chat(model="c"))).status == 404
            assert (await client.post(chat(model=None))).error["param"] == "model"
            assert [m["id"] for m in (await client.get("/v1/models")).json["data"]] == ["a", "b"]
            await a.decoders[0].stop()
            assert [m["id"] for m in (await client.get("/v1/models")).json["data"]] == ["b"]
