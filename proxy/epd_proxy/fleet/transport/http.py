"""A keep-alive HTTP/1.1 client for workers.

A general client took about a third of the proxy's CPU. This one runs on the event loop's callbacks,
so neither a token nor an encoder's reply has to wake a task.
"""

import asyncio
import contextlib
import errno
import logging
import math
import ssl
import zlib
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from time import monotonic
from typing import NamedTuple, cast

import httptools
from yarl import URL

from epd_proxy.config.schema import Timeouts
from epd_proxy.config.tls import worker_context
from epd_proxy.fleet.resolver import WorkerNames, is_unknown_name
from epd_proxy.fleet.transport.errors import LocalError, ResolverError, SilenceError, TransportError
from epd_proxy.fleet.transport.pacing import Pacer
from epd_proxy.wire.body import Buffer

log = logging.getLogger(__name__)

# What this process has run out of, by the error that a new connection meets.
_SHORTAGES = {
    errno.EMFILE: "open files: raise ulimit -n",
    errno.ENFILE: "open files: raise fs.file-max",
    errno.EADDRNOTAVAIL: "local ports: widen net.ipv4.ip_local_port_range",
    errno.ENOBUFS: "memory",
    errno.ENOMEM: "memory",
}
# A connection that the worker had already closed fails within one round trip.
_STALE_WITHIN_SECONDS = 1
# TLS, and event loops other than uvloop, copy all that they are given.
_WRITE_BYTES = 2 * 2**20
# Copying a message of this size costs less than writing its pieces separately.
_JOINED_BYTES = 64 * 1024
_PAUSE_ABOVE_BYTES = 256 * 1024
_PACED_BYTES = 32 * 1024  # A stream that sends this much at once must not be slowed.
_MAX_HEAD_BYTES = 2**20
_MAX_REPLY_BYTES = 2**30
_CODINGS, _GZIP_OR_ZLIB = (b"gzip", b"x-gzip", b"deflate"), 32 + zlib.MAX_WBITS


class Origin(NamedTuple):
    host: str
    port: int
    is_tls: bool


class Endpoint:
    def __init__(self, url: str) -> None:
        self.url, parsed = url, URL(url)
        self.origin = Origin(parsed.raw_host or "", parsed.port or 0, parsed.scheme == "https")
        self.address = parsed.host_port_subcomponent or ""
        self.opening = f" {parsed.raw_path_qs} HTTP/1.1\r\nHost: {self.address}\r\n"


