"""Answers one inference request of an HTTP client."""

import asyncio

from aiohttp import web

from epd_proxy.errors import ProxyError
from epd_proxy.front.cors import cors_headers
from epd_proxy.front.replies import as_proxy_error, error_reply
from epd_proxy.front.reply_writer import ReplyWriter
from epd_proxy.pipeline.link import Reply
from epd_proxy.pipeline.shared import Shared
from epd_proxy.telemetry.trace import Trace
from epd_proxy.wire import sse
from epd_proxy.wire.apis import Api

# The second is for an nginx in front.
_UNBUFFERED = "Cache-Control: no-cache\r\nX-Accel-Buffering: no\r\n"
# TLS takes a write of any size, and reports a slow client only at the next.
_SLICE_BYTES = 256 * 1024


class Responder:
    """The status line waits for the first token, unless a stream is very slow to begin."""

    def __init__(self, request: web.BaseRequest, api: Api, trace: Trace, shared: Shared) -> None:
        self._request = request
        self._api = api
        self._trace = trace
        self._shared = shared
        self._config = shared.config
        self._heartbeat: asyncio.TimerHandle | None = None
        self._writer: ReplyWriter | None = None  # once the status line has gone out

    def accepted(self) -> None:
        if self._heartbeat is None:
            seconds = self._config.timeouts.stream_heartbeat
            self._heartbeat = asyncio.get_running_loop().call_later(seconds, self._beat)

    def stop_heartbeat(self) -> None:
        if self._heartbeat is not None:
            self._heartbeat.cancel()
            self._heartbeat = None

    async def send(self, reply: Reply) -> web.StreamResponse:
        self.stop_heartbeat()
        if reply.stream is not None:
            writer = self._open_stream(reply.content_type)
            has_room = writer.end_stream(await reply.relay(reply.stream, writer, self._trace))
        elif self._writer is not None:
            raise ProxyError(502, "The decode worker did not stream its reply")
        else:
            writer = self._writer = ReplyWriter(self._request, is_last=self._shared.is_draining)
            headers, body = self._headers(reply.content_type), reply.body
            has_room = writer.begin_whole(reply.status, headers, len(body), body[:_SLICE_BYTES])
            for start in range(_SLICE_BYTES, len(body), _SLICE_BYTES):
                if not has_room:
                    await self._drain(writer)
                has_room = writer.write(body[start : start + _SLICE_BYTES])
        if not has_room:  # it counts as running until it is written
            await self._drain(writer)
        return writer.response(is_last=self._shared.is_draining)

    async def fail(self, fault: Exception) -> web.StreamResponse:
        self.stop_heartbeat()
        writer = self._writer
        if writer is not None and isinstance(fault, ConnectionError | TimeoutError):
            return writer.abort()  # the client's own
        error = as_proxy_error(fault)
        self._trace.status = error.status
        if writer is None:
            response = error_reply(error, self._api)
            response.headers["X-Request-Id"] = self._trace.request_id
            if timing := self._trace.server_timing():
                response.headers["Server-Timing"] = timing
            return response
        try:
            if not writer.end_stream(self._api.error_events(error)):
                await self._drain(writer)
        except (ConnectionError, TimeoutError):
            return writer.abort()
        return writer.response(is_last=self._shared.is_draining)

    def _headers(self, content_type: str) -> str:
        trace = self._trace
        lines = (
            f"Content-Type: {content_type}\r\nX-Request-Id: {trace.request_id}\r\n"
            f"Server-Timing: {trace.server_timing()}\r\n"
        )
        if origins := self._config.cors_origins:
            for name, value in cors_headers(origins, self._request).items():
                lines += f"{name}: {value}\r\n"
        return lines

    def _open_stream(self, content_type: str) -> ReplyWriter:
        if self._writer is None:
            self._writer = ReplyWriter(self._request, is_last=self._shared.is_draining)
            self._writer.begin_stream(self._headers(content_type) + _UNBUFFERED)
        return self._writer

    async def _drain(self, writer: ReplyWriter) -> None:
        async with asyncio.timeout(self._config.timeouts.stream_idle):
            await writer.drain()

    def _beat(self) -> None:
        """Commit to 200, so that nothing between us and the client gives up on a silent line."""
        self._heartbeat = None
        if self._open_stream("text/event-stream; charset=utf-8").write(sse.COMMENT):
            self.accepted()
