"""One call to one worker: its deadline, its metrics, and what its failure says of the worker."""

import asyncio
import logging
import math
from collections.abc import Collection, Mapping, Sequence
from itertools import takewhile
from time import monotonic, time
from typing import Protocol, Self

from epd_proxy.errors import ProxyError, at_capacity
from epd_proxy.fleet.failures import Cause, WorkerError
from epd_proxy.fleet.leases import Target
from epd_proxy.fleet.pauses import has_stopped
from epd_proxy.fleet.pool import Pool
from epd_proxy.fleet.transport.errors import (
    AbandonedError,
    LocalError,
    ResolverError,
    SilenceError,
    TransportError,
)
from epd_proxy.fleet.transport.http import Endpoint, Response, Transport
from epd_proxy.fleet.worker import WorkerState
from epd_proxy.telemetry.recorder import Telemetry
from epd_proxy.telemetry.trace import Span, Trace
from epd_proxy.wire.body import Buffer, Json
from epd_proxy.wire.replies import Explain, loads_object, read_error

log = logging.getLogger(__name__)

# Deadlines this close together are handled in one pass over the calls.
_GRAIN_SECONDS = 0.01
# By then a consumer has either pulled an embedding from its encoder, or given up on it.
_PULL_SECONDS = 65
_WAITING_SECONDS = 5


def worker_failed(
    worker: WorkerState, cause: Cause, what: str, status: int = 502, began_at: float = 0
) -> WorkerError:
    """Logs the failure with the worker's address, which the client's message leaves out."""
    log.warning("%s %s", worker, what)
    worker.failures.append((time(), message := f"The {worker.stage} worker {what}"))
    return WorkerError(worker, cause, status, message, began_at)


class Upstream(Protocol):
    """A reply in progress, over HTTP or gRPC."""

    received_at: float
    pieces: int  # As a rule, each piece of a stream is one event.
    status: int

    @property
    def awaited_since(self) -> float:
        """Since when a stream's next piece is awaited. Infinite while its client holds it up."""

    def fail(self, failure: TransportError) -> None:
        """Ends the reply now, so that its reader gets `failure`."""

    def close(self) -> None: ...


class Calls:
    """The calls in progress. They share one timer, which is far cheaper than one each."""

    def __init__(self, transport: Transport, telemetry: Telemetry) -> None:
        self.transport = transport
        self.telemetry = telemetry
        self.loop = asyncio.get_running_loop()  # Asking each time would cost a system call.
        self.due: dict[Call, float] = {}
        self.streams: dict[Call, Upstream] = {}  # The calls that are past their first token.
        self.rings_at = math.inf
        self._timer: asyncio.TimerHandle | None = None

    def note_deliveries(self) -> None:
        """Updates each worker's time of last delivery. Doing so per token would cost too much."""
        for call, stream in self.streams.items():
            health = call.worker.health
            health.delivered_at = max(health.delivered_at, stream.received_at)

    def abandon(self, worker: WorkerState, seconds: float, *, has_stand_in: bool) -> None:
        """Ends the calls that depend on an ejected worker, unless it delivered within `seconds`."""
        now = monotonic()
        self.note_deliveries()
        if now - worker.health.delivered_at < seconds:
            return  # The worker is finishing its requests, as when it shuts down.
        for call, stream in list(self.streams.items()):
            if call.worker is worker:
                stream.fail(SilenceError())
        for call in list(self.due) if has_stand_in else ():
            if call.worker is worker:
                call.give_up(call.failure(Cause.TIMEOUT, "stopped answering", 504))
            elif worker in call.pulls_from and now - call.began_at < _PULL_SECONDS:
                call.give_up(worker_failed(worker, Cause.UNREACHED, "lost its embeddings", 503))

    def keeps_waiting(self, pool: Pool) -> bool:
        """Whether a call to that pool has had no answer for some seconds."""
        since = monotonic() - _WAITING_SECONDS
        oldest = takewhile(lambda call: call.began_at < since, self.due)
        return any(call.target.pool is pool for call in oldest)

    def withdraw(self, worker: WorkerState) -> None:
        """Ends the calls that wait on a paused worker, as if it had refused them."""
        for call in [call for call in self.due if call.worker is worker]:
            call.give_up(call.refusal(503, {"message": "The worker is paused"}))

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer, self.rings_at = None, math.inf

    def ring_at(self, when: float) -> None:
        self.close()
        self._timer = self.loop.call_later(when - monotonic(), self._ring)
        self.rings_at = when

    def _ring(self) -> None:
        now = max(monotonic(), self.rings_at)  # An event loop may round its timers down.
        self.close()
        self.note_deliveries()
        for call in [call for call, due in self.due.items() if due <= now]:
            if self.due.pop(call, None) is not None and call.upstream is not None:
                call.upstream.fail(SilenceError())
        if self.due:
            self.ring_at(max(min(self.due.values()), now + _GRAIN_SECONDS))


