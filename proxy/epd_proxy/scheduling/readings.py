"""What an engine's metrics add to what our own calls show. They may be missing, frozen or wrong."""

import math

from epd_proxy.scheduling.engines import ON_TIME_SECONDS, Engine, EnginePool, Totals
from epd_proxy.scheduling.events import Measured

_USUAL_INTERVAL, _HURRIED_INTERVAL, _IDLE_SECONDS = 1, 0.03, 10
_FRESH_SECONDS, _LONGEST_STEP = 5, 2.5
_LAG_MEMORY_SECONDS = 30
# The first sign of an unheard sender is believed within 0.3 s, so that we soon place prompts where
# it would. After that, its share is averaged over 3 s.
_FIRST_SIGN_SECONDS, _OTHERS_SECONDS = 0.3, 3
# Estimates of work can be too low, so prompts get less time while streams are seen to be too slow.
_LESS, _MORE, _LEAST_TRUST = 0.97, 1.01, 0.5
# Estimates can also be too high, as for a prompt that the worker cuts short. So an engine's steps
# are taken to be at most this many times as long as its streams' measured time per token.
_PACE_NOISE = 1.25
_LEAST_STEP_PART = 0.5  # This bounds the harm of a false or noisy reading.
_FAIR_INTAKE = 1.25  # An engine's fair intake is this many times the pool's mean.
_FREE_INTAKE = 0.25  # Any engine may take in this part of its cache, which evicts nothing.
_SPARE_INTAKE = 0.5  # A cache whose intake is this far below the mean is going to waste.


def reading_interval(engine: Engine, has_queue: bool, now: float) -> float:
    """How often the scheduler wants the engine's metrics."""
    if has_queue and engine.is_full() and now - engine.full_at > _USUAL_INTERVAL:
        return _HURRIED_INTERVAL  # Held requests wait to learn whether it has more slots.
    return _USUAL_INTERVAL if engine.open or now - engine.pool.used_at < _IDLE_SECONDS else math.inf


def take_reading(reading: Measured) -> None:
    engine, gauges, now = reading.engine, reading.gauges, reading.at
    before, totals, since = engine.gauges, engine.totals, engine.read_at
    if (
        gauges
        and before
        and (
            gauges.output_tokens < before.output_tokens
            or gauges.prompt_tokens < before.prompt_tokens
        )
    ):
        engine.restart()
        before = None
    engine.gauges, engine.totals, engine.read_at = gauges, Totals(engine.given), now
    engine.foreign, engine.open_at_reading, engine.step_part = 0, engine.open, 1
    if gauges is not None and gauges.cache_tokens is not None:
        engine.cache_tokens = gauges.cache_tokens
        engine.pool.cache_tokens = gauges.cache_tokens or engine.pool.cache_tokens
    if gauges is None or gauges.running is None:
        engine.is_metered = False
        return
    has_moved = before is not None and (
        gauges.output_tokens > before.output_tokens or gauges.prompt_tokens > before.prompt_tokens
    )
    if gauges.waiting and not has_moved and before is not None:
        # Counters also stand still in a long step, but then requests run and none is answered.
        engine.is_metered &= engine.answered_at < since and gauges.running > 0
        engine.is_metered &= now - engine.moved_at < _LONGEST_STEP
    else:
        engine.is_metered, engine.moved_at = True, now
    if not engine.is_metered:
        return
    if gauges.deferred:
        engine.waited_at = now
    waiting = gauges.waiting
    if not gauges.running:
        waiting = 0  # With nothing running, no request can lack a slot.
    elif engine.on_time_at > since:  # Our latest call was on time, so nobody else's can be waiting.
        waiting = min(waiting, len(engine.unread))
    engine.foreign = max(gauges.running + waiting - max(reading.open, engine.open), 0)
    if engine.pool.stage != "encode":
        _find_slots(engine, gauges.running, waiting, reading.asked_at, since * has_moved, now)
    if before is None or now - since > _FRESH_SECONDS or not reading.is_only_traffic:
        return
    costs, running = engine.pool.costs, ((before.running or 0) + gauges.running) / 2
    output = gauges.output_tokens - before.output_tokens
    if output and before.running and gauges.running and engine.open:
        work = (engine.given - totals.given) * (1 + engine.pool.others)
        steps = (output, output * running, output * running * engine.tokens / engine.open)
        costs.learn_pace(running * (now - since), running * work, steps)
        pace = running * (now - since) / output
        part = pace * _PACE_NOISE / costs.step(running, steps[2] / output)
        engine.step_part = min(max(part, _LEAST_STEP_PART), 1)
        if tpot := engine.pool.tpot:
            trust = engine.pool.trust * (_LESS if pace > tpot else _MORE)
            engine.pool.trust = min(max(trust, _LEAST_TRUST), 1)
    if engine.pool.others < 0.1 and not engine.foreign:
        # Streams report no token counts, and no reply says how long the front end took.
        if any(totals.sizes) and (tokens := gauges.prompt_tokens - before.prompt_tokens) > 0:
            costs.tokens.learn(totals.sizes, tokens)
        if (count := gauges.rendered - before.rendered) > 0:
            took = gauges.render_seconds - before.render_seconds
            costs.learn_front_end(count, took, totals.front_end)


