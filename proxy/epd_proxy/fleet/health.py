"""Whether a worker takes requests. It is ejected only after several failures in a row."""

from enum import Enum


class Strike(Enum):
    """What counts against a worker. A 4xx, an overload and a lost embedding never do."""

    PROBE = "failed probes"
    CONNECTION = "failed connections"
    TIMEOUT = "time-outs"
    ERROR = "errors that other workers did not have"
    STREAM = "streams that broke"


# A worker that fails in these ways still passes its probes, so a probe cannot bring it back early.
QUARANTINED = frozenset({Strike.TIMEOUT, Strike.ERROR, Strike.STREAM})
# These may have a cause outside the worker, so they never eject the last worker of a pool.
CIRCUMSTANTIAL = frozenset({Strike.ERROR, Strike.STREAM})


class Health:
    """Each counter holds failures in a row, and a success of its kind sets it to zero."""

    __slots__ = (
        *("ejected_at", "failed_calls", "failed_probes", "failed_requests", "is_up"),
        "quarantined_until",
    )

    def __init__(self) -> None:
        self.is_up = True
        self.ejected_at: float | None = None
        self.quarantined_until = 0.0
        self.failed_probes = 0
        self.failed_calls = 0
        self.failed_requests = 0

    def count(self, strike: Strike) -> int:
        """Returns how many failures of this kind there have now been in a row."""
        if strike is Strike.PROBE:
            self.quarantined_until = 0  # It is plainly down, so a good probe will mean a restart.
            self.failed_probes += 1
            return self.failed_probes
        if strike in CIRCUMSTANTIAL:
            self.failed_requests += 1
            return self.failed_requests
        self.failed_calls += 1
        return self.failed_calls

    def eject(self, now: float, quarantine: float) -> None:
        self.is_up, self.ejected_at, self.quarantined_until = False, now, now + quarantine

    def restore(self) -> None:
        self.is_up, self.ejected_at = True, None
        self.failed_calls = self.failed_requests = 0
