"""What must outlive the processes: the ledger of registrations and drains, and the latest reports.

Changes spread over the bus. The server's copy repairs lost messages, and serves a replica that
starts when no other runs. Replicas of releases with no bus also keep in step through that copy.
"""

import os
import time
from collections.abc import Callable, Mapping
from typing import Any

from pydantic import ValidationError

from epd_proxy.cluster.bus import Bus, Reach, Topic, replica_of
from epd_proxy.cluster.ledger import Ledger
from epd_proxy.cluster.reports import ANNOUNCED, KEPT_REPORT, KEPT_REPORTS, REPORT, Report
from epd_proxy.tenants.quotas import MINUTE

# The number is the version of what is stored under these keys.
_REPORTS, _ENTRIES, _ETAG = (f"epd-proxy:1:{name}" for name in ("reports", "workers", "mark"))
_MOST_REPORTS = 10_000

ENTRIES = Topic[dict[str, bytes], None]("entries", Reach.CLUSTER, dict[str, bytes])


class Sharing:
    """Keeps one replica's ledger and reports in step with the state server."""

    def __init__(self, bus: Bus, on_news: Callable[[list[str]], object]) -> None:
        """`on_news` is given the keys of the entries that others have changed."""
        self.ledger = Ledger()
        self.on_unstored: Callable[[], object] = lambda: None  # Asks for a sync at once.
        self._bus, self._on_news = bus, on_news
        self._reports: dict[str, tuple[Report, float]] = {}  # Each report, and when it came.
        self._etag: object = None  # The server's etag at our last merge.
        self._is_merged = False
        bus.on(ENTRIES, lambda _, entries: self._merge(entries))
        bus.on(REPORT, self._hear)
        bus.on(ANNOUNCED, lambda _, named: self._hear(*named))
        bus.on(KEPT_REPORTS, lambda *_: self._recent())

    def spread(self) -> None:
        """Sends out the ledger's changes. Call this after each one."""
        self._bus.publish(ENTRIES, self.ledger.take_changes())
        self._is_merged = False
        self.on_unstored()

    def process_began(self, name: str) -> None:
        """Announces a starting process, so that drains wait until it has heard of them."""
        self._announce(name, Report(number=0, at=time.time()))

    def process_ended(self, name: str) -> None:
        """Announces that a process has ended, so that drains need not wait for it."""
        report = self._reports[name][0] if name in self._reports else Report(number=0)
        last = report.model_copy(update={"number": 2**62, "is_last": True, "draining": {}})
        self._announce(name, last)

    async def sync(self, stored: Any) -> None:
        etag = await stored.get(_ETAG)  # It changes with every write, and if the server loses all.
        if etag != self._etag or not self._is_merged:
            self._is_merged = True
            try:
                await self._store_entries(stored)
            except BaseException:
                self._is_merged = False
                raise
            self._etag = etag
        await self._store_reports(stored)

    async def _store_entries(self, stored: Any) -> None:
        entries = _by_name(await stored.hgetall(_ENTRIES))
        self._merge(entries)
        lacking, old = self.ledger.lacking(entries, time.time())
        if lacking:
            await stored.hset(_ENTRIES, mapping=lacking)
        if old:
            await stored.hdel(_ENTRIES, *old)
        if lacking or old:
            await stored.set(_ETAG, os.urandom(8).hex())

    async def _store_reports(self, stored: Any) -> None:
        theirs = _by_name(await stored.hgetall(_REPORTS))
        unwanted, recent = [], self._recent()
        for name, raw in theirs.items():
            try:
                report = Report.model_validate_json(raw)
            except ValidationError:
                unwanted.append(name)
                continue
            if self._note(name, report):
                self._bus.publish(KEPT_REPORT, (name, report))
            elif name not in recent:
                unwanted.append(name)
        own = {
            name: report.model_dump_json()
            for name, report in self._recent().items()
            if replica_of(name) == self._bus.replica
        }
        if unwanted:
            await stored.hdel(_REPORTS, *unwanted)
        if own:
            await stored.hset(_REPORTS, mapping=own)
        await stored.expire(_REPORTS, MINUTE)

    def _merge(self, entries: Mapping[str, bytes]) -> None:
        if news := self.ledger.merge(entries):
            self._on_news(news)

    def _recent(self) -> dict[str, Report]:
        now = time.monotonic()
        return {name: report for name, (report, at) in self._reports.items() if now - at < MINUTE}

    def _note(self, name: str, report: Report) -> bool:
        """Keeps the report if it is newer than ours, and returns whether it was."""
        reports, now = self._reports, time.monotonic()
        if name in reports and report.number <= reports[name][0].number:
            return False
        if name not in reports:
            for each in [n for n, (_, at) in reports.items() if now - at > 2 * MINUTE]:
                del reports[each]
            if len(reports) >= _MOST_REPORTS:
                return False
        if replica_of(name) == self._bus.replica and report.number <= 1:
            self.on_unstored()  # The next replica to start must know of this process.
        reports[name] = (report, now)
        return True

    def _hear(self, name: str, report: Report) -> None:
        self._note(name, report)

    def _announce(self, name: str, report: Report) -> None:
        self._note(name, report)
        self._bus.publish(ANNOUNCED, (name, report))


def _by_name(fields: Mapping[bytes, bytes]) -> dict[str, bytes]:
    return {name.decode("utf-8", "replace"): value for name, value in fields.items()}
