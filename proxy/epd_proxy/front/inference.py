"""The HTTP side of an inference request: admit it, read it, and write what comes back."""

import asyncio
import contextlib

from aiohttp import HttpVersion11, web

from epd_proxy.config import Config
from epd_proxy.front.auth import authenticate
from epd_proxy.front.cors import cors_headers
from epd_proxy.front.headers import passed_on, request_id_from
from epd_proxy.front.replies import as_proxy_error, error_reply
from epd_proxy.front.upload import announced_size, read_body
from epd_proxy.pipeline.admission import Ticket
from epd_proxy.pipeline.context import Caller
from epd_proxy.pipeline.http_link import HttpLink
from epd_proxy.pipeline.link import Reply
from epd_proxy.pipeline.path import serve
from epd_proxy.pipeline.shared import Shared
from epd_proxy.wire import sse
from epd_proxy.wire.apis import Api
from epd_proxy.wire.form_request import FormRequest
from epd_proxy.wire.json_request import JsonRequest
from epd_proxy.wire.request import Request


async def handle_inference(
    shared: Shared, api: Api, request: web.BaseRequest
) -> web.StreamResponse:
    config, headers = shared.config, request.headers
    request_id = request_id_from(headers.get("X-Request-Id"))
    client = _Client(request, api, request_id, config)
    ticket = None
    try:
        authorization = authenticate(config.auth, headers)
        ticket = await shared.admission.admit(announced_size(request, config.limits.max_body_bytes))
        link = HttpLink(api, config.timeouts.stream_idle, client.accepted)
        caller = Caller(request_id, authorization, passed_on(headers), link, ticket.grow_to)
        reply = await serve(shared, await _parse(api, request, config, ticket), caller)
        ticket.free_body()
        with contextlib.closing(reply):
            return await client.send(reply)
    except Exception as error:
        return await client.fail(error)
    finally:
        client.stop_heartbeat()
        if ticket is not None:
            ticket.release()


async def _parse(api: Api, request: web.BaseRequest, config: Config, ticket: Ticket) -> Request:
    raw = await read_body(request, config, config.limits.max_body_bytes, ticket.grow_to)
    if api.is_form:
        return FormRequest(api, raw, request.headers.get("Content-Type", ""))
    return JsonRequest(api, raw, config)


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


class _Client:
    """The status line waits for the first token, unless a stream is very slow to begin."""

    def __init__(self, request: web.BaseRequest, api: Api, request_id: str, config: Config) -> None:
        self._request = request
        self._api = api
        self._request_id = request_id
        self._origins = config.cors_origins
        self._heartbeat_seconds = config.timeouts.stream_heartbeat
        self._heartbeat: asyncio.TimerHandle | asyncio.Task[None] | None = None
        self._stream: web.StreamResponse | None = None

    def accepted(self) -> None:
        if self._heartbeat is None:
            loop = asyncio.get_running_loop()
            self._heartbeat = loop.call_later(self._heartbeat_seconds, self._start_heartbeat)

    def stop_heartbeat(self) -> None:
        if self._heartbeat is not None:
            self._heartbeat.cancel()
            self._heartbeat = None

    async def send(self, reply: Reply) -> web.StreamResponse:
        self.stop_heartbeat()
        if reply.stream is None:
            headers = {"Content-Type": reply.content_type, "X-Request-Id": self._request_id}
            return web.Response(body=reply.body, status=reply.status, headers=headers)
        stream = await self._open_stream(reply.content_type)
        await self._end(stream, await reply.stream.relay(_Socket(self._request)))
        return stream

    async def fail(self, error: Exception) -> web.StreamResponse:
        self.stop_heartbeat()
        if self._stream is None:
            response = error_reply(as_proxy_error(error), self._api)
            response.headers["X-Request-Id"] = self._request_id
            return response
        if isinstance(error, ConnectionError | TimeoutError):  # the client's own
            self._abort()
        else:
            await self._end(self._stream, self._api.error_events(as_proxy_error(error)))
        return self._stream

    async def _open_stream(self, content_type: str) -> web.StreamResponse:
        if self._stream is None:
            headers = {
                "Content-Type": content_type,
                "X-Request-Id": self._request_id,
                "Cache-Control": "no-cache",
                "X-Accel-Buffering": "no",  # for an nginx in front
                **cors_headers(self._origins, self._request),
            }
            self._stream = web.StreamResponse(headers=headers)
            await self._stream.prepare(self._request)
        return self._stream

    async def _end(self, stream: web.StreamResponse, last: bytes) -> None:
        try:
            async with asyncio.timeout(self._heartbeat_seconds):
                await stream.write_eof(last)
        except (ConnectionError, TimeoutError):
            self._abort()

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
                await asyncio.sleep(self._heartbeat_seconds)
