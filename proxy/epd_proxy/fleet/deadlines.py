"""The deadlines of the calls that wait on one worker."""

import asyncio
import math
from typing import Any

# Calls that fall due in close succession are ended together, in one pass over the table.
_GRAIN_SECONDS = 0.01


class Deadlines:
    """Cancels the task of an overdue call, as `asyncio.timeout` would.

    All calls share one timer, since making and cancelling one apiece is dear.
    """

    def __init__(self) -> None:
        self._due: dict[asyncio.Task[Any], float] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._rings_at = math.inf

    def start(self, task: asyncio.Task[Any], seconds: float) -> int:
        """Returns the task's count of cancels, which a failed TaskGroup can leave above zero."""
        loop = task.get_loop()
        due = self._due[task] = loop.time() + seconds
        if due < self._rings_at:
            self._ring_at(loop, due)
        return task.cancelling()

    def end(self, task: asyncio.Task[Any], cancels_at_start: int) -> bool:
        """Whether the deadline, and nothing else, has cancelled the task."""
        return self._due.pop(task, None) is None and task.uncancel() <= cancels_at_start

    def expire_all(self) -> None:
        self._expire(math.inf)

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer, self._rings_at = None, math.inf

    def _ring_at(self, loop: asyncio.AbstractEventLoop, when: float) -> None:
        self.close()
        self._timer, self._rings_at = loop.call_at(when, self._ring, loop), when

    def _ring(self, loop: asyncio.AbstractEventLoop) -> None:
        now = max(loop.time(), self._rings_at)  # a loop may round its timers down
        self.close()
        self._expire(now)
        if self._due:
            self._ring_at(loop, max(min(self._due.values()), now + _GRAIN_SECONDS))

    def _expire(self, now: float) -> None:
        for task in [task for task, due in self._due.items() if due <= now]:
            del self._due[task]
            task.cancel()
