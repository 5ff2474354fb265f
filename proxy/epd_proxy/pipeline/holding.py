"""Requests that wait here for room on a worker, where they can still be put in a better order.

Those that can meet the objective go first, the cheapest of them first, since that serves the most
in time. The late ones take what room is left, oldest first, until `timeouts.queue` runs out.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from time import monotonic

from epd_proxy.errors import at_capacity
from epd_proxy.fleet.policies.least_work import Demand
from epd_proxy.pipeline.admission import Admission
from epd_proxy.pipeline.plan import Plan

_PASS_SECONDS = 0.02
# A pass ends after this many requests have found no room, which bounds its cost.
_TIMELY_MISSES, _LATE_MISSES = 8, 2


@dataclass(slots=True, eq=False)
class _Waiter:
    demand: Demand
    seconds: float  # Of its work.
    encodes: bool  # Whether it is the encoders that it needs next.
    late_at: float
    refused_at: float
    turn: asyncio.Future[None] | None = None


class _Line:
    def __init__(self) -> None:
        self.timely: dict[_Waiter, None] = {}
        self.late: dict[_Waiter, None] = {}
        self.task: asyncio.Task[None] | None = None


class Holding:
    def __init__(self, admission: Admission) -> None:
        self._admission = admission
        self._lines: dict[str, _Line] = {}  # By fleet, while any request waits.

    def counts(self) -> dict[str, int]:
        return {name: len(line.timely) + len(line.late) for name, line in self._lines.items()}

    def is_in_the_way(self, fleet: str) -> bool:
        """Whether a new request must take its place behind others."""
        return fleet in self._lines and bool(self._lines[fleet].timely)

    async def wait(
        self, fleet: str, demand: Demand, made: Plan, replan: Callable[[], Plan], refused_at: float
    ) -> Plan:
        """Returns a plan that can start now, and must be begun with no `await` in between."""
        line = self._lines.setdefault(fleet, _Line())
        line.task = line.task or asyncio.create_task(self._serve(fleet, line))
        # A request too large ever to be in time would otherwise always go last.
        late_at = demand.due - min(made.seconds, (demand.ttft or 0) / 2)
        waiter = _Waiter(demand, made.seconds, made.encodes, late_at, refused_at)
        (line.late if demand.is_late else line.timely)[waiter] = None
        try:
            while True:
                waiter.turn = asyncio.get_running_loop().create_future()
                await waiter.turn
                if not (made := replan()).wait:
                    return made
                waiter.seconds = made.seconds
        finally:
            line.timely.pop(waiter, None)
            line.late.pop(waiter, None)

    async def close(self) -> None:
        tasks = [line.task for line in self._lines.values() if line.task]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _serve(self, fleet: str, line: _Line) -> None:
        while line.timely or line.late:
            await asyncio.sleep(_PASS_SECONDS)
            self._sort_out(line, monotonic())
            await _give_turns(sorted(line.timely, key=_work), line.timely, _TIMELY_MISSES)
            await _give_turns(list(line.late), line.late, _LATE_MISSES)
        del self._lines[fleet]

    def _sort_out(self, line: _Line, now: float) -> None:
        for waiter in [each for each in line.timely if now > min(each.late_at, each.refused_at)]:
            del line.timely[waiter]
            line.late[waiter], waiter.demand.is_late = None, True
        # Late requests must not fill the proxy, or no new one would get in while it is timely.
        for waiter in islice(line.late, len(self._admission.waiting)):
            _refuse(waiter, "limits.max_in_flight")
        for waiter in line.late:
            if now > waiter.refused_at:
                _refuse(waiter, "timeouts.queue")


def _work(waiter: _Waiter) -> float:
    return waiter.seconds


def _refuse(waiter: _Waiter, limit: str) -> None:
    if waiter.turn is not None and not waiter.turn.done():
        waiter.turn.set_exception(at_capacity(limit))


async def _give_turns(order: list[_Waiter], waiting: dict[_Waiter, None], most_misses: int) -> None:
    misses = [0, 0]  # Requests that wait for the encoders must not keep the others waiting.
    for waiter in order:
        if misses[waiter.encodes] < most_misses and waiter.turn and not waiter.turn.done():
            waiter.turn.set_result(None)
            await asyncio.sleep(0)  # It plans and takes its worker before the next one looks.
            misses[waiter.encodes] += waiter in waiting
