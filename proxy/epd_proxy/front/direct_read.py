"""Reads the rest of a large body from the socket straight into its buffer.

Through aiohttp, every byte is copied three times. So we borrow the socket for exactly the bytes
that Content-Length still promises. aiohttp's parser is then given as many zeros, which is cheap,
so that it knows where the next request begins.
"""

import asyncio
from collections.abc import Callable

from aiohttp import web

_ZEROS = bytes(128 * 1024)  # few enough to stay in the processor's cache
_TURN_BYTES = 2**20


async def read_into(
    request: web.BaseRequest, rest: memoryview, on_progress: Callable[[], None]
) -> None:
    """The body must be neither chunked nor compressed, and aiohttp must hold none of it."""
    transport, owner = request.transport, request.protocol
    if transport is None or transport.is_closing():
        raise ConnectionResetError
    borrower = _Borrower(transport, owner, rest, on_progress)
    transport.set_protocol(borrower)
    try:
        await borrower.filled
    finally:
        if not transport.is_closing():
            transport.set_protocol(owner)
            transport.resume_reading()
        _feed_zeros(request, min(borrower.size, len(rest) - 1))
    # The parser must end the body at the same byte as we did, or neither can be trusted.
    ended_early = request.content.is_eof()
    _feed_zeros(request, 1)
    if ended_early or not request.content.is_eof():
        transport.abort()
        raise ConnectionResetError


def _feed_zeros(request: web.BaseRequest, count: int) -> None:
    for start in range(0, count, len(_ZEROS)):
        request.protocol.data_received(_ZEROS[: count - start])
        if not request.content.exception():
            request.content.read_nowait()


class _Borrower(asyncio.BufferedProtocol):
    def __init__(
        self,
        transport: asyncio.Transport,
        owner: asyncio.Protocol,
        rest: memoryview,
        on_progress: Callable[[], None],
    ) -> None:
        self.size = 0
        self.filled: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._transport = transport
        self._owner = owner
        self._rest = rest
        self._on_progress = on_progress

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._rest[self.size : self.size + _TURN_BYTES]

    def buffer_updated(self, nbytes: int) -> None:
        self.size += nbytes
        if self.size == len(self._rest):
            self._transport.pause_reading()  # what follows is another request
            if not self.filled.done():
                self.filled.set_result(None)
        elif not self.filled.done():
            self._on_progress()
            if nbytes == _TURN_BYTES:  # or the loop would go on reading while others wait
                self._transport.pause_reading()
                self.filled.get_loop().call_soon(self._read_on)

    def _read_on(self) -> None:
        if not (self.filled.done() or self._transport.is_closing()):
            self._transport.resume_reading()

    # aiohttp still looks after the connection, and cancels the request if it is lost.

    def connection_lost(self, error: Exception | None) -> None:
        self._owner.connection_lost(error)

    def pause_writing(self) -> None:
        self._owner.pause_writing()

    def resume_writing(self) -> None:
        self._owner.resume_writing()
