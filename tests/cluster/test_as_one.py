"""Replicas schedule, reuse and report as one proxy would."""

import asyncio
from collections import Counter
from contextlib import AsyncExitStack
from dataclasses import replace

from epd_proxy.revisions import survey
from epd_proxy.testing import Fault, SimulatedFleet, Timing
from tests.cluster.servers import ADMIN, in_touch, replicas, until_metric
from tests.proxy.test_scheduling_faults import (
    BATCHED,
    ENDLESS,
    PATIENT,
    closed_loop,
    held,
    open_requests,
    read_again,
    replies_to,
    report_reasons,
    senders,
    words,
)
from tests.proxy.test_telemetry import scrape
from tests.revisions.test_changes import assert_plain, restart
from tests.support import assert_right, calls, chat, image, probed, proxy_for, until
from tests.tenants.teams import key, teams

GUARDED = {"auth": {"admin_key": "admin"}}


def runtime_of(client):
    return client.proxy._server.runtime


def engines_of(client):
    return [engine for worker in runtime_of(client).fleets.workers() for engine in worker.engines]


def scheduler_of(client):
    return next(iter(runtime_of(client).fleets)).scheduler


async def crowd(client, fleet):
    """Sends twelve documents to one worker, which is not where their hashes would all lead."""
    home, *others = fleet.decoders
    for method in ("POST", "DELETE"):
        for worker in others:
            await client.request(method, "/drain", params={"url": worker.url}, headers=ADMIN)
        for number in range(12) if method == "POST" else ():
            await client.post(chat(text=words(number, 1000)))
    return home


async def ask_again(client):
    for number in range(12):
        assert (await client.post(chat(text=words(number, 1000) + "Why?"))).status == 200


async def test_a_rolling_restart_of_the_proxies_costs_no_cache_hit(state):
    timing = Timing(prefill_token=2e-5)
    async with SimulatedFleet(encoders=0, decoders=4, timing=timing) as fleet:
        settings = fleet.config() | GUARDED | state.settings
        async with proxy_for(settings) as first:
            home = await crowd(first, fleet)
            await (second := AsyncExitStack()).enter_async_context(proxy_for(settings))
        async with second, proxy_for(settings) as third:
            await second.aclose()
            await until(lambda: len(scheduler_of(third).pools["decode"].engines) == 4)
            await ask_again(third)
        assert len(home.requests) == len(calls(fleet.decoders)) == 24


async def test_each_replica_counts_the_others_calls_until_they_end(state):
    async with SimulatedFleet(encoders=0, decoders=2) as fleet, open_requests() as tasks:
        for worker in fleet.decoders:
            worker.inject(Fault(hang=True), times=None)
        settings = fleet.config() | state.settings
        async with replicas(settings, 2) as clients:
            for number in range(6):
                tasks.append(clients[number % 2].start(chat(text=words(number, 50))))
                await until(
                    lambda: all(sum(e.open for e in engines_of(c)) == len(tasks) for c in clients)
                )
            assert [worker.active for worker in fleet.decoders] == [3, 3]
            assert (await clients[0].load())["worker_load"] == 3
            async with proxy_for(settings) as late:
                await until(lambda: [each.heard for each in engines_of(late)] == [3, 3])
                for task in tasks:
                    task.cancel()
                await until(
                    lambda: not any(e.open for c in (*clients, late) for e in engines_of(c))
                )


async def test_a_picture_is_encoded_once_for_all_replicas(state):
    async with SimulatedFleet() as fleet, replicas(fleet.config() | state.settings, 3) as clients:
        for client in clients:
            await probed(client.proxy)
        await assert_right(clients[0], fleet, chat(image()))
        await until(lambda: all(runtime_of(each).encoders.cache.entries for each in clients))
        for client in clients[1:]:
            await assert_right(client, fleet, chat(image(), text="And this?"))
        assert len(calls(fleet.encoders)) == 1


async def test_an_adapter_that_one_replica_loads_again_is_new_to_all(state):
    async with (
        SimulatedFleet() as fleet,
        replicas(fleet.config() | GUARDED | state.settings, 2) as (first, second),
    ):
        for weights in ("one", "two"):
            adapter, path = {"lora_name": "x", "lora_path": "/x"}, "/v1/load_lora_adapter"
            await restart([fleet.plain])
            await in_touch([first, second])
            for url in (fleet.plain.url + path, f"{path}?encoders=true"):
                assert (await first.post(adapter | {"weights": weights}, url, ADMIN)).status == 200
            await assert_plain(second, fleet, model="x")


