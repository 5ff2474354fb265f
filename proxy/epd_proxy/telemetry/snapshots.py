"""A process's telemetry at one moment, as plain values that can be summed over processes."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from epd_proxy.config.schema import Stage
from epd_proxy.telemetry.metrics import LARGEST, METRICS, Labels, Series, known_only, of_workers

# Where processes disagree, the later state is shown.
STATES = ("up", "reduced", "backed_off", "draining", "ejected", "stopped")
OUT = ("ejected", "stopped")
REVISION_STATES = (None, "verified", "unverified", "unknown", "differs")
KEPT_FAILURES = 3
SILENT_SECONDS = 10  # A stream counts as silent after this long without a token.
_MERGED_BY: dict[str, Any] = {
    **dict.fromkeys(("epd_worker_up", "epd_state_up"), min),
    **dict.fromkeys(("epd_worker_state_seconds", "epd_store_bytes", "epd_store_entries"), max),
    **dict.fromkeys(("epd_quota_used_ratio", "epd_worker_backlog_seconds", "epd_replicas"), max),
}


class Reading(NamedTuple):
    """What a worker's own metrics report, over all who send to it."""

    running: float
    waiting: float
    kv_use: float | None
    token_seconds: float | None  # The time per token of the running requests.
    usual_token_seconds: float | None = None  # The worker's usual time per token.
    render_seconds: float = 0  # The time that its latest requests spent in its front end.


@dataclass(frozen=True, slots=True)
class WorkerFacts:
    state: str = "up"
    reason: str | None = None
    cause: str | None = None  # The reason's name.
    state_seconds: float = 0
    engines: int = 1
    is_removed: bool = False
    requests: int = 0  # Our open requests on the worker.
    items: int = 0  # The media items in those requests, on an encoder.
    unanswered: int = 0  # The requests that wait for their embeddings, prefill or first token.
    oldest: float = 0  # The seconds that the oldest of those has waited.
    use: float = 0  # The recent utilisation of the card or the front end, from 0 to 1.
    reading: Reading | None = None
    failures: tuple[tuple[float, str], ...] = ()  # The latest errors, each with its time.
    revision: str | None = None  # One of REVISION_STATES, in a fleet whose workers share requests.
    difference: str | None = None  # How the worker differs from most of its fleet.
    front_end_use: float | None = None  # Set only if the scheduler estimates work.
    streams: int = 0  # The requests that are past their first token.
    silent_streams: int = 0

    def is_plausible(self) -> bool:
        calls = (self.requests, self.unanswered, self.streams, self.silent_streams)
        counts = (*calls, self.state_seconds, self.engines, self.items)
        numbers = (*counts, self.oldest, *(self.reading or ()), *(at for at, _ in self.failures))
        is_named = self.state in STATES and self.revision in REVISION_STATES
        are_parts = 0 <= self.use <= 1 and 0 <= (self.front_end_use or 0) <= 1
        return is_named and are_parts and all(0 <= (n or 0) < LARGEST for n in numbers)

    def merged(self, other: Self) -> Self:
        """Processes may disagree about a worker, and then the worst state is shown."""
        worst = max(self, other, key=lambda each: (STATES.index(each.state), each.state_seconds))
        return replace(
            worst,
            requests=self.requests + other.requests,
            items=self.items + other.items,
            unanswered=self.unanswered + other.unanswered,
            streams=self.streams + other.streams,
            silent_streams=self.silent_streams + other.silent_streams,
            oldest=max(self.oldest, other.oldest),
            # Readings and the scheduler's estimates cover every process's calls already.
            use=max(self.use, other.use)
            if self.reading or self.front_end_use is not None
            else 1 - (1 - self.use) * (1 - other.use),
            front_end_use=max(self.front_end_use, other.front_end_use, key=lambda n: n or 0),
            reading=self.reading or other.reading,
            revision=max(self.revision, other.revision, key=REVISION_STATES.index),
            difference=self.difference or other.difference,
            failures=tuple(sorted(self.failures + other.failures)[-KEPT_FAILURES:]),
        )


class Held(NamedTuple):
    """The requests that wait in the proxy for one pool."""

    requests: int = 0
    oldest: float = 0


class Failure(NamedTuple):
    """The server error with which a request ended."""

    at: float
    stage: Stage | None  # Set if a worker of that stage caused it.
    error: str


@dataclass(frozen=True)
class Snapshot:
    series: Series = field(default_factory=dict)
    workers: Mapping[tuple[str, str, str], WorkerFacts] = field(default_factory=dict)
    held: Mapping[Labels, Held] = field(default_factory=dict)  # By fleet and stage.
    failures: Mapping[str, Sequence[Failure]] = field(default_factory=dict)  # By fleet.

    def plausible(self) -> Self:
        """Another replica's snapshot, without the values that would spoil our own figures."""
        return type(self)(
            known_only(self.series),
            {labels: facts for labels, facts in self.workers.items() if facts.is_plausible()},
            {pool: held for pool, held in self.held.items() if all(0 <= n < LARGEST for n in held)},
            self.failures,
        )

    def workers_up(self) -> set[str]:
        return {url for (_, _, url), facts in self.workers.items() if facts.state not in OUT}


def merge(snapshots: Sequence[Snapshot]) -> Snapshot:
    total: Series = {}
    workers: dict[tuple[str, str, str], WorkerFacts] = {}
    held: dict[Labels, Held] = {}
    failures: dict[str, list[Failure]] = {}
    for snapshot in snapshots:
        for key, value in snapshot.series.items():
            if key not in total:
                total[key] = value
            elif isinstance(value, list):
                total[key] = list(map(operator.add, total[key], value))
            else:
                total[key] = _MERGED_BY.get(key[0], operator.add)(total[key], value)
        for labels, facts in snapshot.workers.items():
            workers[labels] = workers[labels].merged(facts) if labels in workers else facts
        for pool, (requests, oldest) in snapshot.held.items():
            before = held.get(pool, Held())
            held[pool] = Held(before.requests + requests, max(before.oldest, oldest))
        for fleet, latest in snapshot.failures.items():
            failures.setdefault(fleet, []).extend(latest)
    return Snapshot(total, workers, held, failures)


def risen(series: Series, earlier: Series) -> Series:
    """What has been counted since `earlier`. Gauges are left out."""
    rise: Series = {}
    for key, value in series.items():
        if isinstance(value, list):
            rise[key] = list(map(operator.sub, value, earlier.get(key, [0] * len(value))))
        elif METRICS[key[0]].kind == "counter":
            rise[key] = max(value - earlier.get(key, 0), 0)
    return rise


def within(series: Series, current: Series) -> Series:
    """Drops the series of workers that `current` no longer has."""
    return of_workers(series, {labels for name, labels in current if name == "epd_worker_up"})


def counted_only(series: Series) -> Series:
    return {key: value for key, value in series.items() if METRICS[key[0]].kind != "gauge"}
