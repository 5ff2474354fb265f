"""The workers of one stage of one fleet, and which of them are in service."""

import logging
import math
from collections.abc import Collection, Hashable, Iterable
from hashlib import blake2b
from time import monotonic

from epd_proxy.config.engines import ENGINES
from epd_proxy.config.schema import PoolConfig, Probes, Stage, WorkerConfig
from epd_proxy.fleet.departures import Departures
from epd_proxy.fleet.dispatch import Dispatcher
from epd_proxy.fleet.health import EVERYTHING, Health, Reason, is_silent_alone, may_eject
from epd_proxy.fleet.suspicion import Suspicion
from epd_proxy.fleet.worker import WorkerState
from epd_proxy.scheduling.engines import Engine
from epd_proxy.scheduling.events import PoolChanged

log = logging.getLogger(__name__)

_BUSY_REQUESTS = 8


def engines_of(workers: Iterable[WorkerState]) -> list[Engine]:
    return [engine for worker in workers for engine in worker.engines]


def pinned_encoder(workers: Iterable[WorkerState], uuid: str) -> Engine:
    """The encoder for a client's uuid. Keep the hash stable: only that encoder has the media."""

    def score(worker: WorkerState) -> float:
        draw = blake2b(f"{uuid} {worker.url}".encode(), digest_size=6).digest()
        return -worker.config.weight / math.log((int.from_bytes(draw) + 0.5) / 2**48)

    engines = max(workers, key=score).engines
    return engines[int(uuid[:8], 16) % len(engines)]


