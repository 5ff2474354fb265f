"""Keeps retries from multiplying an outage."""

_EARNED_PER_SUCCESS = 0.2
_EARNED_PER_SECOND = 1


class RetryBudget:
    """Only retries that fail are charged.

    So all of a dead worker's requests can move at once, however many they are, while a fleet that
    fails everything soon gets about one attempt per request.
    """

    def __init__(self, size: int, now: float) -> None:
        self.size = size
        self.successes = 0  # Requests that have succeeded since the balance was last read.
        self._balance = float(size)
        self._read_at = now

    def balance(self, now: float) -> float:
        earned = (now - self._read_at) * _EARNED_PER_SECOND + self.successes * _EARNED_PER_SUCCESS
        self._balance = min(self._balance + earned, self.size)
        self._read_at, self.successes = now, 0
        return self._balance

    def charge(self, retries: int) -> None:
        self._balance = max(self._balance - retries, 0)
