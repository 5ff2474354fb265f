"""A failed call to a worker, as a plain value that recovery can decide on."""

from enum import StrEnum, auto

from epd_proxy.config.schema import Stage
from epd_proxy.errors import ProxyError
from epd_proxy.fleet.worker import WorkerState


class Cause(StrEnum):
    """The values are the `cause` label of the metrics."""

    UNREACHED = auto()  # The worker never saw the request.
    BROKEN = auto()  # The connection dropped after the request was sent.
    TIMEOUT = auto()
    OVERLOADED = auto()  # A 429 or a 503.
    FAILED = auto()  # A 500: the worker is at fault, or an embedding is lost.
    REJECTED = auto()  # Another 4xx: the request or its metadata format is at fault.


class WorkerError(ProxyError):
    def __init__(
        self, worker: WorkerState, cause: Cause, status: int, message: str, began_at: float
    ) -> None:
        super().__init__(status, message)
        self.worker = worker
        self.cause = cause
        self.began_at = began_at  # When the call was made.
        self.is_stuck = False  # Whether this worker timed out while its peers delivered.
        self.is_blameless = False  # Whether the worker only passed on another's failure.

    def for_operators(self) -> str:
        if self.cause in (Cause.REJECTED, Cause.OVERLOADED):
            return f"The {self.worker.stage} worker answered {self.status}"
        return self.message


class NoWorkerError(ProxyError):
    def __init__(self, stage: Stage) -> None:
        super().__init__(503, f"No {stage} worker is available", retry_after="1")
        self.stage = stage
