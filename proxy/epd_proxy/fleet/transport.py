"""The only code that opens HTTP connections to workers."""

import time
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import aiohttp
from aiohttp.abc import AbstractStreamWriter
from aiohttp.connector import Connection
from yarl import URL

from epd_proxy.config.schema import Timeouts
from epd_proxy.wire.body import Buffer

_MAX_REPLY_BYTES = 2**30
_JOINED_BELOW_BYTES = 64 * 1024  # copying this much is cheaper than another write
# A connection that the worker had already closed fails within one round trip.
_STALE_WITHIN_SECONDS = 1


class TransportError(Exception):
    def __init__(self, reason: str, *, delivered: bool) -> None:
        super().__init__(reason)
        self.delivered = delivered  # whether the worker may have seen the request


class Response:
    """Must be closed. Closing it before its end closes the connection, which aborts the work."""

    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self._response = response
        self.status = response.status

    def header(self, name: str) -> str | None:
        return self._response.headers.get(name)

    async def chunk(self) -> bytes:
        """What has arrived since the last call; empty at the end."""
        try:
            return await self._response.content.readany()
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError) as error:
            raise TransportError(type(error).__name__, delivered=True) from None

    async def read(self) -> bytes:
        chunks, size = [], 0
        while chunk := await self.chunk():
            chunks.append(chunk)
            if (size := size + len(chunk)) > _MAX_REPLY_BYTES:
                raise TransportError("reply too large", delivered=True)
        return b"".join(chunks)

    def close(self) -> None:
        self._response.release()


class Transport:
    def __init__(self, timeouts: Timeouts) -> None:
        self._fresh = _session(timeouts, _Connector(limit=0, force_close=True))
        self._pooled = self._fresh
        if seconds := timeouts.worker_keep_alive:
            self._pooled = _session(timeouts, _Connector(limit=0, keepalive_timeout=seconds))

    async def send(
        self,
        url: URL,
        headers: Mapping[str, str],
        pieces: Sequence[Buffer] | None,
        *,
        fresh: bool = False,
    ) -> Response:
        """POST the pieces, or GET if there are none. `fresh` takes a connection of its own."""
        body = None if pieces is None else _Pieces(pieces)
        session = self._fresh if fresh else self._pooled
        try:
            method = "GET" if body is None else "POST"
            return Response(
                await session.request(
                    method, url, data=body, headers=headers, allow_redirects=False
                )
            )
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            raise TransportError(type(error).__name__, delivered=False) from None
        except (aiohttp.ClientError, OSError) as error:
            if body is None or not body.met_stale_connection():
                raise TransportError(type(error).__name__, delivered=True) from None
        try:
            return await self.send(url, headers, pieces, fresh=True)
        except TransportError as error:
            # If the worker died instead, it may have used what the first try carried.
            error.delivered = True
            raise

    async def close(self) -> None:
        await self._pooled.close()
        await self._fresh.close()


def _session(timeouts: Timeouts, connector: aiohttp.BaseConnector) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=connector,
        timeout=aiohttp.ClientTimeout(total=None, connect=timeouts.connect),
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=("Accept-Encoding",),
    )


class _Pieces(aiohttp.Payload):
    _autoclose = True

    def __init__(self, pieces: Sequence[Buffer]) -> None:
        super().__init__(pieces, content_type="application/json")
        self._size = sum(map(len, pieces))
        self.reused_connection = False
        self._written_at: float | None = None

    async def write(self, writer: AbstractStreamWriter) -> None:
        # Let go of the pieces: a long stream must not keep its request's media alive.
        pieces, self._value = self._value, ()
        small: list[Buffer] = []
        for piece in pieces:
            if len(piece) < _JOINED_BELOW_BYTES:
                small.append(piece)
                continue
            await writer.write(b"".join(small))
            await writer.write(piece)
            small.clear()
        await writer.write(b"".join(small))
        self._written_at = time.monotonic()

    def met_stale_connection(self) -> bool:
        waited = 0 if self._written_at is None else time.monotonic() - self._written_at
        return self.reused_connection and waited < _STALE_WITHIN_SECONDS

    def decode(self, encoding: str = "utf-8", errors: str = "strict") -> str:
        return b"".join(self._value).decode(encoding, errors)


class _Connector(aiohttp.TCPConnector):
    """Tells a body whether its connection has been used before."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._seen: weakref.WeakSet[Any] = weakref.WeakSet()

    async def connect(self, req: aiohttp.ClientRequest, *args: Any, **options: Any) -> Connection:
        connection = await super().connect(req, *args, **options)
        if isinstance(req.body, _Pieces):
            req.body.reused_connection = connection.protocol in self._seen
        self._seen.add(connection.protocol)
        return connection
