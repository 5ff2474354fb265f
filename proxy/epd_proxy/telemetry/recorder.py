"""Records each request and each call to a worker when it ends. No prompt or media is kept."""

import asyncio
import logging
import os
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Iterator
from itertools import product
from time import monotonic, time
from typing import TYPE_CHECKING

import orjson

from epd_proxy.config.schema import STAGES
from epd_proxy.telemetry.metrics import Labels, Series, of_workers, with_samples
from epd_proxy.telemetry.snapshots import Failure, within
from epd_proxy.telemetry.status.requests import Query, RecentRequests
from epd_proxy.telemetry.summary import summary
from epd_proxy.telemetry.trace import Trace

if TYPE_CHECKING:
    from epd_proxy.telemetry.spans import Spans

log = logging.getLogger(__name__)
request_log = logging.getLogger("epd_proxy.requests")

_BATCH_REQUESTS = 64
_TOKEN_KINDS = ("prompt", "cached", "output")
_LEAST_TIMED_TOKENS = 4
_KEPT_ERRORS = 16  # For each fleet; enough to tell the usual cause from a stray one.
_MAX_CALLS = 256  # The most encoder calls that one trace records.
_ASK_FOR_SPANS = (
    "OTEL_TRACES_EXPORTER",
    "OTEL_EXPORTER_OTLP_ENDPOINT",
    "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT",
)


