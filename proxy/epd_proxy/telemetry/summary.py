"""A request as the request log and the status page have it."""

import copy
import time
from collections.abc import Iterable
from time import monotonic
from typing import Any

from epd_proxy.telemetry.metrics import Labels
from epd_proxy.telemetry.trace import Trace

FORMAT_VERSION = 2


def summary(trace: Trace) -> dict[str, Any]:
    """The record of a request that has ended."""
    stages = trace.stages
    if trace.is_stream and trace.ttft is not None:
        stages = {**stages, "stream": trace.took - trace.ttft}
    return {
        "format_version": FORMAT_VERSION,
        "time": round(time.time() - (monotonic() - trace.began_at), 3),
        "request_id": trace.request_id,
        "reply_id": trace.reply_id,
        "route": trace.route,
        "status": trace.status,
        "error": trace.error,
        "tenant": trace.tenant,
        "model": trace.model,
        "fleet": trace.fleet,
        "stream": trace.is_stream,
        "tokens": trace.tokens and trace.tokens._asdict(),
        "ms": round(trace.took * 1000, 1),
        "first_token_ms": trace.ttft and round(trace.ttft * 1000, 1),
        "stages_ms": {stage: round(took * 1000, 1) for stage, took in stages.items()},
        "workers": trace.workers,
        "retries": trace.retries,
        "resumes": [
            {"worker": worker, "cause": cause, "outcome": outcome, "ms": round(took * 1000, 1)}
            for worker, cause, outcome, took in trace.resumes
        ],
        "estimated_tokens": trace.prompt_tokens and round(trace.prompt_tokens),
        "kv_cache_tokens": trace.kv_cache_tokens and round(trace.kv_cache_tokens),
        "choices": {
            stage: {
                "why": why,
                "cached_tokens": round(cached),
                "backlog_ms": round(wait * 1000),
            }
            for stage, (why, cached, wait) in trace.choices.items()
        },
        "bypassed": trace.bypassed,
        "formats": trace.formats,
        "media": trace.media_count,
        "items": [
            {
                "part": where,
                "outcome": outcome if trace.is_encoded else "unfinished",
                "encoder": encoder,
                "bytes": size,
            }
            for where, (outcome, encoder, size) in trace.items.items()
        ],
        "calls": [
            {
                "stage": stage,
                "worker": url,
                "outcome": outcome,
                "start_ms": round((ended_at - took - trace.began_at) * 1000, 1),
                "ms": round(took * 1000, 1),
                "error": error,
            }
            for (_, stage, url), outcome, error, ended_at, took in trace.calls
        ],
        **trace.shape,
    }


def so_far(trace: Trace, place: str, calls: Iterable[tuple[Labels, float]]) -> dict[str, Any]:
    """The record of a running request. `calls` are its open calls and their start times."""
    now, running = monotonic(), copy.copy(trace)
    running.took = now - trace.began_at
    running.calls = trace.calls + [(worker, "running", None, now, now - at) for worker, at in calls]
    if place not in ("stream", "upload"):
        running.stages = trace.stages.copy()
        running.add_time(place, trace.began_at + sum(trace.stages.values()))
    return summary(running) | {"status": None, "now": place, "prefix": (), "inputs": ()}
