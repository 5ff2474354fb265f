"""Reads a request's body, within its size and time limits."""

import asyncio
from collections.abc import Callable

from aiohttp import web
from aiohttp.http import HttpProcessingError

from epd_proxy.config.schema import Config, Timeouts
from epd_proxy.errors import ProxyError

_ENCODINGS = frozenset({"", "identity", "gzip", "deflate"})
_SMALL_CHUNK_BYTES = 4096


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
        if content.is_eof() and "Content-Encoding" not in request.headers:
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
    content, announced, size = request.content, request.content_length or 0, 0
    if request.headers.get("Expect", "").lower() == "100-continue" and request.transport:
        # It is sent only now, so that a request that is refused need not send its body.
        request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
    # A buffer that grew with the body would be copied several times, and one join copies it once.
    chunks, pace = [b""], _Pace(config.timeouts)
    try:
        async with pace.deadline:
            while not content.at_eof():
                pace.renew()
                chunk, _ = await content.readchunk()
                if (size := size + len(chunk)) > announced:
                    _check_size(size, max_bytes)
                    on_growth(size)
                if len(chunk) < _SMALL_CHUNK_BYTES and len(chunks[-1]) < _SMALL_CHUNK_BYTES:
                    chunks[-1] += chunk  # Kept apart, tiny chunks take sixty times their size.
                else:
                    chunks.append(chunk)
    except TimeoutError:
        cause = f"came too slowly (timeouts.{pace.setting_at_fault()})"
        raise ProxyError(408, f"The request body {cause}") from None
    return b"".join(chunks)


class _Pace:
    """Limits an upload's pauses and its whole time."""

    def __init__(self, timeouts: Timeouts) -> None:
        self.deadline = asyncio.timeout(None)
        self._clock = asyncio.get_running_loop().time
        self._idle_seconds = timeouts.upload_idle
        self._give_up_at = self._clock() + timeouts.upload
        self._renew_at = 0.0

    def renew(self) -> None:
        # Moving a timer is costly, so it is not done for every chunk.
        if (now := self._clock()) >= self._renew_at and not self.deadline.expired():
            self._renew_at = now + self._idle_seconds / 20
            self.deadline.reschedule(min(self._give_up_at, self._renew_at + self._idle_seconds))

    def setting_at_fault(self) -> str:
        return "upload" if self.deadline.when() == self._give_up_at else "upload_idle"


def _check_size(size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise ProxyError(413, f"The request body is over {max_bytes} bytes (limits.max_body_bytes)")
