"""Prefill and decode over gRPC."""

import asyncio
import contextlib

from grpc import StatusCode

from epd_proxy.config import Config
from epd_proxy.errors import ProxyError
from epd_proxy.fleet.hop import Cause, Hop, HopError, fell_silent, stream_broke, worker_failed
from epd_proxy.fleet.transport import TransportError
from epd_proxy.fleet.transport.grpc_client import GrpcCall, GrpcClient, GrpcStatusError
from epd_proxy.pipeline.link import Reply, Sink
from epd_proxy.wire.body import Buffer, Json
from epd_proxy.wire.grpc import messages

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
    if isinstance(error, HopError) and error.cause is Cause.BROKEN:
        return StatusCode.UNAVAILABLE
    fallback = StatusCode.INVALID_ARGUMENT if error.status < 500 else StatusCode.INTERNAL
    return _CODES.get(error.status, fallback)


class GrpcLink:
    def __init__(self, client: GrpcClient, config: Config, *, is_stream: bool) -> None:
        self._client = client
        self._config = config
        self._is_stream = is_stream

    async def prefill(self, hop: Hop, headers: dict[str, str], body: list[Buffer]) -> Json | None:
        return messages.read_handoff(await self._unary(hop, headers, body))

    async def decode(self, hop: Hop, headers: dict[str, str], body: list[Buffer]) -> Reply:
        if not self._is_stream:
            return Reply(200, "", messages.scrub(await self._unary(hop, headers, body)))
        call = await self._start(hop, "GenerateStream", headers, body)
        held = [await _required(hop, call)]
        while not messages.has_output(held[-1]) and len(held) < _MAX_PREAMBLE_MESSAGES:
            held.append(await _required(hop, call))
        hop.keep()
        return Reply(200, "", stream=_MessageStream(held, hop, call, self._config))

    async def _unary(self, hop: Hop, headers: dict[str, str], body: list[Buffer]) -> bytes:
        call = await self._start(hop, "Generate", headers, body)
        reply = await _required(hop, call)
        await _read(hop, call)  # its status
        return reply

    async def _start(
        self, hop: Hop, method: str, headers: dict[str, str], body: list[Buffer]
    ) -> GrpcCall:
        worker = hop.worker
        if worker.config.grpc_url is None:
            raise HopError(worker, Cause.UNREACHED, 503, "The worker has no grpc_url")
        target = (worker.config.grpc_url, worker.url.startswith("https:"))
        path = f"/{messages.SERVICE}/{method}"
        return hop.own(
            await self._client.call(
                target, path, hop.headers(headers), b"".join(body), self._config
            )
        )


async def _read(hop: Hop, call: GrpcCall) -> bytes | None:
    try:
        return await call.read()
    except GrpcStatusError as error:
        raise hop.refusal(_STATUSES.get(error.code, 500), {"message": str(error)}) from None


async def _required(hop: Hop, call: GrpcCall) -> bytes:
    if (message := await _read(hop, call)) is None:
        raise worker_failed(hop.worker, Cause.BROKEN, "ended its reply before the first token")
    return message


class _MessageStream:
    error_status: int | None = None  # errors end the call here

    def __init__(self, held: list[bytes], hop: Hop, call: GrpcCall, config: Config) -> None:
        self._held = held
        self._hop = hop
        self._call = call
        self._idle_seconds = config.timeouts.stream_idle

    async def relay(self, sink: Sink) -> bytes:
        """Raises ProxyError if the stream breaks."""
        while (message := self._held.pop(0) if self._held else await self._next()) is not None:
            if not sink.write(messages.scrub(message)):
                async with asyncio.timeout(self._idle_seconds):
                    await sink.drain()
        return b""

    def close(self) -> None:
        self._call.close()

    async def _next(self) -> bytes | None:
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._idle_seconds):
                    return await _read(self._hop, self._call)
        except TransportError:
            raise stream_broke(self._hop.worker) from None
        raise fell_silent(self._hop.worker)
