"""While the process is short of CPU, it reads each quick stream only every 50 ms.

Most of a token's cost is the read and the write, which several tokens can then share. That delays
them by 25 ms on average, so it is not done otherwise, and never before a stream's first token.
"""

import asyncio
import math
from collections import deque
from collections.abc import Callable
from time import monotonic, thread_time

_REST_SECONDS = 0.05
_QUICK_SECONDS = 0.035  # Only streams with tokens this close are paced, or no read is saved.
_WAKE_SECONDS = 0.005
_BUSY_PART = 0.5  # CPU is short if the process runs, or waits for a core, this much of the time.
_LASTING_LOOKS = 3  # CPU must be short in this many checks, and not for one costly request.
_KEPT_SECONDS = 3  # Pacing hides the shortage, so it is lifted this often to check again.


class Pacer:
    def __init__(self) -> None:
        self.is_on = False
        self._loop = asyncio.get_running_loop()
        self._resting: deque[tuple[float, Callable[[bool], None]]] = deque()
        self._looked_at, self._busy = monotonic(), _busy_seconds()
        self._short, self._short_at = 0, -math.inf

    def look(self, now: float) -> None:
        """Checks whether CPU is short. Call it several times a second."""
        busy = _busy_seconds()
        if busy - self._busy > _BUSY_PART * (now - self._looked_at):
            self._short = min(self._short + 1, _LASTING_LOOKS)
            self._short_at = now if self._short == _LASTING_LOOKS else self._short_at
        elif not self.is_on:
            self._short = max(self._short - 1, 0)
        self._looked_at, self._busy = now, busy
        self.is_on = now - self._short_at < _KEPT_SECONDS

    def rest(self, set_reading: Callable[[bool], None], gap: float) -> None:
        """Stops reading a stream for a moment. `gap` is the time between its tokens."""
        if gap > _QUICK_SECONDS:
            return
        set_reading(False)
        if not self._resting:
            self._loop.call_later(_REST_SECONDS, self._wake)
        self._resting.append((monotonic() + _REST_SECONDS, set_reading))

    def _wake(self) -> None:
        """Resumes a few streams at a time, since all at once would delay a first token."""
        resting, now = self._resting, monotonic()
        while resting and resting[0][0] < now + _WAKE_SECONDS:
            resting.popleft()[1](True)
        if resting:
            self._loop.call_later(resting[0][0] - now, self._wake)


def _busy_seconds() -> float:
    """The thread's CPU time, plus its wait for a core where Linux reports that."""
    try:
        with open("/proc/thread-self/schedstat", "rb", buffering=0) as figures:
            return thread_time() + int(figures.read(100).split()[1]) / 1e9
    except OSError:
        return thread_time()
