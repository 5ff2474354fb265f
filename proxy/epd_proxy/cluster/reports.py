"""Tells the other serving processes of this one's quotas and drains, and hears of theirs."""

import asyncio
import contextlib
import math
from collections import deque
from collections.abc import Callable
from time import monotonic, time
from typing import NamedTuple

from pydantic import BaseModel, ConfigDict

from epd_proxy.cluster.bus import Bus, Reach, Topic, is_member
from epd_proxy.tenants.directory import Directory
from epd_proxy.tenants.quotas import MINUTE, Use

_IDLE_SECONDS, _BUSY_SECONDS, _LEAST_SECONDS = 0.5, 0.1, 0.003
_QUICK_SECONDS, _SLOW_SECONDS, _LOST_SECONDS = 0.02, 0.1, 1
_RETURN_SECONDS = 4
_SILENT_SECONDS = 3  # A process whose report is older than this has ended, or is cut off.


class Report(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, defer_build=True)

    number: int  # Goes up with each report, so that clocks need not agree.
    at: float = 0  # Unix time. It is used only to date the first report seen from a process.
    is_last: bool = False
    quotas: dict[str, dict[str, Use]] = {}  # By tenant, and then by quota.
    draining: dict[str, int] = {}  # The requests that still depend on each draining worker.


REPORT = Topic[Report, None]("report", Reach.ECHOED, Report)
# A replica's `Control` reports for a process that has yet to start or has ended.
ANNOUNCED = Topic[tuple[str, Report], None]("announced", Reach.CLUSTER, tuple[str, Report])
# The `Control` also passes on the reports that it finds on the state server.
KEPT_REPORT = Topic[tuple[str, Report], None]("kept report", Reach.REPLICA, tuple[str, Report])
KEPT_REPORTS = Topic[None, dict[str, Report]](
    "kept reports", Reach.REPLICA, None, dict[str, Report]
)


class _Peer(NamedTuple):
    report: Report
    heard_at: float

    def is_living(self, now: float) -> bool:
        return now - self.heard_at < _SILENT_SECONDS and not self.report.is_last

    def use(self, tenant: str, quota: str, now: float) -> Use:
        """The peer's use of a quota, which outlives the peer until it expires."""
        use, age = self.report.quotas.get(tenant, {}).get(quota, Use()), now - self.heard_at
        amount = use.amount
        if not self.is_living(now):  # The use is assumed to expire evenly.
            left = (use.clears_in - age) / (use.clears_in - use.frees_in or 1e-9)
            amount *= max(min(left, 1), 0)
        return Use(amount, max(use.frees_in - age, 0), max(use.clears_in - age, 0))


