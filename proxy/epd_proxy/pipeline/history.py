"""What a request's earlier attempts have shown. `decide` writes it, and `plan` reads it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import lru_cache

from epd_proxy.config.schema import Stage
from epd_proxy.fleet.failures import WorkerError
from epd_proxy.fleet.leases import Choice
from epd_proxy.fleet.worker import Ability, WorkerState
from epd_proxy.revisions.revision import Revision
from epd_proxy.wire.rewrite import Format, Kind


class Repair(Enum):
    """How far the cure for a lost embedding has gone. The steps are taken in this order."""

    NONE = auto()
    RENAMED = auto()  # The media was encoded again under new uuids, for the same consumer.
    MOVED = auto()  # Another consumer was given those embeddings.
    RAW = auto()  # The consumer was sent the media itself, to encode.


@dataclass(frozen=True, slots=True)
class History:
    revision: Revision | None = None  # If set, only its workers are used.
    stored_on: WorkerState | None = (
        None  # It has the response that is asked for, even if it drains.
    )
    attempts: int = 0  # How many have failed.
    resumes: int = 0  # How often its stream has broken. Each time the rest starts afresh.
    # These workers are not tried again: they were unreachable or gone, or they refused.
    excluded: frozenset[WorkerState] = frozenset()
    failed: frozenset[WorkerState] = frozenset()  # These are tried again only if no other is left.
    refusals: tuple[WorkerError, ...] = ()
    # When a worker of each stage was first found to have died with this request.
    deaths: Mapping[Stage, float] = field(default_factory=dict)
    timed_out: WorkerError | None = None  # The one time-out that it was retried after.
    # The prefill and decode workers that the next attempt should use again.
    kept: Mapping[Stage, Choice] = field(default_factory=dict)
    has_handoff: bool = False  # Whether a finished prefill waits, which no decoder has seen.
    # Each stage has its own retries, so that a failed encoder leaves some for decode.
    retries: Mapping[Stage, int] = field(default_factory=dict)
    encode_retried_at: float = 0
    # The worker that failed the first attempt while standing in for an earlier stage.
    failed_bypass: tuple[WorkerState, Ability] | None = None
    repair: Repair = Repair.NONE
    repaired_on: WorkerState | None = None
    # The live workers that failed it, each with the prefill worker whose hand-off it was given.
    suspects: Mapping[WorkerState, WorkerState | None] = field(default_factory=dict)
    # The format to try next with each worker that refused one, and that worker's first error.
    formats: Mapping[tuple[WorkerState, Kind], Format] = field(default_factory=dict)
    format_errors: Mapping[WorkerState, WorkerError] = field(default_factory=dict)


FIRST_ATTEMPT = History()


@lru_cache(maxsize=64)
def first_attempt(revision: Revision) -> History:
    return History(revision)