class Pool:
    """The methods take evidence about a worker, and apply the rules in `health.py`."""

    def __init__(self, fleet: str, stage: Stage, dispatcher: Dispatcher) -> None:
        self.dispatcher = dispatcher
        self.scheduled = dispatcher.scheduler.pools[stage]
        self.fleet = fleet
        self.stage = stage
        self.engine = ENGINES["vllm"]
        self.workers: dict[str, WorkerState] = {}
        self.up: list[WorkerState] = []
        self.policy = "least_work"
        # A worker that prunes video takes positions from the embeddings, which a hand-off lacks.
        self.prunes = False
        self.needs_estimates = False  # Whether any choice depends on its workers' work and caches.
        self.suspicion = Suspicion()
        # The workers that list each adapter, and each model that not all of the fleet serves.
        self.listed_by: dict[str, set[WorkerState]] = {}
        # Adapters that cannot use the encoders' embeddings, each with when to try them again.
        self.own_towers: dict[str | None, float] = {}
        self.loads_on_demand = False  # Whether a worker has served a name that it did not list.
        self.has_backoffs = False
        self.departures = Departures()
        self._probes = Probes()

    def configure(
        self,
        config: PoolConfig,
        workers: Iterable[WorkerConfig],
        probes: Probes,
        api_key: str | None = None,
        now: float = 0,
        *,
        needs_estimates: bool = False,
        drained: Collection[str] = (),
    ) -> None:
        """Workers that stay keep their state; those that go finish the requests they have."""
        self.policy, self._probes = config.policy, probes
        authorization = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        before, self.workers = self.workers, {}
        for entry in workers:
            worker = self.workers.get(entry.url) or before.pop(entry.url, None)
            worker = worker or WorkerState(
                self.fleet, self.stage, entry, now, self.dispatcher.apply
            )
            self.workers[entry.url] = worker
            worker.config, worker.authorization = entry, authorization
            if len(worker.engines) != entry.dp_size:
                worker.former_engines = [
                    e for e in worker.former_engines + worker.engines if e.open
                ]
                ranks = range(entry.dp_size) if entry.dp_size > 1 else [None]
                worker.engines = [Engine(self.scheduled, entry.url, r, worker) for r in ranks]
            if worker.is_draining != (entry.drain or entry.url in drained):
                worker.left_at = None if worker.is_draining else now
                log.info("%s %s", worker, "is draining" if worker.is_draining else "drains no more")
            if not (probes.interval or worker.health.is_up):
                worker.health.restore(now)
        for gone in before.values():
            gone.assume_restarted()
            self.departures.add(gone, now)
            self.suspicion.runs.pop(gone, None)
        engines = len(engines_of(self.workers.values()))
        self.needs_estimates = needs_estimates or (self.policy == "least_work" and engines > 1)
        self._refresh()

    @property
    def engines(self) -> list[Engine]:
        """Every rank of the workers that are up."""
        return self.scheduled.engines

    def engines_among(self, workers: list[WorkerState]) -> list[Engine]:
        return self.engines if workers is self.up else engines_of(workers)

    def serving(self, workers: list[WorkerState], model: str | None) -> list[WorkerState]:
        """The workers that may serve the model. If none lists it, all may, and answer 404."""
        if model is None or (listed_by := self.listed_by.get(model)) is None:
            return workers
        serving = [w for w in workers if w in listed_by or w.models is None]
        # vLLM's resolver plugins load an adapter at its first use, and only then is it listed.
        is_short = all(worker.load >= _BUSY_REQUESTS for worker in serving)
        if self.stage != "encode" and (self.loads_on_demand or (listed_by and is_short)):
            now = monotonic()
            serving = [w for w in workers if w in serving or not w.lacks_model(model, now)]
        # While the model's workers are down, another's 404 would make clients give up for good.
        return serving if serving or not listed_by.issubset(self.up) else workers

    def lacks(self, model: str | None) -> bool:
        """Whether this pool is known to lack a model that the fleet's other pools serve."""
        is_unlisted = model in self.listed_by and not (
            self.listed_by[model] or self.loads_on_demand
        )
        return is_unlisted and any(worker.models for worker in self.up)

    def leaving(self) -> list[WorkerState]:
        """Workers that were removed, and that requests still depend on."""
        return [worker for worker in self.departures if worker.load]

    def tick(self, now: float) -> None:
        for worker in self.workers.values():
            worker.health.tick(now)
        self.departures.tick(now)
        self._refresh()

    def unreachable(self, worker: WorkerState, now: float) -> None:
        worker.health.is_unreached = True
        worker.assume_restarted()
        worker.health.failed_calls += 1
        self._eject_after(worker.health.failed_calls, worker, Reason.UNREACHABLE, now)

    def timed_out(self, worker: WorkerState, began_at: float, now: float) -> bool:
        """Returns whether the worker seems stuck, rather than busy."""
        self._slow_down(worker, now)
        return is_silent_alone(worker.health, self._healths(), began_at)

    def was_stuck(self, worker: WorkerState, since: float, now: float) -> None:
        """Counts a time-out against the worker, now that another has served the same request."""
        if worker.health.delivered_at < since:
            worker.health.failed_calls += 1
            self._eject_after(worker.health.failed_calls, worker, Reason.STUCK, now)

    def failed_request(self, worker: WorkerState, now: float) -> None:
        """Counts a failure against the worker, now that another has served the same request."""
        worker.health.failed_requests += 1
        self._eject_after(worker.health.failed_requests, worker, Reason.ERRORS, now)

    def stream_broke(self, worker: WorkerState, now: float) -> None:
        """Counts a broken stream, which ejects only if the worker's peers complete theirs."""
        health = worker.health
        if not health.failed_requests:
            health.failing_since = now
        health.failed_requests += 1
        if any(peer.served_at > health.failing_since for peer in self._healths()):
            self._eject_after(health.failed_requests, worker, Reason.BROKEN_STREAMS, now)

    def spoiled(
        self,
        worker: WorkerState,
        client: int,
        sent_at: float,
        now: float,
        prompt: int | None = None,
    ) -> None:
        """Counts an error or an empty answer, which may be the request's own fault."""
        if self.workers.get(worker.url) is worker and worker.health.is_up:
            rounds = self.suspicion.spoiled(worker, client, sent_at, now, prompt)
            self._eject_after(rounds, worker, Reason.ERRORS, now)

    def refused(
        self, worker: WorkerState, subject: Hashable, reason: Reason, now: float, least: float = 0
    ) -> None:
        self.has_backoffs = True
        if worker.health.back_off(subject, reason, now, least):
            log.warning("%s is backed off: %s", worker, reason.value)

    def probe_passed(self, worker: WorkerState, now: float) -> None:
        health = worker.health
        health.failed_probes, health.probe_passed_at = 0, now
        if health.is_passed_over(Reason.FROZEN):
            del health.backoffs[EVERYTHING]
        if not health.is_up and (now >= health.quarantined_until or not self.up):
            health.restore(now)
            self._refresh()
            log.info("%s is back", worker)

    def probe_failed(self, worker: WorkerState, reason: Reason, now: float, is_sure: bool) -> None:
        """With `is_sure`, other evidence agrees, so one failure is enough."""
        health = worker.health
        worker.assume_restarted()
        health.failed_probes += 1
        if not health.is_up:  # The worker is plainly down, so its next good probe means a restart.
            health.reason, health.quarantined_until = reason, 0
        count = (
            self._probes.fail_threshold if is_sure or worker.is_draining else health.failed_probes
        )
        self._eject_after(count, worker, reason, now)

    def probe_late(self, worker: WorkerState, began_at: float, now: float) -> None:
        health = worker.health
        self._slow_down(worker, now)
        if health.delivered_at >= began_at - self._probes.interval:
            health.failed_probes = 0
            return
        health.failed_probes += 1
        # If no peer answers either, the fault is likelier to be ours or the network's.
        peers = (peer for peer in self._healths() if peer is not health)
        recently = began_at - self._probes.interval - self._probes.timeout
        if any(max(peer.delivered_at, peer.probe_passed_at) >= recently for peer in peers):
            self._eject_after(health.failed_probes, worker, Reason.FROZEN, now)
            if health.is_up and health.failed_probes >= self._probes.fail_threshold:
                # Too many are out to eject this one, so it stays as a last resort.
                seconds = 2 * (self._probes.interval + self._probes.timeout)
                self.refused(worker, EVERYTHING, Reason.FROZEN, now, seconds)

    def _eject_after(self, failures: int, worker: WorkerState, reason: Reason, now: float) -> None:
        probes = self._probes
        # Without probes, nothing would bring an ejected worker back.
        if failures < probes.fail_threshold or not (worker.health.is_up and probes.interval):
            return
        if worker.is_draining or may_eject(reason, self._healths()):
            worker.health.eject(reason, now, probes.quarantine)
            worker.assume_restarted()
            worker.formats.forget_steps()
            self.suspicion.runs.pop(worker, None)
            self._refresh()
            worker.died_draining = worker.is_draining
            if worker.is_draining and not worker.load:
                log.info("%s has stopped", worker)
            else:
                log.warning("%s is out: %s", worker, reason.value)

    def _slow_down(self, worker: WorkerState, now: float) -> None:
        worker.health.slow_down(now)
        self._refresh()

    def _weight(self, worker: WorkerState) -> float:
        """The weight of each of the worker's ranks. Only `least_work` counts every rank in full."""
        ranks = 1 if self.policy == "least_work" else worker.config.dp_size
        return worker.config.weight * worker.health.share / ranks

    def _healths(self) -> list[Health]:
        return [worker.health for worker in self.workers.values() if not worker.is_draining]

    def _refresh(self) -> None:
        workers = self.workers.values()
        self.up = [worker for worker in workers if worker.health.is_up and not worker.is_draining]
        # Sorting by rank makes turns go round the workers before their ranks.
        engines = sorted(engines_of(self.up), key=lambda engine: engine.rank or 0)
        weights = {engine: self._weight(engine.worker) for engine in engines}
        self.dispatcher.apply(PoolChanged(self.scheduled, self.policy, weights))
        self.has_backoffs = any(worker.health.backoffs for worker in workers)
