"""Gathers telemetry: this replica's processes for the metrics, and all replicas for the status."""

import asyncio
import importlib.metadata
import math
import socket
from dataclasses import replace
from time import monotonic
from typing import Any, NamedTuple

from msgspec import Struct

from epd_proxy.cluster.bus import Bus, Reach, Topic
from epd_proxy.telemetry.metrics import Series
from epd_proxy.telemetry.snapshots import Snapshot, counted_only, merge, risen, within
from epd_proxy.telemetry.status.reporter import SAMPLE_SECONDS
from epd_proxy.telemetry.status.requests import Query, Summary

_PROCESS_SECONDS, _REPLICA_SECONDS = 2, 0.5
_FRESH_SECONDS = 0.25  # Several pages that are open at once share one answer.
_SILENT_SECONDS, _FORGOTTEN_SECONDS = 1.5 * SAMPLE_SECONDS, 60
_MOST_REPLICAS = 1000


class Replica(Struct):
    name: str
    version: str
    processes: int
    snapshot: Snapshot
    reload_failure: tuple[float, str] | None
    has_stopped: bool = False

    def __post_init__(self) -> None:
        self.snapshot = self.snapshot.plausible()


class _Other(NamedTuple):
    replica: Replica
    heard_at: float
    silent_at: float


# The body of a SNAPSHOT question says whether somebody is watching.
SNAPSHOT = Topic[bool, Snapshot]("snapshot", Reach.REPLICA, bool, Snapshot)
OWN_REQUESTS = Topic[Query, list[Summary]]("own requests", Reach.REPLICA, Query, list[Summary])
_REQUESTS = Topic[Query, list[Summary]]("replica's requests", Reach.CLUSTER, Query, list[Summary])
_REPLICA = Topic[Replica, None]("replica", Reach.CLUSTER, Replica)
_REFRESH = Topic[None, None]("refresh", Reach.CLUSTER, None)


