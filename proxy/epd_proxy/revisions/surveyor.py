"""The surveys of one process: one for each fleet with an encode or prefill pool, and more for
adapters that change the vision model."""

import asyncio
import contextlib
from collections.abc import Callable, Sequence
from time import monotonic
from weakref import WeakKeyDictionary

from epd_proxy.connectors.base import EmbeddingConnector
from epd_proxy.fleet.calls import Calls
from epd_proxy.fleet.catalog import Catalog
from epd_proxy.fleet.fleets import Fleet, Fleets
from epd_proxy.fleet.transport.http import Origin
from epd_proxy.fleet.worker import WorkerState
from epd_proxy.revisions.probe import Probe
from epd_proxy.revisions.revision import Revision
from epd_proxy.revisions.survey import WAIT_SECONDS, Survey
from epd_proxy.store.manager import StoreManager

_MOST_ADAPTERS = 64  # Per fleet. The least recently used adapter's survey makes room.
_ADAPTER_IDLE_SECONDS = 3600
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.1, 3600
_FORGOTTEN_SECONDS = 600


class Surveyor:
    def __init__(
        self,
        fleets: Fleets,
        calls: Calls,
        catalog: Catalog,
        connectors: Sequence[EmbeddingConnector],
        stores: StoreManager,
    ) -> None:
        self.surveys: dict[str, dict[str | None, Survey]] = {}  # By fleet, and then by adapter.
        # Called with the worker and any adapter, when a worker is found to run something else.
        self.on_change: Callable[[WorkerState, str | None], object] = lambda *_: None
        self._fleets = fleets
        self._parts = (calls, catalog, connectors)
        self._stores = stores
        self._stopping: set[asyncio.Task[None]] = set()
        # For each worker: its evidence at the last alarm, the end of the pause, and its length.
        self._closings: WeakKeyDictionary[WorkerState, tuple[object, float, float]]
        self._closings = WeakKeyDictionary()
        self._adapters_change_until = 0.0
        self._loading: dict[str, float] = {}  # When each running load of an adapter will time out.
        catalog.on_change = self._doubt_adapters
        calls.transport.on_idle_closed = self._connection_closed

    def follow(self) -> None:
        """Updates the surveys. Call this after every change to the fleets."""
        before, self.surveys = self.surveys, {}
        for fleet in self._fleets:
            has_encoders = fleet.encode and (fleet.encode.workers or fleet.name in before)
            is_split = bool(fleet.prefill or (has_encoders and fleet.engine.can_be_compared))
            if is_split:
                surveys = before.pop(fleet.name, None) or {None: self.new(fleet, None)}
                self.surveys[fleet.name] = surveys
                for survey in surveys.values():
                    survey.follow(fleet)
            for pool in fleet.pools.values():
                for worker in pool.workers.values():
                    worker.on_restart = self._doubt if is_split else None
        for surveys in before.values():
            for survey in surveys.values():
                self._stop(survey)

    def of_adapter(self, fleet: Fleet, name: str) -> Survey:
        surveys = self.surveys[fleet.name]
        if name not in surveys:
            if len(surveys) > _MOST_ADAPTERS:
                oldest = min(filter(None, surveys), key=lambda each: surveys[each].used_at)
                self._stop(surveys.pop(oldest))
            surveys[name] = self.new(fleet, name)
            surveys[name].rests_until = self._adapters_change_until
            surveys[name].follow(fleet)
        return surveys[name]

    def revisions_named(self, encoder: WorkerState, name: str | None) -> list[Revision | None]:
        """The revisions of that name which the encoder is known to run."""
        if name is None or encoder.fleet not in self.surveys:
            return [None] if name is None and encoder.fleet not in self.surveys else []
        groups = (g for survey in self.surveys[encoder.fleet].values() for g in survey.groups.all)
        return [
            g.revision for g in groups if g.revision.name == name and encoder in g.revision.workers
        ]

    def heard_of_change(self, worker: WorkerState, adapter: str | None) -> None:
        if (survey := self.surveys.get(worker.fleet, {}).get(adapter)) is not None:
            survey.doubt(worker, is_announced=True)
            survey.start_probes()

    def adapters_change(self, load: str, seconds: float) -> None:
        """Pauses adapters' probes for up to `seconds`, while workers load or unload one."""
        now = monotonic()
        self._loading = {name: until for name, until in self._loading.items() if until > now}
        self._loading[load] = now + seconds
        self._adapters_change_until = max(self._loading.values())
        for worker in self._fleets.workers():
            self._doubt_adapters(worker)

    def tick(self, *, may_call: bool) -> None:
        now = monotonic()
        for surveys in self.surveys.values():
            if may_call:
                surveys[None].keep_connections()
            for name, survey in list(surveys.items()):
                survey.tick(now)
                if name and now - survey.used_at > _ADAPTER_IDLE_SECONDS:
                    self._stop(surveys.pop(name))

    async def settle(self) -> None:
        """Waits for the probes that are due, as long as a request would."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(WAIT_SECONDS):
                for surveys in list(self.surveys.values()):
                    await surveys[None].finish()

    async def close(self) -> None:
        for surveys in self.surveys.values():
            for survey in surveys.values():
                self._stop(survey)
        await asyncio.gather(*self._stopping, return_exceptions=True)

    def new(self, fleet: Fleet, adapter: str | None) -> Survey:
        probe = Probe(*self._parts, fleet)
        return Survey(probe, self._stores, adapter, lambda worker: self.on_change(worker, adapter))

    def _stop(self, survey: Survey) -> None:
        for task in survey.stop():
            self._stopping.add(task)
            task.add_done_callback(self._stopping.discard)

    def _doubt(self, worker: WorkerState) -> None:
        for survey in self.surveys.get(worker.fleet, {}).values():
            survey.doubt(worker)

    def _doubt_adapters(self, worker: WorkerState) -> None:
        for name, survey in self.surveys.get(worker.fleet, {}).items():
            if name is not None:
                survey.rests_until = self._adapters_change_until
                survey.doubt(worker)

    def _connection_closed(self, origin: Origin) -> None:
        """Assumes a restart. If a worker often closes connections, that is believed ever less."""
        now = monotonic()
        for worker in self._fleets.workers() if self.surveys else ():
            if worker.on_restart is None or worker.endpoints[""].origin != origin:
                continue
            start_time = worker.start_times[-1] if worker.start_times else 0
            evidence = (start_time, self.surveys[worker.fleet][None].changes)
            before, until, pause = self._closings.get(worker, (evidence, 0, 0))
            if evidence != before or now - until > _FORGOTTEN_SECONDS:
                until = pause = 0  # The last alarm was a true one, or long ago.
            if now >= until:
                pause = min(max(4 * pause, _FIRST_PAUSE_SECONDS), _LONGEST_PAUSE_SECONDS)
                self._closings[worker] = (evidence, now + pause, pause)
                worker.assume_restarted()
