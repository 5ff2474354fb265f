"""The figures of all replicas, as they come and go."""

import asyncio

from epd_proxy.cluster import overview
from epd_proxy.cluster.hub import Hub
from epd_proxy.cluster.overview import Overview
from epd_proxy.telemetry.snapshots import Snapshot
from tests.support import until

COUNT = ("epd_requests_total", ("/v1/chat/completions", "200"))


async def test_counters_make_no_leap_when_a_replica_comes_returns_or_goes():
    hub = Hub()
    ours, theirs = (Overview(hub.attach(name)) for name in "ab")

    async def total_after(count):
        theirs.own_series = {COUNT: count}
        await theirs.tell()
        for _ in range(9):
            await asyncio.sleep(0)
        return ours.with_others(Snapshot()).series.get(COUNT, 0)

    assert [await total_after(count) for count in (1000, 1010)] == [0, 10]
    ours._others["b"] = ours._others["b"]._replace(heard_at=-overview._SILENT_SECONDS)
    assert [await total_after(count) for count in (5000, 5001)] == [10, 11]
    theirs.say_goodbye()
    await asyncio.sleep(0)
    assert (ours.others(), ours.with_others(Snapshot()).series[COUNT]) == ([], 11)


async def test_a_replica_that_does_not_answer_is_soon_left_out_but_stays_listed(monkeypatch):
    monkeypatch.setattr(overview, "_PROCESS_SECONDS", 0)
    hub = Hub()
    ours, theirs = (Overview(hub.attach(name)) for name in "ab")
    await theirs.tell()
    await until(ours.others)
    for _ in range(9):  # The replicas greet each other.
        await asyncio.sleep(0)
    del hub.members["b"]
    await ours.refresh_others(can_reach=True)
    assert not ours.others()
    assert [row["silent_seconds"] is None for row in ours.rows(Snapshot())] == [True, False]
