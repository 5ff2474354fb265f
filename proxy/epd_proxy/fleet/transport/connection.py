"""One connection to a worker, which carries one exchange at a time."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from typing import cast

import httptools

from epd_proxy.fleet.transport.response import Response
from epd_proxy.wire.body import Buffer

# TLS, and event loops other than uvloop, copy all that they are given.
_WRITE_BYTES = 2 * 2**20
_JOINED_BYTES = 64 * 1024  # copying this much costs less than a gathering write
_MAX_HEAD_BYTES = 2**20


class Connection(asyncio.Protocol):
    def __init__(self, on_idle: Callable[["Connection"], None]) -> None:
        self.is_open = True
        self.has_answered = False  # any byte of the current exchange
        self.last_write_at = 0.0
        self.idle_since = 0.0
        self._on_idle = on_idle
        self._loop = asyncio.get_running_loop()
        self._transport: asyncio.Transport
        # The parser collects the body's pieces itself, and each read hands them on together.
        self._pieces: list[bytes] = []
        self.on_body = self._pieces.append
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)
        self._response: Response | None = None
        self._unsent: deque[Buffer] = deque()
        self._may_write = True
        self._is_reading = True
        self._head_bytes = 0
        self._is_reusable = False

    def exchange(self, pieces: Sequence[Buffer], size: int) -> Response:
        response = self._response = Response(self, self._loop)
        self.has_answered, self._head_bytes = False, 0
        if not self.is_open or self._transport.is_closing():
            self.abort("connection closed")
        elif size <= _JOINED_BYTES:
            self._transport.write(b"".join(pieces))
        else:
            self._unsent.extend(pieces)
            self._write_more()
        self.last_write_at = self._loop.time()
        return response

    def set_reading(self, is_reading: bool) -> None:
        if is_reading != self._is_reading and self.is_open:
            self._is_reading = is_reading
            (self._transport.resume_reading if is_reading else self._transport.pause_reading)()

    def abort(self, reason: str) -> None:
        self._end(reason)
        self._transport.abort()

    def _end(self, failure: str | None) -> None:
        self.is_open, self._parser = False, None  # the parser refers back to us
        self._unsent.clear()
        if self._response is not None:
            self._response.on_end(failure)
            self._response = None

    def _write_more(self) -> None:
        unsent = self._unsent
        while unsent and self._may_write and not self._transport.is_closing():
            batch, room = [], _WRITE_BYTES
            while unsent and room:
                piece = memoryview(unsent.popleft())
                if len(piece) > room:
                    unsent.appendleft(piece[room:])
                batch.append(piece[:room])
                room -= len(batch[-1])
            self._transport.writelines(batch)
            self.last_write_at = self._loop.time()

    # Called by the event loop.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def pause_writing(self) -> None:
        self._may_write = False

    def resume_writing(self) -> None:
        self._may_write = True
        self._write_more()

    def data_received(self, data: bytes) -> None:
        response = self._response
        if response is None or self._parser is None:
            return self.abort("data that nobody asked for")
        self.has_answered = True
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            if self._pieces and self._response is not None:  # what came before was sound
                response.on_body(self._pieces)
            return self.abort("not valid HTTP")
        if self._response is None:
            # Only now, as stray bytes after the reply would spoil the next exchange.
            if self.is_open and self._is_reusable:
                self.set_reading(True)
                self._on_idle(self)
            else:
                self.abort("finished")
        elif self._pieces:
            response.on_body(self._pieces)
        elif not response.status:
            self._head_bytes += len(data)
            if self._head_bytes > _MAX_HEAD_BYTES:
                self.abort("headers too large")
        return None

    def connection_lost(self, error: Exception | None) -> None:
        response = self._response
        ends_at_close = (
            response is not None
            and response.status
            and b"content-length" not in response.headers
            and b"chunked" not in response.headers.get(b"transfer-encoding", b"").lower()
        )
        self._end(None if ends_at_close and error is None else "connection closed")

    # Called by the parser.

    def on_message_begin(self) -> None:
        if self._response is None:
            self._is_reusable = False

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._response is not None and not self._response.status:  # else it is a trailer
            self._response.headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        if self._response is not None and self._parser is not None:
            if (status := self._parser.get_status_code()) >= 200:
                self._response.on_head(status)
            else:
                self._response.headers.clear()

    def on_message_complete(self) -> None:
        if self._response is not None and self._pieces:
            self._response.on_body(self._pieces)
        if self._response is not None and self._response.status and self._parser is not None:
            # A reply may come before the upload has ended, as a 413 does.
            self._is_reusable = (
                self._parser.should_keep_alive()
                and not self._unsent
                and not self._transport.get_write_buffer_size()
            )
            self._response.on_end(None)
            self._response = None
