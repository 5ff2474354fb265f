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
    """How far the repair of a lost embedding has gone. The steps are taken in this order."""

    NONE = auto()
    RENAMED = auto()  # The media was encoded again under new uuids, for the same consumer.
    MOVED = auto()  # Another consumer was given those embeddings.
    RAW = auto()  # The consumer was sent the media itself, to encode.


@dataclass(frozen=True, slots=True)
class History:
    revision: Revision | None = None  # If set, only this revision's workers are used.
    stored_on: WorkerState | None = None  # The worker with the stored response, even if draining.
    attempts: int = 0  # How many attempts have failed.
    resumes: int = 0  # How often the stream has broken. Each break resets the other fields.
    # These workers are not tried again: they were unreachable or gone, or they refused.
    excluded: frozenset[WorkerState] = frozenset()
    failed: frozenset[WorkerState] = frozenset()  # These are tried again only as a last resort.
    refusals: tuple[WorkerError, ...] = ()
    # When a worker of each stage was first found to have died with this request.
    deaths: Mapping[Stage, float] = field(default_factory=dict)
    timed_out: WorkerError | None = None  # The only time-out that has been retried.
    # The prefill and decode workers that the next attempt should use again.
    kept: Mapping[Stage, Choice] = field(default_factory=dict)
    has_handoff: bool = False  # Whether a finished prefill is waiting, unseen by any decoder.
    # Each stage has its own retries, so that a failed encoder leaves some for decode.
    retries: Mapping[Stage, int] = field(default_factory=dict)
    encode_retried_at: float = 0
    # The worker that failed the first attempt while standing in for an earlier stage.
    failed_bypass: tuple[WorkerState, Ability] | None = None
    repair: Repair = Repair.NONE
    repaired_on: WorkerState | None = None
    # The live workers that failed the request, each with the prefill worker that it read from.
    suspects: Mapping[WorkerState, WorkerState | None] = field(default_factory=dict)
    # The format to try next with each worker that refused one, and that worker's first error.
    formats: Mapping[tuple[WorkerState, Kind], Format] = field(default_factory=dict)
    format_errors: Mapping[WorkerState, WorkerError] = field(default_factory=dict)


FIRST_ATTEMPT = History()


@lru_cache(maxsize=64)
def first_attempt(revision: Revision) -> History:
    return History(revision)
