"""Writes an inference reply straight to the client's socket.

aiohttp's own responses would wake a task for every token, and cost much even for a small reply.
This is the only module that relies on more than aiohttp documents, so the handling of broken HTTP
is here too. `tests/front/test_aiohttp.py` fails if any of that changes, and pyproject.toml allows
only the minor release that was tested.
"""

import functools
import time
from email.utils import formatdate

from aiohttp import HttpVersion11, web

from epd_proxy.errors import ProxyError
from epd_proxy.front.replies import error_reply


class _Written(web.StreamResponse):
    """Leaves aiohttp nothing to do but keep or close the connection."""

    prepared = True

    def __init__(self, *, keep_alive: bool) -> None:
        super().__init__()
        self._stays_open = keep_alive

    @property
    def keep_alive(self) -> bool:
        return self._stays_open

    async def prepare(self, request: web.BaseRequest) -> None:
        pass

    async def write_eof(self, data: bytes = b"") -> None:
        pass


_STAY_OPEN, _CLOSE = _Written(keep_alive=True), _Written(keep_alive=False)


class Connection(web.RequestHandler):
    """aiohttp's protocol, but with our own JSON for a request that is not valid HTTP."""

    __slots__ = ()

    def handle_error(
        self,
        request: web.BaseRequest,
        status: int = 500,
        exc: BaseException | None = None,
        message: str | None = None,
    ) -> web.StreamResponse:
        if status != 400:
            return super().handle_error(request, status, exc, message)
        response = error_reply(
            ProxyError(400, "The request is not valid HTTP, or a header is too long")
        )
        response.force_close()
        return response


def has_bad_framing(request: web.BaseRequest) -> bool:
    """Whether aiohttp has queued an error behind the request while its body is unfinished."""
    return bool(request.protocol._messages) and not request.content.is_eof()


@functools.lru_cache(maxsize=1)
def _date(second: int) -> str:
    return formatdate(second, usegmt=True)


class ReplyWriter:
    """`headers` are whole lines. Writes say whether there is room for more."""

    __slots__ = ("_is_chunked", "_is_modern", "_request", "_stays_open", "_transport")

    def __init__(self, request: web.BaseRequest, is_last: bool) -> None:
        self._transport = request.transport  # None if the client has gone
        self._request = request
        self._is_modern = request.version >= HttpVersion11
        self._is_chunked = False
        self._stays_open = request.keep_alive and not is_last

    def begin_whole(self, status: int, headers: str, size: int, first: bytes) -> bool:
        if status != 204:
            headers += f"Content-Length: {size}\r\n"
        return self.write(self._head(status, headers) + first)

    def begin_stream(self, headers: str) -> None:
        if self._is_modern:
            headers += "Transfer-Encoding: chunked\r\n"
        else:
            self._stays_open = False  # In HTTP/1.0, only closing can end a stream.
        self.write(self._head(200, headers))
        self._is_chunked = self._is_modern

    def write(self, data: bytes) -> bool:
        """Returns whether there is room for more. In a stream, empty `data` is the end."""
        transport = self._transport
        if transport is None or transport.is_closing():
            return False
        transport.write(b"%x\r\n%b\r\n" % (len(data), data) if self._is_chunked else data)
        return not transport.get_write_buffer_size() or not self._request.protocol.writing_paused

    def end_stream(self, last: bytes) -> bool:
        if last:
            self.write(last)
        return self.write(b"")

    async def drain(self) -> None:
        if self._transport is None or self._transport.is_closing():
            raise ConnectionResetError
        await self._request.writer.drain()

    def abort(self) -> web.StreamResponse:
        if self._transport is not None:
            self._transport.abort()
        return _CLOSE

    def response(self, is_last: bool) -> web.StreamResponse:
        """What the handler returns to aiohttp."""
        return _STAY_OPEN if self._stays_open and not is_last else _CLOSE

    def _head(self, status: int, headers: str) -> bytes:
        if not self._stays_open:
            headers += "Connection: close\r\n"
        elif not self._is_modern:
            headers += "Connection: keep-alive\r\n"
        reason = "OK" if status == 200 else ""
        head = f"HTTP/1.1 {status} {reason}\r\n{headers}Date: {_date(int(time.time()))}\r\n\r\n"
        return head.encode("utf-8", "surrogateescape")
