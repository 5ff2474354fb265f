"""The account of one request: where each item went and what each stage cost. No prompt or media."""

import time
from collections.abc import Callable
from time import monotonic
from typing import TYPE_CHECKING, Any

from epd_proxy.telemetry.metrics import Labels, Metrics

if TYPE_CHECKING:
    from epd_proxy.telemetry.spans import Span

HUNG_UP = 499  # as nginx has it


class Trace:
    __slots__ = (
        *("_metrics", "_on_end", "_span", "_stage", "_stage_began", "_started", "_took", "_ttft"),
        *("fleet", "formats", "items", "media_count", "request_id", "retries", "route"),
        *("stages", "status", "workers"),
    )

    def __init__(
        self,
        route: str,
        request_id: str,
        metrics: Metrics,
        span: "Span | None",
        on_end: Callable[["Trace"], None],
    ) -> None:
        self.route = route
        self.request_id = request_id
        self.status = HUNG_UP
        self.fleet: str | None = None
        self.stages: dict[str, float] = {}  # seconds
        self.workers: dict[str, str] = {}  # the last of each stage
        self.media_count = 0
        self.items: dict[str, tuple[str, str | None, int]] = {}  # outcome, encoder, bytes
        self.formats: dict[str, str] = {}
        self.retries = 0
        self._metrics = metrics
        self._span = span
        self._on_end = on_end
        self._started = monotonic()
        self._ttft: float | None = None

    def timing(self, stage: str) -> "Trace":
        """A context manager that adds its time to the stage."""
        self._stage = stage
        return self

    def __enter__(self) -> None:
        self._stage_began = monotonic()

    def __exit__(self, *details: object) -> None:
        self.add_time(self._stage, monotonic() - self._stage_began)

    def add_time(self, stage: str, seconds: float) -> None:
        self.stages[stage] = self.stages.get(stage, 0) + seconds

    def call(self, worker: Labels) -> "Call":
        return Call(self, self._metrics, worker, self._span.child(worker) if self._span else None)

    def retried(self, worker: Labels, cause: str) -> None:
        self.retries += 1
        self._metrics.count("epd_retries_total", (*worker, cause))

    def stream_failed(self, worker: Labels, cause: str) -> None:
        self._metrics.count("epd_call_failures_total", (*worker, cause))

    def accepted(self, worker: Labels, modality: str, form: str, spared_bytes: int) -> None:
        self.formats[modality] = form
        self._metrics.count("epd_metadata_format_total", (*worker, modality, form))
        self._metrics.count("epd_spared_bytes_total", worker[:2], spared_bytes)

    def first_token(self, worker: Labels) -> None:
        self._ttft = monotonic() - self._started
        self._metrics.observe("epd_time_to_first_token_seconds", worker, self._ttft)

    def server_timing(self) -> str:
        entries = []
        for stage, took in self.stages.items():
            tenths = round(took * 10_000)  # as whole numbers are far quicker to format
            entries.append(f"{stage};dur={tenths // 10}.{tenths % 10}")
        return ", ".join(entries)

    def end(self) -> None:
        metrics = self._metrics
        self._took = monotonic() - self._started
        metrics.count("epd_requests_total", (self.route, str(self.status)))
        metrics.observe("epd_request_seconds", (self.route,), self._took)
        if "queue" in self.stages:
            metrics.observe("epd_queue_seconds", (), self.stages["queue"])
        if self.media_count and self.fleet is not None:
            self._count_items(self.fleet)
        if self._span is not None:
            self._span.end_request(self.status, self.fleet)
        self._on_end(self)

    def summary(self) -> dict[str, Any]:
        """Of a request that has ended."""
        return {
            "time": round(time.time() - (monotonic() - self._started), 3),
            "request_id": self.request_id,
            "route": self.route,
            "status": self.status,
            "fleet": self.fleet,
            "ms": round(self._took * 1000, 1),
            "first_token_ms": self._ttft and round(self._ttft * 1000, 1),
            "stages_ms": {stage: round(took * 1000, 1) for stage, took in self.stages.items()},
            "workers": self.workers,
            "retries": self.retries,
            "formats": self.formats,
            "media": self.media_count,
            "items": [
                {"part": where, "outcome": outcome, "encoder": encoder, "bytes": size}
                for where, (outcome, encoder, size) in self.items.items()
            ],
        }

    def _count_items(self, fleet: str) -> None:
        for outcome, _, size in self.items.values():
            self._metrics.count("epd_media_items_total", (fleet, outcome))
            if outcome != "encoded":
                self._metrics.count("epd_spared_bytes_total", (fleet, "encode"), size)
        if (bypassed := self.media_count - len(self.items)) and self._ttft is not None:
            self._metrics.count("epd_media_items_total", (fleet, "bypassed"), bypassed)


class Call:
    """One call to a worker."""

    __slots__ = ("_metrics", "_span", "_started", "_trace", "_worker", "headers")

    def __init__(self, trace: Trace, metrics: Metrics, worker: Labels, span: "Span | None") -> None:
        self.headers = span.headers() if span else None
        self._trace = trace
        self._metrics = metrics
        self._worker = worker
        self._span = span
        self._started = monotonic()

    def end(self, outcome: str) -> None:
        took, (_, stage, url) = monotonic() - self._started, self._worker
        if outcome == "ok":
            self._metrics.observe("epd_call_seconds", self._worker, took)
        else:
            self._metrics.count("epd_call_failures_total", (*self._worker, outcome))
        if stage != "encode":  # those run side by side, and are timed as one
            self._trace.add_time(stage, took)
            self._trace.workers[stage] = url
        if self._span is not None:
            self._span.end_call(outcome)
