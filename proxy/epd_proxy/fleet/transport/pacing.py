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
_QUICK_SECONDS = 0.035  # A rest has its own cost, so it must spare some reads.
_LOOK_SECONDS, _WAKE_SECONDS = 0.125, 0.005
_BUSY_PART = 0.5  # It is short of CPU if it runs, or waits for a core, more than this of the time.
_LASTING_LOOKS = 3  # One costly request is no shortage.
_KEPT_SECONDS = 3  # Pacing ends the shortage, so it is lifted now and then to see.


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
        """`gap` is the time between the stream's tokens."""
        if gap > _QUICK_SECONDS:
            return
        set_reading(False)
        if not self._resting:
            self._loop.call_later(_REST_SECONDS, self._wake)
        self._resting.append((monotonic() + _REST_SECONDS, set_reading))

    def _wake(self) -> None:
        """A few at a time, since all at once would hold up a first token."""
        resting, now = self._resting, monotonic()
        while resting and resting[0][0] < now + _WAKE_SECONDS:
            resting.popleft()[1](True)
        if resting:
            self._loop.call_later(resting[0][0] - now, self._wake)


def _busy_seconds() -> float:
    """Only Linux says how long a thread has waited for a core."""
    try:
        return thread_time() + int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9
    except OSError:
        return thread_time()
