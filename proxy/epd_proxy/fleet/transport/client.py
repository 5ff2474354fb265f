"""Sends a request on an idle connection or a new one."""

import asyncio
import functools
from collections import deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from yarl import URL

from epd_proxy.config.schema import Timeouts
from epd_proxy.config.tls import worker_context
from epd_proxy.fleet.transport.connection import Connection
from epd_proxy.fleet.transport.response import Response, TransportError
from epd_proxy.wire.body import Buffer

# A connection that the worker had already closed fails within one round trip.
_STALE_WITHIN_SECONDS = 1


class _Origin(NamedTuple):
    host: str
    port: int
    is_tls: bool


class Endpoint:
    def __init__(self, url: str) -> None:
        parsed = URL(url)
        self.origin = _Origin(parsed.raw_host or "", parsed.port or 0, parsed.scheme == "https")
        self.address = parsed.host_port_subcomponent or ""
        self.opening = f" {parsed.raw_path} HTTP/1.1\r\nHost: {self.address}\r\n"


class Transport:
    def __init__(self, timeouts: Timeouts) -> None:
        self._loop = asyncio.get_running_loop()
        self._idle: dict[_Origin, deque[Connection]] = {}
        self._sweep: asyncio.TimerHandle | None = None
        self.configure(timeouts, None)

    def configure(self, timeouts: Timeouts, ca_file: str | None) -> None:
        """`ca_file` is the authority for new connections; None for the system's."""
        self._tls = worker_context(ca_file) if ca_file else None
        self._connect_seconds = timeouts.connect
        self._keep_seconds = timeouts.worker_keep_alive

    async def send(
        self,
        endpoint: Endpoint,
        headers: Mapping[str, str],
        pieces: Sequence[Buffer] | None,
        *,
        fresh: bool = False,
    ) -> Response:
        """POST the pieces, or GET if there are none. `fresh` takes a connection of its own."""
        size = sum(map(len, pieces or ()))
        message = [_head(endpoint, headers, None if pieces is None else size), *(pieces or ())]
        kept = None if fresh else self._take_idle(endpoint.origin)
        # If the worker died under a first try, it may have used what that try carried.
        was_delivered = kept is not None
        while True:
            connection = kept or await self._connect(endpoint.origin, fresh, was_delivered)
            response = connection.exchange(message, size)
            try:
                await response.head
            except BaseException:
                response.close()
                raise
            if response.status:
                return response
            waited = self._loop.time() - connection.last_write_at
            if kept is None or connection.has_answered or waited > _STALE_WITHIN_SECONDS:
                raise TransportError(str(response.failure))
            kept = None

    def close(self) -> None:
        self._keep_seconds = 0
        if self._sweep is not None:
            self._sweep.cancel()
        self._close_expired()

    async def _connect(self, origin: _Origin, fresh: bool, was_delivered: bool) -> Connection:
        on_idle = functools.partial(self._keep, None if fresh else origin)
        try:
            if origin.is_tls and self._tls is None:
                self._tls = worker_context(None)  # only now, as it takes a while to load
            async with asyncio.timeout(self._connect_seconds):
                _, connection = await self._loop.create_connection(
                    lambda: Connection(on_idle),
                    origin.host,
                    origin.port,
                    ssl=self._tls if origin.is_tls else None,
                )
        except (OSError, UnicodeError) as error:
            raise TransportError(type(error).__name__, delivered=was_delivered) from None
        return connection

    def _take_idle(self, origin: _Origin) -> Connection | None:
        idle, oldest = self._idle.get(origin), self._loop.time() - self._keep_seconds
        # The newest first, so that the others expire when there are more than enough.
        while idle and idle[-1].idle_since > oldest:
            if (connection := idle.pop()).is_open:
                return connection
        return None

    def _keep(self, origin: _Origin | None, connection: Connection) -> None:
        if origin is None or not self._keep_seconds:
            connection.abort("not kept")
            return
        connection.idle_since = self._loop.time()
        if origin not in self._idle:
            self._idle[origin] = deque()
        self._idle[origin].append(connection)
        if self._sweep is None:
            self._sweep = self._loop.call_later(self._keep_seconds, self._close_expired)

    def _close_expired(self) -> None:
        oldest = self._loop.time() - self._keep_seconds
        for idle in self._idle.values():
            while idle and idle[0].idle_since <= oldest:
                idle.popleft().abort("idle")
        self._idle = {origin: idle for origin, idle in self._idle.items() if idle}
        self._sweep = None
        if self._idle:
            self._sweep = self._loop.call_later(self._keep_seconds, self._close_expired)


def _head(endpoint: Endpoint, headers: Mapping[str, str], size: int | None) -> bytes:
    lines = "".join([f"{name}: {value}\r\n" for name, value in headers.items()])
    if lines.count("\n") != len(headers) or lines.count("\r") != len(headers):
        raise ValueError("a header holds a line break")
    if size is None:
        head = f"GET{endpoint.opening}{lines}\r\n"
    else:
        kind = "" if "Content-Type" in headers else "Content-Type: application/json\r\n"
        head = f"POST{endpoint.opening}{lines}{kind}Content-Length: {size}\r\n\r\n"
    return head.encode("utf-8", "surrogateescape")