class Call:
    """Lasts until the whole reply or a stream's first token. Use `with`, or call `end`."""

    __slots__ = (
        *("_calls", "_key", "_span", "began_at", "is_single_use", "target", "pulls_from"),
        *("explain", "is_probe", "is_reading", "items", "tokens", "trace", "upstream", "worker"),
    )

    def __init__(self, calls: Calls, target: Target, seconds: float, trace: Trace | None) -> None:
        worker = self.worker = target.worker
        now = self.began_at = monotonic()
        if not worker.health.is_up:  # The worker was ejected after it was chosen.
            raise WorkerError(worker, Cause.UNREACHED, 503, "The worker is out of service", now)
        self.target = target
        self.upstream: Upstream | None = None  # `end` closes it, unless a stream takes it over.
        # A request that names a hand-off or a transfer must never reach a worker twice.
        self.is_single_use = False
        self.is_probe = False  # A probe's success says nothing of how the worker serves clients.
        self.pulls_from: Collection[WorkerState] = ()  # The encoders that have the embeddings.
        self.tokens = (0, 0)  # The prompt's and the answer's, if a prefill worker reports them.
        self.explain: Explain | None = None
        self._calls = calls
        self.trace = trace
        self._key: str | None = None
        self.items = 0  # The media items that an encoder is sent.
        # Whether the whole call is spent on media or a prompt. A whole reply includes decoding.
        self.is_reading = trace is not None and (trace.is_stream or worker.stage != "decode")
        self._span: Span | None = None
        if trace and trace.span:
            self._span = trace.span.child(worker.labels, trace.retries)
        due = calls.due[self] = now + seconds
        if due < calls.rings_at:
            calls.ring_at(due)

    def headers(self, headers: Mapping[str, str]) -> Mapping[str, str]:
        """The request's headers, with those that belong to this worker and this call."""
        if self.worker.authorization:
            headers = {**headers, **self.worker.authorization}
        self._key = headers.get("Authorization")
        if self._span is not None:
            headers = {**headers, **self._span.headers()}
        rank = self.target.rank
        return headers if rank is None else {**headers, "X-data-parallel-rank": str(rank)}

    def start(
        self, to: Endpoint, headers: Mapping[str, str], pieces: Sequence[Buffer] | None
    ) -> Response:
        transport, headers = self._calls.transport, self.headers(headers)
        response = self.upstream = transport.start(to, headers, pieces, False, self.is_single_use)
        self.note_target("GET" if pieces is None else "POST", to.url)
        return response

    def note_target(self, method: str, url: str) -> None:
        """Adds the call's address to its span. `method` is empty for gRPC."""
        if self._span is not None:
            self._span.sends(method, url)

    async def send(
        self, to: Endpoint, headers: Mapping[str, str], pieces: Sequence[Buffer] | None
    ) -> Response:
        """Waits for the status, and raises unless it is a success."""
        response = self.start(to, headers, pieces)
        await response.changed()
        if not 200 <= response.status < 300:
            raise self.refusal_in(response, await response.read())
        return response

    def adopt(self, upstream: Upstream) -> None:
        """Put a reply that did not come from `start` under this call's deadline."""
        self.upstream = upstream
        if self not in self._calls.due:
            upstream.fail(SilenceError())

    def give_up(self, error: ProxyError) -> None:
        if self.upstream is not None:
            self.upstream.fail(AbandonedError(error))

    def stream_began(self, stream: Upstream) -> None:
        """Lets the reply outlive the call, until `stream_ended`."""
        self.upstream, self._calls.streams[self], stream.pieces = None, stream, 0

    def stream_ended(self) -> None:
        if (stream := self._calls.streams.pop(self, None)) is not None:
            health = self.worker.health
            health.delivered_at = max(health.delivered_at, stream.received_at)
            if self.trace is not None:
                self.trace.events += stream.pieces
            stream.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if (failure := self.end(error)) is not error and failure is not None:
            raise failure from None

    def end(self, error: BaseException | None) -> BaseException | None:
        """Ends the call. Returns `error`, as a WorkerError if the worker is to blame."""
        worker, calls, outcome = self.worker, self._calls, "ok"
        calls.due.pop(self, None)
        if self._span is not None:
            answer = self.upstream or calls.streams.get(self)
            self._span.set({"http.response.status_code": (answer and answer.status) or None})
        if self.upstream is not None:
            self.upstream.close()
            self.upstream = None
        what = None
        if error is None:
            worker.health.is_unreached = False
            if not self.is_probe:
                worker.health.failed_calls, worker.health.delivered_at = 0, monotonic()
        else:
            error = self._blame(error) if isinstance(error, TransportError) else error
            outcome = "cancelled"
            if isinstance(error, WorkerError) and error.worker is worker:
                outcome, what = error.cause.value, error.for_operators()
        if self.trace is not None:
            calls.telemetry.call_ended(self.trace, worker.labels, outcome, what, self.began_at)
        if self._span is not None:
            self._span.end_call(outcome)
        return error

    def failure(self, cause: Cause, what: str, status: int = 502) -> WorkerError:
        if self.is_probe:  # Not logged: no client is affected, and some workers refuse probes so.
            message = f"The {self.worker.stage} worker {what}"
            return WorkerError(self.worker, cause, status, message, self.began_at)
        return worker_failed(self.worker, cause, what, status, self.began_at)

    def refusal(self, status: int, reply: Json) -> WorkerError:
        """The error for a status that the worker itself reported."""
        if self.explain is not None and (meant := self.explain(status, reply)):
            return self._as_meant(meant)
        worker, is_overload = self.worker, status in (429, 503)
        if not (is_overload or 400 <= status < 500 or status == 501):
            return self.failure(Cause.FAILED, f"failed with status {status}")
        if status in (401, 403) and worker.authorization:
            worker.failures.append(
                (time(), f"The {worker.stage} worker refuses the fleet's api_key")
            )
        key = self._key and self._key.partition(" ")[2]
        secrets = (worker.url, worker.endpoints[""].address, worker.config.grpc_url, key)
        told = read_error(reply, secrets)
        cause = Cause.OVERLOADED if is_overload else Cause.REJECTED
        message = told.message or f"The {worker.stage} worker answered {status}"
        error = WorkerError(worker, cause, status, message, self.began_at)
        error.kind, error.param = told.kind, told.param
        error.retry_after = "1" if is_overload else None
        return error

    def aborted(self) -> WorkerError:
        return self.refusal(503, {"message": f"The {self.worker.stage} worker aborted the request"})

    async def check_not_stopped(self) -> None:
        """Raises if the engine has stopped, in which case its answer was silently aborted."""
        engine = self.target.pool.engine
        if await has_stopped(self._calls.transport, self.worker, engine.engine_probe):
            raise self.aborted()

    def refusal_in(self, response: Response, body: bytes) -> WorkerError:
        error = self.refusal(response.status, loads_object(body))
        error.retry_after = response.header(b"retry-after") or error.retry_after
        return error

    def stream_broke(self, error: TransportError) -> WorkerError:
        """The error for a connection that fails after the first token."""
        if isinstance(error, SilenceError):
            return self.failure(Cause.TIMEOUT, "fell silent", 504)
        return self.failure(Cause.BROKEN, "dropped the connection")

    def _as_meant(self, meant: ProxyError) -> WorkerError:
        if meant.status < 500:
            error = WorkerError(
                self.worker, Cause.REJECTED, meant.status, meant.message, self.began_at
            )
        else:
            error = self.failure(Cause.FAILED, meant.message, meant.status)
        error.param, error.retry_after, error.is_blameless = meant.param, meant.retry_after, True
        return error

    def _blame(self, error: TransportError) -> ProxyError:
        pool, worker, now = self.target.pool, self.worker, monotonic()
        if isinstance(error, AbandonedError):
            return error.error
        if isinstance(error, LocalError):
            return at_capacity(str(error))
        if isinstance(error, SilenceError):
            failure = self.failure(Cause.TIMEOUT, "did not answer in time", 504)
            # The proxy's own calls have short deadlines, so their time-outs prove nothing.
            if self.trace is not None:
                failure.is_stuck = pool.timed_out(worker, self.began_at, now)
            return failure
        if error.delivered:  # A probe will decide whether the worker is gone.
            return self.failure(Cause.BROKEN, "dropped the connection")
        if not isinstance(error, ResolverError):
            pool.unreachable(worker, now)
        return self.failure(Cause.UNREACHED, f"could not be reached ({error})", 503)
