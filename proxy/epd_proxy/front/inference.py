"""The HTTP side of an inference request: reading it, and writing what comes back."""

import asyncio
import re
from collections.abc import Awaitable, Mapping

from aiohttp import web

from epd_proxy.errors import ProxyError
from epd_proxy.front.cors import cors_headers
from epd_proxy.front.replies import as_proxy_error, error_reply
from epd_proxy.front.reply_writer import ReplyWriter
from epd_proxy.front.upload import announced_size, read_body, read_if_small
from epd_proxy.pipeline.admission import Slot
from epd_proxy.pipeline.exchange import Exchange
from epd_proxy.pipeline.heavy_work import HeavyWork
from epd_proxy.pipeline.links.base import Reply
from epd_proxy.pipeline.links.http import HttpLink
from epd_proxy.pipeline.runtime import Runtime
from epd_proxy.wire import sse
from epd_proxy.wire.body import Body
from epd_proxy.wire.form_request import FormRequest
from epd_proxy.wire.request import JsonRequest, Request
from epd_proxy.wire.resume import TRANSCRIPTS
from epd_proxy.wire.resume.transcript import Transcript

# The second header stops an nginx in front of us from buffering the stream.
_UNBUFFERED = "Cache-Control: no-cache\r\nX-Accel-Buffering: no\r\n"
# TLS takes a write of any size, and reports a slow client only at the next one.
_SLICE_BYTES = 256 * 1024
_SEARCHED_IN_A_THREAD_BYTES = 4 * 2**20
_PRIORITY = re.compile(rb'"priority":\s{0,8}(-?\d{1,9})')


def handle_inference(
    runtime: Runtime, link: HttpLink, request: web.BaseRequest
) -> Awaitable[web.StreamResponse]:
    return serve_exchange(runtime, HttpExchange(runtime, link, request))


async def serve_exchange(runtime: Runtime, exchange: "HttpExchange") -> web.StreamResponse:
    try:
        await runtime.driver.serve(exchange)
    finally:
        if exchange.heartbeat is not None:
            exchange.heartbeat.cancel()
    return exchange.response