class Telemetry:
    """One process's metrics, request log and spans."""

    def __init__(self) -> None:
        self.logs_requests = False
        self.shape_key = os.urandom(32)
        self.spans = _spans_if_asked_for()
        self._series: Series = {}
        # These two wait for `_add_up`, which also runs before every snapshot.
        self._ended: list[Trace] = []
        self._samples: dict[tuple[str, Labels], list[float]] = defaultdict(list)
        self._recent = RecentRequests()
        self.failures: dict[str, deque[Failure]] = {}

    def count(self, name: str, labels: Labels, amount: float = 1) -> None:
        key = (name, labels)
        self._series[key] = self._series.get(key, 0) + amount

    def expect(self, tenants: Iterable[str], fleets: Iterable[str]) -> None:
        """Starts the token counters at zero, or Prometheus would miss their first rise."""
        for labels in product(tenants, fleets, _TOKEN_KINDS):
            self.count("epd_tokens_total", labels, 0)

    def call_ended(
        self, trace: Trace, worker: Labels, outcome: str, error: str | None, began_at: float
    ) -> None:
        took = (now := monotonic()) - began_at
        if len(trace.calls) < _MAX_CALLS or worker[1] != "encode":
            trace.calls.append((worker, outcome, error, now, took))
        if outcome == "ok":
            self._samples["epd_call_seconds", worker].append(took)
        else:
            self.count("epd_call_failures_total", (*worker, outcome))
        _, stage, url = worker
        if stage != "encode":  # Encoder calls overlap, so their stage is timed as a whole.
            trace.stages[stage] = trace.stages.get(stage, 0) + took
            trace.workers[stage] = url

    def stream_failed(self, trace: Trace, worker: Labels, outcome: str, error: str) -> None:
        """Corrects the record of a call that counted as a success at its first token."""
        self.count("epd_call_failures_total", (*worker, outcome))
        self.count("epd_stream_failures_total", worker)
        for place, (own, _, _, ended_at, took) in reversed(list(enumerate(trace.calls))):
            if own == worker:
                trace.calls[place] = (own, outcome, error, ended_at, took)
                break

    def first_token(self, trace: Trace, worker: Labels) -> None:
        """Records the TTFT at once, since a long stream's end may be minutes away."""
        ttft = trace.ttft = monotonic() - trace.began_at
        self._samples["epd_time_to_first_token_seconds", worker].append(ttft)
        if trace.is_stream:
            self._samples["epd_first_token_seconds", worker[:1]].append(ttft)
        if trace.tenant is not None:
            self._samples["epd_tenant_first_token_seconds", (trace.tenant,)].append(ttft)

    def resumed(self, trace: Trace, pause: float) -> None:
        self._samples["epd_resume_seconds", (str(trace.fleet),)].append(pause)

    def request_ended(self, trace: Trace) -> None:
        trace.took = monotonic() - trace.began_at
        if trace.span is not None:
            trace.span.end_request(trace)
        if self.logs_requests:
            request_log.info(orjson.dumps(summary(trace)).decode())
            trace.shape = Trace.shape
        if trace.status >= 500 and trace.fleet and trace.error:
            self._note_failure(trace, trace.fleet, trace.error)
        self._ended.append(trace)
        if len(self._ended) >= _BATCH_REQUESTS:
            self._add_up()

    def _add_up(self) -> None:
        """Counting many requests in one go costs far less than counting each at its end."""
        ended, samples = self._ended, self._samples
        statuses: dict[tuple[str, int, str], list[float]] = defaultdict(list)
        spent: dict[tuple[str | None, str], float] = defaultdict(float)
        queued = samples["epd_queue_seconds", ()]
        for trace in ended:
            statuses[trace.route, trace.status, trace.fleet or ""].append(trace.took)
            for stage, took in trace.stages.items():
                spent[trace.fleet, trace.held_for or stage if stage == "hold" else stage] += took
            if trace.events and trace.ttft is not None:
                spent[trace.fleet, "stream"] += trace.took - trace.ttft
                self._time_tokens(trace, trace.took - trace.ttft)
            if "hold" in trace.stages:
                samples["epd_hold_seconds", (str(trace.fleet),)].append(trace.stages["hold"])
            if "queue" in trace.stages:
                queued.append(trace.stages["queue"])
            if trace.tenant is not None:
                self._count_usage(trace, trace.tenant)
            if trace.choices:
                self._count_choices(trace, str(trace.fleet))
            if trace.media_count and trace.fleet is not None:
                self._count_items(trace, trace.fleet)
        for (fleet, stage), took in spent.items():
            self.count("epd_stage_seconds_total", (fleet or "", stage), took)
        for (route, status, fleet), times in statuses.items():
            self.count("epd_fleet_requests_total", (fleet, str(status)), len(times))
            self.count("epd_requests_total", (route, str(status)), len(times))
            samples["epd_request_seconds", (route,)] += times
        for key, times in samples.items():
            if times:
                self._series[key] = with_samples(key[0], self._series.get(key), times)
        self._recent.add(ended, monotonic())
        ended.clear()
        samples.clear()

    def keep_workers(self, workers: Collection[Labels]) -> None:
        self._add_up()
        self._series = of_workers(self._series, workers)
        fleets = {fleet for fleet, *_ in workers}
        self.failures = {name: each for name, each in self.failures.items() if name in fleets}

    def series(self, gauges: Series) -> Series:
        self._add_up()
        return within(self._series | gauges, gauges)

    def ended(self, query: Query) -> Iterator[Trace]:
        self._add_up()
        return self._recent.find(query)

    async def close(self) -> None:
        if self.spans is not None:
            await asyncio.to_thread(self.spans.close)

    def _note_failure(self, trace: Trace, fleet: str, error: str) -> None:
        blamed = {worker[1] for worker, _, its_error, _, _ in trace.calls if its_error == error}
        stage = next((each for each in STAGES if each in blamed), None)
        latest = self.failures.setdefault(fleet, deque(maxlen=_KEPT_ERRORS))
        latest.append(Failure(time(), stage, error))

    def _time_tokens(self, trace: Trace, seconds: float) -> None:
        """Records the time per token. Without a token count, each event counts as one token."""
        tokens = trace.tokens.output - 1 if trace.tokens else trace.events
        if trace.status < 400 and tokens >= _LEAST_TIMED_TOKENS:
            self._samples["epd_time_per_token_seconds", (str(trace.fleet),)].append(
                seconds / tokens
            )

    def _count_usage(self, trace: Trace, tenant: str) -> None:
        self.count("epd_tenant_requests_total", (tenant, str(trace.status)))
        if trace.quota is not None:
            self.count("epd_quota_refusals_total", (tenant, trace.quota))
        if trace.tokens is not None:
            for kind, amount in zip(_TOKEN_KINDS, trace.tokens, strict=False):
                self.count("epd_tokens_total", (tenant, str(trace.fleet), kind), amount)
            for modality in trace.modalities:
                self.count("epd_tenant_media_total", (tenant, str(trace.fleet), modality))

    def _count_choices(self, trace: Trace, fleet: str) -> None:
        for stage, (why, _, _) in trace.choices.items():
            self.count("epd_choices_total", (fleet, stage, why))
        for stage, why in trace.bypassed.items():
            self.count("epd_bypasses_total", (fleet, stage, why))

    def _count_items(self, trace: Trace, fleet: str) -> None:
        encoded, items = 0, trace.items if trace.is_encoded else {}
        for outcome, _, size in items.values():
            if outcome == "encoded":
                encoded += 1
            else:
                self.count("epd_media_items_total", (fleet, outcome))
                self.count("epd_spared_bytes_total", (fleet, "encode"), size)
        if encoded:
            self.count("epd_media_items_total", (fleet, "encoded"), encoded)
        if (bypassed := trace.media_count - len(items)) and trace.ttft is not None:
            self.count("epd_media_items_total", (fleet, "bypassed"), bypassed)


def _spans_if_asked_for() -> "Spans | None":
    is_off = os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true"
    if (
        is_off
        or os.environ.get(_ASK_FOR_SPANS[0]) == "none"
        or not any(map(os.environ.get, _ASK_FOR_SPANS))
    ):
        return None
    try:
        from epd_proxy.telemetry.spans import Spans

        return Spans()
    except ImportError as error:
        log.warning("no traces are sent without the otel extra: %s", error)
        return None
