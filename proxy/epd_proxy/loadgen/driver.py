"""One run: conversations sent by a fixed number of users, or on a schedule."""

import asyncio
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import cycle

import aiohttp

from epd_proxy.loadgen.client import Reply, send, serialise
from epd_proxy.loadgen.workload import Conversation


@dataclass
class Run:
    replies: list[Reply] = field(default_factory=list)
    duration: float = 0
    #: The most seconds by which the load generator sent a request later than scheduled.
    max_lag: float = 0


class Driver:
    def __init__(
        self,
        session: aiohttp.ClientSession,
        urls: Sequence[str],
        on_reply: Callable[[Reply], object] = lambda _: None,
    ) -> None:
        """Several URLs are replicas of one server, and take turns."""
        self._session, self._urls, self._on_reply = session, cycle(urls), on_reply
        self._run = Run()
        self._start = time.monotonic()
        self._is_stopped = False

    def stop(self) -> None:
        """Sends no more requests. The run ends once those in flight have ended."""
        self._is_stopped = True

    async def with_users(self, conversations: Sequence[Conversation], users: int) -> Run:
        waiting = iter(conversations)

        async def work() -> None:
            for conversation in waiting:
                await self._send_turns(conversation)

        async with asyncio.TaskGroup() as tasks:
            for _ in range(min(users, len(conversations))):
                tasks.create_task(work())
        return self._run

    async def on_schedule(
        self, conversations: Sequence[Conversation], arrivals: Sequence[float]
    ) -> Run:
        async with asyncio.TaskGroup() as tasks:
            for (first, *rest), arrival in zip(conversations, arrivals, strict=True):
                data, due = serialise(first.body), self._start + arrival
                await asyncio.sleep(due - time.monotonic())
                if self._is_stopped:
                    break
                tasks.create_task(self._start_conversation(data, due, rest))
                await asyncio.sleep(0)  # Lets the request start before the next body is built.
        return self._run

    async def _start_conversation(self, data: bytes, due: float, rest: Conversation) -> None:
        now = time.monotonic()
        self._run.max_lag = max(self._run.max_lag, now - due)
        # The request is timed from when it was due, so a late generator cannot hide a slow server.
        await self._send(data, min(due, now))
        await self._send_turns(rest)

    async def _send_turns(self, turns: Conversation) -> None:
        for body, pause in turns:
            if pause:
                await asyncio.sleep(pause)
            if self._is_stopped:
                return
            data = serialise(body)
            await self._send(data, time.monotonic())

    async def _send(self, data: bytes, start: float) -> None:
        reply = await send(self._session, next(self._urls), data, start)
        self._run.replies.append(reply)
        self._run.duration = time.monotonic() - self._start
        self._on_reply(reply)
