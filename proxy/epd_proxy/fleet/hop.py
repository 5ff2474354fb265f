"""One call to one worker: its deadline, and what its failure says about the worker."""

import asyncio
import logging
from collections.abc import Mapping, Sequence
from enum import Enum, auto
from types import TracebackType
from typing import Protocol, Self, TypeVar, cast

from epd_proxy.errors import ProxyError
from epd_proxy.fleet.health import Strike
from epd_proxy.fleet.transport import Endpoint, Response, Transport, TransportError
from epd_proxy.fleet.worker import Lease, Worker
from epd_proxy.telemetry.trace import Call, Trace
from epd_proxy.wire.body import Buffer, Json, loads_object
from epd_proxy.wire.worker_errors import read_error

log = logging.getLogger(__name__)


class _Closable(Protocol):
    def close(self) -> None: ...


C = TypeVar("C", bound=_Closable)


class Cause(Enum):
    UNREACHED = auto()  # the worker never saw the request
    BROKEN = auto()
    TIMEOUT = auto()
    OVERLOADED = auto()
    FAILED = auto()  # a 500: the worker's fault, or a lost embedding
    REJECTED = auto()  # the request's fault, or its form's


class HopError(ProxyError):
    def __init__(self, worker: Worker, cause: Cause, status: int, message: str) -> None:
        super().__init__(status, message)
        self.worker = worker
        self.cause = cause

    def copy(self) -> "HopError":
        """The same failure with no traceback, whose frames would keep a body alive."""
        twin = HopError(self.worker, self.cause, self.status, self.message)
        twin.__dict__.update(self.__dict__)
        return twin


def worker_failed(worker: Worker, cause: Cause, what: str, status: int = 502) -> HopError:
    stage = worker.pool.stage
    log.warning("%s %s worker %s %s", worker.pool.fleet, stage, worker.url, what)
    return HopError(worker, cause, status, f"The {stage} worker {what}")


class Hop:
    """Owns the response until the block ends, unless `keep` hands it on."""

    def __init__(
        self, transport: Transport, lease: Lease, seconds: float, trace: Trace | None = None
    ) -> None:
        self.worker = lease.worker
        self._transport = transport
        self._lease = lease
        self._seconds = seconds
        self._response: _Closable | None = None
        self._key: str | None = None
        self._trace = trace
        self._call: Call | None = None

    def __enter__(self) -> Self:
        if not self.worker.health.is_up:  # ejected since it was chosen
            raise HopError(self.worker, Cause.UNREACHED, 503, "The worker is out of service")
        self._task = cast("asyncio.Task[object]", asyncio.current_task())
        self._cancels = self.worker.deadlines.start(self._task, self._seconds)
        if self._trace is not None:
            self._call = self._trace.call(self.worker.labels)
        return self

    async def send(
        self, to: str | Endpoint, headers: Mapping[str, str], pieces: Sequence[Buffer] | None
    ) -> Response:
        """The response, if it is a success. `to` is a path on the worker, as a rule."""
        endpoint = self.worker.endpoint(to) if isinstance(to, str) else to
        response = self.own(await self._transport.send(endpoint, self.headers(headers), pieces))
        if not 200 <= response.status < 300:
            error = self.refusal(response.status, loads_object(await response.read()))
            error.retry_after = response.header(b"retry-after") or error.retry_after
            raise error.copy()  # which this frame does not refer back to
        return response

    def headers(self, headers: Mapping[str, str]) -> Mapping[str, str]:
        headers = self.worker.with_key(headers)
        self._key = headers.get("Authorization", "").partition(" ")[2]
        if self._call is not None and self._call.headers:
            headers = {**headers, **self._call.headers}
        rank = self._lease.rank
        return headers if rank is None else {**headers, "X-data-parallel-rank": str(rank)}

    def own(self, response: C) -> C:
        self._response = response
        return response

    def refusal(self, status: int, reply: Json) -> HopError:
        worker = self.worker
        is_overload = status in (429, 503)
        if not (is_overload or 400 <= status < 500 or status == 501):
            return worker_failed(worker, Cause.FAILED, f"failed with status {status}")
        told = read_error(
            reply, (worker.url, worker.endpoint("").address, worker.config.grpc_url, self._key)
        )
        message = told.message or f"The {worker.pool.stage} worker answered {status}"
        error = HopError(
            worker, Cause.OVERLOADED if is_overload else Cause.REJECTED, status, message
        )
        error.kind, error.param = told.kind, told.param
        error.retry_after = "1" if is_overload else None
        return error

    def keep(self) -> None:
        self._response = None

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        worker = self.worker
        is_overdue = worker.deadlines.end(self._task, self._cancels)
        del self._task  # its traceback would refer back to us, and to the body
        if self._response is not None:
            self._response.close()
        failure = None
        if error is None:
            worker.health.call_succeeded()
        elif is_overdue and isinstance(error, asyncio.CancelledError):
            worker.pool.strike(worker, Strike.TIMEOUT)
            failure = worker_failed(worker, Cause.TIMEOUT, "did not answer in time", 504)
        elif isinstance(error, TransportError):
            failure = _connection_failed(worker, error)
        if self._call is not None:
            self._call.end(_outcome(failure or error))
        if failure is not None:
            raise failure.copy() from None


def _outcome(error: BaseException | None) -> str:
    if isinstance(error, HopError):
        return error.cause.name.lower()
    return "ok" if error is None else "cancelled"


def fell_silent(worker: Worker) -> HopError:
    worker.pool.strike(worker, Strike.STREAM)
    return worker_failed(worker, Cause.TIMEOUT, "fell silent", 504)


def stream_broke(worker: Worker) -> HopError:
    worker.pool.strike(worker, Strike.STREAM)
    return worker_failed(worker, Cause.BROKEN, "dropped the connection")


def _connection_failed(worker: Worker, error: TransportError) -> HopError:
    worker.pool.strike(worker, Strike.CONNECTION)
    if error.delivered:
        return worker_failed(worker, Cause.BROKEN, "dropped the connection")
    return worker_failed(worker, Cause.UNREACHED, f"could not be reached ({error})", 503)
