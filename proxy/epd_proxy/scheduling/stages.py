"""Which stage a request uses next: the usual one, unless a later stage's engine would do better."""

from collections.abc import Collection, Sequence

from epd_proxy.config.schema import Stage
from epd_proxy.scheduling.costs import amounts_of
from epd_proxy.scheduling.engines import Engine
from epd_proxy.scheduling.jobs import Options, Plan
from epd_proxy.scheduling.score import Scorer, Task
from epd_proxy.wire.media import Media

_BACKED_UP_PART = 0.1  # A stage is backed up beyond this part of `objective.ttft`.
_WHOLE, _DECODE = Task(), Task(prefills=False)


def plan(scorer: Scorer, options: Options, ttft: float) -> Plan:
    """`ttft` is the objective, or the default that replaces it."""
    if not options.prefills:
        return Plan(scorer.best(options.engines, _DECODE))
    if not (options.encodes or options.decoders or options.raw):
        return _usual(scorer, options.engines, _WHOLE)
    backed_up = ttft * _BACKED_UP_PART
    if options.encodes:
        return _encode(scorer, options, backed_up)
    return _read(scorer, options, options.engines, options.raw, backed_up)


def _encode(scorer: Scorer, options: Options, backed_up: float) -> Plan:
    made, prompt, raw = Plan(None), scorer.job.prompt, options.raw
    if options.is_pushed_to:
        made = _usual(scorer, options.engines, Task((), True, not options.decoders))
    made.encodes = True
    if not (prompt and raw and options.encoders):
        return made
    now, costs = scorer.now, options.encoders[0].pool.costs
    encoder = min(options.encoders, key=lambda each: (each in scorer.reserved, each.backlog(now)))
    backlog = encoder.backlog(now)
    _, _, media, pairs = amounts_of(prompt, 0, raw)
    seconds = costs.call + costs.seconds((0, 0, media, pairs)) + media * costs.front_end
    made.seconds += seconds
    # The request's media is preprocessed while the card encodes other requests' media.
    ahead = max(backlog - media * costs.front_end, encoder.front_end_until - now)
    wait = max(ahead - scorer.most_backlog, costs.call * (encoder in scorer.reserved))
    if wait > made.wait:
        made.wait, made.awaited = wait, options.encoders
    if not options.self_encoders:
        return made
    bypass = _read(scorer, options, options.self_encoders, raw, backed_up, stands_in=True)
    assert bypass.work is not None
    if bypass.wait:
        return made
    why = "backlog" if bypass.work.amounts[2] else "cached"
    if why == "backlog" and not made.wait:
        if backlog <= backed_up:
            return made
        later = _read(scorer, options, options.engines, (), backed_up).work
        assert later is not None
        if bypass.work.score >= later.score + backlog + seconds:
            return made
    bypass.bypassed = {**(bypass.bypassed or {}), "encode": why}
    return bypass


def _read(
    scorer: Scorer,
    options: Options,
    engines: Sequence[Engine],
    raw: Collection[Media],
    backed_up: float,
    stands_in: bool = False,
) -> Plan:
    made = _usual(scorer, engines, Task(raw, True, not options.decoders, stands_in))
    usual, prompt = made.work, scorer.job.prompt
    if not options.decoders or prompt is None or usual is None:
        return made
    if scorer.ttft is not None and not made.wait:  # A prefill is wasted while no decoder has room.
        decoder = scorer.best(options.decoders, _DECODE)
        made.wait, made.awaited = decoder.wait, decoder.awaited
    if not (able := options.raw_prefillers if raw else options.self_prefillers):
        return made
    decoder = scorer.best(able, Task(raw, stands_in=True))
    is_cached = decoder.amounts[0] <= min(prompt.tokens / 2, usual.amounts[0] + 1)
    is_sooner = usual.wait or decoder.score < usual.score + decoder.engine.pool.costs.call
    is_sooner = is_sooner or (is_cached and not decoder.engine.open)
    if decoder.wait or not (is_sooner and (is_cached or usual.wait or usual.backlog > backed_up)):
        return made
    why: dict[Stage, str] = {"prefill": "cached" if is_cached else "backlog"}
    return Plan(decoder, decoder.seconds, bypassed=why)


def _usual(scorer: Scorer, engines: Sequence[Engine], task: Task) -> Plan:
    work = scorer.best(engines, task)
    return Plan(work, work.seconds + work.front_end, work.wait, work.awaited)
