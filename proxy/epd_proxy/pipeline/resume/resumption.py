"""Keeps what a streamed request needs in case its worker fails, and then resumes it."""

import logging
from collections.abc import AsyncIterator
from dataclasses import replace
from time import monotonic

from epd_proxy.errors import ProxyError
from epd_proxy.fleet.calls import Calls
from epd_proxy.fleet.failures import WorkerError
from epd_proxy.pipeline.exchange import Exchange
from epd_proxy.pipeline.links.base import Reply
from epd_proxy.pipeline.links.http import HttpLink
from epd_proxy.pipeline.recovery import MAX_RESUMES
from epd_proxy.pipeline.resume.continuations import continuations
from epd_proxy.pipeline.resume.relay import TranscribedStream
from epd_proxy.pipeline.resume.tokenizer import IGNORES_PROMPT_IDS, Tokenizer
from epd_proxy.wire.request import JsonRequest, Request
from epd_proxy.wire.resume.stitcher import ResumePoint
from epd_proxy.wire.resume.transcript import BreakCause, Obstacle, Transcript

log = logging.getLogger(__name__)

_LEAST_BYTES = 4096


class Resumption:
    """One stream's state. A *pause* lasts from a break until the client gets a new token."""

    def __init__(self, exchange: Exchange, transcript: Transcript, calls: Calls) -> None:
        self._exchange = exchange
        self._transcript = transcript
        self._calls = calls
        self._is_transcribed = not transcript.obstacle
        self._request: Request | None = None  # The client's own request, from the first token on.
        self._request_bytes = 0
        self._break: WorkerError | None = None  # The error that began the current pause.
        self._paused_at = 0.0
        self._continuations: AsyncIterator[tuple[Request, ResumePoint]] | None = None

    @property
    def is_pausing(self) -> bool:
        return self._break is not None

    def is_possible(self) -> bool:
        self._transcript.settle()
        return not (self._transcript.obstacle or self._transcript.is_finished)

    def watch(self, reply: Reply) -> None:
        """Starts recording a worker's stream. The driver calls this instead of `free_request`."""
        exchange, transcript = self._exchange, self._transcript
        assert exchange.decoder is not None
        if reply.stream is not None and self._is_transcribed:
            on_joined = self._joined if self.is_pausing else None
            worker = exchange.decoder.worker
            reply.stream = TranscribedStream(reply.stream, transcript, worker, on_joined)
        if self._request is None and reply.stream is not None and exchange.slot is not None:
            self._request = exchange.request
            self._request_bytes = max(exchange.slot.size - self._drop_media(), _LEAST_BYTES)
        exchange.job = exchange.rewrite = None
        self.count_memory()

    def count_memory(self, *, must_yield: bool = False) -> None:
        """Counts the memory kept for a resume. A stream that does not fit loses its resume."""
        exchange, transcript = self._exchange, self._transcript
        if self.is_pausing or exchange.slot is None:
            return
        size = self._request_bytes + transcript.size()
        if must_yield or self._request is None or not exchange.slot.keep(size):
            transcript.give_up(Obstacle.MEMORY)
        if transcript.obstacle:
            self._request = None
            exchange.free_request()

    def move(self, reply: Reply) -> None:
        """Moves the stream off a draining worker, unless the resume might fail."""
        is_safe = self._exchange.history.resumes < MAX_RESUMES and self.is_possible()
        is_safe = is_safe and self._transcript.can_continue(self._request)
        if is_safe and reply.stream is not None and self._is_transcribed:
            self._transcript.break_cause = self._transcript.break_cause or BreakCause.DRAINED

    def broke(self, error: WorkerError) -> None:
        """Starts a pause. `decide` says whether the stream is resumed."""
        if self._break is None:
            self._break, self._paused_at = error, monotonic()
        self._continuations = None

    def diverged(self) -> None:
        """Learns from a worker whose answer did not follow from what the client has."""
        exchange, stitcher = self._exchange, self._transcript.stitcher
        has_ids = (
            isinstance(exchange.request, JsonRequest)
            and "kv_transfer_params" in exchange.request.tree
        )
        if (
            has_ids
            and stitcher is not None
            and stitcher.has_old_prompt
            and exchange.decoder is not None
        ):
            exchange.decoder.worker.notes[IGNORES_PROMPT_IDS] = True

    async def resume(self) -> None:
        """Sets the next continuation as the exchange's request. Raises if none is left."""
        exchange, request = self._exchange, self._request
        assert request is not None
        assert self._break is not None
        exchange.end_attempt()
        exchange.pause()
        exchange.history = replace(exchange.history, has_handoff=False)
        if self._continuations is None:
            exchange.request, exchange.waiting_since = request, monotonic()
            self._continuations = continuations(
                request, self._transcript, Tokenizer(exchange, self._calls)
            )
        if (way := await anext(self._continuations, None)) is None:
            raise self._break
        exchange.request, point = way
        if isinstance(exchange.request, JsonRequest):
            exchange.link = HttpLink(exchange.request.api)
        self._transcript.rejoin(point)

    def end(self, fault: Exception) -> Exception:
        """The error for the client: that of the break, since it never sent the continuation."""
        broke = self._break
        if broke is not None:
            self._record(self._transcript.obstacle or "failed")
        is_ours = isinstance(fault, ProxyError) and not fault.is_final
        return broke if broke and is_ours and fault is not self._exchange.interruption else fault

    def close(self) -> None:
        vars(self).clear()  # Breaks the reference cycle with the exchange.

    def _drop_media(self) -> int:
        """Frees the media if all its embeddings are in the store. Returns the bytes freed."""
        exchange = self._exchange
        request, rewrite, job = exchange.request, exchange.rewrite, exchange.encode_job
        if job is None:
            return 0
        is_stored = rewrite and not (job.push or job.pull_sources)
        if not (rewrite and is_stored and len(rewrite.embeds_parts) == len(request.media)):
            job.discard()
            return 0
        freed = rewrite.spared_bytes()
        for media in request.media:
            media.data = media.url = None
        return freed

    def _joined(self) -> None:
        stitcher = self._transcript.stitcher
        assert stitcher is not None
        self._calls.telemetry.resumed(self._exchange.trace, monotonic() - self._paused_at)
        self._record("by_tokens" if stitcher.point.added_tokens is None else "by_text")
        self._break = self._continuations = None

    def _record(self, outcome: str) -> None:
        trace, broke = self._exchange.trace, self._break
        assert broke is not None
        seconds = monotonic() - self._paused_at
        trace.resumes = (*trace.resumes, (broke.worker.url, broke.cause.value, outcome, seconds))
        self._calls.telemetry.count("epd_resumes_total", (str(trace.fleet), str(outcome)))
        log.warning("request %s lost %s; resume: %s", trace.request_id, broke.worker, outcome)
