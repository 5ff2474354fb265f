"""How each worker and each pool is doing, from what all the processes have seen."""

import time
from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean

from epd_proxy.config.schema import Config, Stage
from epd_proxy.telemetry.metrics import Labels
from epd_proxy.telemetry.snapshots import OUT, Held, Snapshot, WorkerFacts
from epd_proxy.telemetry.status.figures import Figures

_FAULTS = ("unreached", "broken", "timeout", "failed")
_FAILING_CALLS = 3
# Preprocessing is the limit if it takes 60% of a call's time, and at least 0.25 s.
_RENDER_PART, _LEAST_RENDER = 0.6, 0.25
_RECENT_SECONDS = 35  # Recent counts cover up to this long.
_BUSY_FRONT_END = 0.6  # Requests come at random, so queues form well before 100% use.


@dataclass(frozen=True)
class WorkerView:
    labels: Labels
    facts: WorkerFacts
    calls: float  # The calls that succeeded lately.
    faults: float  # The calls that failed through no fault of the request.
    call_seconds: float | None

    @property
    def is_serving(self) -> bool:
        return self.facts.state not in (*OUT, "draining")

    @property
    def is_failing(self) -> bool:
        """Whether half of its calls fail. A worker without peers is never ejected for that."""
        return self.is_serving and self.faults >= max(_FAILING_CALLS, self.calls)

    @property
    def recent_error(self) -> str | None:
        """The latest error, unless it is too old to be the cause of current failures."""
        at, error = self.facts.failures[-1] if self.facts.failures else (0, None)
        return error if self.faults and is_recent(at) else None

    @property
    def is_stalled(self) -> bool:
        """Whether most of its streams are silent. One may only be in a long tool call."""
        return self.facts.silent_streams >= max(2, self.facts.streams / 2)

    @property
    def is_expected(self) -> bool:
        return not self.facts.is_removed and self.facts.state != "stopped"

    @property
    def token_seconds(self) -> float | None:
        reading = self.facts.reading
        return reading.token_seconds if reading and reading.running and self.is_serving else None

    @property
    def working(self) -> float:
        facts, reading = self.facts, self.facts.reading
        if self.labels[1] != "decode":
            ours: float = min(facts.requests, facts.engines)
        else:
            ours = facts.requests - max(facts.unanswered, reading.waiting if reading else 0)
        return max(ours, reading.running if reading else 0)

    @property
    def waiting(self) -> float:
        reading = self.facts.reading
        return max(self.facts.requests - self.working, reading.waiting if reading else 0)

    @property
    def backlog(self) -> float:
        """What waits for the worker. An engine may report a whole batch of prompts as running."""
        facts = self.facts
        ours = (facts.items or facts.unanswered) - facts.engines
        return max(ours, facts.reading.waiting if facts.reading else 0)


@dataclass(frozen=True)
class PoolView:
    fleet: str
    stage: Stage
    workers: list[WorkerView]
    held: Held

    @property
    def serving(self) -> list[WorkerView]:
        return [worker for worker in self.workers if worker.is_serving]

    @property
    def working(self) -> float:
        return sum(worker.working for worker in self.serving)

    @property
    def backlog(self) -> float:
        return self.held.requests + sum(worker.backlog for worker in self.serving)

    @property
    def oldest(self) -> float:
        queued = (worker.facts.oldest for worker in self.serving if worker.backlog)
        return max([self.held.oldest, *queued])

    @property
    def busy(self) -> float:
        """The pool's load, as a number of fully used workers."""
        readings = ((w.facts.use, w.facts.reading) for w in self.serving)
        return sum(max(use, (reading and reading.kv_use) or 0) for use, reading in readings)

    @property
    def front_end_use(self) -> float:
        return fmean([worker.facts.front_end_use or 0 for worker in self.serving] or [0])

    @property
    def is_preprocessing_bound(self) -> bool:
        """Whether its workers' threads for media have more to do than their cards."""
        use = fmean([worker.facts.use for worker in self.serving] or [0])
        # Costs take a while to learn, but the workers say at once how long preprocessing takes.
        timed = [(w.facts.reading, w.call_seconds) for w in self.serving if w.call_seconds]
        render = sum(reading.render_seconds for reading, _ in timed if reading)
        if render > max(_RENDER_PART * sum(s or 0 for _, s in timed), _LEAST_RENDER * len(timed)):
            return True
        return self.front_end_use >= max(_BUSY_FRONT_END, 0.95 * use)

    @property
    def token_seconds(self) -> float | None:
        readings = filter(None, (worker.facts.reading for worker in self.serving))
        paces = [(r.token_seconds, r.running) for r in readings if r.token_seconds and r.running]
        return sum(s * n for s, n in paces) / sum(n for _, n in paces) if paces else None


def is_recent(at: float) -> bool:
    return time.time() - at < _RECENT_SECONDS


def workers_of(snapshot: Snapshot, lately: Figures) -> list[WorkerView]:
    def view(labels: Labels, facts: WorkerFacts) -> WorkerView:
        causes = lately.by("epd_call_failures_total", 3, *labels)
        faults = sum(causes.get(cause, 0) for cause in _FAULTS)
        begun = lately.total("epd_call_seconds", *labels)
        broken = lately.total("epd_stream_failures_total", *labels)
        return WorkerView(
            labels, facts, max(begun - broken, 0), faults, lately.mean("epd_call_seconds", *labels)
        )

    return [view(labels, facts) for labels, facts in snapshot.workers.items()]


def pools_of(
    config: Config, snapshot: Snapshot, workers: list[WorkerView]
) -> dict[str, list[PoolView]]:
    """Each fleet's pools, including any that have no workers."""
    members: dict[Labels, list[WorkerView]] = defaultdict(list)
    for worker in workers:
        members[worker.labels[:2]].append(worker)
    return {
        name: [
            PoolView(name, stage, members[name, stage], snapshot.held.get((name, stage), Held()))
            for stage in fleet.pools()
        ]
        for name, fleet in config.fleets.items()
    }
