"""Reads what scheduling and the status page use from a worker's Prometheus metrics."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

_FIELDS = {
    b"num_requests_running": "running",
    b"num_requests_waiting": "waiting",
    b"num_requests_waiting_by_reason": "deferred",
    b"request_render_duration_seconds_count": "rendered",
    b"request_render_duration_seconds_sum": "render_seconds",
    b"prompt_tokens_total": "prompt_tokens",
    b"generation_tokens_total": "output_tokens",
    b"cache_config_info": "cache_tokens",
}
_SAMPLE = re.compile(rb"\nvllm:(%b)(\{[^\n]{0,8192}\})? +(\S{1,32})" % b"|".join(_FIELDS))
_LOAD_FIELDS = {
    b"num_requests_running": "running",
    b"num_requests_waiting": "waiting",
    b"kv_cache_usage_perc": "kv_use",
    b"inter_token_latency_seconds_sum": "gap_seconds",
}
_LOAD_SAMPLE = re.compile(
    rb"\nvllm:(%b)(?:\{[^\n]{0,8192}\})? +(\S{1,32})" % b"|".join(_LOAD_FIELDS)
)
# SGLang updates its request gauges too seldom for the scheduler, so only the page uses them.
_SGLANG_FIELDS = {
    b"num_running_reqs": "running",
    b"num_queue_reqs": "waiting",
    b"token_usage": "kv_use",
    b"max_total_num_tokens": "cache_tokens",
}
_SGLANG_SAMPLE = re.compile(
    rb"\nsglang:(%b)(\{[^\n]{0,8192}\})? +(\S{1,32})" % b"|".join(_SGLANG_FIELDS)
)
_LABEL = re.compile(rb'[{,](\w{1,64})="([^"]{0,64})"')
_MAX_RANKS = 4096


@dataclass(slots=True)
class Gauges:
    """The metrics of one engine."""

    running: float | None = None  # None if it is not reported, or too stale to use.
    waiting: float = 0  # Requests that wait for a slot or for memory.
    deferred: float = 0  # Requests that wait for an adapter or a transfer, and block nobody.
    # These counters only go up, until the engine restarts.
    prompt_tokens: float = 0
    output_tokens: float = 0
    rendered: float = 0  # The requests that the front end has preprocessed.
    render_seconds: float = 0  # The time that those requests spent in the front end.
    cache_tokens: float | None = None  # The size of the prefix cache.


def read_gauges(text: bytes, *, by_rank: bool) -> dict[int, Gauges]:
    """Without `by_rank`, all the engines behind one address are summed as rank 0."""
    ranks: dict[int, Gauges] = defaultdict(Gauges)
    for name, label_text, number in _SAMPLE.findall(b"\n" + text):
        labels, field = dict(_LABEL.findall(label_text)), _FIELDS[name]
        rank = _number(labels.get(b"engine", b"0")) if by_rank else 0
        value = _cache_tokens(labels) if name == b"cache_config_info" else _number(number)
        if value is not None and rank is not None and rank < _MAX_RANKS:
            value *= field != "deferred" or labels.get(b"reason") != b"capacity"
            gauges = ranks[int(rank)]
            setattr(gauges, field, (getattr(gauges, field) or 0) + value)
    for gauges in ranks.values():
        gauges.waiting = max(gauges.waiting - gauges.deferred, 0)
    if sizes := _by_data_parallel_rank(text).get("cache_tokens"):
        ranks[0].cache_tokens = sum(sizes)
    return dict(ranks)


class Load(NamedTuple):
    """The load of all the engines behind one address."""

    running: float
    waiting: float
    kv_use: float | None
    output_tokens: float
    rendered: float = 0
    render_seconds: float = 0
    gap_seconds: float = 0  # All the time that requests have waited from one token to the next.


def read_load(text: bytes, engines: Iterable[Gauges]) -> Load | None:
    """`engines` must come from the same text. SGLang's figures may be some seconds old."""
    values = _by_data_parallel_rank(text)
    values.pop("cache_tokens", None)
    for name, number in _LOAD_SAMPLE.findall(b"\n" + text):
        if (value := _number(number)) is not None:
            values[_LOAD_FIELDS[name]].append(value)
    if not values:
        return None
    kv_use = min(fmean(values["kv_use"]), 1) if "kv_use" in values else None
    counts = ((each.output_tokens, each.rendered, each.render_seconds) for each in engines)
    totals = map(sum, zip((0, 0, 0), *counts, strict=True))
    rest = (*totals, sum(values["gap_seconds"]))
    return Load(sum(values["running"]), sum(values["waiting"]), kv_use, *rest)


def _by_data_parallel_rank(text: bytes) -> dict[str, list[float]]:
    """Each figure once per data-parallel rank. SGLang repeats it per TP rank and priority."""
    largest: dict[tuple[str, bytes | None], float] = {}
    for name, labels, number in _SGLANG_SAMPLE.findall(b"\n" + text):
        key = (_SGLANG_FIELDS[name], dict(_LABEL.findall(labels)).get(b"dp_rank"))
        if (value := _number(number)) is not None:
            largest[key] = max(largest.get(key, 0), value)
    values = defaultdict(list)
    for (field, _), value in largest.items():
        values[field].append(value)
    return values


def _cache_tokens(labels: dict[bytes, bytes]) -> float | None:
    if labels.get(b"enable_prefix_caching") == b"False":
        return 0
    whole, blocks, block = (
        _number(labels.get(name, b""))
        for name in (b"kv_cache_size_tokens", b"num_gpu_blocks", b"block_size")
    )
    return whole or (blocks and block and blocks * block) or None


def _number(text: bytes) -> float | None:
    try:
        value = float(text)
    except ValueError:
        return None
    return value if 0 <= value < 2**63 else None


def read_start_time(text: bytes) -> float | None:
    """When the worker's process began."""
    at = (b"\n" + text).find(b"\nprocess_start_time_seconds")
    line = text[at : at + 1024].partition(b"\n")[0] if at >= 0 else b""
    return _number(line.rpartition(b" ")[2])
