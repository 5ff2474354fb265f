"""A plan as the result of `plan --json`: the ranking, the advice, and how far to trust them."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict
from statistics import fmean

from epd_proxy.loadgen.capacity import IN_TIME_SHARE
from epd_proxy.loadgen.summary import percentile
from epd_proxy.planning.capacity import Model
from epd_proxy.planning.fit import Fit
from epd_proxy.planning.ranking import Ranking
from epd_proxy.planning.recording import Recording, Served, most_at_once
from epd_proxy.wire.body import Json

FORMAT_VERSION = 1
LISTED = 8
_ENOUGH_REQUESTS = 200
_MOST_UNSEEN_HITS = 0.1
_MOST_DOUBT, _MOST_MISMATCH, _MOST_STRETCH = 0.15, 0.25, 1.5


def report(
    recording: Recording,
    fitted: Fit,
    model: Model,
    ranking: Ranking,
    encoder_price: float,
    rate: float | None,
) -> Json:
    layouts = []
    for place, (layout, found) in enumerate(ranking.items()):
        entry = layout._asdict() | {
            "capacity_per_s": float(f"{found.rate:.4g}"),
            "simulated": bool(found.decisions),
            "cost": round(layout.cost(encoder_price), 3),
            "busiest": model.busiest(layout, found) if layout.is_split else None,
        }
        if rate and (place < LISTED or not layout.is_split):
            outcome = model.trial(layout, rate)
            entry["at_rate"] = {"in_time": round(outcome.in_time, 3), **_times(outcome.requests)}
        layouts.append(entry)
    replayed = model.replay(recording)
    logged, modelled = (_times(each, only_seen=True) for each in (recording.requests, replayed))
    card = asdict(fitted.card)
    return {
        "format_version": FORMAT_VERSION,
        "layouts": layouts,
        "advice": advice(ranking, rate),
        "warnings": [
            *recording.notes,
            *_about_the_fit(recording, fitted, logged, modelled),
            *_about_the_caches(recording, replayed, model),
            *_about_the_load(recording, model, ranking),
        ],
        "settings": asdict(model.settings) | {"in_time": IN_TIME_SHARE, "rate_per_s": rate},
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


def _times(requests: list[Served], *, only_seen: bool = False) -> Json:
    """A log shows the first token only of a stream."""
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


def advice(ranking: Ranking, rate: float | None) -> str:
    choice = next(iter(ranking))
    plain = next(layout for layout in ranking if not layout.is_split)
    capacity, together = ranking[choice].rate, ranking[plain].rate
    if not capacity:
        return "No layout meets the objective even when it is nearly idle. Raise --ttft or --tpot."
    if choice.is_split:
        text = f"Split as {choice}: it serves {capacity:.3g} requests a second, and "
        text += f"plain replicas serve {together:.3g}."
        if capacity < together * (1 + _MOST_DOUBT):
            text += " That gain is within the model's error, so measure it before you split."
    else:
        text = f"Do not split: plain replicas serve {together:.3g} requests a second"
        split = next((layout for layout in ranking if layout.is_split), None)
        text += (
            f", and the best split, {split}, serves {ranking[split].rate:.3g}." if split else "."
        )
        if split and together < ranking[split].rate * (1 + _MOST_DOUBT):
            text += " That is within the model's error, so measuring both may still show a gain."
    if rate and capacity < rate:
        text += f" That is short of {rate:g}; leave out --workers to see how many are needed."
    elif rate:
        text += f" That is enough for {rate:g}, with --workers {plain.decode}."
    return text


def _about_the_fit(
    recording: Recording, fitted: Fit, logged: Json, modelled: Json
) -> Iterator[str]:
    requests, layout = recording.requests, recording.layout()
    if len(requests) < _ENOUGH_REQUESTS:
        yield f"The log has only {len(requests)} requests. Record {_ENOUGH_REQUESTS} or more."
    if not any(request.prompt.items for request in requests):
        yield "The log has no media, so encoders would be idle."
    elif fitted.encoding_doubt > _MOST_DOUBT:
        yield (
            "The log does not tell encoding from prefill. Record one with an encoder, "
            "or with both long texts and pictures."
        )
    if fitted.decoding_doubt > _MOST_DOUBT:
        yield "The log hardly shows what a larger batch costs. Record one under more load."
    ratios = [modelled[name][p] / (logged[name][p] or 1) for name in logged for p in logged[name]]
    if (worst := max(abs(ratio - 1) for ratio in ratios)) > _MOST_MISMATCH:
        yield (
            f"The model is up to {worst:.0%} off the log's own times. The workers may have had "
            "other traffic, several ranks or a full batch. Check with bench --find-capacity."
        )
    if not layout.prefill:
        yield "The log has no prefill pool, so the time to hand a KV cache over is assumed."


def _about_the_caches(recording: Recording, replayed: list[Served], model: Model) -> Iterator[str]:
    logged, modelled = (
        sum(each.cached for each in requests) / sum(each.prompt.tokens for each in requests)
        for requests in (recording.requests, replayed)
    )
    if logged > modelled + _MOST_UNSEEN_HITS:
        yield (
            f"The workers had {logged:.0%} of the prompts cached and the model has {modelled:.0%}, "
            "since it starts with empty caches. The real capacity is higher."
        )
    if model.has_a_catalogue:
        yield (
            "New prompts and media grow rarer during the log, so faster traffic is taken to find "
            "more of them cached. If your users keep bringing new ones, the capacity is lower."
        )
    if recording.cache_tokens is None:
        size = model.card.cache_tokens
        yield f"The log lacks the KV cache's size, so {size:,} is assumed. See --kv-cache-tokens."


def _about_the_load(recording: Recording, model: Model, ranking: Ranking) -> Iterator[str]:
    best, found = next(iter(ranking.items()))
    spans: dict[str, list[tuple[float, float]]] = defaultdict(list)
    for request in recording.requests:
        for call in (call for call in request.calls if call.stage == "decode"):
            spans[call.worker].append((call.start, request.end))
    seen = max(map(most_at_once, spans.values()), default=0)
    if found.most_running > _MOST_STRETCH * seen:
        pace = found.rate / sum(best) / (recording.rate / sum(recording.layout()))
        yield (
            f"At its capacity, {best} runs up to {found.most_running} requests on a worker, and "
            f"the log never shows more than {seen}. The workers are taken to allow "
            f"{model.card.sequences} (--max-num-seqs). For a better log, keep log_requests on "
            "and run: epd-proxy bench --url URL --trace LOG "
            f"--speed {max(0.9 * pace, _MOST_STRETCH):.2g}"
        )
    if recording.seconds < model.settling_seconds:
        output = fmean(request.prompt.output for request in recording.requests)
        yield (
            f"The log covers {recording.seconds:.3g} s, which is short for answers of "
            f"{output:.0f} tokens. Record {max(2 * model.settling_seconds, 60):,.0f} s or more."
        )