def _find_slots(
    engine: Engine, running: float, waiting: float, asked_at: float, since: float, now: float
) -> None:
    """Learns the engine's limit, and which calls have begun, which whole replies do not show."""
    sent = [work for work in engine.unread if work.sent_at < asked_at]
    # Some waiting requests may be other senders', so assume that as few as possible are ours.
    begun = len(sent) - int(min(waiting, max(engine.open - running, 0), len(sent)))
    # A call also waits for the current step to end, so only a clear delay shows a lack of slots.
    if begun < len(sent) and sent[begun].due + ON_TIME_SECONDS < asked_at:
        engine.was_full(max(int(running), 1), now)
    # Overdue prompts count as computed, so that a wrong estimate cannot close a working engine.
    done = [w for w in sent[:begun] if w.due < now or (w.sent_at < since and not w.is_watched)]
    if done:
        engine.pass_prompts(done[-1], now)
    if begun == len(sent):
        engine.has_run(
            engine.open - len(engine.unread) + len([w for w in sent if w in engine.unread]), now
        )


def let_time_pass(pool: EnginePool, now: float, seconds: float) -> None:
    """Old evidence fades, so that an engine that was passed over is tried again."""
    engines, kept = pool.engines, math.exp(-seconds / _LAG_MEMORY_SECONDS)
    stale_at = now - max(_FRESH_SECONDS, len(engines) / 10)
    ours = foreign = intake = 0.0
    for engine in engines:
        if engine.unread:
            engine.give_up_on_lost(now)
        if engine.lag:
            engine.set_lag(engine.lag * kept)
        if engine.read_at == -math.inf:
            engine.cache_tokens = pool.cache_tokens
        if engine.read_at < stale_at:
            engine.foreign = engine.open_at_reading = 0
        ours, foreign = ours + engine.open_at_reading, foreign + engine.foreign
        intake += engine.intake / len(engines)
    for engine in engines if intake > 1 else ():  # Intake beyond one cache's size has been evicted.
        engine.intake /= intake
    pool.fair_intake = max(min(intake, 1) * _FAIR_INTAKE, _FREE_INTAKE)
    least = min(intake, 1) - _SPARE_INTAKE
    pool.spare = next((e for e in engines if e.cache_tokens and e.intake < least), None)
    # Capped at 1, or it would feed on itself: the less we send, the more others seem to.
    seen = min(foreign / (ours + 1), 1)
    memory = _FIRST_SIGN_SECONDS if pool.others < min(seen, 0.5) else _OTHERS_SECONDS
    pool.others += (seen - pool.others) * min(seconds / memory, 1)
