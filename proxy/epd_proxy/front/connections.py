"""Clients' connections. Their number is bounded, so that descriptors remain for the workers."""

import asyncio
import logging
import math
import resource
import time
from collections.abc import Callable
from typing import cast

import orjson

from epd_proxy.errors import at_capacity
from epd_proxy.front.replies import OPENAI

log = logging.getLogger(__name__)

_SPARE_DESCRIPTORS = 64  # For probes, look-ups, listeners and files.
_REFUSAL_BODY = orjson.dumps(OPENAI.error_body(at_capacity("open files")))
_REFUSAL = (
    b"HTTP/1.1 429 Too Many Requests\r\nContent-Type: application/json\r\nRetry-After: 1\r\n"
    b"Connection: close\r\nContent-Length: %d\r\n\r\n%b" % (len(_REFUSAL_BODY), _REFUSAL_BODY)
)


class Connections:
    def __init__(self) -> None:
        self._limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        # Each connection needs another one to a worker as soon as it carries a request.
        self._most = max((self._limit - _SPARE_DESCRIPTORS) // 2, 1)
        self.open: set[asyncio.Transport] = set()
        # Connections with no request running, longest idle first, and whether each ever had one.
        self.idle: dict[asyncio.Transport | None, bool] = {}
        self._warned_at = -math.inf

    def watched(self, server: Callable[[], asyncio.Protocol]) -> Callable[[], asyncio.Protocol]:
        """Wraps a listener's protocol factory, so that its connections are counted."""
        return lambda: _Watched(server(), self)

    def has_unsent_bytes(self) -> bool:
        """Whether a reply still waits for a slow client. A closing TLS connection may hide one."""
        return any(each.is_closing() or each.get_write_buffer_size() for each in self.open)

    def opened(self, transport: asyncio.Transport) -> None:
        self.open.add(transport)
        self.idle[transport] = False
        if len(self.open) <= self._most:
            return
        if time.monotonic() - self._warned_at > 10:
            self._warned_at = time.monotonic()
            limit = f"the limit of {self._limit} open files (ulimit -n)"
            log.warning("%s allows %d connections; closing those that are idle", limit, self._most)
        oldest = cast(asyncio.Transport, next(iter(self.idle)))
        if not self.idle.pop(oldest):  # A new connection's request may be on the way.
            oldest.write(_REFUSAL)
        oldest.close()

    def closed(self, transport: asyncio.Transport) -> None:
        self.open.discard(transport)
        self.idle.pop(transport, None)


class _Watched(asyncio.Protocol):
    """Passes everything on to aiohttp's own protocol."""

    def __init__(self, handler: asyncio.Protocol, connections: Connections) -> None:
        self._handler = handler
        self._connections = connections
        for name in ("data_received", "eof_received", "pause_writing", "resume_writing"):
            setattr(self, name, getattr(handler, name))

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._handler.connection_made(transport)
        self._connections.opened(self._transport)

    def connection_lost(self, error: Exception | None) -> None:
        self._connections.closed(self._transport)
        self._handler.connection_lost(error)
