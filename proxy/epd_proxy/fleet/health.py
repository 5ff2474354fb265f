"""What a worker's failures say about it. The rules are pure; `Pool` applies their verdicts.

- A worker that is *gone* is ejected, however many others are gone too.
- A worker that is *slow* gets a smaller share. It is ejected only if it has delivered nothing while
  its peers have, and never if that would leave less than half of its pool.
- A worker that *refuses* what its peers accept is backed off: it is passed over for a while.
- A fault of this process, or of the request, counts against no worker.
"""

from collections.abc import Collection, Hashable
from dataclasses import dataclass, field
from enum import Enum

_FIRST_BACKOFF_SECONDS = 0.125
_LONGEST_BACKOFF_SECONDS = 2
_MAX_BACKOFFS = 64
_LEAST_SHARE = 0.1
_SHARE_REGAINED_PER_SECOND = 0.1


class Reason(Enum):
    """Why a worker is not simply up. Each value is shown to the operator."""

    UNREACHABLE = "connections to it fail"
    PROBE_FAILS = "its probe fails"
    FROZEN = "it answers neither probes nor requests"
    STUCK = "its requests time out, and it delivers nothing"
    ERRORS = "it fails requests that other workers serve"
    BROKEN_STREAMS = "its streams break"
    BUSY = "it answers 429 or 503"
    PAUSED = "its engine is paused or asleep"
    LACKS_MODEL = "it answers 404 to a model or route that other workers serve"
    REFUSES_KEY = "it refuses a key that other workers accept"
    LATE = "its probes or requests are late"
    RETURNED = "it has just come back"


GONE = frozenset({Reason.UNREACHABLE, Reason.PROBE_FAILS})
# A worker that fails in these ways still passes probes, so a probe must not end its quarantine.
QUARANTINED = frozenset({Reason.STUCK, Reason.ERRORS, Reason.BROKEN_STREAMS})
EVERYTHING = ""  # The subject of a backoff that applies to every request.


@dataclass
class Backoff:
    reason: Reason
    since: float
    seconds: float
    until: float


@dataclass(slots=True, eq=False)
class Health:
    is_up: bool = True
    reason: Reason | None = None  # Why the worker is ejected, or has a reduced share.
    since: float = 0
    quarantined_until: float = 0
    share: float = 1  # The part of its configured weight that the worker gets.
    share_at: float = 0
    delivered_at: float = 0  # When the worker last sent a token or a successful reply.
    served_at: float = 0  # When the worker last completed an answer.
    probe_passed_at: float = 0
    is_unreached: bool = False  # Whether the latest connection to it failed.
    # Each of these counts failures in a row, and a success of its kind sets it to zero.
    failed_probes: int = 0
    failed_calls: int = 0
    failed_requests: int = 0
    failing_since: float = 0  # When the current run of broken streams began.
    # Keyed by what the worker refuses: every request, one model or one key.
    backoffs: dict[Hashable, Backoff] = field(default_factory=dict)

    def eject(self, reason: Reason, now: float, quarantine: float) -> None:
        self.is_up, self.reason, self.since = False, reason, now
        self.quarantined_until = now + (quarantine if reason in QUARANTINED else 0)

    def restore(self, now: float) -> None:
        """Starts at a small share, or a cold worker with no load would get every request."""
        self.is_up, self.reason, self.since = True, Reason.RETURNED, now
        self.share, self.share_at = _LEAST_SHARE, now
        self.failed_calls = self.failed_requests = 0
        self.is_unreached = False
        self.backoffs.clear()

    def slow_down(self, now: float) -> None:
        """Halves the share, but at most once a second, since late calls come in bursts."""
        if self.is_up and now > self.share_at:
            self.share, self.share_at = max(self.share / 2, _LEAST_SHARE), now + 1
            if self.reason is not Reason.LATE:
                self.reason, self.since = Reason.LATE, now

    def back_off(self, subject: Hashable, reason: Reason, now: float, least: float = 0) -> bool:
        """Starts a backoff, or doubles one that has run out. Returns whether it is new."""
        backoff = self.backoffs.get(subject)
        if backoff is None:
            if len(self.backoffs) >= _MAX_BACKOFFS:
                del self.backoffs[next(iter(self.backoffs))]
            seconds = max(_FIRST_BACKOFF_SECONDS, least)
            self.backoffs[subject] = Backoff(reason, now, seconds, now + seconds)
            return True
        if now >= backoff.until or least:
            backoff.seconds = least or min(2 * backoff.seconds, _LONGEST_BACKOFF_SECONDS)
            backoff.reason, backoff.until = reason, now + backoff.seconds
        return False

    def is_backed_off(self, subjects: Collection[Hashable], now: float) -> bool:
        return any(key in subjects and now < each.until for key, each in self.backoffs.items())

    def is_passed_over(self, reason: Reason) -> bool:
        """Whether the worker is backed off from every request, for that reason."""
        return EVERYTHING in self.backoffs and self.backoffs[EVERYTHING].reason is reason

    def tick(self, now: float) -> None:
        """Grows the share back, and forgets backoffs that were not renewed."""
        if self.is_up and self.share < 1 and now > self.share_at:
            self.share = min(self.share + (now - self.share_at) * _SHARE_REGAINED_PER_SECOND, 1)
            self.share_at = now
            if self.share == 1:
                self.reason, self.since = None, now
        for subject, backoff in list(self.backoffs.items()):
            if now > backoff.until + _LONGEST_BACKOFF_SECONDS:
                del self.backoffs[subject]

    def state(self, now: float) -> tuple[str, Reason | None, float]:
        """The state's name, its reason, and when it began."""
        if not self.is_up:
            return "ejected", self.reason, self.since
        for backoff in self.backoffs.values():
            # The worker is tried again between two backoffs, which is no change of state.
            if now < backoff.until + 1:
                return "backed_off", backoff.reason, backoff.since
        if self.reason is Reason.LATE and self.failed_probes > 1:  # No peer could confirm it.
            return "reduced", Reason.FROZEN, self.since
        return ("up" if self.reason is None else "reduced"), self.reason, self.since


def is_silent_alone(health: Health, pool: Collection[Health], since: float) -> bool:
    """Whether a worker has delivered nothing since `since`, while one of its peers has."""
    return health.delivered_at < since and any(peer.delivered_at >= since for peer in pool)


def may_eject(reason: Reason, pool: Collection[Health]) -> bool:
    """At most half of a pool is ejected for causes that may lie outside the workers."""
    if reason in GONE:
        return True
    up = sum(peer.is_up for peer in pool)
    doubted = sum(not peer.is_up and peer.reason not in GONE for peer in pool)
    return doubted + 1 <= (up + doubted) // 2
