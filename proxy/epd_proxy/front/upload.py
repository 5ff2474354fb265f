"""Reads a request's body, within its size and time limits."""

import asyncio
from collections.abc import Callable

from aiohttp import web
from aiohttp.http import HttpProcessingError

from epd_proxy.config import Config
from epd_proxy.errors import ProxyError

_ENCODINGS = frozenset({"", "identity", "gzip", "deflate"})


def announced_size(request: web.BaseRequest, max_bytes: int) -> int:
    """Zero for a chunked body. Refuses what the headers alone rule out."""
    if request.headers.get("Content-Encoding", "").lower() not in _ENCODINGS:
        raise ProxyError(415, "Content-Encoding: expected gzip, deflate or none")
    size = request.content_length or 0
    if size > max_bytes:
        raise _too_large(max_bytes)
    return size


async def read_body(
    request: web.BaseRequest, config: Config, max_bytes: int, on_growth: Callable[[int], None]
) -> bytes:
    content, chunks, size = request.content, [], 0
    timeouts, clock = config.timeouts, asyncio.get_running_loop().time
    give_up_at = clock() + timeouts.upload
    if request.headers.get("Expect", "").lower() == "100-continue":
        # Only now, so that a request that is refused need not send its body.
        await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        request.writer.output_size = 0
    try:
        while not content.at_eof():
            if not (chunk := content.read_nowait()):
                async with asyncio.timeout_at(min(give_up_at, clock() + timeouts.upload_idle)):
                    chunk = await content.readany()
            if (size := size + len(chunk)) > max_bytes:
                raise _too_large(max_bytes)
            on_growth(size)
            chunks.append(chunk)
    except TimeoutError:
        setting = "upload" if clock() >= give_up_at - 0.01 else "upload_idle"
        raise ProxyError(408, f"The request body came too slowly (timeouts.{setting})") from None
    except (web.RequestPayloadError, HttpProcessingError, ConnectionError):
        raise ProxyError(400, "The request body is cut short or wrongly encoded") from None
    return b"".join(chunks)


def _too_large(max_bytes: int) -> ProxyError:
    return ProxyError(413, f"The request body is over {max_bytes} bytes (limits.max_body_bytes)")
