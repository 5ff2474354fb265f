"""Turns runs into statistics. The keys here are those of the `bench --json` result."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean

from epd_proxy.loadgen.client import Reply
from epd_proxy.loadgen.driver import Run
from epd_proxy.wire.body import Json

PERCENTILES = (50, 90, 99)


@dataclass(frozen=True)
class Objective:
    ttft_ms: float = 1000
    tpot_ms: float = 50

    def is_met(self, reply: Reply) -> bool:
        if reply.end != "done":
            return False
        return 1000 * reply.token_times[0] <= self.ttft_ms and 1000 * _tpot(reply) <= self.tpot_ms


def percentile(values: Iterable[float], rank: int) -> float:
    """Uses the nearest rank, so the result is always a value that was measured."""
    ordered = sorted(values)
    return ordered[math.ceil(rank * len(ordered) / 100) - 1]


def summarise(runs: Sequence[Run], objective: Objective) -> Json:
    """Combines the runs. Failed requests are counted, but left out of all times and rates."""
    replies = [reply for run in runs for reply in run.replies]
    done = [reply for reply in replies if reply.end == "done"]
    failed = [reply for reply in replies if reply.end != "done"]
    duration = sum(run.duration for run in runs)
    good = sum(map(objective.is_met, done))
    examples = {reply.end: reply.detail[:300] for reply in reversed(failed)}
    stages = dict.fromkeys(name for reply in done for name in reply.stages_ms)
    return {
        "completed": len(done),
        "failed": len(failed),
        "met_objective": good,
        "duration_s": round(duration, 6),
        "requests_per_s": round(len(done) / duration, 6),
        "output_tokens_per_s": round(sum(reply.tokens for reply in done) / duration, 6),
        "goodput_per_s": round(good / duration, 6),
        "prompt_tokens": distribution(r.prompt_tokens for r in done if r.prompt_tokens),
        "output_tokens": distribution(reply.tokens for reply in done),
        "ttft_ms": distribution(1000 * reply.token_times[0] for reply in done),
        "itl_ms": distribution(1000 * (b - a) for r in done for a, b in pairwise(r.token_times)),
        "tpot_ms": distribution(1000 * _tpot(reply) for reply in done if reply.tokens > 1),
        "latency_ms": distribution(1000 * reply.latency for reply in done),
        "stages_ms": {
            name: distribution(reply.stages_ms[name] for reply in done if name in reply.stages_ms)
            for name in stages
        },
        "failures": [
            {"kind": kind, "count": count, "example": examples[kind]}
            for kind, count in Counter(reply.end for reply in failed).most_common()
        ],
        "max_send_lag_ms": round(1000 * max(run.max_lag for run in runs), 3),
    }


def _tpot(reply: Reply) -> float:
    return (reply.token_times[-1] - reply.token_times[0]) / max(1, reply.tokens - 1)


def distribution(samples: Iterable[float]) -> Json | None:
    if not (values := sorted(samples)):
        return None
    ranks = {f"p{rank}": round(percentile(values, rank), 3) for rank in PERCENTILES}
    return {"count": len(values), "mean": round(fmean(values), 3), **ranks}
