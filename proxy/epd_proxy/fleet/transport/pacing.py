"""While the process is short of CPU, it reads each quick stream only every 50 ms.

Most of a token's cost is the read and the write, which several tokens can then share. That delays
them by 25 ms on average, so it is not done otherwise, and never before a stream's first token.
"""

import asyncio
import math
from collections import deque
from collections.abc import Callable
from pathlib import Path
from time import monotonic, thread_time

_REST_SECONDS = 0.05
_QUICK_SECONDS = 0.035  # Only streams with tokens this close are paced, or no read is saved.
_LOOK_SECONDS, _WAKE_SECONDS = 0.125, 0.005
_BUSY_PART = 0.5  # CPU is short if the process runs, or waits for a core, this much of the time.
_LASTING_LOOKS = 3  # CPU must be short in this many checks, and not for one costly request.
_KEPT_SECONDS = 3  # Pacing hides the shortage, so it is lifted this often to check again.


class Pacer:
    def __init__(self) -> None:
        self.is_on = False
        self._loop = asyncio.get_running_loop()
        self._resting: deque[tuple[float, Callable[[bool], None]]] = deque()

    async def run(self) -> None:
        short, short_at = 0, -math.inf
        while True:
            began_at, busy = monotonic(), _busy_seconds()
            await asyncio.sleep(_LOOK_SECONDS)
            if _busy_seconds() - busy > _BUSY_PART * ((now := monotonic()) - began_at):
                short = min(short + 1, _LASTING_LOOKS)
                short_at = now if short == _LASTING_LOOKS else short_at
            elif not self.is_on:
                short = max(short - 1, 0)
            self.is_on = now - short_at < _KEPT_SECONDS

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
        return thread_time() + int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9
    except OSError:
        return thread_time()
