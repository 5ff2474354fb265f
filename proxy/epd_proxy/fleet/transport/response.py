"""A worker's response as it arrives."""

import asyncio
from collections.abc import Callable
from typing import Protocol

_PAUSE_ABOVE_BYTES = 256 * 1024
_MAX_REPLY_BYTES = 2**30


class TransportError(Exception):
    def __init__(self, reason: str, *, delivered: bool = True) -> None:
        super().__init__(reason)
        self.delivered = delivered  # whether the worker may have seen the request


class SilenceError(Exception):
    """A stream sent nothing for too long."""


class Source(Protocol):
    def set_reading(self, is_reading: bool) -> None: ...
    def abort(self, reason: str) -> None: ...


class Response:
    """Must be closed. Closing it before its end closes the connection, which aborts the work."""

    def __init__(self, source: Source, loop: asyncio.AbstractEventLoop) -> None:
        self.status = 0
        self.headers: dict[bytes, bytes] = {}  # names in lower case
        self._source: Source | None = source  # None once it has ended, well or not
        self._loop = loop
        self._chunks: list[bytes] = []
        self._buffered = 0
        self.failure: str | None = None
        # Done when the status is known, or the connection has failed without one.
        self.head = self._waiter = loop.create_future()
        self._wants_all = False
        self._deliver: Callable[[bytes], bool] | None = None
        self._received_at = 0.0

    def header(self, name: bytes) -> str | None:
        value = self.headers.get(name)
        return None if value is None else value.decode("latin-1")

    async def read(self) -> bytes:
        self._wants_all = True
        while self._source is not None:
            self._source.set_reading(True)
            await self._wait()
        self._raise_failure()
        return self._take()

    async def chunk(self) -> bytes:
        """What has arrived since the last call; empty at the end."""
        while not self._chunks and self._source is not None:
            await self._wait()
        if not self._chunks:
            self._raise_failure()
        return self._take()

    async def forward(self, deliver: Callable[[bytes], bool], idle_seconds: float) -> bool:
        """Call `deliver` from the read callback. True at the end; False if it says stop."""
        if self._chunks and not deliver(self._take()):
            return False
        self._deliver, self._received_at = deliver, self._loop.time()
        try:
            while self._source is not None and self._deliver is not None:
                # One timer per idle period, not one per chunk.
                left = self._received_at + idle_seconds - self._loop.time()
                if left <= 0.001:
                    raise SilenceError
                timer = self._loop.call_later(left, self._wake)
                try:
                    await self._wait()
                finally:
                    timer.cancel()
            if self._deliver is None:
                return False
        finally:
            self._deliver = None
        self._raise_failure()
        return True

    def close(self) -> None:
        if self._source is not None:
            self._source.abort("closed")

    # The rest is for the connection.

    def on_head(self, status: int) -> None:
        self.status = status
        self._wake()

    def on_body(self, pieces: list[bytes]) -> None:
        """Empties `pieces`."""
        chunk = b"".join(pieces)
        pieces.clear()
        if self._deliver is not None:
            self._received_at = self._loop.time()
            if not self._deliver(chunk):
                self._deliver = None
                self._wake()
            return
        self._chunks.append(chunk)
        self._buffered += len(chunk)
        if not self._wants_all:
            self._wake()
            if self._buffered > _PAUSE_ABOVE_BYTES and self._source is not None:
                self._source.set_reading(False)
        elif self._buffered > _MAX_REPLY_BYTES and self._source is not None:
            self._source.abort("reply too large")

    def on_end(self, failure: str | None) -> None:
        self._source, self.failure = None, failure
        self._wake()

    def _take(self) -> bytes:
        data = b"".join(self._chunks)
        self._chunks.clear()
        self._buffered = 0
        if self._source is not None:
            self._source.set_reading(True)
        return data

    def _wait(self) -> asyncio.Future[None]:
        self._waiter = self._loop.create_future()
        return self._waiter

    def _wake(self) -> None:
        if not self._waiter.done():
            self._waiter.set_result(None)

    def _raise_failure(self) -> None:
        if self.failure is not None:
            raise TransportError(self.failure)
