"""vllm.Inference and the standard health service. Imported only when `listen.grpc_port` is set."""

import asyncio
import functools
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from multidict import CIMultiDict

from epd_proxy.config import Config
from epd_proxy.config.schema import MAX_HEADER_BYTES
from epd_proxy.errors import ConfigError, ProxyError
from epd_proxy.fleet.transport.grpc import GrpcClient
from epd_proxy.front.replies import as_proxy_error
from epd_proxy.pipeline.admission import Slot
from epd_proxy.pipeline.exchange import Exchange, request_id_from
from epd_proxy.pipeline.heavy_work import HeavyWork
from epd_proxy.pipeline.links.base import Reply
from epd_proxy.pipeline.links.grpc import GrpcLink, status_code
from epd_proxy.pipeline.runtime import Runtime
from epd_proxy.wire.grpc.messages import SERVICE
from epd_proxy.wire.grpc.request import GrpcRequest
from epd_proxy.wire.grpc.transcript import GrpcTranscript
from epd_proxy.wire.resume.transcript import Transcript

CallContext = grpc.aio.ServicerContext[bytes, bytes]

_HEALTH_SECONDS = 0.25
_LIGHT_BYTES = 128 * 1024


class GrpcServer:
    def __init__(self, runtime: Runtime, is_ready: Callable[[], bool]) -> None:
        config = runtime.config
        self._runtime = runtime
        self._is_ready = is_ready
        self._client = GrpcClient()
        self._health = health.aio.HealthServicer()
        self._reported: object = None
        self._watching: asyncio.Task[None] | None = None
        # Both are declared as streams, so that a handler starts before its message is read and can
        # check keys and admission first. On the wire there is no difference.
        methods: dict[str, Any] = {
            name: grpc.stream_stream_rpc_method_handler(functools.partial(self._handle, is_stream))
            for name, is_stream in (("Generate", False), ("GenerateStream", True))
        }
        self._server = grpc.aio.server(
            handlers=[grpc.method_handlers_generic_handler(SERVICE, methods)],
            options=[
                ("grpc.max_receive_message_length", config.limits.max_grpc_message_bytes),
                # Between these two limits, gRPC would refuse calls at random.
                ("grpc.max_metadata_size", MAX_HEADER_BYTES),
                ("grpc.absolute_max_metadata_size", MAX_HEADER_BYTES),
                ("grpc.so_reuseport", config.processes > 1),
            ],
        )
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        self.address = _listen(self._server, config)

    async def start(self) -> None:
        await self._report_health()
        await self._server.start()
        self._watching = asyncio.create_task(self._watch())

    async def drain(self, seconds: float) -> None:
        await self._report_health()
        await self._server.stop(seconds)

    async def close(self) -> None:
        if self._watching is not None:
            self._watching.cancel()
        await self._server.stop(None)
        await self._client.close()

    async def _handle(self, is_stream: bool, _: AsyncIterator[bytes], call: CallContext) -> None:
        exchange = GrpcExchange(self._runtime.config, call, self._client, is_stream=is_stream)
        await self._runtime.driver.serve(exchange)

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(_HEALTH_SECONDS)
            await self._report_health()

    async def _report_health(self) -> None:
        states = health_pb2.HealthCheckResponse
        status = states.SERVING if self._is_ready() else states.NOT_SERVING
        if status != self._reported:
            self._reported = status
            await self._health.set("liveness", states.SERVING)
            for name in ("", "readiness", SERVICE):
                await self._health.set(name, status)


class GrpcExchange(Exchange):
    """The exchange is also the sink of its own stream, with room for one message."""

    __slots__ = ("_call", "_is_stream", "_unsent")

    def __init__(
        self, config: Config, call: CallContext, client: GrpcClient, *, is_stream: bool
    ) -> None:
        headers = CIMultiDict(
            (k, v) for k, v in call.invocation_metadata() or () if isinstance(v, str)
        )
        route = f"/{SERVICE}/Generate{'Stream' if is_stream else ''}"
        super().__init__(config, route, headers, GrpcLink(client, config, is_stream=is_stream))
        self._call = call
        self._is_stream = is_stream
        self._unsent = b""

    def peer(self) -> str | None:
        return self._call.peer().rpartition(":")[0]

    async def read(self, slot: Slot, heavy: HeavyWork) -> GrpcRequest:
        async with asyncio.timeout(self.config.timeouts.upload):
            raw = await self._call.read()
        if not isinstance(raw, bytes):
            raise ProxyError(413, "No message came, or one over limits.max_grpc_message_bytes")
        slot.grow_to(len(raw))
        parse = functools.partial(GrpcRequest, raw, self.trace.request_id, self.config)
        request = await heavy.run(self.client(), parse) if len(raw) > _LIGHT_BYTES else parse()
        slot.grow_to(request.memory, is_parsed=True)
        self.trace.request_id = request_id_from(request.request_id)
        request.is_stream = self._is_stream
        return request

    def transcript(self) -> Transcript | None:
        assert isinstance(self.request, GrpcRequest)
        return GrpcTranscript(self.request)

    async def send(self, reply: Reply) -> None:
        self._set_trailers()
        if reply.stream is None:
            await self._call.write(reply.body)
        else:
            await reply.stream.relay(self, self.config.timeouts.stream_idle)

    async def fail(self, fault: Exception) -> None:
        if isinstance(fault, grpc.aio.BaseError):
            return  # The client has gone.
        self._set_trailers()
        if isinstance(fault, TimeoutError):
            await self._call.abort(grpc.StatusCode.DEADLINE_EXCEEDED, "The client was too slow")
        error = as_proxy_error(fault)
        self.trace.status = error.status
        if error.retry_after and error.retry_after.isascii():
            self._set_trailers(("retry-after", error.retry_after))
        await self._call.abort(status_code(error), error.message)

    def write(self, data: bytes) -> bool:
        self._unsent = data
        return False

    async def drain(self) -> None:
        await self._call.write(self._unsent)

    def _set_trailers(self, *more: tuple[str, str]) -> None:
        timing = ("server-timing", self.trace.server_timing())
        name, quotas = ("x-request-id", self.trace.request_id), self.quota_headers().items()
        self._call.set_trailing_metadata((name, timing, *quotas, *more))


def _listen(server: Any, config: Config) -> str:
    listen, tls = config.listen, config.tls
    host = f"[{listen.host}]" if ":" in listen.host else listen.host
    address = f"{host}:{listen.grpc_port}"
    try:
        if tls.cert_file is None:
            return f"{host}:{server.add_insecure_port(address)}"
        pair = (Path(tls.key_file or tls.cert_file).read_bytes(), Path(tls.cert_file).read_bytes())
        return f"{host}:{server.add_secure_port(address, grpc.ssl_server_credentials([pair]))}"
    except RuntimeError:
        raise ConfigError(f"cannot listen on {address} for gRPC") from None
