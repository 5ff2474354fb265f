"""vllm.Inference and the standard health service. Imported only when `listen.grpc_port` is set."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from multidict import CIMultiDict

from epd_proxy.config import Config
from epd_proxy.errors import ConfigError, ProxyError
from epd_proxy.fleet.transport.grpc_client import GrpcClient
from epd_proxy.front.auth import authenticate
from epd_proxy.front.headers import passed_on, request_id_from
from epd_proxy.front.replies import as_proxy_error
from epd_proxy.pipeline.context import Caller
from epd_proxy.pipeline.grpc_link import GrpcLink, status_code
from epd_proxy.pipeline.link import Reply
from epd_proxy.pipeline.path import serve
from epd_proxy.pipeline.shared import Shared
from epd_proxy.telemetry.trace import Trace
from epd_proxy.wire.grpc.messages import SERVICE
from epd_proxy.wire.grpc.request import GrpcRequest

CallContext = grpc.aio.ServicerContext[bytes, bytes]

_HEALTH_SECONDS = 0.25


class GrpcServer:
    def __init__(self, shared: Shared, is_ready: Callable[[], bool]) -> None:
        config = shared.config
        self._shared = shared
        self._is_ready = is_ready
        self._client = GrpcClient()
        self._health = health.aio.HealthServicer()
        self._reported: object = None
        self._watching: asyncio.Task[None] | None = None
        # Declared as streams, which they are on the wire too, so that a handler starts before
        # its message is read: keys and admission come first.
        methods: dict[str, Any] = {
            name: grpc.stream_stream_rpc_method_handler(functools.partial(self._handle, is_stream))
            for name, is_stream in (("Generate", False), ("GenerateStream", True))
        }
        self._server = grpc.aio.server(
            handlers=[grpc.method_handlers_generic_handler(SERVICE, methods)],
            options=[
                ("grpc.max_receive_message_length", config.limits.max_grpc_message_bytes),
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
        headers = CIMultiDict(
            (k, v) for k, v in call.invocation_metadata() or () if isinstance(v, str)
        )
        request_id = request_id_from(headers.get("X-Request-Id"))
        route = f"/{SERVICE}/Generate{'Stream' if is_stream else ''}"
        trace = self._shared.telemetry.begin(route, request_id, passed_on(headers))
        try:
            authorization = authenticate(self._shared.config.auth, headers)
            with trace.timing("queue"):
                ticket = await self._shared.admission.admit(0)
            try:
                link = GrpcLink(self._client, self._shared.config, is_stream=is_stream)
                caller = Caller(trace, authorization, passed_on(headers), link, ticket.grow_to)
                reply = await self._serve(call, caller)
                ticket.free_body()
                with contextlib.closing(reply):
                    await _send(reply, call, trace)
                    reply.delivered()
                trace.status = 200
            finally:
                ticket.release()
                timing = ("server-timing", trace.server_timing())
                call.set_trailing_metadata((("x-request-id", trace.request_id), timing))
        except TimeoutError:
            await call.abort(grpc.StatusCode.DEADLINE_EXCEEDED, "The client was too slow")
        except grpc.aio.BaseError:
            return  # the client has gone
        except Exception as fault:
            error = as_proxy_error(fault)
            trace.status = error.status
            await call.abort(status_code(error), error.message.encode("utf-8", "replace").decode())
        finally:
            trace.end()

    async def _serve(self, call: CallContext, caller: Caller) -> Reply:
        config, trace = self._shared.config, caller.trace
        async with asyncio.timeout(config.timeouts.upload):
            raw = await call.read()
        if not isinstance(raw, bytes):
            raise ProxyError(413, "No message came, or one over limits.max_grpc_message_bytes")
        caller.hold_bytes(len(raw))
        request = GrpcRequest(raw, trace.request_id, config)
        trace.request_id = request_id_from(request.request_id)
        return await serve(self._shared, request, caller)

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


class _Messages:
    """A sink with room for one message."""

    def __init__(self, call: CallContext) -> None:
        self._call = call
        self._message = b""

    def write(self, data: bytes) -> bool:
        self._message = data
        return False

    async def drain(self) -> None:
        await self._call.write(self._message)


async def _send(reply: Reply, call: CallContext, trace: Trace) -> None:
    if reply.stream is None:
        await call.write(reply.body)
    else:
        await reply.relay(reply.stream, _Messages(call), trace)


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
