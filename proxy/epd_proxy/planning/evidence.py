"""Checks that a fitted model reproduces its log, and warns of what the log does not show."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict
from statistics import fmean

from epd_proxy.loadgen.summary import percentile
from epd_proxy.planning.basis import Basis
from epd_proxy.planning.capacity import Simulator
from epd_proxy.planning.fit import UNKNOWN_ABOVE, Fit
from epd_proxy.planning.ranking import Ranking
from epd_proxy.planning.recording import Recording, Served, most_at_once
from epd_proxy.wire.body import Json

_ENOUGH_REQUESTS = 200
_MOST_UNSEEN_HITS = 0.1
_MAX_UNCERTAINTY, _MAX_EXTRAPOLATION = 0.15, 1.5
_LEAST_ERROR = 0.1  # The search's precision and the trials' randomness cause this much.
# A replay may be off by these factors. The p90 depends more on chance, so it is allowed more.
_MOST_MISMATCH = {"p50": 1.3, "p90": 1.6}
_NOISE_MS = 5
_NAMES = {"ttft_ms": "first token", "tpot_ms": "time per token", "latency_ms": "whole request"}


def basis_of(recording: Recording, fitted: Fit, simulator: Simulator) -> Basis:
    """`simulator` must have the whole recording's traffic, not one tenant's."""
    logged = times(recording.requests, only_seen=True)
    replays = simulator.replays(recording)
    replayed = min(replays, key=lambda each: _mismatch(logged, times(each, only_seen=True))[0])
    modelled = times(replayed, only_seen=True)
    card = asdict(fitted.card)
    details = {
        "costs": fitted.card.cost_table(),
        "log": recording.layout()._asdict()
        | {
            "requests": recording.in_log,
            "requests_used": len(recording.requests),
            "rate_per_s": round(recording.rate, 3),
        },
        "fit": {
            "costs_s": {k: float(f"{v:.3g}") for k, v in card.pop("costs")._asdict().items()},
            **card,
            "median_error": round(fitted.error, 4),
            "logged": logged,
            "replayed": modelled,
        },
    }
    warnings = [
        *recording.notes,
        *_about_the_fit(recording, fitted),
        *_about_the_caches(recording, replayed, simulator),
    ]
    usual = fmean(_factor(logged, modelled, name, "p50") for name in logged) - 1
    # A plan from guessed lengths is already marked as rough, so a mismatch does not refuse it.
    refusal = None if recording.is_guessed else _refusal(logged, modelled)
    return Basis(details, warnings, _LEAST_ERROR + usual, recording.layout(), refusal)


def times(requests: list[Served], *, only_seen: bool = False) -> Json:
    """Latency percentiles. `only_seen` keeps to what a log shows: first tokens of streams."""
    streams = [each for each in requests if each.prompt.is_stream or not only_seen]
    samples = {
        "ttft_ms": [each.ttft for each in streams],
        "tpot_ms": [each.tpot for each in streams if each.prompt.output > 1],
        "latency_ms": [each.end - each.at for each in requests],
    }
    return {
        name: {f"p{rank}": round(1000 * percentile(values, rank), 1) for rank in (50, 90)}
        for name, values in samples.items()
        if values
    }


def _factor(logged: Json, modelled: Json, name: str, rank: str) -> float:
    """The ratio of the larger figure to the smaller. A replay with a refusal may lack a figure."""
    both = [each.get(name, {}).get(rank, 0) + _NOISE_MS for each in (logged, modelled)]
    return float(max(both) / min(both))


def _mismatch(logged: Json, modelled: Json) -> tuple[float, str, str]:
    """Returns the worst figure's mismatch over its allowance, with its name and percentile."""
    return max(
        (_factor(logged, modelled, name, rank) / most, name, rank)
        for name in logged
        for rank, most in _MOST_MISMATCH.items()
    )