class Reports:
    def __init__(
        self, bus: Bus, tenants: Directory, draining: Callable[[], dict[str, int]], least: int
    ) -> None:
        """`least` is the number of processes that exist, whether or not they have been heard."""
        self.is_in_touch = False
        self.on_newcomer: Callable[[], object] = lambda: None
        self._bus, self._tenants, self._draining, self._least = bus, tenants, draining, least
        self._number = 0
        self._peers: dict[str, _Peer] = {}
        self._in_touch_since = self._lost_at = -math.inf
        self._round_trips: deque[float] = deque([0], maxlen=8)
        self._has_news, self._is_echoed = asyncio.Event(), asyncio.Event()
        self._task: asyncio.Task[None] | None = None
        bus.on(REPORT, self._hear)
        for topic in (ANNOUNCED, KEPT_REPORT):
            bus.on(topic, lambda _, named: self._hear(*named))

    async def learn(self) -> None:
        """Loads the stored reports, before the first request."""
        bus = self._bus
        for kept in (await bus.ask(KEPT_REPORTS, None, [bus.replica], _LOST_SECONDS)).values():
            for name, report in kept.items():
                self._hear(name, report)

    async def start(self) -> None:
        self._tell_quotas(monotonic())
        await self._exchange(_SLOW_SECONDS)
        self._task = asyncio.create_task(self._keep_in_touch())

    def hurry(self) -> None:
        self._has_news.set()

    def living(self) -> list[str]:
        """The other members of the bus that have started, roughly the oldest first."""
        now, peers = monotonic(), self._peers
        names = (
            name
            for name, peer in peers.items()
            if peer.is_living(now) and peer.report.number and is_member(name)
        )
        return sorted(names, key=lambda name: -peers[name].report.number)

    @property
    def is_slow(self) -> bool:
        """Whether even the quickest recent round trip was slow. A busy event loop delays some."""
        return min(self._round_trips) > _QUICK_SECONDS

    def load_on(self, url: str) -> int | None:
        """The peers' requests that depend on the worker, or None until all know of its drain.

        A process that has fallen silent may only be cut off, so it counts until it is forgotten.
        """
        now, peers = monotonic(), [p for p in self._peers.values() if not p.report.is_last]
        loads = [peer.report.draining.get(url) if peer.is_living(now) else None for peer in peers]
        # After an outage, wait a while: a process that we have never heard may reconnect later.
        knows_all = self.is_in_touch and now - self._lost_at > _RETURN_SECONDS
        return sum(filter(None, loads)) if knows_all and None not in loads else None

    async def close(self) -> None:
        if self._task is not None:
            self._task.cancel()
            await asyncio.wait([self._task])
            self._bus.publish(REPORT, self._report(monotonic(), is_last=True))

    async def _keep_in_touch(self) -> None:
        while True:
            is_busy = self._draining() or any(tenant.quotas.limited for tenant in self._tenants)
            await asyncio.sleep(_LEAST_SECONDS)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_BUSY_SECONDS if is_busy else _IDLE_SECONDS):
                    await self._has_news.wait()
            self._has_news.clear()
            await self._exchange(_LOST_SECONDS if self.is_in_touch else _IDLE_SECONDS)
            if not self.is_in_touch:
                self._lost_at = monotonic()

    async def _exchange(self, seconds: float) -> None:
        """Sends a report and waits for its echo, by which time all earlier reports are here."""
        self._is_echoed.clear()
        self._bus.publish(REPORT, self._report(began_at := monotonic(), is_last=False))
        slow = asyncio.get_running_loop().call_later(_SLOW_SECONDS, self._cut_off)
        try:
            async with asyncio.timeout(seconds):
                await self._is_echoed.wait()
        except TimeoutError:
            self.is_in_touch = False
            self._cut_off()
            return
        finally:
            slow.cancel()
        self._round_trips.append((now := monotonic()) - began_at)
        if not self.is_in_touch and self._peers:
            self._in_touch_since = now
        self.is_in_touch = True
        for name, peer in list(self._peers.items()):
            if now - max(peer.heard_at, self._in_touch_since) > MINUTE:
                del self._peers[name]
        self._tell_quotas(now)

    def _report(self, now: float, *, is_last: bool) -> Report:
        self._number += 1
        quotas = {
            tenant.name: uses
            for tenant in self._tenants
            if (uses := {q.name: use for q in tenant.quotas.limited if (use := q.report(now))[0]})
        }
        return Report(
            number=self._number,
            at=time(),
            is_last=is_last,
            quotas=quotas,
            draining=self._draining(),
        )

    def _hear(self, name: str, report: Report) -> None:
        if name == self._bus.name:
            if report.number == self._number:
                self._is_echoed.set()
            return
        if (known := self._peers.get(name)) is None:
            age = min(max(time() - report.at, 0), MINUTE - _SILENT_SECONDS)
            self._peers[name] = _Peer(report, monotonic() - age)
        elif report.number > known.report.number:
            self._peers[name] = _Peer(report, monotonic())
        if report.number and not (known and known.report.number):
            self.hurry()
            self.on_newcomer()

    def _tell_quotas(self, now: float) -> None:
        peers = self._peers.values()
        processes = max(1 + sum(peer.is_living(now) for peer in peers), self._least)
        for tenant in self._tenants:
            for quota in tenant.quotas.limited:
                quota.hear([peer.use(tenant.name, quota.name, now) for peer in peers], processes)

    def _cut_off(self) -> None:
        for tenant in self._tenants:
            for quota in tenant.quotas.limited:
                quota.cut_off(monotonic())
