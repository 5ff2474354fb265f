"""Runs a fleet's scheduler on the event loop, and wakes the requests that wait."""

import asyncio
from collections.abc import Callable
from time import monotonic

from epd_proxy.scheduling.events import Event, Left
from epd_proxy.scheduling.jobs import Job, Plan
from epd_proxy.scheduling.scheduler import TICK_SECONDS, Scheduler

_REST = 4  # After a pass over the queue, wait this many times its length before the next.


class Dispatcher:
    def __init__(self) -> None:
        self.scheduler = Scheduler()
        self.on_news: Callable[[], object] = lambda: None  # Called while the journal has news.
        self._waiting: dict[Job, tuple[Callable[[Plan], None], asyncio.Future[None]]] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._rings_at = self._rested_at = 0.0

    def apply(self, event: Event) -> None:
        self.scheduler.apply(event)
        if self._waiting:
            self._tick_at(self._rested_at)
        if (journal := self.scheduler.journal) and journal.has_news:
            self.on_news()

    async def wait(self, job: Job, begin: Callable[[Plan], None]) -> None:
        """Waits while a job is held. `begin` starts the job's calls when its turn comes."""
        turn = asyncio.get_running_loop().create_future()
        self._waiting[job] = (begin, turn)
        self._tick_at(self._rested_at)
        try:
            await turn
        finally:
            if self._waiting.pop(job, None):
                self.apply(Left(job))

    def refuse(self, job: Job, error: Exception) -> None:
        _, turn = self._waiting.pop(job)
        self.apply(Left(job))
        if not turn.done():
            turn.set_exception(error)

    def tick(self) -> None:
        for job, verdict in self.scheduler.tick(now := monotonic()):
            begin, turn = self._waiting.pop(job)
            if turn.done():  # The client has just hung up.
                continue
            try:
                if isinstance(verdict, Exception):
                    turn.set_exception(verdict)
                else:
                    begin(verdict)
                    turn.set_result(None)
            except Exception as error:  # Only this request fails, and the pass goes on.
                turn.set_exception(error)
        if self._timer is not None:
            self._timer.cancel()
        self._timer, self._rested_at = None, now + (monotonic() - now) * (1 + _REST)
        if self._waiting:
            self._tick_at(max(now + TICK_SECONDS, self._rested_at))
        if (journal := self.scheduler.journal) and journal.has_news:
            self.on_news()

    def _tick_at(self, when: float) -> None:
        if self._timer is None or when < self._rings_at:
            if self._timer is not None:
                self._timer.cancel()
            self._timer = asyncio.get_running_loop().call_later(when - monotonic(), self.tick)
            self._rings_at = when
