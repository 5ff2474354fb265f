"""The supervisor's private channel to a serving process. Unlike the bus, it may carry keys."""

import asyncio
import contextlib
import itertools
import pickle
from collections.abc import Awaitable, Callable

from epd_proxy.cluster.hub import Pair
from epd_proxy.fleet.membership import Membership


class Channel:
    """The supervisor's end of the channel."""

    def __init__(self, pair: Pair) -> None:
        self._pair = pair
        self._numbers = itertools.count()
        self._awaited: dict[int, asyncio.Future[bool]] = {}
        self._is_cut = False

    async def send(self, membership: Membership | None, seconds: float) -> bool:
        """Returns whether the process applied the membership in time. None is only a ping."""
        if self._is_cut:
            return False
        done = self._awaited[number := next(self._numbers)] = asyncio.Future()
        self._pair.send(pickle.dumps((number, membership)))
        try:
            with contextlib.suppress(TimeoutError):
                return await asyncio.wait_for(done, seconds)
            return False
        finally:
            del self._awaited[number]

    async def run(self) -> None:
        """Runs until the process has gone. Cancelling this tells the process to drain."""
        try:
            await self._pair.pass_on(lambda number: self._settle(int(number), True))
        finally:
            self._is_cut = True
            self._pair.close()
            for number in self._awaited:
                self._settle(number, False)

    def _settle(self, number: int, has_worked: bool) -> None:
        if (done := self._awaited.get(number)) and not done.done():
            done.set_result(has_worked)


async def follow(pair: Pair, apply: Callable[[Membership], Awaitable[None]]) -> None:
    """The process's end of the channel. Returns once the supervisor has closed it, or died."""

    async def take(number: int, membership: Membership | None) -> None:
        if membership is not None:
            await apply(membership)
        pair.send(b"%d" % number)

    async with asyncio.TaskGroup() as tasks:
        await pair.pass_on(lambda frame: tasks.create_task(take(*pickle.loads(frame))))
