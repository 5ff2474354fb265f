"""The page's JSON."""

import re
from pathlib import Path

from epd_proxy.telemetry.status.requests import Query, RecentRequests
from epd_proxy.telemetry.trace import Trace
from epd_proxy.testing import Fault, Timing
from tests.proxy.test_telemetry import scrape
from tests.support import CHAT, chat, image, rig, until
from tests.tenants.teams import READER, key, teams


async def data(client):
    return (await client.get("/status?data", headers=READER)).json


def ended(name, status=200, took=0.1):
    trace = Trace(CHAT, name)
    trace.status, trace.took = status, took
    return trace


def test_the_failed_and_the_slow_outlast_floods_of_others():
    recent = RecentRequests()
    recent.add([ended("crashed", 502), ended("slow", took=9)], 0)
    for status in (200, 429):
        recent.add([ended(f"other{n}", status) for n in range(2000)], 600)

    def found(name):
        return [trace.request_id for trace in recent.find(Query(search=name))]

    assert (found("crashed"), found("slow")) == (["crashed"], ["slow"])
    recent.add([], 4000)
    assert (found("crashed"), found("slow")) == (["crashed"], [])


async def test_a_workers_own_queue_and_cache_are_shown_apart_from_its_work():
    timing = Timing(
        batch_tokens=2048, consumer_slots=2, decode_token=0.01, prefix_cache_tokens=40_000
    )
    async with rig(timing=timing) as (client, fleet):
        direct = {"path": fleet.decoders[0].url + CHAT}
        tasks = [
            client.start(chat(max_tokens=9000), **options) for options in [{}] * 2 + [direct] * 3
        ]

        async def shows_all():
            worker = (await data(client))["workers"][-1]
            return (worker["working"], worker["waiting"], (worker["kv_use"] or 0) > 0) == (
                2,
                3,
                True,
            )

        await until(shows_all)
        total = await scrape(client)
        assert total("epd_worker_requests", stage="decode", state="waiting") == 3
        assert total("epd_pool_workers_wanted", stage="decode") == 1
        for task in tasks:
            task.cancel()


async def test_a_worker_that_fails_every_call_says_so_and_its_media_is_not_encoded():
    async with rig() as (client, fleet):
        for _ in range(12):
            fleet.encoders[0].inject(Fault(status=500))
        for n in range(3):
            assert (await client.post(chat(image(n)))).status == 502
        report = await data(client)
        assert (report["level"], (await scrape(client))("epd_media_items_total")) == ("failing", 0)
        encoder = report["workers"][0]
        assert (encoder["failing"], "status 500" in encoder["failures"][0]["error"]) == (True, True)
        latest = (await client.get("/status?requests=recent")).json["requests"][0]
        assert [item["outcome"] for item in latest["items"]] == ["unfinished"]


async def test_the_manual_names_every_field_and_a_wrong_query_is_refused():
    text = (Path(__file__).parents[2] / "docs/monitoring.md").read_text()
    async with rig(teams()) as (client, _):
        await client.post(chat(), headers=key("a"))
        report = await data(client)
        (fleet,) = report["fleets"]
        parts = (report, fleet, fleet["pools"][0], report["workers"][0], report["tenants"][0])
        assert {name for part in parts for name in part} <= set(re.findall(r"`(\w+)`", text))
        assert (await client.get("/status?requests=all", headers=READER)).status == 400


def test_one_tenants_flood_leaves_anothers_slow_and_failed_requests():
    recent, own = RecentRequests(), [ended("crashed", 502), ended("slow", took=2)]
    flood = [ended(f"other{n}", (200, 502)[n % 2], took=9) for n in range(2000)]
    for tenant, traces in (("a", own), ("b", flood)):
        for trace in traces:
            trace.tenant = tenant
        recent.add(traces, 0)
    found = [next(recent.find(Query(kind, tenant="a"))).request_id for kind in ("failed", "slow")]
    assert found == ["crashed", "slow"]
