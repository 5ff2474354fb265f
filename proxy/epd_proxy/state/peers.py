"""Tells the other serving processes what this one is using, and hears the same from them."""

import asyncio
import contextlib
import os
from collections.abc import Awaitable, Callable, Collection
from time import monotonic
from typing import NamedTuple

from pydantic import BaseModel, ConfigDict, ValidationError

from epd_proxy.errors import StateError
from epd_proxy.tenants.directory import Directory
from epd_proxy.tenants.quotas import MINUTE, Use

# It posts a report under a name, drops the names that follow, and returns all that are left.
Swap = Callable[[str, bytes, Collection[str]], Awaitable[dict[str, bytes]]]

_IDLE_SECONDS, _BUSY_SECONDS, _LEAST_SECONDS = 1, 0.1, 0.003
_SLOW_SECONDS = 0.1
_SILENT_SECONDS = 3  # A process whose report is older than this has ended.


class Report(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, defer_build=True)

    number: int  # It goes up with each report, so that no clocks need to agree.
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
        if not self.is_living(now) and age >= use.clears_in:
            return Use()
        return Use(use.amount, max(use.frees_in - age, 0), max(use.clears_in - age, 0))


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
        self._has_news = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    async def start(self) -> None:
        self._tell_quotas(monotonic())
        await self._exchange()
        self._task = asyncio.create_task(self._keep_in_touch())

    def hurry(self) -> None:
        self._has_news.set()

    def load_on(self, url: str) -> int | None:
        """The others' requests that depend on that worker; None until all know of its drain."""
        now = monotonic()
        loads = [p.report.draining.get(url) for p in self._peers.values() if p.is_living(now)]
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
        report = self._report(monotonic(), is_last)
        slow = asyncio.get_running_loop().call_later(_SLOW_SECONDS, self._cut_off)
        try:
            reports = await self._swap(self._name, report, self._unwanted)
        except StateError:
            self.is_in_touch = False
            self._cut_off()
            return
        finally:
            slow.cancel()
        self.is_in_touch = True
        self._note(reports, now := monotonic())
        self._tell_quotas(now)

    def _report(self, now: float, is_last: bool) -> bytes:
        self._number += 1
        quotas = {
            tenant.name: uses
            for tenant in self._tenants
            if (uses := {q.name: use for q in tenant.quotas.limited if (use := q.report(now))[0]})
        }
        report = Report(
            number=self._number, is_last=is_last, quotas=quotas, draining=self._draining()
        )
        return report.model_dump_json().encode()

    def _note(self, reports: dict[str, bytes], now: float) -> None:
        """A peer that is missing is kept too, since the server may just have lost its data."""
        reports.pop(self._name, None)
        self._unwanted = []
        for name, raw in reports.items():
            if name not in self._peers or self._peers[name].raw != raw:
                try:
                    self._peers[name] = _Peer(raw, Report.model_validate_json(raw), now)
                except ValidationError:
                    self._unwanted.append(name)
        for name, peer in list(self._peers.items()):
            if now - peer.heard_at > MINUTE:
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
