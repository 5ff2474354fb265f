"""Reads a request's body, within its size and time limits."""

import asyncio
import contextlib
import ctypes
import io
import zlib

from aiohttp import web
from aiohttp.http import HttpProcessingError

from epd_proxy.config.schema import Timeouts
from epd_proxy.errors import ProxyError
from epd_proxy.front.reply_writer import has_bad_framing
from epd_proxy.pipeline.admission import Slot

_ENCODINGS = frozenset({"", "identity", "gzip", "deflate"})
_TURN_BYTES = 2**19
_MOST_UNPACKED = 1032  # The most bytes that deflate can unpack from one byte.
_MAX_STREAMS = 1024  # The end of each compressed stream costs a copy of the bytes after it.
_CHUNK_CHECK_SECONDS = 0.25
_SMALL_BYTES, _SMALL_SECONDS = 128 * 1024, 0.05
# A buffer that grows is copied again and again. It gets its full size once this much has come.
_SIZED_AFTER_BYTES = 32 * 1024
# `bytes(size)` would write zeros, which takes time, and memory for bytes that have not arrived.
_unfilled_bytes = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_char_p, ctypes.c_ssize_t)(
    ("PyBytes_FromStringAndSize", ctypes.pythonapi)
)


def announced_size(request: web.BaseRequest, max_bytes: int) -> int:
    """The bytes to reserve, which is zero for a chunked body. Refuses bad headers."""
    if (encoding := request.headers.get("Content-Encoding", "")).lower() not in _ENCODINGS:
        raise ProxyError(415, "Content-Encoding: expected gzip, deflate or none")
    size = request.content_length or 0
    _check_size(size, max_bytes)
    if encoding and size * _MOST_UNPACKED > _TURN_BYTES:
        return max(size, min(4 * _TURN_BYTES, max_bytes))
    return size


async def read_body(
    request: web.BaseRequest, timeouts: Timeouts, max_bytes: int, slot: Slot | None
) -> bytes:
    content = request.content
    try:
        if content.is_eof() and "Content-Encoding" not in request.headers:
            body = content.read_nowait()
            if slot is None or len(body) > slot.size:  # The body was not announced.
                _count(len(body), max_bytes, slot)
            return body
        buffer = _Buffer()
        with slot.uploading(buffer.give_back_room) if slot else contextlib.nullcontext():
            await _receive(request, buffer, timeouts, max_bytes, slot)
        return buffer.take()
    except (web.RequestPayloadError, HttpProcessingError, ConnectionError, zlib.error):
        raise ProxyError(400, "The request body is cut short or wrongly encoded") from None


async def read_if_small(request: web.BaseRequest) -> bytes:
    """Reads a body so small that the server buffers it anyway. Returns b"" for any other."""
    content, size = request.content, request.content_length or 0
    if 0 < size <= _SMALL_BYTES and "Content-Encoding" not in request.headers:
        # `read_body` meets the same failure later, and reports it.
        with contextlib.suppress(OSError, web.RequestPayloadError, HttpProcessingError):
            async with asyncio.timeout(_SMALL_SECONDS):
                await content.wait_eof()
            return content.read_nowait()
    return b""


