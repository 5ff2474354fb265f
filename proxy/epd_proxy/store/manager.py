"""Uses the stores from the event loop. A folder that hangs or fails never fails a request."""

import asyncio
import contextlib
import logging
import math
import threading
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from time import monotonic

from epd_proxy.config.schema import Store
from epd_proxy.store.cleaner import Report, clean_in_turn
from epd_proxy.store.entries import mark_kept, mark_used

log = logging.getLogger(__name__)

_MARK_SECONDS = 1
_PAUSE_SECONDS = 5  # A folder that has hung is left alone for this long.
_DOUBT_SECONDS = 60
_WARN_SECONDS = 60
RENEW_SECONDS = 30


class StoreManager:
    def __init__(self) -> None:
        self.reports: dict[str, Report] = {}  # By fleet.
        # Separate threads, since a network mount can block them for minutes.
        self._marking = ThreadPoolExecutor(4, "store-mark")
        self._cleaning = ThreadPoolExecutor(1, "store-clean")
        self._stop = threading.Event()
        self._paused_until: dict[str, float] = {}  # These two are by path.
        self._doubted_until: dict[str, float] = {}
        self._warned_at = self._renewed_at = -math.inf

    async def missing(self, store: Store, identifiers: Collection[str]) -> set[str]:
        """Returns the missing entries and marks the rest as used. On a failure, none is missing."""

        def look() -> set[str]:
            folder.stat()  # Without the folder, every entry would seem to be missing.
            return {name for name in identifiers if not mark_used(folder, name)}

        folder = Path(store.path)
        if not identifiers or monotonic() < self._paused_until.get(store.path, 0):
            return set()
        try:
            async with asyncio.timeout(_MARK_SECONDS):
                names = await asyncio.get_running_loop().run_in_executor(self._marking, look)
            if monotonic() >= self._doubted_until.get(store.path, 0):
                return names
        except TimeoutError:
            self._paused_until[store.path] = monotonic() + _PAUSE_SECONDS
            self.warn(store, "does not answer")
        except OSError as error:
            self.warn(store, f"cannot be used ({error.strerror or error})")
        return set()

    async def keep(self, store: Store, identifiers: Collection[str]) -> None:
        """Asks every cleaner to leave these entries. The next probe asks again if this fails."""
        run = asyncio.get_running_loop().run_in_executor
        with contextlib.suppress(OSError):
            async with asyncio.timeout(_MARK_SECONDS):
                for name in identifiers:
                    await run(self._marking, mark_kept, Path(store.path), name)

    def doubt(self, store: Store) -> None:
        """Stops trusting the folder for a while, since it lacks what was just written."""
        self._doubted_until[store.path] = monotonic() + _DOUBT_SECONDS
        self.warn(store, "lacks what the encoders write")

    async def clean(self, stores: Mapping[str, Store], in_use: Mapping[str, set[str]]) -> None:
        """`stores` are by fleet. `in_use` are the entries that running requests need, by path."""
        self.reports = {name: each for name, each in self.reports.items() if name in stores}
        run = asyncio.get_running_loop().run_in_executor
        if monotonic() - self._renewed_at > RENEW_SECONDS:  # For other replicas' cleaners.
            self._renewed_at = monotonic()
            for path, names in in_use.items():
                await run(self._cleaning, _mark_all, Path(path), names)
        for name, store in stores.items():
            # Fleets that share a folder keep it within the least of their limits.
            limits = (each.max_bytes for each in stores.values() if each.path == store.path)
            most = min(filter(None, limits), default=None)
            try:
                spared = in_use.get(store.path, ())
                report = await run(
                    self._cleaning, clean_in_turn, Path(store.path), most, self._stop, spared
                )
            except OSError as error:
                self.warn(store, f"cannot be cleaned ({error.strerror})")
                continue
            if report is not None:
                self.reports[name] = report
                if most and report.size > most:
                    why = "may not be deleted by this user" if report.refused else "are in use"
                    self.warn(store, f"is over store.max_bytes, since its entries {why}")

    def warn(self, store: Store, what: str) -> None:
        if monotonic() - self._warned_at > _WARN_SECONDS:
            self._warned_at = monotonic()
            log.warning("the store %s %s", store.path, what)

    def close(self) -> None:
        self._stop.set()
        for threads in (self._marking, self._cleaning):
            threads.shutdown(wait=False, cancel_futures=True)


def _mark_all(folder: Path, identifiers: Collection[str]) -> None:
    for name in identifiers:
        with contextlib.suppress(OSError):
            mark_used(folder, name)
