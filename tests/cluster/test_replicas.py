"""Replicas that share a real Valkey or Redis, and processes that share without one."""

import asyncio
import json
import os
import signal

import psutil
import pytest

from epd_proxy.testing import Fault, SimulatedFleet
from tests.cluster.servers import ADMIN, OPEN, register, replicas, until_live, until_metric
from tests.command.test_serve import CLOSE, logged, serving
from tests.support import chat, proxy_for, until
from tests.tenants.teams import key, teams


async def burst(clients, count, **headers):
    asked = [
        clients[n % len(clients)].post(chat(), headers=key("a") | headers) for n in range(count)
    ]
    return [reply.status for reply in await asyncio.gather(*asked)]


async def served_until_refused(clients, **headers):
    """Sends a burst until it is refused. A busy machine may refuse early, so it is sent again."""
    served = 0
    while more := (await burst(clients, 90, **headers)).count(200):
        served += more
    return served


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
            await until_metric(clients[0], "epd_state_up", 0)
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
            await until_metric(second, "epd_state_up", 0)
            await second.request("DELETE", "/instances", params={"url": one}, headers=ADMIN)
            await register(first, three)
            await state.start()  # The server has lost everything.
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


async def replace_a_child(process):
    psutil.Process(process.pid).children()[0].kill()
    await logged(process, "restarting")


async def test_a_drain_does_not_wait_for_a_process_that_was_killed(tmp_path):
    async with SimulatedFleet(encoders=0, decoders=2) as fleet:
        settings = fleet.config() | {"auth": OPEN["auth"], "processes": 2}
        (file := tmp_path / "epd.yaml").write_text(json.dumps(settings))
        async with serving("--config", file) as (process, client):
            await replace_a_child(process)
            query = {"url": fleet.decoders[0].url, "wait": 20}
            reply = await client.request("POST", "/drain", params=query, headers=ADMIN)
            assert (reply.status, reply.json["requests"]) == (200, 0)


RESOLVER = """
import pathlib, socket
real = socket.getaddrinfo
def look_up(host, *rest, **options):
    if host == "workers" and pathlib.Path(__file__).with_name("broken").exists():
        raise socket.gaierror(socket.EAI_AGAIN, "no answer")
    return real("127.0.0.1" if host == "workers" else host, *rest, **options)
socket.getaddrinfo = look_up
"""


async def test_a_new_process_gets_the_workers_from_the_others_while_dns_fails(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(RESOLVER)
    async with SimulatedFleet(encoders=0) as fleet:
        entry = fleet.decoders[0].url.replace("http://127.0.0.1", "dns+http://workers")
        flags = ("--decode-servers-urls", entry, "--processes", 2)
        async with serving(*flags, env=os.environ | {"PYTHONPATH": str(tmp_path)}) as (
            process,
            client,
        ):
            (tmp_path / "broken").touch()
            await replace_a_child(process)
            assert {(await client.post(chat(), headers=CLOSE)).status for _ in range(40)} == {200}
