"""Replicas that share a real Valkey or Redis, and processes that share without one."""

import asyncio
import json
import signal
from contextlib import AsyncExitStack, asynccontextmanager

import pytest
from redis import Redis

from epd_proxy.testing import Fault, SimulatedFleet
from tests.command.test_serve import CLOSE, serving
from tests.proxy.test_telemetry import scrape
from tests.support import chat, proxy_for, until
from tests.tenants.teams import key, teams

ADMIN = {"X-API-Key": "admin"}
OPEN = {"auth": {"admin_key": "admin"}, "fleets": {"f": {"dynamic_registration": True}}}


@asynccontextmanager
async def replicas(settings, count):
    async with AsyncExitStack() as stack:
        clients = [await stack.enter_async_context(proxy_for(settings)) for _ in range(count)]
        peers = [client.proxy._server._member.reports for client in clients]
        await until(lambda: all(len(each.living()) >= count - 1 for each in peers))
        yield clients


async def burst(clients, count, **headers):
    asked = [
        clients[n % len(clients)].post(chat(), headers=key("a") | headers) for n in range(count)
    ]
    return [reply.status for reply in await asyncio.gather(*asked)]


async def served_until_refused(clients, **headers):
    """On a busy machine a burst may be refused early, and is then sent again as a client would."""
    served = 0
    while more := (await burst(clients, 90, **headers)).count(200):
        served += more
    return served


async def register(client, url):
    reply = await client.post({"role": "prefill_decode", "url": url}, "/instances", ADMIN)
    assert reply.status == 200


async def until_live(client, *urls):
    async def lists_them():
        listing = (await client.get("/instances", headers=ADMIN)).json["prefill_decode"]
        return sorted(listing["live"]) == sorted(urls)

    await until(lists_them)


async def until_state_is(client, value):
    async def shows_it():
        return (await scrape(client, headers=ADMIN))("epd_state_up") == value

    await until(shows_it)


async def test_a_quota_is_shared_and_outlives_the_replicas(state):
    async with SimulatedFleet() as fleet:
        settings = fleet.config() | teams(a={"requests_per_minute": 60}) | state.settings
        async with replicas(settings, 3) as clients:
            assert 60 <= await served_until_refused(clients) <= 60 + len(clients)
        async with proxy_for(settings) as restarted:
            assert await burst([restarted], 1) == [429]


async def test_the_processes_of_one_proxy_share_a_quota_with_nothing_installed(tmp_path):
    async with SimulatedFleet() as fleet:
        settings = fleet.config() | teams(a={"requests_per_minute": 40}) | {"processes": 2}
        (file := tmp_path / "epd.yaml").write_text(json.dumps(settings))
        async with serving("--config", file) as (_, client):
            assert 40 <= await served_until_refused([client], **CLOSE) <= 40 + 2


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
async def test_no_request_is_lost_with_the_state_server(state, caplog, number):
    async with SimulatedFleet() as fleet:
        quotas = {"requests_per_minute": 2000, "max_in_flight": 200}
        settings = fleet.config() | teams(a=quotas) | state.settings | {"auth": OPEN["auth"]}
        async with replicas(settings, 2) as clients:
            statuses = await burst(clients, 30)
            state.process.send_signal(number)
            statuses += await burst(clients, 90)
            await until_state_is(clients[0], 0)
            assert set(statuses + await burst(clients, 30)) == {200}
            assert "state.url fails" in caplog.text
            state.kill()


async def test_registrations_reach_every_replica_and_outlive_any_restart(state):
    async with SimulatedFleet(encoders=0, decoders=3) as fleet:
        one, two, three = (worker.url for worker in fleet.decoders)
        async with replicas(OPEN | state.settings, 2) as (first, second):
            await register(first, one)
            await register(second, two)
            await until_live(first, one, two)
            await until_live(second, one, two)
            state.kill()
            await until_state_is(second, 0)
            await second.request("DELETE", "/instances", params={"url": one}, headers=ADMIN)
            await register(first, three)
            await state.start()  # It has lost everything.
            await until_live(first, two, three)
            await until_live(second, two, three)
        async with proxy_for(OPEN | state.settings) as restarted:
            assert (await restarted.post(chat())).status == 200
            await until_live(restarted, two, three)


async def test_a_drain_waits_for_every_replicas_requests(state):
    async with SimulatedFleet(encoders=0, decoders=2) as fleet:
        settings = fleet.config() | {"auth": OPEN["auth"]} | state.settings
        async with replicas(settings, 2) as (first, second):
            for worker in fleet.decoders:
                worker.inject(Fault(hang=True))
            running = second.start(chat())
            await until(lambda: any(worker.active for worker in fleet.decoders))
            (busy,) = (worker for worker in fleet.decoders if worker.active)

            async def drain(seconds):
                query = {"url": busy.url, "wait": seconds}
                return (await first.request("POST", "/drain", params=query, headers=ADMIN)).json

            async def is_counted():
                return (await drain(0))["requests"] == 1

            await until(is_counted)
            running.cancel()
            assert (await drain(20))["empty"]


async def test_a_full_server_is_reported_once(state, caplog):
    server = Redis(unix_socket_path=state.path)
    async with replicas(OPEN | state.settings, 1) as (client,):
        server.config_set("maxmemory", 1)
        await register(client, "http://127.0.0.1:1")
        await until(lambda: server.info("errorstats").get("errorstat_OOM", {}).get("count", 0) > 4)
        assert caplog.text.count("state.url fails") == 1
        server.close()
