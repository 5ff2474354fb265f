"""What a process makes of the reports of others, when they end or fall silent."""

import time

import pytest

from epd_proxy.cluster.hub import Hub
from epd_proxy.cluster.reports import KEPT_REPORTS, Report, Reports
from epd_proxy.cluster.sharing import Sharing
from epd_proxy.tenants.directory import Directory
from tests.support import configured, fleet_of, until
from tests.tenants.teams import teams

URL = "http://d:1"


async def having_heard(age, **fields):
    config = configured(fleet_of(decode=URL) | teams(a={"requests_per_minute": 300}))
    report, hub = Report(number=1, at=time.time() - age, **fields), Hub()
    hub.attach(hub.replica).on(KEPT_REPORTS, lambda *_: {"other": report})
    peers = Reports(hub.attach(hub.new_name()), tenants := Directory(config), dict, 1)
    await peers.learn()
    await peers.start()
    await until(lambda: peers.is_in_touch)
    await peers.close()
    return peers, next(iter(tenants)).quotas.requests


@pytest.mark.parametrize(
    ("age", "is_last", "counted"),
    [(0, False, 240), (15, True, 180), (45, False, 60), (900, True, 12)],
)
async def test_the_use_of_a_process_that_has_ended_expires_evenly(age, is_last, counted):
    uses = {"a": {"requests_per_minute": (240, 0, 60)}}
    _, quota = await having_heard(age, is_last=is_last, quotas=uses)
    assert quota.used(time.monotonic()) == pytest.approx(counted, abs=12)


@pytest.mark.parametrize(
    ("age", "fields", "load"),
    [
        (0, {"draining": {URL: 2}}, 2),
        (0, {}, None),
        (10, {"draining": {URL: 0}}, None),
        (10, {"is_last": True}, 0),
    ],
)
async def test_a_worker_is_empty_only_when_every_process_says_so(age, fields, load):
    peers, _ = await having_heard(age, **fields)
    assert peers.load_on(URL) == load


async def test_a_process_that_is_starting_counts_and_one_long_gone_does_not(monkeypatch):
    hub, tenants = Hub(), Directory(configured(fleet_of(decode=URL)))
    sharing = Sharing(hub.attach(hub.replica), print)
    sharing.process_began("slow.1")
    for minute, load in ((60, None), (0, 0)):
        monkeypatch.setattr("epd_proxy.cluster.sharing.MINUTE", minute)
        peers = Reports(hub.attach(hub.new_name()), tenants, dict, 1)
        await peers.learn()
        await peers.start()
        await until(lambda peers=peers: peers.is_in_touch)
        assert peers.load_on(URL) == load
        await peers.close()