class Response:
    """A reply as it arrives. Closing it early closes the connection, which aborts the work."""

    __slots__ = (
        *("_buffered", "_chunks", "_connecting", "_connection", "_deliver", "_headers", "_loop"),
        *("_on_end", "_waiter", "_wants_all", "failure", "has_ended", "is_resolving"),
        *("pieces", "received_at", "status"),
    )
    _headers: dict[bytes, bytes]

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.status = self.pieces = 0
        self.has_ended = self.is_resolving = False
        self.received_at = 0.0  # When a stream last sent something.
        self.failure: TransportError | None = None
        self._loop = loop
        self._connection: _Connection | None = None
        self._connecting: asyncio.Task[None] | None = None
        self._chunks: list[bytes] = []
        self._buffered = 0
        self._wants_all = False
        self._waiter: asyncio.Future[None] | None = None
        self._deliver: Callable[[bytes], bool] | None = None
        self._on_end: Callable[[], None] | None = None

    @property
    def is_connecting(self) -> bool:
        return self._connecting is not None

    @property
    def awaited_since(self) -> float:
        return math.inf if self._deliver is None else self.received_at

    def header(self, name: bytes) -> str | None:
        """A header's value. `name` must be in lower case."""
        for key, value in self._headers.items():
            if key.lower() == name:
                return value.decode("latin-1")
        return None

    def changed(self) -> asyncio.Future[None]:
        """A future that is done when the status, more of the body or the end arrives."""
        waiter = self._waiter = self._loop.create_future()
        return waiter

    def when_ended(self, callback: Callable[[], None]) -> None:
        """Collects the whole body, then calls back, unless `close` comes first."""
        self._wants_all, self._on_end = True, callback

    def body(self) -> bytes:
        """The body of a response that has ended. Raises TransportError if it ended badly."""
        if self.failure is not None:
            raise self.failure
        chunks, self._chunks = self._chunks, []
        return b"".join(chunks)

    async def read(self) -> bytes:
        self._wants_all = True
        while self._connection is not None:
            self._connection.set_reading(True)
            await self.changed()
        return self.body()

    async def chunk(self) -> bytes:
        """What has arrived since the last call; empty at the end."""
        while not self._chunks and not self.has_ended:
            await self.changed()
        return self._take() if self._chunks else self.body()

    async def forward(self, deliver: Callable[[bytes], bool], idle_seconds: float) -> bool:
        """Passes chunks to `deliver`. Returns True at the end, or False once `deliver` does."""
        if self._chunks and not deliver(self._take()):
            return False
        self._deliver, self.received_at = deliver, monotonic()
        try:
            while not self.has_ended and self._deliver is not None:
                # One timer serves a whole idle period, however many chunks arrive in it.
                left = self.received_at + idle_seconds - monotonic()
                if left <= 0.001:
                    raise SilenceError
                timer = self._loop.call_later(left, self._wake)
                try:
                    await self.changed()
                finally:
                    timer.cancel()
            if self._deliver is None:
                return False
        finally:
            self._deliver = None
        if self.failure is not None:
            raise self.failure
        return True

    def fail(self, failure: TransportError) -> None:
        """Ends the reply now, so that its reader gets `failure`."""
        if self.has_ended:
            return
        if self._connecting is not None:
            self._connecting.cancel()
        if self._connection is not None:
            self._connection.discard()
        self._end(failure)

    def close(self) -> None:
        self._on_end = None
        if not self.has_ended:
            self.fail(TransportError("closed"))
        self.failure = None  # The failure's traceback refers back to this object.

    def _receive(self, pieces: list[bytes]) -> None:
        """Takes the body's next pieces, and empties the list."""
        chunk = b"".join(pieces)
        self.pieces += len(pieces)
        pieces.clear()
        if self._deliver is not None:
            self.received_at = monotonic()
            if not self._deliver(chunk):
                self._deliver = None
                self._wake()
            return
        self._chunks.append(chunk)
        self._buffered += len(chunk)
        if not self._wants_all:
            self._wake()
            if self._buffered > _PAUSE_ABOVE_BYTES and self._connection is not None:
                self._connection.set_reading(False)
        elif self._buffered > _MAX_REPLY_BYTES:
            self.fail(TransportError("reply too large"))

    def _end(self, failure: TransportError | None) -> None:
        self.has_ended, self.failure = True, failure
        self._connection = self._connecting = None
        if (on_end := self._on_end) is not None:
            self._on_end = None
            on_end()
        elif self._waiter is not None:
            self._wake()

    def _take(self) -> bytes:
        data = b"".join(self._chunks)
        self._chunks.clear()
        self._buffered = 0
        if self._connection is not None:
            self._connection.set_reading(True)
        return data

    def _wake(self) -> None:
        if (waiter := self._waiter) is not None:
            self._waiter = None
            if not waiter.done():
                waiter.set_result(None)


