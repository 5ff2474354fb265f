"""WebSockets to workers. They are rare and long, so aiohttp's client is fast enough."""

import asyncio
import contextlib
import ssl
from collections.abc import AsyncIterator, Mapping

import aiohttp

from epd_proxy.fleet.transport.errors import TransportError


class HandshakeRefusedError(TransportError):
    def __init__(self, status: int) -> None:
        super().__init__(f"status {status}")
        self.status = status


@contextlib.asynccontextmanager
async def connect(
    url: str, headers: Mapping[str, str], tls: ssl.SSLContext | None, seconds: float
) -> AsyncIterator[aiohttp.ClientWebSocketResponse]:
    async with aiohttp.ClientSession() as session:
        try:
            async with asyncio.timeout(seconds):
                socket = await session.ws_connect(url, headers=headers, ssl=tls or True)
        except aiohttp.WSServerHandshakeError as error:
            raise HandshakeRefusedError(error.status) from None
        except (aiohttp.ClientError, TimeoutError) as error:
            raise TransportError(type(error).__name__) from None
        async with socket:
            yield socket
