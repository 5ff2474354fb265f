"""Writes one inference reply to an HTTP client."""

import asyncio
import contextlib

from aiohttp import HttpVersion11, web

from epd_proxy.config import Config
from epd_proxy.front.cors import cors_headers
from epd_proxy.front.replies import as_proxy_error, error_reply
from epd_proxy.pipeline.link import Reply
from epd_proxy.telemetry.trace import Trace
from epd_proxy.wire import sse
from epd_proxy.wire.apis import Api

_FITS_THE_SOCKET_BYTES = 32 * 1024


class _Socket:
    """Writes a prepared stream without aiohttp's coroutines, so that a token wakes no task."""

    def __init__(self, request: web.BaseRequest) -> None:
        self._transport = request.transport
        self._protocol = request.protocol
        self._writer = request.writer
        self._is_chunked = request.version >= HttpVersion11

    def write(self, data: bytes) -> bool:
        if self._transport is None or self._transport.is_closing():
            return False
        self._transport.write(b"%x\r\n%b\r\n" % (len(data), data) if self._is_chunked else data)
        return not self._protocol.writing_paused

    async def drain(self) -> None:
        if self._transport is None or self._transport.is_closing():
            raise ConnectionResetError
        await self._writer.drain()


class Client:
    """The status line waits for the first token, unless a stream is very slow to begin."""

    def __init__(self, request: web.BaseRequest, api: Api, trace: Trace, config: Config) -> None:
        self._request = request
        self._api = api
        self._trace = trace
        self._config = config
        self._heartbeat: asyncio.TimerHandle | asyncio.Task[None] | None = None
        self._committed: web.StreamResponse | None = None

    def accepted(self) -> None:
        if self._heartbeat is None:
            seconds = self._config.timeouts.stream_heartbeat
            self._heartbeat = asyncio.get_running_loop().call_later(seconds, self._start_heartbeat)

    def stop_heartbeat(self) -> None:
        if self._heartbeat is not None:
            self._heartbeat.cancel()
            self._heartbeat = None

    async def send(self, reply: Reply) -> web.StreamResponse:
        self.stop_heartbeat()
        if reply.stream is not None:
            stream = await self._open_stream(reply.content_type)
            last = await reply.relay(reply.stream, _Socket(self._request), self._trace)
            await self._end(stream, last)
            return stream
        headers = self._headers(reply.content_type)
        response = web.Response(body=reply.body, status=reply.status, headers=headers)
        if len(reply.body) > _FITS_THE_SOCKET_BYTES:
            # Here, so that it counts as running until it is written.
            self._committed = response
            await response.prepare(self._request)
            await self._end(response, b"")
        return response

    async def fail(self, fault: Exception) -> web.StreamResponse:
        self.stop_heartbeat()
        if self._committed is not None and isinstance(fault, ConnectionError | TimeoutError):
            self._abort()  # the client's own
            return self._committed
        error = as_proxy_error(fault)
        self._trace.status = error.status
        if self._committed is None:
            response = error_reply(error, self._api)
            response.headers.update(self._headers("application/json"))
            return response
        try:
            await self._end(self._committed, self._api.error_events(error))
        except (ConnectionError, TimeoutError):
            self._abort()
        return self._committed

    def _headers(self, content_type: str) -> dict[str, str]:
        headers = {"Content-Type": content_type, "X-Request-Id": self._trace.request_id}
        if timing := self._trace.server_timing():
            headers["Server-Timing"] = timing
        if self._config.cors_origins:
            headers.update(cors_headers(self._config.cors_origins, self._request))
        return headers

    async def _open_stream(self, content_type: str) -> web.StreamResponse:
        if self._committed is None:
            # The second is for an nginx in front.
            unbuffered = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            self._committed = web.StreamResponse(headers=self._headers(content_type) | unbuffered)
            await self._committed.prepare(self._request)
        return self._committed

    async def _end(self, response: web.StreamResponse, last: bytes) -> None:
        async with asyncio.timeout(self._config.timeouts.stream_idle):
            await response.write_eof(last)

    def _abort(self) -> None:
        if self._request.transport is not None:
            self._request.transport.abort()

    def _start_heartbeat(self) -> None:
        self._heartbeat = asyncio.create_task(self._beat())

    async def _beat(self) -> None:
        """Commit to 200, so that nothing between us and the client gives up on a silent line."""
        with contextlib.suppress(ConnectionError):
            stream = await self._open_stream("text/event-stream; charset=utf-8")
            while True:
                await stream.write(sse.COMMENT)
                await asyncio.sleep(self._config.timeouts.stream_heartbeat)
