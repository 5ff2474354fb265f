"""The state server fails over, is a cluster, is full, or carries what it should not."""

import asyncio
import json
import os
import time
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
from redis.asyncio import Redis
from redis.crc import key_slot

from bench.harness.processes import free_ports
from epd_proxy.testing import SimulatedFleet
from tests.cluster.servers import (
    ADMIN,
    OPEN,
    in_touch,
    peers_of,
    register,
    replicas,
    until_metric,
)
from tests.support import chat, image, probed, proxy_for, until
from tests.tenants.teams import key, teams

CHANNEL, WORKER = "epd-proxy:bus:0", "http://127.0.0.1:1"
STORED = "epd-proxy:1:"


async def lists(client, url):
    listing = (await client.get("/instances", headers=ADMIN)).json["prefill_decode"]
    return url in listing["live"] + listing["evicted"]


async def assert_shared(first, second, url=WORKER):
    await in_touch([first, second])
    await register(first, url)
    await until(lambda: lists(second, url))


async def test_replicas_follow_a_failover(servers, tmp_path):
    old, new = await servers(), await servers()
    (address := tmp_path / "a").symlink_to(old.path)
    async with replicas(OPEN | {"state": {"url": f"unix://{address}"}}, 2) as clients:
        address.unlink()
        address.symlink_to(new.path)
        old("REPLICAOF", "127.0.0.1", free_ports(1)[0])
        await until(lambda: new("PUBSUB NUMSUB", CHANNEL)[0][1] == 2)
        await assert_shared(*clients)
        await until(lambda: new("HLEN", STORED + "workers") == 1)
        await until_metric(clients[0], "epd_state_up", 1)


@pytest.mark.parametrize("shards", [1, 3])
async def test_a_server_in_cluster_mode(servers, shards):
    ports, nodes = free_ports(2 * shards), []
    for number in range(shards):
        port, bus_port = ports[number], ports[shards + number]
        node = await servers("--cluster-enabled", "yes", "--cluster-port", str(bus_port), port=port)
        node("CLUSTER ADDSLOTS", *range(number, 2**14, shards))
        node("CLUSTER MEET", "127.0.0.1", ports[0], ports[shards])
        nodes.append(node)
    await until(lambda: all(n("CLUSTER INFO")["cluster_state"] == "ok" for n in nodes))
    async with replicas(OPEN | nodes[0].settings, 2) as clients:
        await assert_shared(*clients)
        owner = nodes[key_slot((STORED + "workers").encode()) % shards]
        await until(lambda: owner("HLEN", STORED + "workers") == 1)
        await until_metric(clients[0], "epd_state_up", 1)


async def test_a_full_server_is_reported_once_and_still_carries_changes(state, caplog):
    async with replicas(OPEN | state.settings, 2) as clients:
        caplog.clear()
        state("CONFIG SET", "maxmemory", 1)
        await assert_shared(*clients)
        await until_metric(clients[0], "epd_state_up", 0)
        await until(lambda: state("INFO", "errorstats")["errorstat_OOM"]["count"] > 8)
        assert caplog.text.count("state.url fails") == len(clients)
        state("CONFIG SET", "maxmemory", 0)
        await until(lambda: state("HLEN", STORED + "workers") == 1)
        await until_metric(clients[0], "epd_state_up", 1)


async def test_a_subscriber_that_the_server_drops_comes_back(state):
    async with replicas(OPEN | state.settings, 2) as clients:
        state("CLIENT KILL", "TYPE", "pubsub")
        await until(lambda: state("PUBSUB NUMSUB", CHANNEL)[0][1] == 2)
        await assert_shared(*clients)


async def test_deployments_in_other_databases_are_apart(state):
    other = {"state": {"url": state.settings["state"]["url"] + "?db=1"}}
    async with replicas(OPEN | state.settings, 2) as ours, proxy_for(OPEN | other) as theirs:
        await assert_shared(*ours)
        assert not await lists(theirs, WORKER)
        assert not peers_of(theirs).living()


async def test_what_cannot_be_read_is_counted_and_dropped(state):
    async with replicas(OPEN | state.settings, 2) as clients:
        for message in (b"", b"\1", b"\1" + os.urandom(200), b"\2later"):
            state("PUBLISH", CHANNEL, message)
        await until_metric(clients[0], "epd_bus_dropped_total", 1, cause="version")
        await until_metric(clients[0], "epd_bus_dropped_total", 3, cause="malformed")
        await assert_shared(*clients)


@asynccontextmanager
async def overheard(state):
    async with Redis(unix_socket_path=state.path) as client, client.pubsub() as subscription:
        await subscription.subscribe(CHANNEL)
        heard = bytearray()
        yield heard
        while message := await subscription.get_message(timeout=0.01):
            heard += message["data"] if message["type"] == "message" else b""


async def test_a_subscriber_without_the_key_reads_nothing(state):
    async with SimulatedFleet() as fleet, overheard(state) as heard:
        settings = fleet.config() | state.settings | teams(a={"requests_per_minute": 9})
        async with replicas(settings, 2) as (first, second):
            await asyncio.gather(probed(first.proxy), probed(second.proxy))
            await first.post(chat(image()), headers=key("a"))
            await until(lambda: second.proxy._server.runtime.encoders.cache.entries)
            ((uuid, *_),) = second.proxy._server.runtime.encoders.cache.entries
    assert len(heard) > 1000
    assert not [word for word in (uuid, "127.0.0.1", "per_minute") if word.encode() in heard]


async def test_what_a_release_stored_is_read_and_kept_in_its_format(state):
    released = Path(__file__).parents[1] / "released"
    for name, entry in json.loads((released / "state-1.json").read_text()).items():
        state(
            "HSET",
            STORED + "workers",
            name.replace("http://d1:8003", WORKER),
            entry.replace("http://d1:8003", WORKER),
        )
    report = json.loads((released / "state-1-report.json").read_text())
    state("HSET", STORED + "reports", "old", json.dumps(report | {"at": time.time()}))
    settings = OPEN | state.settings | {"tenants": teams(a={"requests_per_minute": 60})["tenants"]}
    async with proxy_for(settings) as client:
        assert client.proxy._control.membership.drained == {WORKER}
        assert await lists(client, WORKER)
        assert (await client.post(chat(), headers=key("a"))).status == 429
        await until(lambda: state("HLEN", STORED + "reports") == 2)
        for stored in state("HVALS", STORED + "reports"):
            assert json.loads(stored).keys() == report.keys()


@pytest.mark.parametrize("fault", ["no channels", "no publishing", "full, with no key"])
async def test_where_no_message_passes_what_is_stored_still_holds(state, caplog, fault):
    async with SimulatedFleet(encoders=0) as fleet:
        url = fleet.decoders[0].url
        async with proxy_for(OPEN | state.settings) as earlier:
            await register(earlier, url)
        state("DEL", STORED + "key")
        if fault == "full, with no key":
            state("CONFIG SET", "maxmemory", 1)
        else:
            state(
                "ACL SETUSER", "default", "resetchannels" if fault == "no channels" else "-publish"
            )
        async with proxy_for(OPEN | state.settings) as client:
            assert (await client.post(chat())).status == 200
            await until_metric(client, "epd_state_up", 0)
            query = {"url": url, "wait": 1}
            assert (
                await client.request("POST", "/drain", params=query, headers=ADMIN)
            ).status == 504
            assert (caplog.text.count("state.url fails"), "is back" in caplog.text) == (1, False)