class Transport:
    """Sends each request on an idle connection or a new one."""

    def __init__(self, timeouts: Timeouts) -> None:
        self._loop = asyncio.get_running_loop()
        self._idle: dict[Origin, deque[_Connection]] = {}
        self._sweep: asyncio.TimerHandle | None = None
        self._names = WorkerNames()
        self.pacer = Pacer()
        self._warned_at = -math.inf
        # Called when a worker closes an idle connection sooner than it should.
        self.on_idle_closed: Callable[[Origin], None] | None = None
        self.trust(None)
        self.configure(timeouts)

    def runs_out(self, origin: Origin, seconds: float) -> bool:
        """Whether all idle connections will expire within `seconds`, though a new one would not."""
        idle, most = self._idle.get(origin), self._keep_seconds - seconds
        return most > 0 and not (idle and monotonic() - idle[-1].idle_since < most)

    def trust(self, authority: ssl.SSLContext | None) -> None:
        """Sets the certificate authority for new connections. None means the system's."""
        self.tls = authority

    def configure(self, timeouts: Timeouts) -> None:
        self._connect_seconds = timeouts.connect
        self._keep_seconds = timeouts.worker_keep_alive

    def start(
        self,
        endpoint: Endpoint,
        headers: Mapping[str, str],
        pieces: Sequence[Buffer] | None,
        fresh: bool = False,
        once: bool = False,
    ) -> Response:
        """POST the pieces, or GET if there are none. The response must be closed.

        With `fresh`, the request gets a connection of its own, which is closed afterwards.
        With `once`, it is not sent again if a kept-alive connection turns out to be closed.
        """
        lines = ""
        for name, value in headers.items():
            if "\n" in value or "\r" in value:
                raise ValueError("a header holds a line break")
            lines += f"{name}: {value}\r\n"
        if pieces is None:
            size, pieces, head = 0, (), f"GET{endpoint.opening}{lines}\r\n"
        else:
            size = sum(map(len, pieces))
            kind = "" if "Content-Type" in headers else "Content-Type: application/json\r\n"
            head = f"POST{endpoint.opening}{lines}{kind}Content-Length: {size}\r\n\r\n"
        message = [head.encode("utf-8", "surrogateescape"), *pieces]
        response, now = Response(self._loop), monotonic()
        idle = None if fresh else self._idle.get(endpoint.origin)
        # The newest is taken first, so that the others expire when there are more than enough.
        while idle and idle[-1].idle_since > now - self._keep_seconds:
            connection = idle.pop()
            if not connection.socket.is_closing():
                connection.send(message, size, response, now)
                connection.unanswered = None if once else message
                return response
        self._send_on_new_connection(response, endpoint.origin, message, fresh, False)
        return response

    async def send(
        self,
        endpoint: Endpoint,
        headers: Mapping[str, str],
        pieces: Sequence[Buffer] | None,
        *,
        fresh: bool = False,
    ) -> Response:
        """As `start`, but waits for the status. Raises TransportError."""
        response = self.start(endpoint, headers, pieces, fresh)
        try:
            await response.changed()
            if not response.status:
                response.body()
        except BaseException:
            response.close()
            raise
        return response

    def close(self) -> None:
        self._names.close()
        self._keep_seconds = 0
        if self._sweep is not None:
            self._sweep.cancel()
        self._close_expired()

    def _send_on_new_connection(
        self, response: Response, origin: Origin, message: list[Buffer], fresh: bool, again: bool
    ) -> None:
        async def connect() -> None:
            try:
                connection = await self._connect(response, origin, fresh)
            except TransportError as error:
                # A worker that died after the first sending may have acted on it.
                error.delivered, error.__traceback__, error.__context__ = again, None, None
                response._end(error)
                return
            response._connecting = None
            if connection.socket.is_closing():
                response._end(TransportError("connection closed"))
            else:
                connection.send(message, sum(map(len, message)), response, monotonic())

        response._connection, response._connecting = None, self._loop.create_task(connect())

    async def _connect(self, response: Response, origin: Origin, fresh: bool) -> "_Connection":
        """Raises a TransportError whose class says whose fault it was."""
        response.is_resolving = True
        try:
            *others, last = await self._names.addresses(origin.host, self._connect_seconds)
            response.is_resolving = False
            async with asyncio.timeout(self._connect_seconds):
                for address in others:
                    with contextlib.suppress(OSError):
                        return await self._open(address, origin, fresh)
                return await self._open(last, origin, fresh)
        except (OSError, UnicodeError) as error:
            if isinstance(error, OSError) and not isinstance(error, ssl.SSLError):
                self._check_shortage(error)
            is_ours = response.is_resolving and not is_unknown_name(error)
            raise (ResolverError if is_ours else TransportError)(type(error).__name__) from None

    async def _open(self, address: str, origin: Origin, fresh: bool) -> "_Connection":
        if origin.is_tls and self.tls is None:
            self.tls = worker_context(None)  # This is slow, so it waits until it is needed.
        _, connection = await self._loop.create_connection(
            lambda: _Connection(self, origin, fresh),
            address,
            origin.port,
            ssl=self.tls if origin.is_tls else None,
            server_hostname=origin.host if origin.is_tls else None,
        )
        return connection

    def _check_shortage(self, error: OSError) -> None:
        if (shortage := _SHORTAGES.get(error.errno or 0)) is None:
            return
        for idle in self._idle.values():  # Free descriptors for the next request.
            while idle:
                idle.pop().discard()
        if monotonic() - self._warned_at > 1:
            self._warned_at = monotonic()
            log.warning("cannot connect to workers, for lack of %s", shortage)
        raise LocalError(shortage.partition(":")[0]) from None

    def _keep(self, connection: "_Connection") -> None:
        if not self._keep_seconds:
            connection.discard()
            return
        connection.idle_since = monotonic()
        if (idle := self._idle.get(connection.origin)) is None:
            idle = self._idle[connection.origin] = deque()
        idle.append(connection)
        if self._sweep is None:
            self._sweep = self._loop.call_later(self._keep_seconds, self._close_expired)

    def _close_expired(self) -> None:
        oldest = monotonic() - self._keep_seconds
        for idle in self._idle.values():
            while idle and idle[0].idle_since <= oldest:
                idle.popleft().discard()
        self._idle = {origin: idle for origin, idle in self._idle.items() if idle}
        self._sweep = None
        if self._idle:
            self._sweep = self._loop.call_later(self._keep_seconds, self._close_expired)