class HttpExchange(Exchange):
    """The status line waits for the first token, unless a stream is very slow to begin."""

    __slots__ = ("_api", "_early", "_http", "_runtime", "_writer", "heartbeat", "response")
    response: web.StreamResponse  # What the handler returns to aiohttp.

    def __init__(self, runtime: Runtime, link: HttpLink, request: web.BaseRequest) -> None:
        super().__init__(runtime.config, link.api.path, request.headers, link)
        self.heartbeat: asyncio.TimerHandle | None = None
        self._runtime = runtime
        self._api = link.api
        self._http = request
        self._early = b""  # The body, if it was read before the request was admitted.
        self._writer: ReplyWriter | None = None  # Set once the status line has gone out.

    def announced_size(self) -> int:
        return announced_size(self._http, self.config.limits.max_body_bytes)

    def peer(self) -> str | None:
        return self._http.remote

    def for_spans(self) -> tuple[str, Mapping[str, str | None]]:
        request = self._http
        return request.method, {
            "url.scheme": request.scheme,
            "url.path": request.raw_path.partition("?")[0].encode("ascii", "replace").decode(),
            "network.protocol.version": f"{request.version.major}.{request.version.minor}",
            "client.address": request.remote,
        }

    async def early_priority(self) -> int:
        if self._api.is_disaggregated:
            self._early = await read_if_small(self._http)
        # A match in the wrong place can reorder only this tenant's own requests.
        return int(found[1]) if (found := _PRIORITY.search(self._early)) else 0

    async def read(self, slot: Slot, heavy: HeavyWork) -> Request:
        api, config, limits = self._api, self.config, self.config.limits
        raw, self._early = self._early, b""
        raw = raw or await read_body(self._http, config.timeouts, limits.max_body_bytes, slot)
        request: Request
        if api.is_multipart:
            content_type = self.client_headers.get("Content-Type", "")
            request = await heavy.run(self.client(), FormRequest, api, raw, content_type)
        else:
            if len(raw) > _SEARCHED_IN_A_THREAD_BYTES:
                body = await heavy.run(self.client(), Body, raw, limits)
            else:
                body = Body(raw, limits)
            if body.is_heavy:
                slot.grow_to(body.memory, is_parsed=True)
                request = await heavy.run(self.client(), JsonRequest, api, body, config)
            else:
                request = JsonRequest(api, body, config)
            slot.grow_to(body.memory, is_parsed=True)
        return request

    def transcript(self) -> Transcript | None:
        kind = TRANSCRIPTS.get(self._api.path)
        return kind(self.request) if kind else None

    def pause(self) -> None:
        super().pause()
        self.start_heartbeat()

    def start_heartbeat(self) -> None:
        if self.heartbeat is None and self.trace.is_stream:
            self._await_beat()

    def stop_heartbeat(self) -> bool:
        if self._writer is None:
            self._stop_heartbeat()
        return self._writer is None

    def _await_beat(self) -> None:
        seconds = self.config.timeouts.stream_heartbeat
        self.heartbeat = self._runtime.calls.loop.call_later(seconds, self._beat)

    async def send(self, reply: Reply) -> None:
        if reply.stream is not None:
            self._stop_heartbeat()
            writer = self._open_stream(reply.content_type)
            last = await reply.stream.relay(writer, self.config.timeouts.stream_idle)
            has_room = writer.end_stream(last)
        elif self._writer is not None:
            raise ProxyError(502, "The decode worker did not stream its reply")
        else:
            if self.heartbeat is not None:
                self._stop_heartbeat()
            writer = self._writer = ReplyWriter(self._http, self._runtime.is_draining)
            headers, body = self._headers(reply.content_type) + reply.headers, reply.body
            has_room = writer.begin_whole(reply.status, headers, len(body), body[:_SLICE_BYTES])
            for start in range(_SLICE_BYTES, len(body), _SLICE_BYTES):
                if not has_room:
                    await self._drain(writer)
                has_room = writer.write(body[start : start + _SLICE_BYTES])
        if not has_room:  # A request counts as running until its reply has been written.
            await self._drain(writer)
        self.response = writer.response(self._runtime.is_draining)

    async def fail(self, fault: Exception) -> None:
        self._stop_heartbeat()
        writer = self._writer
        if writer is not None and isinstance(fault, ConnectionError | TimeoutError):
            self.response = writer.abort()  # The client has gone, or has stopped reading.
            return
        error = as_proxy_error(fault)
        self.trace.status = error.status
        if writer is None:
            self.response = error_reply(error, self._api)
            self.response.headers.update(dict.fromkeys(self._api.id_headers, self.trace.request_id))
            self.response.headers.update(self.quota_headers())
            if timing := self.trace.server_timing():
                self.response.headers["Server-Timing"] = timing
            return
        try:
            if not writer.end_stream(self._api.error_events(error)):
                await self._drain(writer)
            self.response = writer.response(self._runtime.is_draining)
        except (ConnectionError, TimeoutError):
            self.response = writer.abort()

    def _headers(self, content_type: str) -> str:
        trace = self.trace
        lines = f"Content-Type: {content_type}\r\nServer-Timing: {trace.server_timing()}\r\n"
        for name in self._api.id_headers:
            lines += f"{name}: {trace.request_id}\r\n"
        if self.account is not None:
            for name, value in self.quota_headers().items():
                lines += f"{name}: {value}\r\n"
        if origins := self.config.cors_origins:
            for name, value in cors_headers(origins, self._http).items():
                lines += f"{name}: {value}\r\n"
        return lines

    def _open_stream(self, content_type: str) -> ReplyWriter:
        if self._writer is None:
            self._writer = ReplyWriter(self._http, self._runtime.is_draining)
            self._writer.begin_stream(self._headers(content_type) + _UNBUFFERED)
        return self._writer

    async def _drain(self, writer: ReplyWriter) -> None:
        async with asyncio.timeout(self.config.timeouts.stream_idle):
            await writer.drain()

    def _beat(self) -> None:
        """Commits to 200 and sends a comment, so that no balancer drops a silent connection."""
        self.heartbeat = None
        if self._open_stream("text/event-stream; charset=utf-8").write(sse.COMMENT):
            self._await_beat()

    def _stop_heartbeat(self) -> None:
        if self.heartbeat is not None:
            self.heartbeat.cancel()
            self.heartbeat = None
