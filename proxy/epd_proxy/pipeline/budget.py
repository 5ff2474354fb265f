"""Keeps retries from multiplying an outage."""

import time

_EARNED_PER_SUCCESS = 0.2
_EARNED_PER_SECOND = 1


class RetryBudget:
    """Only retries that fail are charged.

    A dead worker's requests can thus all move at once, however many they are, while a fleet
    that fails everything soon gets about one try per request.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self._tokens = float(size)
        self._counted_at = time.monotonic()

    def allows_retry(self) -> bool:
        now = time.monotonic()
        self._earn((now - self._counted_at) * _EARNED_PER_SECOND)
        self._counted_at = now
        return self._tokens >= 1

    def retry_failed(self) -> None:
        self._tokens = max(self._tokens - 1, 0)

    def request_succeeded(self) -> None:
        self._earn(_EARNED_PER_SUCCESS)

    def _earn(self, tokens: float) -> None:
        self._tokens = min(self._tokens + tokens, self.size)
