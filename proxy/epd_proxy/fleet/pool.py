"""The workers of one stage of one fleet, and which of them are in service."""

import logging
import time
from collections.abc import Iterable

from epd_proxy.config.schema import PoolConfig, Probes, Stage, WorkerConfig
from epd_proxy.fleet.health import CIRCUMSTANTIAL, QUARANTINED, Strike
from epd_proxy.fleet.worker import WorkerState

log = logging.getLogger(__name__)


class Pool:
    def __init__(self, fleet: str, stage: Stage) -> None:
        self.fleet = fleet
        self.stage = stage
        self.workers: dict[str, WorkerState] = {}
        self.up: list[WorkerState] = []
        self.policy = "affinity"
        self.is_weighted = False
        self.turn = 0  # It goes up with each request or media item that the pool is given.
        self._leaving: list[WorkerState] = []
        self._probes = Probes()

    def configure(
        self,
        config: PoolConfig,
        workers: Iterable[WorkerConfig],
        probes: Probes,
        api_key: str | None = None,
    ) -> None:
        """Workers that stay keep their state; those that go finish the requests they have."""
        self.policy, self._probes = config.policy, probes
        before, self.workers = self.workers, {}
        for entry in workers:
            worker = self.workers.get(entry.url) or before.pop(entry.url, None)
            worker = self.workers[entry.url] = worker or WorkerState(self.fleet, self.stage, entry)
            worker.config, worker.weight = entry, entry.weight
            worker.authorization = {"Authorization": f"Bearer {api_key}"} if api_key else {}
            if not probes.interval:
                worker.health.restore()
        for gone in before.values():
            gone.assume_restarted()
        self._leaving = [*self.leaving(), *before.values()]
        self.is_weighted = len({worker.weight for worker in self.workers.values()}) > 1
        self._list_up()

    def leaving(self) -> list[WorkerState]:
        """Workers that were removed, and that requests still depend on."""
        self._leaving = [worker for worker in self._leaving if worker.load]
        return self._leaving

    def strike(self, worker: WorkerState, strike: Strike, *, decisive: bool = False) -> None:
        if strike is not Strike.ERROR:
            worker.assume_restarted()
        is_long_run = worker.health.count(strike) >= self._probes.fail_threshold
        # Without probes, nothing would bring an ejected worker back.
        if not (is_long_run or decisive) or not worker.health.is_up or not self._probes.interval:
            return
        if strike not in CIRCUMSTANTIAL or len(self.up) > 1:
            self._eject(worker, strike)

    def probe_passed(self, worker: WorkerState) -> None:
        health = worker.health
        health.failed_probes = 0
        if not health.is_up and (time.monotonic() >= health.quarantined_until or not self.up):
            health.restore()
            self._list_up()
            log.info("%s is back", worker)

    def _eject(self, worker: WorkerState, strike: Strike) -> None:
        quarantine = self._probes.quarantine if strike in QUARANTINED else 0
        worker.health.eject(time.monotonic(), quarantine)
        worker.assume_restarted()
        worker.formats.forget_steps()
        self._list_up()
        log.warning("%s is out: %s", worker, strike.value)

    def _list_up(self) -> None:
        self.up = [worker for worker in self.workers.values() if worker.health.is_up]
