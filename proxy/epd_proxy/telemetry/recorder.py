"""One process's telemetry, and snapshots of it that can be summed over processes."""

import asyncio
import copy
import json
import logging
import operator
import os
from collections import deque
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from epd_proxy.telemetry.metrics import METRICS, Metrics, Series, of_workers
from epd_proxy.telemetry.trace import Trace

if TYPE_CHECKING:
    from epd_proxy.telemetry.spans import Spans

log = logging.getLogger(__name__)
request_log = logging.getLogger("epd_proxy.requests")

_RECENT = 30
_ASK_FOR_SPANS = (
    "OTEL_TRACES_EXPORTER",
    "OTEL_EXPORTER_OTLP_ENDPOINT",
    "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT",
)


class Snapshot(NamedTuple):
    series: Series
    recent: list[dict[str, Any]]  # newest first


class Telemetry:
    def __init__(self) -> None:
        self.metrics = Metrics()
        self.logs_requests = False
        self._recent: deque[Trace] = deque(maxlen=_RECENT)
        self._spans = _spans_if_asked_for()

    def begin(self, route: str, request_id: str, headers: Mapping[str, str]) -> Trace:
        span = self._spans.request(route, request_id, headers) if self._spans else None
        return Trace(route, request_id, self.metrics, span, self._ended)

    def snapshot(self, gauges: Series) -> Snapshot:
        series = {key: copy.copy(value) for key, value in self.metrics.series.items()}
        snapshot = Snapshot(series | gauges, [trace.summary() for trace in reversed(self._recent)])
        return within(snapshot, snapshot)

    async def close(self) -> None:
        if self._spans is not None:
            await asyncio.to_thread(self._spans.close)

    def _ended(self, trace: Trace) -> None:
        self._recent.append(trace)
        if self.logs_requests:
            request_log.info(json.dumps(trace.summary(), separators=(",", ":")))


def merge(snapshots: Sequence[Snapshot]) -> Snapshot:
    total: Series = {}
    for snapshot in snapshots:
        for key, value in snapshot.series.items():
            if key not in total:
                total[key] = value
            elif isinstance(value, list):
                total[key] = list(map(operator.add, total[key], value))
            else:
                total[key] = (min if key[0] == "epd_worker_up" else operator.add)(total[key], value)
    recent = [summary for snapshot in snapshots for summary in snapshot.recent]
    recent.sort(key=lambda summary: -summary["time"])
    return Snapshot(total, recent[:_RECENT])


def within(snapshot: Snapshot, current: Snapshot) -> Snapshot:
    """Without the series of workers that `current` no longer has."""
    workers = {labels for name, labels in current.series if name == "epd_worker_up"}
    return Snapshot(of_workers(snapshot.series, workers), snapshot.recent)


def counted_only(snapshot: Snapshot) -> Snapshot:
    series = {key: v for key, v in snapshot.series.items() if METRICS[key[0]].kind != "gauge"}
    return Snapshot(series, snapshot.recent)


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