async def test_a_change_with_no_sign_that_one_replica_finds_is_known_to_all(state):
    async with SimulatedFleet() as fleet, replicas(fleet.config() | state.settings, 2) as clients:
        for client in clients:
            await assert_plain(client, fleet)
        for worker in (*fleet.encoders, *fleet.decoders):
            worker.model.vision = "new"
        await restart([fleet.plain], vision="new")
        finder, other = (runtime_of(each).surveyor.surveys["sim"][None] for each in clients)
        for finding in finder.groups.findings.values():
            finding.at -= 2 * survey.RENEW_SECONDS
        await until(lambda: other.changes and other.whole and finder.whole)
        await assert_plain(clients[1], fleet)


async def test_a_high_priority_on_one_replica_goes_before_a_batch_on_the_others(state):
    timing = replace(BATCHED, consumer_slots=4)
    async with SimulatedFleet(encoders=0, timing=timing) as fleet:
        report_reasons(worker := fleet.decoders[0])
        settings = fleet.config() | teams(a={"priority": 1}) | PATIENT | state.settings
        async with replicas(settings, 3) as (*lows, high), open_requests() as tasks:
            for number in range(40):
                body = chat(text=words(number, 50), user=str(number), **ENDLESS)
                tasks.append(lows[number % 2].start(body, headers=key("a")))
            await until(lambda: worker.active > 4 and worker.active + sum(map(held, lows)) == 40)
            await read_again(worker, times=6)
            body = chat(stream=True, max_tokens=2, user="urgent")
            tasks += (urgent := [high.start(body, headers=key("b")) for _ in range(6)])
            await until(lambda: held(high) == 6)
            await until(
                lambda: all(
                    any(job.tenant.name == "b" for job in scheduler_of(each).queue.claims)
                    for each in lows
                )
            )
            ahead = senders(worker)
            for name in ahead[1:]:  # One stays, since an idle worker is not kept for a claim.
                tasks[int(name)].cancel()
            await until(lambda: senders(worker).count("urgent") >= 3)
            assert senders(worker)[len(ahead)] == "urgent"
            for task in tasks[:40]:
                task.cancel()
            assert {reply.status for reply in await replies_to(urgent)} == {200}


async def test_tenants_get_their_weights_though_each_reaches_another_replica(state):
    timing = Timing(batch_tokens=8192, decode_token=0.005, consumer_slots=4)
    async with SimulatedFleet(encoders=0, timing=timing) as fleet:
        report_reasons(worker := fleet.decoders[0])
        settings = fleet.config() | teams(a={"weight": 3}) | PATIENT | state.settings

        def sender(client, name):
            def send(number):
                body = chat(text=words((name, number), 50), user=name, max_tokens=20, stream=True)
                return client.post(body, headers=key(name))

            return send

        async with (
            replicas(settings, 2) as (first, second),
            closed_loop(30, sender(first, "a")),
            closed_loop(30, sender(second, "b")),
        ):
            await until(lambda: len(worker.requests) > 200, 90)
            served = Counter(senders(worker)[40:200])
        assert 0.75 * 0.85 < served["a"] / served.total() < 0.75 * 1.15


async def test_any_replica_shows_them_all_but_counts_only_its_own(state):
    async with SimulatedFleet(encoders=0) as fleet, open_requests() as tasks:
        settings = fleet.config() | GUARDED | state.settings
        async with replicas(settings, 2) as (first, second):
            async with proxy_for(settings) as third:
                await until_metric(first, "epd_replicas", 3)
                await third.post(chat(), headers={"X-Request-Id": "elsewhere"})
                fleet.decoders[0].inject(Fault(hang=True), times=None)
                tasks += [second.start(chat()), second.start(chat())]

                async def shown():
                    data = (await first.get("/status?data", headers=ADMIN)).json
                    found = (await first.get("/status?id=elsewhere", headers=ADMIN)).json
                    return data["in_flight"] == 2 and found["requests"] and (data, found)

                while not (seen := await shown()):
                    await asyncio.sleep(0.05)
                data, found = seen
                rows = {row["name"].rpartition(":")[2]: row for row in data["replicas"]}
                ports = [each.url.rpartition(":")[2] for each in (first, second, third)]
                assert [rows[port]["in_flight"] for port in ports] == [0, 2, 0]
                assert [rows[port]["is_this"] for port in ports] == [True, False, False]
                assert rows[ports[1]]["version"] == rows[ports[0]]["version"] != ""
                assert data["workers"][0]["requests"] == 2
                assert [each["replica"] for each in found["requests"]] == [rows[ports[2]]["name"]]
                assert (await scrape(first, headers=ADMIN))("epd_in_flight") == 0
            await until_metric(first, "epd_replicas", 2)
            for task in tasks:
                task.cancel()
