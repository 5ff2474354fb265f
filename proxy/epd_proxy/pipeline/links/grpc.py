"""Prefill and decode over gRPC."""

import asyncio
from collections.abc import Mapping

from grpc import StatusCode

from epd_proxy.config import Config
from epd_proxy.errors import ProxyError
from epd_proxy.fleet.calls import Call
from epd_proxy.fleet.failures import Cause, WorkerError
from epd_proxy.fleet.transport.errors import SilenceError, TransportError
from epd_proxy.fleet.transport.grpc import GrpcCall, GrpcClient, GrpcStatusError
from epd_proxy.pipeline.links.base import Reply, Sink
from epd_proxy.pipeline.links.http import ask_for_layout
from epd_proxy.wire.body import Buffer, Json
from epd_proxy.wire.grpc import layout, messages
from epd_proxy.wire.layout import LayoutReply, LayoutRequest

# Failures travel as HTTP statuses, so that one set of rules recovers from them.
_STATUSES = {
    StatusCode.INVALID_ARGUMENT: 400,
    StatusCode.UNAUTHENTICATED: 401,
    StatusCode.PERMISSION_DENIED: 403,
    StatusCode.NOT_FOUND: 404,
    StatusCode.ALREADY_EXISTS: 409,
    StatusCode.FAILED_PRECONDITION: 412,
    StatusCode.RESOURCE_EXHAUSTED: 413,
    StatusCode.OUT_OF_RANGE: 416,
    StatusCode.UNIMPLEMENTED: 501,
    StatusCode.UNAVAILABLE: 503,
}
_CODES = {status: code for code, status in _STATUSES.items()} | {
    408: StatusCode.DEADLINE_EXCEEDED,
    429: StatusCode.RESOURCE_EXHAUSTED,
    504: StatusCode.DEADLINE_EXCEEDED,
}
_MAX_PREAMBLE_MESSAGES = 16


def status_code(error: ProxyError) -> StatusCode:
    if isinstance(error, WorkerError) and error.cause is Cause.BROKEN:
        return StatusCode.UNAVAILABLE
    fallback = StatusCode.INVALID_ARGUMENT if error.status < 500 else StatusCode.INTERNAL
    return _CODES.get(error.status, fallback)


class GrpcLink:
    def __init__(self, client: GrpcClient, config: Config, *, is_stream: bool) -> None:
        self._client = client
        self._config = config
        self._is_stream = is_stream

    async def lay_out(
        self, call: Call, headers: Mapping[str, str], ask: LayoutRequest
    ) -> LayoutReply:
        """vLLM's Rust frontend gives a layout only over gRPC, and its Python one only over HTTP."""
        if call.worker.config.grpc_url is None:
            return await ask_for_layout(call, headers, ask)
        message = layout.encoder_message(ask, headers["X-Request-Id"])
        return layout.read_layout(await self._unary(call, headers, [message]))

    async def prefill(
        self, call: Call, headers: Mapping[str, str], body: list[Buffer]
    ) -> Json | None:
        return messages.read_handoff(await self._unary(call, headers, body))

    async def decode(self, call: Call, headers: Mapping[str, str], body: list[Buffer]) -> Reply:
        if not self._is_stream:
            reply, _ = messages.for_client(await self._unary(call, headers, body))
            return Reply(200, "", reply, None)
        rpc = await self._start(call, "GenerateStream", headers, body)
        buffered = [await _required(call, rpc)]
        while not messages.has_output(buffered[-1]) and len(buffered) < _MAX_PREAMBLE_MESSAGES:
            buffered.append(await _required(call, rpc))
        if messages.finish_reason(buffered[-1]) == messages.ABORTED:
            raise call.aborted()
        call.stream_began(rpc)
        return Reply(200, "", b"", _MessageStream(buffered, call, rpc))

    async def _unary(self, call: Call, headers: Mapping[str, str], body: list[Buffer]) -> bytes:
        rpc = await self._start(call, "Generate", headers, body)
        reply = await _required(call, rpc)
        await _read(call, rpc)  # The status follows the message.
        if (reason := messages.finish_reason(reply)) == messages.ABORTED:
            raise call.aborted()
        if not reason:
            raise call.failure(Cause.BROKEN, "sent an empty or incomplete reply")
        return reply

    async def _start(
        self, call: Call, method: str, headers: Mapping[str, str], body: list[Buffer]
    ) -> GrpcCall:
        worker = call.worker
        if worker.config.grpc_url is None:
            raise WorkerError(worker, Cause.UNREACHED, 503, "The worker has no grpc_url", 0)
        target = (worker.config.grpc_url, worker.url.startswith("https:"))
        path, message = f"/{messages.SERVICE}/{method}", b"".join(body)
        rpc = await self._client.call(target, path, call.headers(headers), message, self._config)
        call.note_target("", f"grpc://{target[0]}{path}")
        call.adopt(rpc)
        return rpc


async def _read(call: Call, rpc: GrpcCall) -> bytes | None:
    try:
        return await rpc.read()
    except GrpcStatusError as error:
        raise call.refusal(_STATUSES.get(error.code, 500), {"message": str(error)}) from None


async def _required(call: Call, rpc: GrpcCall) -> bytes:
    if (message := await _read(call, rpc)) is None:
        raise call.failure(Cause.BROKEN, "ended its reply before the first token")
    return message


class _MessageStream:
    error_status: int | None = None  # gRPC has no error events: an error ends the RPC.

    def __init__(self, buffered: list[bytes], call: Call, rpc: GrpcCall) -> None:
        self._buffered = buffered
        self._call = call
        self._rpc = rpc

    async def relay(self, sink: Sink, idle_seconds: float) -> bytes:
        reason = 0
        while (message := await self._next(idle_seconds)) is not None:
            message, ending = messages.for_client(message)
            if (reason := reason or ending) == messages.ABORTED:
                raise self._call.aborted()
            if not sink.write(message):
                async with asyncio.timeout(idle_seconds):
                    await sink.drain()
        if not reason:
            raise self._call.failure(Cause.BROKEN, "ended its stream early")
        return b""

    def close(self) -> None:
        self._call.stream_ended()

    async def _next(self, idle_seconds: float) -> bytes | None:
        if self._buffered:
            return self._buffered.pop(0)
        try:
            async with asyncio.timeout(idle_seconds):
                return await _read(self._call, self._rpc)
        except TimeoutError:
            raise self._call.stream_broke(SilenceError()) from None
        except TransportError as error:
            raise self._call.stream_broke(error) from None
