"""One watch for each `pods` selector of a configuration, and the workers that they have found."""

import asyncio
import contextlib
import logging
from importlib import import_module
from typing import TYPE_CHECKING

from epd_proxy.config.schema import Config, Pods
from epd_proxy.fleet.discovery.pods import Found, Listings, workers_among

if TYPE_CHECKING:
    from epd_proxy.fleet.discovery.kubernetes import PodWatch

log = logging.getLogger(__name__)

_FIRST_LIST_SECONDS = 15
_SHOWN_PROBLEMS = 5


class Watches:
    def __init__(self) -> None:
        self.has_news = asyncio.Event()
        self._watches: dict[Pods, tuple[PodWatch, asyncio.Task[None]]] = {}
        self._problems: list[str] = []

    async def begin(self, config: Config) -> list[str]:
        """Starts the watches that are new. Returns why any of those has listed no pods."""
        if not (new := _selections(config) - self._watches.keys()):
            return []
        # The client takes a second to import, during which requests must go on.
        module = await asyncio.to_thread(import_module, f"{__package__}.kubernetes")
        watches: dict[Pods, PodWatch] = {e: module.PodWatch(e, self.has_news.set) for e in new}
        self._watches |= {e: (w, asyncio.create_task(w.run())) for e, w in watches.items()}
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_FIRST_LIST_SECONDS):
                for watch in watches.values():
                    await watch.has_tried.wait()
        return [
            watch.failure or f"The pods of {each.selector} were not listed in time."
            for each, watch in watches.items()
            if not watch.has_listed
        ]

    async def end(self, but_for: Config | None = None) -> None:
        kept = _selections(but_for) if but_for else set()
        tasks = [self._watches.pop(each)[1] for each in self._watches.keys() - kept]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def listings(self, config: Config) -> Listings:
        self.has_news.clear()
        listings = {
            entry: workers_among(self._watches[entry.pods][0].pods.values(), entry, fleet.engine)
            for fleet in config.fleets.values()
            for pool in fleet.pools().values()
            for entry in pool.workers
            if entry.pods
        }
        before = set(self._problems)
        self._problems = [text for found in listings.values() for text in found.problems]
        for text in (each for each in self._problems if each not in before):
            log.warning("%s", text)
        return listings

    def problems(self) -> list[str]:
        failures = [watch.failure for watch, _ in self._watches.values() if watch.failure]
        shown, more = self._problems[:_SHOWN_PROBLEMS], self._problems[_SHOWN_PROBLEMS:]
        return [*failures, *shown, *[f"Nor do {len(more)} more pods."] * bool(more)]


def unready(listings: Listings) -> list[str]:
    """Pods that are not ready are not workers, so nothing else would show them."""

    def is_unready(found: Found) -> bool:
        return bool(found.pods) and all(worker.drain for worker in found.workers)

    selections = [entry.pods for entry, found in listings.items() if is_unready(found)]
    return [f"No pod of {each.selector} is in service." for each in selections if each]


def _selections(config: Config) -> set[Pods]:
    return {entry.pods for entry in config.worker_entries() if entry.pods}
