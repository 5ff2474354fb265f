"""Every metric. They are plain numbers in a dict: cheap to count, easy to sum over processes."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Collection
from functools import cache, partial
from itertools import accumulate
from typing import Any, NamedTuple

Labels = tuple[str, ...]
# A histogram's value is a list: a count for each bucket, one for the overflow, and then the sum.
Series = dict[tuple[str, Labels], Any]

LARGEST = 1e15  # A gauge or count from another replica is ignored if it is this large.
EXPOSITION_TYPE = "text/plain; version=0.0.4; charset=utf-8"
BUCKETS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)

# These buckets are close enough together to compare a percentile with an objective.
_FINE = tuple(
    round(step * 10**power, 4) for power in range(-3, 2) for step in (1.5, 2, 3, 4, 5, 6, 8, 10)
)

_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})
_WORKER = ("fleet", "stage", "worker")
_POOL = ("fleet", "stage")


class Definition(NamedTuple):
    kind: str
    labels: Labels
    text: str
    buckets: tuple[float, ...] = BUCKETS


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
    "epd_fleet_requests_total": Definition(
        "counter", ("fleet", "status"), "Inference requests that have ended"
    ),
    "epd_fleet_in_flight": Definition("gauge", ("fleet",), "Requests that run or wait"),
    "epd_first_token_seconds": Definition("histogram", ("fleet",), "Of streams alone", _FINE),
    "epd_time_per_token_seconds": Definition(
        "histogram", ("fleet",), "Each stream's mean, after its first token", _FINE
    ),
    "epd_stage_seconds_total": Definition("counter", _POOL, "Where requests have spent their time"),
    "epd_call_seconds": Definition(
        "histogram", _WORKER, "Calls that succeeded, to the first token"
    ),
    "epd_call_failures_total": Definition("counter", (*_WORKER, "cause"), "Calls that did not"),
    "epd_stream_failures_total": Definition("counter", _WORKER, "Those, after the first token"),
    "epd_retries_total": Definition(
        "counter", (*_WORKER, "cause"), "Failures that led to another try"
    ),
    "epd_resumes_total": Definition("counter", ("fleet", "outcome"), "Streams that broke"),
    "epd_resume_seconds": Definition("histogram", ("fleet",), "From a break to the next token"),
    "epd_worker_up": Definition("gauge", _WORKER, "1 if no process has ejected the worker"),
    "epd_worker_state_seconds": Definition(
        "gauge", (*_WORKER, "state", "reason"), "How long the worker has been in its state"
    ),
    "epd_log_lines_dropped_total": Definition("counter", (), "Log lines that nobody read in time"),
    "epd_worker_requests": Definition(
        "gauge", (*_WORKER, "state"), "Requests that it is working on, or that are waiting there"
    ),
    "epd_worker_media_items": Definition("gauge", _WORKER, "Items that an encoder has been sent"),
    "epd_worker_kv_ratio": Definition("gauge", _WORKER, "The part of its KV cache that is in use"),
    "epd_pool_workers_serving": Definition("gauge", _POOL, "Neither ejected nor draining"),
    "epd_pool_workers_wanted": Definition("gauge", _POOL, "For an autoscaler"),
    "epd_pool_use_ratio": Definition("gauge", _POOL, "The part of its capacity that is in use"),
    "epd_pool_backlog": Definition("gauge", _POOL, "What waits for it, here and on its workers"),
    "epd_fleet_weight": Definition("gauge", ("fleet",), "Its weight, in a rollout"),
    "epd_build_info": Definition("gauge", ("version",), "Always 1"),
    "epd_pods_ok": Definition("gauge", (), "0 while /status has a notice about pods"),
    "epd_config_ok": Definition("gauge", (), "0 from a reload that failed until one that works"),
    "epd_worker_backlog_seconds": Definition(
        "gauge", _WORKER, "Estimated time of the prefill and encoding that it has been sent"
    ),
    "epd_choices_total": Definition("counter", ("fleet", "stage", "why"), "Workers chosen"),
    "epd_bypasses_total": Definition("counter", ("fleet", "stage", "why"), "Stages skipped"),
    "epd_held_requests": Definition("gauge", ("fleet",), "Requests that wait for room on a worker"),
    "epd_hold_seconds": Definition("histogram", ("fleet",), "That wait, for those that had one"),
    "epd_tokens_total": Definition("counter", ("tenant", "fleet", "kind"), "Tokens used"),
    "epd_tenant_media_total": Definition(
        "counter", ("tenant", "fleet", "modality"), "Media items of the requests that used tokens"
    ),
    "epd_tenant_requests_total": Definition(
        "counter", ("tenant", "status"), "Inference requests that have ended"
    ),
    "epd_tenant_first_token_seconds": Definition(
        "histogram", ("tenant",), "To a stream's first token, or to a whole reply"
    ),
    "epd_tenant_in_flight": Definition("gauge", ("tenant",), "Requests that run or wait"),
    "epd_tenant_open_tokens": Definition("gauge", ("tenant",), "Tokens of its running requests"),
    "epd_tenant_waiting": Definition("gauge", ("tenant",), "Requests that wait for their turn"),
    "epd_quota_refusals_total": Definition("counter", ("tenant", "quota"), "Requests refused"),
    "epd_quota_used_ratio": Definition(
        "gauge", ("tenant", "quota"), "The part that is used, over all replicas"
    ),
    "epd_state_up": Definition("gauge", (), "1 if state.url takes messages and writes"),
    "epd_replicas": Definition("gauge", (), "The replicas that this one hears, with itself"),
    "epd_bus_dropped_total": Definition("counter", ("cause",), "Messages between processes"),
    "epd_store_bytes": Definition("gauge", ("fleet",), "The size of the embeddings in store.path"),
    "epd_store_entries": Definition("gauge", ("fleet",), "Their number"),
    "epd_media_items_total": Definition("counter", ("fleet", "outcome"), "Media items, by reuse"),
    "epd_spared_bytes_total": Definition("counter", ("fleet", "stage"), "Media bytes not sent"),
    "epd_metadata_format_total": Definition(
        "counter", (*_WORKER, "modality", "format"), "Requests accepted in each format"
    ),
}


def with_samples(name: str, histogram: list[float] | None, samples: list[float]) -> list[float]:
    """A new histogram that also counts `samples`."""
    buckets = METRICS[name].buckets
    counts = list(histogram or [0] * (len(buckets) + 2))
    for bucket, count in Counter(map(partial(bisect_left, buckets), samples)).items():
        counts[bucket] += count
    counts[-1] += sum(samples)
    return counts


def known_only(series: Series) -> Series:
    """Drops metrics and buckets that we do not know, as from a replica of another version."""

    def fits(definition: Definition, labels: Labels, value: Any) -> bool:
        most = LARGEST if definition.kind == "gauge" else 1e30
        is_histogram = definition.kind == "histogram"
        numbers = value if is_histogram and isinstance(value, list) else [value]
        return (
            len(labels) == len(definition.labels)
            and len(numbers) == (len(definition.buckets) + 2 if is_histogram else 1)
            and all(isinstance(each, int | float) and 0 <= each < most for each in numbers)
        )

    return {k: v for k, v in series.items() if k[0] in METRICS and fits(METRICS[k[0]], k[1], v)}


def of_workers(series: Series, workers: Collection[Labels]) -> Series:
    """Keeps only these workers' series, since old ones would pile up as pods come and go."""
    return {
        (name, labels): value
        for (name, labels), value in series.items()
        if METRICS[name].labels[:3] != _WORKER or labels[:3] in workers
    }


