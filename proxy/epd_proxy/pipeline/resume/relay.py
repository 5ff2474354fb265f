"""Relays a worker's stream while its transcript records it."""

from collections.abc import Callable
from time import monotonic

from epd_proxy.fleet.calls import worker_failed
from epd_proxy.fleet.failures import Cause, WorkerError
from epd_proxy.fleet.worker import WorkerState
from epd_proxy.pipeline.links.base import Sink, Stream
from epd_proxy.wire.resume.stitcher import DivergenceError
from epd_proxy.wire.resume.transcript import BreakCause, Transcript


class TranscribedStream:
    """Passes a stream through the transcript on its way to the client."""

    def __init__(
        self,
        stream: Stream,
        transcript: Transcript,
        worker: WorkerState,
        on_joined: Callable[[], None] | None,
    ) -> None:
        self.error_status: int | None = None
        self._stream = stream
        self._transcript = transcript
        self._worker = worker
        self._on_joined = on_joined
        self._began_at = monotonic()
        self._is_full = False

    async def relay(self, sink: Sink, idle_seconds: float) -> bytes:
        transcript, self._sink = self._transcript, sink
        try:
            if last := await self._stream.relay(self, idle_seconds):
                self.write(last + b"\n\n")
            self._check()
            transcript.settle()
            if not (transcript.is_over or (transcript.obstacle and not transcript.stitcher)):
                raise self._failure(Cause.BROKEN, "ended its stream early", 502)
        except WorkerError:
            transcript.settle()
            if transcript.break_cause is BreakCause.DIVERGED:
                raise DivergenceError from None
            if transcript.is_over:
                return b""
            if transcript.is_finished and (ending := transcript.ending()) is not None:
                return ending
            raise
        self.error_status = self._stream.error_status
        return b""

    def write(self, data: bytes) -> bool:
        transcript = self._transcript
        if data := transcript.take(data):
            if self._on_joined and transcript.stitcher and transcript.stitcher.has_caught_up:
                self._on_joined()
                self._on_joined = None
            self._is_full = not self._sink.write(data)
        return not (self._is_full or transcript.break_cause)

    async def drain(self) -> None:
        if self._is_full:
            self._is_full = False
            await self._sink.drain()
        self._check()

    def close(self) -> None:
        self._stream.close()
        self._on_joined = None
        vars(self).pop("_sink", None)  # A gRPC exchange is its own sink, and refers to this.

    def _check(self) -> None:
        match self._transcript.break_cause:
            case BreakCause.DIVERGED:
                raise DivergenceError
            case BreakCause.DRAINED:
                raise self._failure(Cause.OVERLOADED, "was removed (timeouts.drain)", 503)
            case BreakCause.FAILED:
                raise self._failure(Cause.FAILED, "failed in the middle of its answer", 502)

    def _failure(self, cause: Cause, what: str, status: int) -> WorkerError:
        return worker_failed(self._worker, cause, what, status, self._began_at)
