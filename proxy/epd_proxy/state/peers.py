"""Tells the other serving processes what this one is using, and hears the same from them."""

import asyncio
import contextlib
import os
from collections import deque
from collections.abc import Awaitable, Callable, Collection
from time import monotonic, time
from typing import NamedTuple

from pydantic import BaseModel, ConfigDict, ValidationError

from epd_proxy.errors import StateError
from epd_proxy.tenants.directory import Directory
from epd_proxy.tenants.quotas import MINUTE, Use

# It posts a report under a name, drops the names that follow, and returns all that are left.
Swap = Callable[[str, bytes, Collection[str]], Awaitable[dict[str, bytes]]]

_IDLE_SECONDS, _BUSY_SECONDS, _LEAST_SECONDS = 1, 0.1, 0.003
_QUICK_SECONDS, _SLOW_SECONDS = 0.02, 0.1
_SILENT_SECONDS = 3  # A process whose report is older than this has ended, or is cut off.


class Report(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, defer_build=True)

    number: int  # It goes up with each report, so that clocks need not agree.
    at: float = 0  # In seconds since 1970. It dates only the first report that we see of a process.
    is_last: bool = False
    quotas: dict[str, dict[str, Use]] = {}  # By tenant, and then by quota.
    draining: dict[str, int] = {}  # What still depends on each worker that is draining.


class _Peer(NamedTuple):
    raw: bytes
    report: Report
    heard_at: float

    def is_living(self, now: float) -> bool:
        return now - self.heard_at < _SILENT_SECONDS and not self.report.is_last

    def use(self, tenant: str, quota: str, now: float) -> Use:
        """What a process had spent still counts after it has ended, until that expires."""
        use, age = self.report.quotas.get(tenant, {}).get(quota, Use()), now - self.heard_at
        amount = use.amount
        if not self.is_living(now):  # It is taken to expire evenly.
            left = (use.clears_in - age) / (use.clears_in - use.frees_in or 1e-9)
            amount *= max(min(left, 1), 0)
        return Use(amount, max(use.frees_in - age, 0), max(use.clears_in - age, 0))


class Peers:
    def __init__(
        self, swap: Swap, tenants: Directory, draining: Callable[[], dict[str, int]], least: int
    ) -> None:
        """`least` is the number of processes that exist, whether or not they have been heard."""
        self.is_in_touch = False
        self._swap = swap
        self._tenants = tenants
        self._draining = draining
        self._least = least
        self._name, self._number = os.urandom(8).hex(), 0
        self._peers: dict[str, _Peer] = {}
        self._unwanted: list[str] = []
        self._in_touch_since = 0.0
        self._round_trips: deque[float] = deque([0], maxlen=8)
        self._has_news = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    async def start(self) -> None:
        self._tell_quotas(monotonic())
        await self._exchange()
        self._task = asyncio.create_task(self._keep_in_touch())

    def hurry(self) -> None:
        self._has_news.set()

    @property
    def is_slow(self) -> bool:
        """It goes by the quickest exchange of late, since a busy event loop delays some."""
        return min(self._round_trips) > _QUICK_SECONDS

    def load_on(self, url: str) -> int | None:
        """The others' requests that depend on that worker; None until all know of its drain.

        A process that has fallen silent may only be cut off, so it counts until it is forgotten.
        """
        now, peers = monotonic(), [p for p in self._peers.values() if not p.report.is_last]
        loads = [peer.report.draining.get(url) if peer.is_living(now) else None for peer in peers]
        return sum(filter(None, loads)) if self.is_in_touch and None not in loads else None

    async def close(self) -> None:
        if self._task is not None:
            self._task.cancel()
            await asyncio.wait([self._task])
            await self._exchange(is_last=True)

    async def _keep_in_touch(self) -> None:
        while True:
            is_busy = self._draining() or any(tenant.quotas.limited for tenant in self._tenants)
            await asyncio.sleep(_LEAST_SECONDS if self.is_in_touch else _BUSY_SECONDS)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_BUSY_SECONDS if is_busy else _IDLE_SECONDS):
                    await self._has_news.wait()
            self._has_news.clear()
            await self._exchange()

    async def _exchange(self, *, is_last: bool = False) -> None:
        report = self._report(began_at := monotonic(), is_last)
        slow = asyncio.get_running_loop().call_later(_SLOW_SECONDS, self._cut_off)
        try:
            reports = await self._swap(self._name, report, self._unwanted)
        except StateError:
            self.is_in_touch = False
            self._cut_off()
            return
        finally:
            slow.cancel()
        self._round_trips.append((now := monotonic()) - began_at)
        if not self.is_in_touch and self._peers:
            self._in_touch_since = now
        self.is_in_touch = True
        self._note(reports, now)
        self._tell_quotas(now)

    def _report(self, now: float, is_last: bool) -> bytes:
        self._number += 1
        quotas = {
            tenant.name: uses
            for tenant in self._tenants
            if (uses := {q.name: use for q in tenant.quotas.limited if (use := q.report(now))[0]})
        }
        report = Report(
            number=self._number,
            at=time(),
            is_last=is_last,
            quotas=quotas,
            draining=self._draining(),
        )
        return report.model_dump_json().encode()

    def _note(self, reports: dict[str, bytes], now: float) -> None:
        """A peer that is missing is kept too, since the server may just have lost its data."""
        reports.pop(self._name, None)
        self._unwanted = []
        for name, raw in reports.items():
            if name not in self._peers or self._peers[name].raw != raw:
                try:
                    report = Report.model_validate_json(raw)
                except ValidationError:
                    self._unwanted.append(name)
                    continue
                age = 0 if name in self._peers else max(time() - report.at, 0)
                self._peers[name] = _Peer(raw, report, now - min(age, MINUTE - _SILENT_SECONDS))
        for name, peer in list(self._peers.items()):
            if now - max(peer.heard_at, self._in_touch_since) > MINUTE:
                if name in reports:
                    self._unwanted.append(name)
                else:
                    del self._peers[name]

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
