"""The workers of one stage of one fleet."""

import logging
import time
from collections.abc import Callable, Collection, Iterable

from epd_proxy.config.schema import PoolConfig, Probes, Stage, WorkerConfig
from epd_proxy.errors import ProxyError
from epd_proxy.fleet.health import CIRCUMSTANTIAL, QUARANTINED, Strike
from epd_proxy.fleet.policies import POLICIES, Job, affinity, rendezvous, replica
from epd_proxy.fleet.worker import Lease, Worker

log = logging.getLogger(__name__)

# An engine batches a few requests at no cost, while moving one costs its prefix cache.
_CONSUMER_SLACK_REQUESTS = 4


class NoWorkerError(ProxyError):
    def __init__(self, stage: Stage) -> None:
        super().__init__(503, f"No {stage} worker is available", retry_after="1")


class Pool:
    def __init__(self, fleet: str, stage: Stage) -> None:
        self.fleet = fleet
        self.stage = stage
        self.workers: dict[str, Worker] = {}
        self.up: list[Worker] = []
        self._leaving: list[Worker] = []
        self._policy = POLICIES["affinity"]
        self._probes = Probes()
        self._turn = 0

    def configure(
        self,
        config: PoolConfig,
        workers: Iterable[WorkerConfig],
        probes: Probes,
        api_key: str | None = None,
    ) -> None:
        """Workers that stay keep their state; those that go finish the requests they have."""
        self._policy, self._probes = POLICIES[config.policy], probes
        before, self.workers = self.workers, {}
        for entry in workers:
            worker = self.workers.get(entry.url) or before.pop(entry.url, None)
            worker = self.workers[entry.url] = worker or Worker(self, entry)
            worker.config = entry
            worker.authorization = f"Bearer {api_key}" if api_key else None
            if not probes.interval:
                worker.health.restore()
        for gone in before.values():
            gone.assume_restarted()
        self._leaving = [*self.leaving(), *before.values()]
        self._list_up()

    def leaving(self) -> list[Worker]:
        """Workers that were removed, and that requests still depend on."""
        self._leaving = [worker for worker in self._leaving if worker.load]
        return self._leaving

    def candidates(
        self, unreachable: Collection[Worker] = (), failed: Collection[Worker] = ()
    ) -> list[Worker]:
        """Never an unreachable worker, and a failed one only if there is no other."""
        if not (unreachable or failed):
            return self.up
        reachable = [worker for worker in self.up if worker not in unreachable]
        return [worker for worker in reachable if worker not in failed] or reachable

    def lease(
        self,
        candidates: list[Worker],
        key: Callable[[], str | None] | None,
        cost: int = 1,
        *,
        never_spill: bool = False,
    ) -> Lease:
        if not candidates:
            raise NoWorkerError(self.stage)
        worker = candidates[0]
        is_encoder = self.stage == "encode"
        if len(candidates) == 1 and (is_encoder or worker.config.dp_size == 1):
            return Lease(worker, cost, None)
        self._turn += 1
        job = Job(
            key() if key and (never_spill or self._policy is affinity) else None,
            cost,
            self._turn,
            1 if is_encoder else _CONSUMER_SLACK_REQUESTS,
        )
        worker = (rendezvous if never_spill else self._policy)(candidates, job)
        has_ranks = worker.config.dp_size > 1 and not is_encoder
        return Lease(worker, cost, replica(worker, job) if has_ranks else None)

    def strike(self, worker: Worker, strike: Strike, *, decisive: bool = False) -> None:
        if strike is not Strike.ERROR:
            worker.assume_restarted()
        is_long_run = worker.health.count(strike) >= self._probes.fail_threshold
        # Without probes nothing would bring it back.
        if not (is_long_run or decisive) or not worker.health.is_up or not self._probes.interval:
            return
        if strike not in CIRCUMSTANTIAL or len(self.up) > 1:
            self._eject(worker, strike)

    def probe_passed(self, worker: Worker) -> None:
        health = worker.health
        health.probe_succeeded()
        if not health.is_up and (time.monotonic() >= health.quarantined_until or not self.up):
            health.restore()
            self._list_up()
            log.info("%s %s worker %s is back", self.fleet, self.stage, worker.url)

    def _eject(self, worker: Worker, strike: Strike) -> None:
        now = worker.health.ejected_at = time.monotonic()
        quarantine = self._probes.quarantine if strike in QUARANTINED else 0
        worker.health.quarantined_until = now + quarantine
        worker.assume_restarted()
        worker.forms.forget_steps()
        self._list_up()
        log.warning("%s %s worker %s is out: %s", self.fleet, self.stage, worker.url, strike.value)

    def stop_waiting_on(self, worker: Worker) -> None:
        """A frozen worker keeps its connections open; its calls are better off elsewhere."""
        if self.up and not worker.health.is_up:
            worker.deadlines.expire_all()

    def _list_up(self) -> None:
        self.up = [worker for worker in self.workers.values() if worker.health.is_up]