class _Connection(asyncio.Protocol):
    """Carries one request at a time."""

    socket: asyncio.Transport

    def __init__(self, transport: Transport, origin: Origin, is_single_use: bool) -> None:
        self.origin = origin
        self.idle_since = 0.0
        # A request on a reused connection, kept until the first byte of its reply.
        self.unanswered: list[Buffer] | None = None
        self._transport, self._pacer = transport, transport.pacer
        self._is_single_use = is_single_use
        # The parser fills these two itself, without a call into Python.
        self._pieces: list[bytes] = []
        self._headers: dict[bytes, bytes] = {}
        self.on_body, self.on_header = self._pieces.append, self._headers.__setitem__
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)
        self._response: Response | None = None
        self._unsent: deque[Buffer] = deque()
        self._unpacker: zlib._Decompress | None = None
        self._written_at = 0.0
        self._head_bytes = 0
        self._may_write = self._is_reading = True
        self._is_complete = self._is_reusable = False

    def send(self, message: list[Buffer], size: int, response: Response, now: float) -> None:
        self._response, response._connection = response, self
        self._head_bytes, self._written_at, self._is_complete = 0, now, False
        if size <= _JOINED_BYTES:
            self.socket.write(b"".join(message))
        else:
            self._unsent.extend(message)
            self._write_more()

    def set_reading(self, is_reading: bool) -> None:
        if is_reading != self._is_reading and not self.socket.is_closing():
            self._is_reading = is_reading
            (self.socket.resume_reading if is_reading else self.socket.pause_reading)()

    def discard(self) -> None:
        """Closes the connection without telling the response."""
        self._response = self.unanswered = self._parser = None  # The parser refers back to us.
        self._unsent.clear()
        self.socket.abort()

    def _write_more(self) -> None:
        unsent = self._unsent
        while unsent and self._may_write and not self.socket.is_closing():
            batch, room = [], _WRITE_BYTES
            while unsent and room:
                piece = memoryview(unsent.popleft())
                if len(piece) > room:
                    unsent.appendleft(piece[room:])
                batch.append(piece[:room])
                room -= len(batch[-1])
            self.socket.writelines(batch)
            self._written_at = monotonic()

    def _unpack(self, response: Response, *, is_last: bool = False) -> bool:
        """Decompresses the pieces in place. Returns whether any bytes came out."""
        assert self._unpacker is not None
        packed, self._pieces[:] = b"".join(self._pieces), []
        try:
            data = self._unpacker.decompress(packed, _MAX_REPLY_BYTES)
            if self._unpacker.unused_data or (is_last and not self._unpacker.eof):
                raise zlib.error
            if data:
                self._pieces.append(data)
        except zlib.error:
            response.fail(TransportError("not valid gzip"))
        return bool(self._pieces)

    # The event loop calls these.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.socket = cast(asyncio.Transport, transport)

    def pause_writing(self) -> None:
        self._may_write = False

    def resume_writing(self) -> None:
        self._may_write = True
        self._write_more()

    def data_received(self, data: bytes) -> None:
        response, parser = self._response, self._parser
        if response is None or parser is None:  # These bytes answer no request.
            return self.discard()
        self.unanswered, is_valid = None, True
        try:
            parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            is_valid = False
        if self._is_complete:
            # Stray bytes after a reply would spoil the next, so reuse is decided after parsing.
            self._response = None
            if is_valid and self._is_reusable:
                if not self._is_reading:
                    self.set_reading(True)
                self._transport._keep(self)
            else:
                self.discard()
            if not response.has_ended:
                response._end(None)
        elif self._pieces:
            pieces, before = len(self._pieces), response.received_at
            if self._unpacker is None or self._unpack(response):
                response._receive(self._pieces)
            if self._pacer.is_on and response._deliver and len(data) < _PACED_BYTES:
                self._pacer.rest(self.set_reading, (response.received_at - before) / pieces)
        elif response.status:
            self._headers.clear()  # These are trailers.
        else:
            self._head_bytes += len(data)
            is_valid = is_valid and self._head_bytes <= _MAX_HEAD_BYTES
        if not is_valid:
            response.fail(TransportError("not valid HTTP"))
        return None

    def connection_lost(self, error: Exception | None) -> None:
        response, message = self._response, self.unanswered
        is_early = monotonic() - self.idle_since < self._transport._keep_seconds
        was_idle = self._parser is not None and (response is None or message is not None)
        self.discard()
        if was_idle and is_early and self._transport.on_idle_closed is not None:
            self._transport.on_idle_closed(self.origin)
        if response is None:
            return
        if message is not None and monotonic() - self._written_at <= _STALE_WITHIN_SECONDS:
            self._transport._send_on_new_connection(response, self.origin, message, False, True)
            return
        ends_at_close = (
            response.status
            and response.header(b"content-length") is None
            and "chunked" not in (response.header(b"transfer-encoding") or "").lower()
        )
        is_whole = ends_at_close and error is None and (not self._unpacker or self._unpacker.eof)
        response._end(None if is_whole else TransportError("connection closed"))

    # The parser calls these.

    def on_message_begin(self) -> None:
        self._headers.clear()
        self._is_reusable = False

    def on_headers_complete(self) -> None:
        response, parser = self._response, self._parser
        if response is None or parser is None or self._is_complete:
            return
        if (status := parser.get_status_code()) >= 200:
            response.status, response._headers = status, self._headers.copy()
            # We ask for no compression, but a sidecar in front of the worker may add it.
            coding = self._headers.get(b"content-encoding") or self._headers.get(
                b"Content-Encoding"
            )
            self._unpacker = None
            if coding and coding.lower() != b"identity":
                self._unpacker = zlib.decompressobj(_GZIP_OR_ZLIB)
                if coding.lower() not in _CODINGS:
                    response.fail(TransportError("unknown Content-Encoding"))
            if response._waiter is not None:
                response._wake()

    def on_message_complete(self) -> None:
        response, parser = self._response, self._parser
        if response is None or parser is None or self._is_complete or not response.status:
            return
        if self._unpacker is not None:
            self._unpack(response, is_last=True)
        self._is_complete = True
        if response._deliver is None:
            response._chunks += self._pieces
            self._pieces.clear()
        elif self._pieces:
            response._receive(self._pieces)
        # A reply may come before the upload has ended, as a 413 does.
        self._is_reusable = (
            parser.should_keep_alive()
            and not (self._is_single_use or self._unsent or response.has_ended)
            and not self.socket.get_write_buffer_size()
        )
