"""Bounds the requests that run, those that wait, and the bytes that their bodies hold."""

import asyncio
from collections import OrderedDict

from epd_proxy.config import Config
from epd_proxy.errors import ProxyError


def _busy(setting: str) -> ProxyError:
    return ProxyError(429, f"The proxy is at capacity ({setting}); try again", retry_after="1")


class Ticket:
    """One request's place. Its methods may be repeated."""

    def __init__(self, admission: "Admission", size: int) -> None:
        self._admission = admission
        self.size = size
        self.is_running = False

    def grow_to(self, size: int) -> None:
        """For bytes that were not announced. It cannot wait, as two growing bodies could jam."""
        if size > self.size:
            if not self._admission.has_bytes(size - self.size):
                raise _busy("limits.max_held_bytes")
            self._admission.held_bytes += size - self.size
            self.size = size

    def free_body(self) -> None:
        if self.is_running:
            self._admission.held_bytes -= self.size
            self.size = 0
            self._admission.admit_waiting()

    def release(self) -> None:
        if self.is_running:
            self._admission.in_flight -= 1
            self.free_body()
            self.is_running = False


class Admission:
    def __init__(self, config: Config) -> None:
        self.in_flight = 0
        self.held_bytes = 0
        self._waiting: OrderedDict[Ticket, asyncio.Future[None]] = OrderedDict()
        self.configure(config)

    def configure(self, config: Config) -> None:
        self._limits, self._wait_seconds = config.limits, config.timeouts.queue
        self.admit_waiting()

    @property
    def queued(self) -> int:
        return len(self._waiting)

    async def admit(self, size: int) -> Ticket:
        """First come, first served, so that small bodies cannot starve a large one."""
        ticket = Ticket(self, size)
        if not self._waiting and self._start(ticket):
            return ticket
        if len(self._waiting) >= self._limits.max_queue:
            raise _busy("limits.max_queue")
        admitted = self._waiting[ticket] = asyncio.get_running_loop().create_future()
        try:
            async with asyncio.timeout(self._wait_seconds):
                await admitted
        except BaseException as error:
            self._waiting.pop(ticket, None)
            ticket.release()  # its turn may have come in the same instant
            self.admit_waiting()
            if isinstance(error, TimeoutError):
                raise _busy("timeouts.queue") from None
            raise
        return ticket

    def has_bytes(self, size: int) -> bool:
        return self.held_bytes + size <= self._limits.max_held_bytes

    def admit_waiting(self) -> None:
        while self._waiting and self._start(next(iter(self._waiting))):
            _, admitted = self._waiting.popitem(last=False)
            if not admitted.done():
                admitted.set_result(None)

    def _start(self, ticket: Ticket) -> bool:
        if self.in_flight < self._limits.max_in_flight and self.has_bytes(ticket.size):
            self.in_flight += 1
            self.held_bytes += ticket.size
            ticket.is_running = True
        return ticket.is_running
