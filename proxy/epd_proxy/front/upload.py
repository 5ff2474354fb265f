"""Reads a request's body, within its size and time limits."""

import asyncio
import ctypes
import io
from collections.abc import Callable

from aiohttp import web
from aiohttp.http import HttpProcessingError

from epd_proxy.config import Config
from epd_proxy.errors import ProxyError

_ENCODINGS = frozenset({"", "identity", "gzip", "deflate"})
# `bytes(size)` would write zeros first, which is one more pass over a large body.
_unfilled_bytes = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_char_p, ctypes.c_ssize_t)(
    ("PyBytes_FromStringAndSize", ctypes.pythonapi)
)


def announced_size(request: web.BaseRequest, max_bytes: int) -> int:
    """Zero for a chunked body. Refuses what the headers alone rule out."""
    if request.headers.get("Content-Encoding", "").lower() not in _ENCODINGS:
        raise ProxyError(415, "Content-Encoding: expected gzip, deflate or none")
    size = request.content_length or 0
    _check_size(size, max_bytes)
    return size


async def read_body(
    request: web.BaseRequest, config: Config, max_bytes: int, on_growth: Callable[[int], None]
) -> bytes:
    content = request.content
    try:
        if content.is_eof() and "Content-Encoding" not in request.headers:  # all here already
            body = content.read_nowait()
            _check_size(len(body), max_bytes)
            on_growth(len(body))
            return body
        return await _receive(request, config, max_bytes, on_growth)
    except (web.RequestPayloadError, HttpProcessingError, ConnectionError):
        raise ProxyError(400, "The request body is cut short or wrongly encoded") from None


async def _receive(
    request: web.BaseRequest, config: Config, max_bytes: int, on_growth: Callable[[int], None]
) -> bytes:
    content = request.content
    if request.headers.get("Expect", "").lower() == "100-continue":
        # Only now, so that a request that is refused need not send its body.
        await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        request.writer.output_size = 0
    announced = request.content_length or 0
    if "Content-Encoding" not in request.headers:
        content.set_read_chunk_size(announced)  # it has been admitted whole, so need not pause
    # Filled in place and handed over as it is, so that the body never exists twice.
    buffer = io.BytesIO(_unfilled_bytes(None, announced))
    timeouts, clock = config.timeouts, asyncio.get_running_loop().time
    give_up_at, renew_at, size = clock() + timeouts.upload, 0.0, 0
    try:
        async with asyncio.timeout(None) as deadline:
            while not content.at_eof():
                if (now := clock()) >= renew_at:  # not at every chunk, as timers are dear
                    renew_at = now + timeouts.upload_idle / 20
                    deadline.reschedule(min(give_up_at, renew_at + timeouts.upload_idle))
                chunk, _ = await content.readchunk()
                if (size := size + len(chunk)) > announced:
                    _check_size(size, max_bytes)
                    on_growth(size)
                buffer.write(chunk)
    except TimeoutError:
        setting = "upload" if deadline.when() == give_up_at else "upload_idle"
        raise ProxyError(408, f"The request body came too slowly (timeouts.{setting})") from None
    buffer.truncate()  # so that nothing unfilled is ever read
    return buffer.getvalue()


def _check_size(size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise ProxyError(413, f"The request body is over {max_bytes} bytes (limits.max_body_bytes)")
