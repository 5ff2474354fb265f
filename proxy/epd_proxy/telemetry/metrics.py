"""Every metric. They are plain numbers in a dict: cheap to count, easy to sum over processes."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Collection, Iterator
from functools import partial
from itertools import accumulate
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from prometheus_client.metrics_core import Metric

Labels = tuple[str, ...]
# A histogram's value is a list: a count for each bucket, one for the overflow, and then the sum.
Series = dict[tuple[str, Labels], Any]

EXPOSITION_TYPE = "text/plain; version=0.0.4; charset=utf-8"
BUCKETS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)

_WORKER = ("fleet", "stage", "worker")


class Definition(NamedTuple):
    kind: str
    labels: Labels
    text: str


# No label holds a client's text.
METRICS = {
    "epd_requests_total": Definition(
        "counter", ("route", "status"), "Inference requests that have ended"
    ),
    "epd_request_seconds": Definition("histogram", ("route",), "From a request's head to its end"),
    "epd_queue_seconds": Definition("histogram", (), "Waiting for admission"),
    "epd_in_flight": Definition("gauge", (), "Requests that are running"),
    "epd_queued": Definition("gauge", (), "Requests that wait for admission"),
    "epd_held_bytes": Definition("gauge", (), "Bytes held in request bodies"),
    "epd_time_to_first_token_seconds": Definition(
        "histogram", _WORKER, "To a stream's first token, or to a whole reply"
    ),
    "epd_call_seconds": Definition(
        "histogram", _WORKER, "Calls that succeeded, to the first token"
    ),
    "epd_call_failures_total": Definition("counter", (*_WORKER, "cause"), "Calls that did not"),
    "epd_retries_total": Definition(
        "counter", (*_WORKER, "cause"), "Failures that led to another try"
    ),
    "epd_worker_up": Definition("gauge", _WORKER, "1 if no process has ejected the worker"),
    "epd_worker_load": Definition("gauge", _WORKER, "Pending pixels on encoders, else requests"),
    "epd_media_items_total": Definition("counter", ("fleet", "outcome"), "Media items, by reuse"),
    "epd_spared_bytes_total": Definition("counter", ("fleet", "stage"), "Media bytes not sent"),
    "epd_metadata_format_total": Definition(
        "counter", (*_WORKER, "modality", "format"), "Requests accepted in each format"
    ),
}


def with_samples(histogram: list[float] | None, samples: list[float]) -> list[float]:
    """A new histogram that also counts `samples`."""
    counts = list(histogram or [0] * (len(BUCKETS) + 2))
    for bucket, count in Counter(map(partial(bisect_left, BUCKETS), samples)).items():
        counts[bucket] += count
    counts[-1] += sum(samples)
    return counts


def of_workers(series: Series, workers: Collection[Labels]) -> Series:
    """Without the series of other workers, which would pile up as pods come and go."""
    return {
        (name, labels): value
        for (name, labels), value in series.items()
        if METRICS[name].labels[:3] != _WORKER or labels[:3] in workers
    }


def exposition(series: Series) -> bytes:
    from prometheus_client import generate_latest  # Importing it here makes the proxy start sooner.

    return generate_latest(_Collected(series))


class _Collected:
    def __init__(self, series: Series) -> None:
        self._series = series

    def collect(self) -> "Iterator[Metric]":
        from prometheus_client import metrics_core as core

        classes: dict[str, Any] = {
            "counter": core.CounterMetricFamily,
            "gauge": core.GaugeMetricFamily,
            "histogram": core.HistogramMetricFamily,
        }
        families = {
            name: classes[kind](name, text, labels=labels)
            for name, (kind, labels, text) in METRICS.items()
        }
        for (name, labels), value in sorted(self._series.items()):
            if isinstance(value, list):
                bounds = [*(str(float(bound)) for bound in BUCKETS), "+Inf"]
                buckets = list(zip(bounds, accumulate(value[:-1]), strict=True))
                families[name].add_metric(labels, buckets, value[-1])
            else:
                families[name].add_metric(labels, value)
        return iter(families.values())