@cache
def _bounds(name: str) -> list[str]:
    return [f'"{bound}"}} ' for bound in (*map(float, METRICS[name].buckets), "+Inf")]


def exposition(series: Series) -> bytes:
    """Writes Prometheus's text format, some thirty times faster than its client library."""
    lines = {
        name: [f"# HELP {name} {text}\n# TYPE {name} {kind}\n"]
        for name, (kind, _, text, _) in METRICS.items()
    }
    for (name, values), value in sorted(series.items()):
        named = sorted(zip(METRICS[name].labels, values, strict=True))
        pairs = [f'{label}="{text.translate(_ESCAPES)}"' for label, text in named]
        labels = f"{{{','.join(pairs)}}}" if pairs else ""
        if not isinstance(value, list):
            lines[name].append(f"{name}{labels} {float(value)}\n")
            continue
        start = f"{name}_bucket{{{','.join([*pairs, 'le='])}"
        counts = list(accumulate(value[:-1]))
        lines[name] += [
            f"{start}{end}{n}.0\n" for end, n in zip(_bounds(name), counts, strict=True)
        ]
        lines[name] += [
            f"{name}_count{labels} {counts[-1]}.0\n",
            f"{name}_sum{labels} {value[-1]}\n",
        ]
    return "".join(["".join(family) for family in lines.values()]).encode()