class Overview:
    """One replica's view of its own processes and of the other replicas."""

    def __init__(self, bus: Bus) -> None:
        self.name = socket.gethostname()
        self.reload_failure: tuple[float, str] | None = None  # Cleared when a reload works.
        self.own_series: Series = {}  # The metrics that belong to the replica and to no process.
        self.processes: dict[str, Snapshot] = {}  # The latest snapshot from each process.
        self._version = importlib.metadata.version("epd-proxy")
        self._bus = bus
        # What ended processes had counted is kept, so that no counter falls.
        self._departed: Series = {}
        self._others: dict[str, _Other] = {}
        self._risen: Series = {}  # What other replicas have counted since we first heard them.
        self._told_at = 0.0
        self._greeting: asyncio.Future[None] | None = None
        bus.on(_REPLICA, self._hear)
        bus.on(_REFRESH, self._refresh)
        bus.on(_REQUESTS, lambda _, query: self._own_requests(query))

    def process_ended(self, name: str) -> None:
        last = self.processes.pop(name)
        self._departed = counted_only(merge([Snapshot(self._departed), last]).series)

    async def own(self, *, is_watched: bool) -> Snapshot:
        """This replica's snapshot. A process that is too busy to answer keeps its last one."""
        answers = await self._bus.ask(SNAPSHOT, is_watched, [*self.processes], _PROCESS_SECONDS)
        self.processes |= {name: each for name, each in answers.items() if name in self.processes}
        return self._own()

    async def tell(self, *, is_watched: bool = False) -> None:
        self._told_at = monotonic()
        self._bus.publish(_REPLICA, self._replica(await self.own(is_watched=is_watched)))

    def say_goodbye(self) -> None:
        if self._greeting is not None:
            self._greeting.cancel()
        self._greeting = asyncio.Future()  # A future that is never done stops all greetings.
        last = self._replica(self._own())
        last.has_stopped = True
        self._bus.publish(_REPLICA, last)

    async def refresh_others(self, *, can_reach: bool) -> None:
        asked = self.others()
        answers = await self._bus.ask(_REFRESH, None, asked, _REPLICA_SECONDS) if can_reach else {}
        for name in (self._others.keys() & asked) - answers.keys():
            other = self._others[name]
            self._others[name] = other._replace(silent_at=other.heard_at + _PROCESS_SECONDS)

    def others(self) -> list[str]:
        """The replicas that have been heard lately."""
        now = monotonic()
        return [name for name, each in self._others.items() if now < each.silent_at]

    def with_others(self, own: Snapshot) -> Snapshot:
        """Adds the other replicas. Only their counters' rises count, so joining causes no jump."""
        if not self._others and not self._risen:
            return own
        snapshots = (self._others[name].replica.snapshot for name in self.others())
        gauges = [replace(each, series=_gauges(each.series)) for each in snapshots]
        whole = merge([own, *gauges])
        self._risen = within(self._risen, whole.series)
        return merge([whole, Snapshot(self._risen)])

    def rows(self, own: Snapshot) -> list[dict[str, Any]]:
        self._forget(now := monotonic())
        this = _Other(self._replica(own), now, math.inf)
        others = sorted(self._others.values(), key=lambda each: each.replica.name)
        return [
            {
                "name": replica.name,
                "version": replica.version,
                "is_this": number == 0,
                "processes": replica.processes,
                "in_flight": int(replica.snapshot.series.get(("epd_in_flight", ()), 0)),
                "held": sum(each.requests for each in replica.snapshot.held.values()),
                "silent_seconds": round(now - at) if now >= silent_at else None,
                "reload_failure": replica.reload_failure and replica.reload_failure[1],
            }
            for number, (replica, at, silent_at) in enumerate([this, *others])
        ]

    async def requests(self, query: Query, *, of_all: bool) -> list[Summary]:
        found = await self._own_requests(query)
        asked = self.others() if of_all else []
        others = await self._bus.ask(_REQUESTS, query, asked, _REPLICA_SECONDS)
        return query.best([*found, *(each for theirs in others.values() for each in theirs)])

    async def _own_requests(self, query: Query) -> list[Summary]:
        answers = await self._bus.ask(OWN_REQUESTS, query, [*self.processes], _PROCESS_SECONDS)
        found = query.best(each for summaries in answers.values() for each in summaries)
        return [each | {"replica": self.name} for each in found]

    def _own(self) -> Snapshot:
        living = merge([*self.processes.values()])
        if living.series:
            self._departed = within(self._departed, living.series)
        return merge([Snapshot(self._departed), Snapshot(self.own_series), living])

    def _replica(self, own: Snapshot) -> Replica:
        return Replica(self.name, self._version, len(self.processes), own, self.reload_failure)

    async def _refresh(self, _: str, __: None) -> None:
        if monotonic() - self._told_at > _FRESH_SECONDS:
            await self.tell(is_watched=True)

    def _hear(self, sender: str, replica: Replica) -> None:
        before, now = self._others.pop(sender, None), monotonic()
        is_known = before is not None and now - before.heard_at < _SILENT_SECONDS
        if before is not None and is_known:  # What a replica counted while silent is left out.
            rise = risen(replica.snapshot.series, before.replica.snapshot.series)
            self._risen = merge([Snapshot(self._risen), Snapshot(rise)]).series
        self._forget(now)
        if not replica.has_stopped and len(self._others) < _MOST_REPLICAS:
            self._others[sender] = _Other(replica, now, now + _SILENT_SECONDS)
            if not is_known and (self._greeting is None or self._greeting.done()):
                self._greeting = asyncio.create_task(self.tell())  # The newcomer may not know us.

    def _forget(self, now: float) -> None:
        self._others = {
            n: e for n, e in self._others.items() if now - e.heard_at < _FORGOTTEN_SECONDS
        }


def _gauges(series: Series) -> Series:
    counted = counted_only(series)
    return {key: value for key, value in series.items() if key not in counted}
