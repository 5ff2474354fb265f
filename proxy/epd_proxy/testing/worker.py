"""One simulated server: its routes, its life cycle and its queue of faults."""

import asyncio
import secrets
import time
from collections import deque
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from aiohttp import web

from . import sglang
from .codec import parse_json, validated
from .dialects import DIALECTS, Dialect
from .engine import Engine, rank_count
from .errors import WorkerError
from .exchange import Exchange, reset
from .job import PROBE_PREFIX, Json, Stats, digest
from .options import Fault, Model, Role, Settings
from .records import Record, Records
from .side_routes import SIDE_ROUTES, Call
from .store import Store

if TYPE_CHECKING:
    from .control import ControlSockets
    from .grpc_port import GrpcPort

HOST = "127.0.0.1"
MAX_BODY_BYTES, MAX_HEADER_BYTES = 1 << 30, 1 << 16
_API_KEY_PREFIXES = ("/v1", "/v2", "/inference")
_NO_FAULT = Fault()
_MISSING_ROUTE = {"vllm": "/generate", "sglang": "/inference/v1/generate"}


@dataclass
class _Adapter:
    lora_name: str
    lora_path: str = ""
    weights: str = ""  # This stands for the files at `lora_path`, which are never read.


class SimulatedWorker:
    """A server on loopback. `SimulatedFleet` makes and starts these."""

    def __init__(
        self, role: Role, settings: Settings, store: Store, port: int = 0, zmq_port: int = 0
    ) -> None:
        self.role = role
        self.port = port
        self.grpc_port = self.bootstrap_port = 0  # These stay 0 unless the worker opens them.
        self.dp_size = rank_count(role, settings)
        self.requests = Records()
        self.probes = Records()
        self.active = 0
        self.stats = Stats()
        self.model = Model()
        # A pause only shows in /health_generate. `Fault(abort=True)` is what ends requests.
        self.is_paused = False
        self._settings = settings
        self._store = store
        self._faults: deque[tuple[Fault, int | None]] = deque()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._running: tuple[asyncio.Server, web.AppRunner] | None = None
        self._engine: Engine | None = None
        self._control: ControlSockets | None = None
        self._grpc: GrpcPort | None = None
        self._bootstrap: asyncio.Server | None = None
        receives = settings.connector == "mooncake" and role in ("prefill", "prefill_decode")
        ranks = range(self.dp_size if receives else 0)
        self._zmq_ports = [zmq_port and zmq_port + rank for rank in ranks]

    def __repr__(self) -> str:
        return f"<SimulatedWorker {self.role} {self.url}>"

    @property
    def url(self) -> str:
        return f"http://{HOST}:{self.port}"

    @property
    def grpc_url(self) -> str:
        return f"{HOST}:{self.grpc_port}"

    @property
    def ec_zmq_addrs(self) -> list[str]:
        return [f"tcp://{HOST}:{port}" for port in self._zmq_ports]

    @property
    def dead(self) -> bool:
        return self._engine is not None and self._engine.dead

    @property
    def lost_seconds(self) -> float:
        """With batching, how far this machine has fallen behind the modelled time."""
        return max(rank.lost_seconds for rank in self._engine.ranks) if self._engine else 0

    def config(self) -> str | Json:
        """This worker as an entry of a pool in the proxy's configuration."""
        extra: Json = {"dp_size": self.dp_size} if self.dp_size > 1 else {}
        if self._zmq_ports:
            extra["ec_zmq_addrs"] = self.ec_zmq_addrs
        if self.grpc_port and self.role != "encode":  # Encoders are asked over HTTP by default.
            extra["grpc_url"] = self.grpc_url
        if self.bootstrap_port:
            extra["bootstrap_port"] = self.bootstrap_port
        return {"url": self.url, **extra} if extra else self.url

    def inject(self, fault: Fault, times: int | None = 1) -> None:
        """Queues a fault for the next `times` POST requests. With None, it lasts until `heal`."""
        if times is None or times > 0:
            self._faults.append((fault, times))

    def heal(self) -> None:
        self._faults.clear()

    async def start(self) -> None:
        """Starts a new engine with empty caches. After a restart, the port is the same."""
        await self._run_on_server_loop(self._start())

    async def stop(self) -> None:
        """Resets every connection and closes the ports, as if the process had been killed."""
        await self._run_on_server_loop(self._stop())

    async def _run_on_server_loop(self, work: Coroutine[Any, Any, None]) -> None:
        # The pytest fixture serves from a thread of its own, while tests call from their loops.
        if self._loop is None or self._loop.is_closed():
            self._loop = asyncio.get_running_loop()
        if self._loop is asyncio.get_running_loop():
            await work
        else:
            await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self._loop))

    async def _start(self) -> None:
        await self._stop()
        self.model.adapters.clear()
        self._engine = engine = Engine(
            self.role, self._settings, self.model, self._store, self.stats
        )

        async def handle(request: web.Request) -> web.StreamResponse:
            return await self._handle(request, engine)

        app = web.Application(client_max_size=MAX_BODY_BYTES)
        app.router.add_route("*", "/{path:.*}", handle)
        runner = web.AppRunner(
            app,
            handler_cancellation=True,
            access_log=None,
            keepalive_timeout=5,
            shutdown_timeout=1,
            max_field_size=MAX_HEADER_BYTES,
        )
        await runner.setup()
        assert runner.server is not None
        loop = asyncio.get_running_loop()
        listener = await loop.create_server(runner.server, HOST, self.port, backlog=4096)
        self._running = listener, runner
        self.port = listener.sockets[0].getsockname()[1]
        settings = self._settings
        if self.role == "prefill" and (
            settings.engine == "sglang" or settings.kv_connector == "mooncake"
        ):
            self._bootstrap = await loop.create_server(runner.server, HOST, self.bootstrap_port)
            self.bootstrap_port = self._bootstrap.sockets[0].getsockname()[1]
            engine.bootstrap = f"{HOST}:{self.bootstrap_port}"
        if settings.grpc:
            from .grpc_port import GrpcPort

            server = GrpcPort(engine, settings, self._serving_grpc)
            self.grpc_port = await server.start(HOST, self.grpc_port)
            self._grpc = server
        if self._zmq_ports:
            from .control import ControlSockets

            self._control = ControlSockets(self._store, engine.id, HOST, self._zmq_ports)
            self._zmq_ports = self._control.ports

    async def _stop(self) -> None:
        running, self._running = self._running, None
        control, self._control = self._control, None
        grpc, self._grpc = self._grpc, None
        if self._bootstrap:
            self._bootstrap.close()
        if self._engine:
            self._engine.unregister()
        if grpc:
            await grpc.close()
        if running:
            listener, runner = running
            assert runner.server is not None
            listener.close()
            # aiohttp lists a connection only two turns of the event loop after it was accepted.
            for _ in range(3):
                for connection in runner.server.connections:
                    reset(connection.transport)
                await asyncio.sleep(0)
            await runner.cleanup()
        if control:
            await control.close()

    async def _handle(self, request: web.Request, engine: Engine) -> web.StreamResponse:
        is_probe = request.headers.get("X-Request-Id", "").startswith(PROBE_PREFIX)
        is_post = request.method == "POST" and not is_probe
        engine = engine.for_probes() if is_probe and request.method == "POST" else engine
        record = Record(request.path, request.headers, await request.read())
        (self.requests if is_post else self.probes).add(record)
        key = self._settings.api_key
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        if (
            key
            and request.path.startswith(_API_KEY_PREFIXES)
            and (scheme.lower(), token) != ("bearer", key)
        ):
            record.status = 401
            return web.json_response({"error": "Unauthorized"}, status=401)
        request_id = request.headers.get("X-Request-Id") or secrets.token_hex(16)
        exchange = Exchange(request, request_id, self._fault_for(request, record.raw, is_probe))
        self.active += is_post
        try:
            response = await self._route(request, exchange, record.raw, engine)
        except WorkerError as error:
            dialect = DIALECTS.get(request.path.removesuffix("/count_tokens"), Dialect)
            response = web.json_response(dialect.error_body(error), status=error.status)
        except (asyncio.CancelledError, ConnectionError) as error:
            record.disconnected = not exchange.dropped and self._running is not None
            record.status = None if exchange.stream is None else 200
            if exchange.stream is None or isinstance(error, asyncio.CancelledError):
                raise
            return exchange.stream
        finally:
            self.active -= is_post
        record.status = response.status
        if not response.prepared:
            response.headers["X-Request-Id"] = request_id
        return response

    @contextmanager
    def _serving_grpc(self, record: Record) -> Iterator[Fault]:
        self.requests.add(record)
        self.active += 1
        try:
            yield self._next_fault(record.raw)
        finally:
            self.active -= 1

    def _fault_for(self, request: web.Request, raw: bytes, is_probe: bool) -> Fault:
        if request.path in ("/health", "/ready"):
            return next((fault for fault, _ in list(self._faults) if fault.health), _NO_FAULT)
        return self._next_fault(raw, is_probe) if request.method == "POST" else _NO_FAULT

    def _next_fault(self, raw: bytes, is_probe: bool = False) -> Fault:
        for place, (fault, times) in enumerate(list(self._faults)):
            if fault.only.encode() in raw and is_probe == fault.only.startswith(PROBE_PREFIX):
                if times == 1:
                    del self._faults[place]
                elif times is not None:
                    self._faults[place] = fault, times - 1
                if fault.kill and self._engine is not None:
                    self._engine.die()
                return fault
        return _NO_FAULT

    async def _route(
        self, request: web.Request, exchange: Exchange, raw: bytes, engine: Engine
    ) -> web.StreamResponse:
        dialect, is_sglang = DIALECTS.get(request.path), self._settings.engine == "sglang"
        if is_sglang and self.role == "encode" and request.path != "/health":
            if (request.method, request.path) != ("POST", "/encode"):
                return web.json_response({"detail": "Not Found"}, status=404)
            await exchange.apply_fault()
            await sglang.encode(raw, self.url, engine, self._store)
            return web.json_response(text="null")
        if (
            request.method == "POST"
            and dialect
            and request.path != _MISSING_ROUTE[self._settings.engine]
        ):
            return await exchange.generate(dialect, raw, engine, self._settings, self._store)
        await exchange.apply_fault()
        if request.method == "POST" and (answer := SIDE_ROUTES.get(request.path)):
            call = Call(raw, request.headers.get("Content-Type", ""), engine, self._settings)
            reply = await answer(call)
            return web.json_response(
                sglang.as_sglang_reply(request.path, reply) if is_sglang else reply
            )
        match request.method, request.path:
            case "GET", "/health":
                return web.Response(status=503 if engine.dead else 200)
            case "GET", "/health_generate" if not is_sglang:
                if engine.dead or self.is_paused:
                    reason = "engine_dead" if engine.dead else "sleeping"
                    return web.json_response({"status": "unhealthy", "reason": reason}, status=503)
                return web.Response()
            case "POST", "/v1/load_lora_adapter" if not is_sglang:
                adapter = validated(parse_json(raw), _Adapter)
                self.model.adapters[adapter.lora_name] = (adapter.lora_path, adapter.weights)
                return web.Response(text="Success")
            case "POST", "/v1/unload_lora_adapter" if not is_sglang:
                adapter = validated(parse_json(raw), _Adapter)
                if not self.model.adapters.pop(adapter.lora_name, None):
                    raise WorkerError("There is no such adapter.", 404)
                return web.Response(text="Success")
            case "GET", "/metrics" if self._settings.engine == "vllm":
                return web.Response(text=engine.metrics())
            case "GET", "/ready" if is_sglang:
                return web.Response(status=503 if engine.dead else 200)
            case "GET", "/model_info" | "/server_info" if is_sglang:
                return web.json_response(sglang.info(request.path, self._settings))
            case "GET", "/version" if not is_sglang:
                return web.json_response({"version": "0.36.0"})
            case "GET", "/inference/v1/render_fingerprint" if not is_sglang:
                fingerprint = digest(self._settings.model, self.model.max_pixels)
                return web.json_response({"render_fingerprint": fingerprint})
            case "GET", "/v1/models":
                return web.json_response({"object": "list", "data": self._model_cards()})
            case "GET", "/query" if request.host == engine.bootstrap:
                ranks = range(self.dp_size)
                return web.json_response({r: {"engine_id": engine.rank_id(r)} for r in ranks})
            case "GET", "/sim/stats":
                return web.json_response(asdict(self.stats))
            case "PUT", "/sim/faults":
                faults = validated(parse_json(raw), list[Fault])
                self._faults = deque((fault, None) for fault in faults)
                return web.Response(status=204)
            case "POST", "/start_profile" | "/stop_profile":
                return web.Response()
        return web.json_response({"detail": "Not Found"}, status=404)

    def _model_cards(self) -> list[Json]:
        base: Json = {
            "id": self._settings.model,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "vllm",
            "root": self.model.path or self._settings.model,
            "parent": None,
            "max_model_len": self._settings.max_model_len,
            "permission": [],
        }
        loaded = dict.fromkeys(self._engine.loaded if self._engine else (), ("", ""))
        adapters = (loaded | self.model.adapters).items()
        return [base, *(base | {"id": k, "root": v[0], "parent": base["id"]} for k, v in adapters)]
