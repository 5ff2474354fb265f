"""/v1/realtime: a WebSocket that carries sound to one decoder, and its transcript back."""

import asyncio
import contextlib
from time import monotonic

import aiohttp
import orjson
from aiohttp import WSCloseCode, WSMsgType, web

from epd_proxy.errors import ProxyError, bad_request
from epd_proxy.fleet.failures import NoWorkerError
from epd_proxy.fleet.leases import side_lease
from epd_proxy.fleet.pool import engines_of
from epd_proxy.fleet.rollouts import side_of
from epd_proxy.fleet.transport import websocket
from epd_proxy.fleet.transport.errors import TransportError
from epd_proxy.pipeline.accounts import Account
from epd_proxy.pipeline.exchange import identify, passed_on, request_id_from
from epd_proxy.pipeline.runtime import Runtime
from epd_proxy.telemetry.trace import Tokens, Trace
from epd_proxy.wire.realtime import MAX_EVENT_BYTES, PATH, client_event
from epd_proxy.wire.usage import SOUND_TOKENS_PER_SECOND, Meter

_MAX_TRIES = 3
_CLOSE_SECONDS = 1
_EVENT_BYTES_PER_SECOND = 16_000 * 2 * 4 / 3  # 16-bit samples at 16 kHz, in base64.