def _refusal(logged: Json, modelled: Json) -> str | None:
    excess, name, rank = _mismatch(logged, modelled)
    if excess <= 1:
        return None
    return (
        f"No advice, since the model does not reproduce the log: the {rank} of the {_NAMES[name]} "
        f"is {logged[name][rank]:,.0f} ms there, and {modelled.get(name, {}).get(rank, 0):,.0f} ms "
        f"in the model. Record {_ENOUGH_REQUESTS} streamed requests or more, at about half of the "
        "capacity, from workers that have one rank each and no other traffic. If they limit their "
        "batches, give --max-num-seqs."
    )


def _about_the_fit(recording: Recording, fitted: Fit) -> Iterator[str]:
    requests, layout = recording.requests, recording.layout()
    if len(requests) < _ENOUGH_REQUESTS:
        yield f"The log has only {len(requests)} requests. Record {_ENOUGH_REQUESTS} or more."
    if not any(request.prompt.items for request in requests):
        yield "The log has no media, so encoders would be idle."
    elif fitted.encoding_uncertainty > UNKNOWN_ABOVE and not layout.encode:
        yield (
            "The log does not tell encoding from prefill, so a usual ratio may be assumed. "
            "Record one with an encoder, or with both long texts and pictures."
        )
    elif fitted.encoding_uncertainty > _MAX_UNCERTAINTY:
        yield (
            "The log does not tell encoding from prefill. Record one with an encoder, "
            "or with both long texts and pictures."
        )
    if fitted.decoding_uncertainty > _MAX_UNCERTAINTY:
        yield "The log hardly shows what a larger batch costs. Record one under more load."
    if not layout.encode and any(request.prompt.items for request in requests):
        yield "The log has no encoders, so the time to read an embedding from the store is assumed."
    if not layout.prefill:
        yield "The log has no prefill pool, so the time to hand a KV cache over is assumed."


def _about_the_caches(
    recording: Recording, replayed: list[Served], simulator: Simulator
) -> Iterator[str]:
    logged, modelled = (
        sum(each.cached for each in requests) / (sum(each.prompt.tokens for each in requests) or 1)
        for requests in (recording.requests, replayed)
    )
    if logged > modelled + _MOST_UNSEEN_HITS:
        yield (
            f"The workers had {logged:.0%} of the prompts cached and the model has {modelled:.0%}, "
            "since it starts with empty caches. The real capacity is higher."
        )
    if simulator.has_finite_catalogue:
        yield (
            "New prompts and media grow rarer during the log, so faster traffic is taken to find "
            "more of them cached. If your users keep bringing new ones, the capacity is lower."
        )
    if recording.cache_tokens is None:
        size = simulator.card.cache_tokens
        yield f"The log lacks the KV cache's size, so {size:,} is assumed. See --kv-cache-tokens."


def about_the_load(recording: Recording, simulator: Simulator, ranking: Ranking) -> Iterator[str]:
    best, found = next(iter(ranking.items()))
    spans: dict[str, list[tuple[float, float]]] = defaultdict(list)
    for request in recording.requests:
        for call in (call for call in request.calls if call.stage == "decode"):
            spans[call.worker].append((call.start, request.end))
    seen = max(map(most_at_once, spans.values()), default=0)
    if found.most_running > _MAX_EXTRAPOLATION * seen:
        pace = found.rate / sum(best) / (recording.rate / sum(recording.layout()))
        yield (
            f"At its capacity, {best} runs up to {found.most_running} requests on a worker, and "
            f"the log never shows more than {seen}. The workers are taken to allow "
            f"{simulator.card.sequences} (--max-num-seqs). For a better log, keep log_requests on "
            "and run: epd-proxy bench --url URL --trace LOG "
            f"--speed {max(0.9 * pace, _MAX_EXTRAPOLATION):.2g}"
        )
    if recording.seconds < simulator.settling_seconds:
        output = fmean(request.prompt.output for request in recording.requests)
        yield (
            f"The log covers {recording.seconds:.3g} s, which is short for answers of "
            f"{output:.0f} tokens. Record {max(2 * simulator.settling_seconds, 60):,.0f} s or more."
        )
