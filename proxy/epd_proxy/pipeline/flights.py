"""Encoder calls in progress. They belong to no request, so that several can wait on one."""

import asyncio
import functools
from collections.abc import Callable, Coroutine
from typing import Any

from epd_proxy.fleet.hop import HopError
from epd_proxy.fleet.worker import Lease
from epd_proxy.pipeline.reuse import ItemKey
from epd_proxy.wire.encoder import Encoding

Outcome = list[Encoding] | Exception
Seat = tuple["Flight", int]  # an item's flight, and its place in it
Waiter = Callable[["Flight", Outcome], None]


class Flight:
    """One call to one encoder, for one or more items."""

    def __init__(self) -> None:
        self.leases: list[Lease] = []  # one per item, in order
        self.keys: list[ItemKey] = []  # under which others can join
        self.waiters: set[Waiter] = set()
        self.task: asyncio.Task[None] | None = None


class Flights:
    def __init__(self) -> None:
        self._joinable: dict[ItemKey, Seat] = {}
        self._running: set[asyncio.Task[None]] = set()

    def __len__(self) -> int:
        return len(self._running)

    def find(self, key: ItemKey) -> Seat | None:
        return self._joinable.get(key)

    def offer(self, key: ItemKey, seat: Seat) -> None:
        if self._joinable.setdefault(key, seat) is seat:
            seat[0].keys.append(key)

    def start(
        self, flight: Flight, call: Callable[[], Coroutine[Any, Any, list[Encoding]]]
    ) -> None:
        flight.task = asyncio.create_task(self._fly(flight, call))
        self._running.add(flight.task)
        flight.task.add_done_callback(functools.partial(self._finished, flight))

    def leave(self, flight: Flight, waiter: Waiter) -> None:
        flight.waiters.discard(waiter)
        if not flight.waiters:
            self._withdraw(flight)
            if flight.task is not None:
                flight.task.cancel()

    async def close(self) -> None:
        for task in self._running:
            task.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)

    async def _fly(
        self, flight: Flight, call: Callable[[], Coroutine[Any, Any, list[Encoding]]]
    ) -> None:
        outcome: Outcome
        try:
            outcome = await call()
        except HopError as failure:
            outcome = failure.copy()
        except Exception as fault:  # ours; the waiters report it
            outcome = fault
        self._withdraw(flight)
        for waiter in flight.waiters:
            waiter(flight, outcome)

    def _finished(self, flight: Flight, task: asyncio.Task[None]) -> None:
        self._running.discard(task)
        flight.waiters.clear()
        flight.task = None

    def _withdraw(self, flight: Flight) -> None:
        for key in flight.keys:
            del self._joinable[key]
        flight.keys.clear()
        for lease in flight.leases:
            lease.release()
