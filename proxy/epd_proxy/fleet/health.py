"""Whether a worker takes requests. It flips only after failures in a row."""

from enum import Enum


class Strike(Enum):
    """What counts against a worker. 4xx, overload and lost embeddings never do."""

    PROBE = "failed probes"
    CONNECTION = "failed connections"
    TIMEOUT = "time-outs"
    ERROR = "errors that other workers did not have"


# A worker that fails this way still passes its probes, so they cannot vouch for it at once.
QUARANTINED = frozenset({Strike.TIMEOUT, Strike.ERROR})


class Health:
    def __init__(self) -> None:
        self.ejected_at: float | None = None
        self.quarantined_until = 0.0
        self._probe_run = 0
        self._call_run = 0

    @property
    def is_up(self) -> bool:
        return self.ejected_at is None

    def count(self, strike: Strike) -> int:
        """The length of the run that this strike extends."""
        if strike is Strike.PROBE:
            self._probe_run += 1
            return self._probe_run
        self._call_run += 1
        return self._call_run

    def call_succeeded(self) -> None:
        self._call_run = 0

    def probe_succeeded(self) -> None:
        self._probe_run = 0

    def restore(self) -> None:
        self.ejected_at = None
        self._call_run = 0
