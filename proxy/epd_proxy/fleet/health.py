"""Whether a worker takes requests. It flips only after failures in a row."""

from enum import Enum


class Strike(Enum):
    """What counts against a worker. 4xx, overload and lost embeddings never do."""

    PROBE = "failed probes"
    CONNECTION = "failed connections"
    TIMEOUT = "time-outs"
    ERROR = "errors that other workers did not have"
    STREAM = "streams that broke"


# A worker that fails this way still passes its probes, so they cannot vouch for it at once.
QUARANTINED = frozenset({Strike.TIMEOUT, Strike.ERROR, Strike.STREAM})
# These show only in a whole request, and may have other causes, so the last worker stays.
CIRCUMSTANTIAL = frozenset({Strike.ERROR, Strike.STREAM})


class Health:
    def __init__(self) -> None:
        self.ejected_at: float | None = None
        self.quarantined_until = 0.0
        self._probe_run = 0
        self._call_run = 0
        self._request_run = 0

    @property
    def is_up(self) -> bool:
        return self.ejected_at is None

    def count(self, strike: Strike) -> int:
        """The length of the run that this strike extends."""
        if strike is Strike.PROBE:
            self.quarantined_until = 0  # it is plainly down, so its next good probe is news
            self._probe_run += 1
            return self._probe_run
        if strike in CIRCUMSTANTIAL:
            self._request_run += 1
            return self._request_run
        self._call_run += 1
        return self._call_run

    def call_succeeded(self) -> None:
        self._call_run = 0

    def work_succeeded(self) -> None:
        """Its part of a request has proved good to the end."""
        self._request_run = 0

    def probe_succeeded(self) -> None:
        self._probe_run = 0

    def restore(self) -> None:
        self.ejected_at = None
        self._call_run = self._request_run = 0