async def _receive(
    request: web.BaseRequest,
    buffer: "_Buffer",
    timeouts: Timeouts,
    max_bytes: int,
    slot: Slot | None,
) -> None:
    content, announced, size = request.content, request.content_length or 0, 0
    if request.headers.get("Expect", "").lower() == "100-continue" and request.transport:
        # This is sent only after admission, so that a refused client need not send its body.
        request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
    is_plain = announced and "Content-Encoding" not in request.headers
    reader, pace = _Reader(request), _Pace(timeouts)
    try:
        async with pace.deadline:
            while not content.at_eof() or reader.packed:
                pace.renew()
                # An upload with no reservation is not read far ahead.
                if is_plain and (size or (slot and slot.size < announced)):
                    chunk, _ = await content.readchunk()
                else:
                    # This also joins tiny chunks, and makes aiohttp read further ahead.
                    chunk = await reader.read()
                    # Unpacking could otherwise go on and on without yielding.
                    if size or reader.packed:
                        await asyncio.sleep(0)
                _check_size(reader.received, max_bytes)  # Packed bytes may unpack to nothing.
                _count(size + len(chunk), max_bytes, slot)
                if slot:  # A growing buffer is copied, so it may briefly take twice its size.
                    slot.grow_to(min(2 * size, announced if is_plain else max_bytes))
                size += len(chunk)
                if _SIZED_AFTER_BYTES <= size < announced <= (slot.size if slot else max_bytes):
                    buffer.make_room(announced)
                buffer.write(chunk)
    except TimeoutError:
        cause = f"came too slowly (timeouts.{pace.setting_at_fault()})"
        raise ProxyError(408, f"The request body {cause}") from None
    reader.check_end()
    if slot and not is_plain:
        slot.shrink_to(size)


def _count(size: int, max_bytes: int, slot: Slot | None) -> None:
    _check_size(size, max_bytes)
    if slot is not None:
        slot.arrived = size
        slot.grow_to(size)


class _Buffer:
    """A body's buffer. It may be sized for the whole body only while admission reserves that.

    Unfilled room takes no memory at first, but once it has been filled and freed the allocator
    keeps its pages.
    """

    def __init__(self) -> None:
        self._file, self._room = io.BytesIO(), 0

    def write(self, chunk: bytes) -> None:
        self._file.write(chunk)

    def make_room(self, size: int) -> None:
        if size != self._room:
            filled = self._file.getbuffer()[: self._file.tell()]
            self._file, self._room = io.BytesIO(_unfilled_bytes(None, size)), size
            self._file.write(filled)

    def give_back_room(self) -> None:
        self.make_room(0)

    def take(self) -> bytes:
        """Returns the buffer without a copy, so the body never exists twice."""
        self._file.truncate()  # The unfilled part has old memory in it, which must never be read.
        return self._file.getvalue()


class _Reader:
    """Reads a body in turns of a bounded size, and unpacks it."""

    def __init__(self, request: web.BaseRequest) -> None:
        self.packed = b""  # What has been read, but not yet unpacked.
        self.received = 0
        self._request = request
        self._coding = request.headers.get("Content-Encoding", "").lower()
        self._unpacker: zlib._Decompress | None = None
        self._streams = 0

    async def read(self) -> bytes:
        if not (data := self.packed):
            self.received += len(data := await self._arrived())
        if self._coding in ("", "identity") or not data:
            return data
        if self._unpacker is None or self._unpacker.eof:  # One gzip stream may follow another.
            self._streams += 1
            if self._streams > _MAX_STREAMS:
                raise ProxyError(
                    400, f"The request body has over {_MAX_STREAMS} compressed streams"
                )
            # Many clients send deflate without zlib's header.
            is_bare = self._coding == "deflate" and data[0] & 0xF != zlib.DEFLATED
            self._unpacker = zlib.decompressobj(-zlib.MAX_WBITS if is_bare else 32 + zlib.MAX_WBITS)
        chunk = self._unpacker.decompress(data, _TURN_BYTES)
        self.packed = (
            self._unpacker.unused_data if self._unpacker.eof else self._unpacker.unconsumed_tail
        )
        if not (self.packed or self._unpacker.eof):
            # The last bytes read may have had more to give.
            chunk += self._unpacker.decompress(b"")
        return chunk

    def check_end(self) -> None:
        if self._unpacker is not None and not self._unpacker.eof:
            raise zlib.error

    async def _arrived(self) -> bytes:
        content = self._request.content
        if self._request.content_length is not None:
            return await content.read(_TURN_BYTES)
        # aiohttp does not wake a reader when a chunk's size is wrong.
        while not has_bad_framing(self._request):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_CHUNK_CHECK_SECONDS):
                    return await content.read(_TURN_BYTES)
        raise web.RequestPayloadError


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