class Realtime:
    """One session. It counts as a running request, and as load on its worker, until it ends."""

    def __init__(
        self, runtime: Runtime, request: web.BaseRequest, sessions: set["Realtime"]
    ) -> None:
        self._sessions = sessions  # The sessions that are relaying.
        self._runtime, self._config, self._http = runtime, runtime.config, request
        self._trace = Trace(PATH, request_id_from(request.headers.get("X-Request-Id")))
        self._client = web.WebSocketResponse(
            timeout=_CLOSE_SECONDS, max_msg_size=MAX_EVENT_BYTES, compress=False
        )
        self._unanswered = 0  # The bytes of sound that the worker may still be buffering.
        self._account: Account | None = None
        self._meter = Meter()

    async def serve(self) -> web.StreamResponse:
        config, request, trace = self._config, self._http, self._trace
        try:
            async with contextlib.AsyncExitStack() as stack:
                tenant, key = identify(self._runtime.accounts.tenants, request.headers)
                self._tenant = tenant
                self._check_handshake()
                headers = passed_on(request.headers, config.forward_headers)
                if config.log_requests or config.has_keys:
                    self._account = self._runtime.accounts.new(tenant, config, trace)
                    stack.callback(self._account.close)
                    await self._account.open(headers)
                    tenant.check_model(request.query.get("model"))
                slot = await self._runtime.admission.admit(
                    lambda: hash(key or request.remote),
                    min(MAX_EVENT_BYTES, config.limits.max_body_bytes),
                    tenant,
                )
                stack.callback(slot.release)
                trace.stages["queue"] = monotonic() - trace.began_at
                headers |= {"Authorization": key} if key and not config.has_keys else {}
                worker = await self._connect(stack, headers)
                await self._client.prepare(request)
                trace.status = 101
                code: int = WSCloseCode.GOING_AWAY
                with contextlib.suppress(TimeoutError, ConnectionError):
                    code = await self._relay(worker)
                await self._client.close(code=code)
                return self._client
        except ProxyError as error:
            trace.status = error.status
            raise
        finally:
            self._runtime.calls.telemetry.request_ended(trace)

    def end(self) -> None:
        if not self._idle.expired():
            self._idle.reschedule(0)

    def _check_handshake(self) -> None:
        if not self._client.can_prepare(self._http):
            raise bad_request("Upgrade", "this route takes a WebSocket")
        # Browsers apply no CORS to WebSockets, so any page could otherwise use an open proxy.
        allowed, origin = self._config.cors_origins, self._http.headers.get("Origin")
        is_own = origin is None or origin.partition("://")[2] == self._http.host
        if not (is_own or origin in allowed or "*" in allowed):
            raise ProxyError(403, "This origin is not in cors_origins")

    async def _connect(
        self, stack: contextlib.AsyncExitStack, headers: dict[str, str]
    ) -> aiohttp.ClientWebSocketResponse:
        model = self._http.query.get("model")
        sides = self._runtime.fleets.for_model(model, ("vllm",))
        fleet = side_of(sides, hash(self._trace.request_id), model, ("vllm",), False)
        pool, self._trace.fleet = fleet.decode, fleet.name
        failure: ProxyError = NoWorkerError("decode")
        workers = list(pool.serving(pool.up, model))
        for _ in range(min(len(workers), _MAX_TRIES)):
            lease = side_lease(pool, engines_of(workers))
            workers.remove(worker := lease.worker)
            stack.callback(lease.release)
            tls, seconds = self._runtime.calls.transport.tls, self._config.timeouts.connect
            try:
                return await stack.enter_async_context(
                    websocket.connect(
                        worker.url + PATH, headers | worker.authorization, tls, seconds
                    )
                )
            except TransportError as error:
                lease.release()
                if isinstance(error, websocket.HandshakeRefusedError) and 400 <= error.status < 500:
                    failure = ProxyError(
                        error.status, "The worker refuses the key, or has no realtime model"
                    )
        raise failure

    async def _relay(self, worker: aiohttp.ClientWebSocketResponse) -> int:
        """Returns the code to close with."""
        async with asyncio.timeout(self._config.timeouts.stream_idle) as self._idle:
            pumps = [*map(asyncio.create_task, (self._upward(worker), self._downward(worker)))]
            self._sessions.add(self)
            try:
                return await next(asyncio.as_completed(pumps))
            finally:
                self._sessions.discard(self)
                self._charge()
                for pump in pumps:
                    pump.cancel()
                await asyncio.gather(*pumps, return_exceptions=True)

    async def _upward(self, worker: aiohttp.ClientWebSocketResponse) -> int:
        async for message in self._client:
            if message.type is not WSMsgType.TEXT:
                return WSCloseCode.UNSUPPORTED_DATA
            self._note_activity()
            self._unanswered += len(message.data)
            if self._unanswered > self._config.limits.max_body_bytes:
                return WSCloseCode.MESSAGE_TOO_BIG
            try:
                event_text = client_event(
                    message.data, self._config.limits, self._tenant.check_model
                )
                if self._account is not None and not self._account.has_tokens():
                    return WSCloseCode.TRY_AGAIN_LATER
                await worker.send_str(event_text)
            except ProxyError as error:
                event = {"type": "error", "error": error.message, "code": "invalid_event"}
                await self._client.send_str(orjson.dumps(event).decode())
            await asyncio.sleep(0)  # Buffered events would otherwise be handled with no pause.
        return WSCloseCode.OK

    async def _downward(self, worker: aiohttp.ClientWebSocketResponse) -> int:
        async for message in worker:
            if message.type is WSMsgType.TEXT:
                self._note_activity()
                if '"transcription.done"' in message.data:
                    self._charge(message.data)
                elif '"transcription.delta"' in message.data:
                    self._meter.take(message.data.encode(errors="replace"))
                await self._client.send_str(message.data)
        is_clean = worker.close_code == WSCloseCode.OK
        return WSCloseCode.OK if is_clean else WSCloseCode.BAD_GATEWAY

    def _charge(self, reply: str = "") -> None:
        """Charges for a transcription that has ended with `reply`, or with the session."""
        meter, self._meter = self._meter, Meter()
        sound, self._unanswered = self._unanswered, 0
        meter.read(reply.encode(errors="replace"))
        if self._account is not None and meter.has_counts:
            self._account.add(Tokens(*meter.reported, False))
        elif self._account is not None and meter.words:
            prompt = round(sound / _EVENT_BYTES_PER_SECOND * SOUND_TOKENS_PER_SECOND)
            self._account.add(Tokens(prompt, 0, meter.words, True))

    def _note_activity(self) -> None:
        if not self._idle.expired():
            seconds = self._config.timeouts.stream_idle
            self._idle.reschedule(asyncio.get_running_loop().time() + seconds)
