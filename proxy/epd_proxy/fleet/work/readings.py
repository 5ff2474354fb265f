"""What one reading of an engine's metrics tells us, beside what we have sent it."""

import math
from collections.abc import Sequence

from epd_proxy.fleet.work.prefixes import PrefixIndex
from epd_proxy.fleet.work.rank import Polled, PoolRates, RankState
from epd_proxy.wire.gauges import Gauges

_FRESH_SECONDS = 5
_PACE_MEMORY_SECONDS = 6
_LAG_MEMORY_SECONDS = 30
_PACE_MARGIN = 0.8  # Streams differ, so their mean must stay below what each should keep.
_LEAST_DUTY, _MOST_DUTY = 0.05, 0.95
# The first sign of another sender is believed at once, so that prompts start out where it would
# put them. After that, its share is an average.
_FIRST_SIGN_SECONDS, _OTHERS_SECONDS = 0.3, 3


def take_reading(
    rank: RankState, rates: PoolRates, gauges: Gauges, ours: int, now: float, reads_prompts: bool
) -> None:
    """`ours` is the most requests that we can have had open there while it was being read."""
    before, rank.gauges, polled = rank.gauges, gauges, rank.polled
    if gauges.cache_tokens is not None:
        rank.cache_tokens = gauges.cache_tokens
    rank.foreign = max(gauges.running + gauges.waiting - ours, 0)
    rank.open_at_poll = rank.open
    if before is not None and _has_restarted(before, gauges):
        rank.index, polled = PrefixIndex(), Polled()
    elif before is not None and now - polled.at < _FRESH_SECONDS:
        step = _learn_pace(rank, rates, before, gauges, now - polled.at)
        _learn_room(rank, gauges, now, is_too_slow=step > (rates.tpot or math.inf))
        if reads_prompts:
            _learn_rates(rank, rates, before, gauges)
    rank.polled, polled.at, polled.seconds, polled.prompts = polled, now, 0, 0
    polled.sizes = [0, 0, 0, 0]


def let_time_pass(ranks: Sequence[RankState], rates: PoolRates, now: float, seconds: float) -> None:
    """Old evidence fades, so that an engine that was passed over is tried again."""
    for rank in ranks:
        rank.set_lag(rank.lag * math.exp(-seconds / _LAG_MEMORY_SECONDS))
        if now - rank.polled.at > max(_FRESH_SECONDS, len(ranks) / 10):
            rank.foreign, rank.most_open, rank.open_at_poll = 0, math.inf, 0
    ours, foreign = sum(rank.open_at_poll for rank in ranks), sum(rank.foreign for rank in ranks)
    # Yielding more than half would feed on itself: the less we send, the more others seem to.
    seen = min(foreign / (ours + 1), 1)
    memory = _FIRST_SIGN_SECONDS if rates.others < min(seen, 0.5) else _OTHERS_SECONDS
    rates.others += (seen - rates.others) * min(seconds / memory, 1)


def is_out_of_reach(rank: RankState) -> bool:
    """Whether its streams leave no time for prompts within the objective."""
    return rank.duty <= _LEAST_DUTY


def _has_restarted(before: Gauges, now: Gauges) -> bool:
    return now.prompt_tokens < before.prompt_tokens or now.output_tokens < before.output_tokens


def _learn_pace(
    rank: RankState, rates: PoolRates, before: Gauges, gauges: Gauges, seconds: float
) -> float:
    """Returns the time per token that its streams would have if we sent it no more prompts.

    If our estimate of the prompts' time is off, this is off the other way. So holding prompts to
    the resulting duty still brings the streams to the pace that is wanted.
    """
    polled, kept = rank.polled, math.exp(-seconds / _PACE_MEMORY_SECONDS)
    streams = (before.running + gauges.running) / 2
    polled.decode_seconds = polled.decode_seconds * kept + streams * (
        seconds - polled.seconds * (1 + rates.others)
    )
    polled.output = polled.output * kept + gauges.output_tokens - before.output_tokens
    if rates.tpot is None or polled.output < 50:
        return 0
    step = polled.decode_seconds / polled.output
    rank.duty = max(_LEAST_DUTY, min(1 - step / (rates.tpot * _PACE_MARGIN), _MOST_DUTY))
    rank.duty /= 1 + rates.others
    return step


def _learn_room(rank: RankState, gauges: Gauges, now: float, *, is_too_slow: bool) -> None:
    """Requests that wait there with no prompt before them lack a slot, or memory."""
    polled = rank.polled
    blocked = gauges.waiting - sum(work.due > now for work in rank.pending)
    lasting, polled.blocked = min(blocked, polled.blocked), blocked
    if lasting >= 2 or is_too_slow:
        ours = rank.open / (rank.open + rank.foreign or 1)
        rank.most_open = max(gauges.running * ours * (0.9 if is_too_slow else 1), 0) + 1
    elif rank.most_open > 2 * rank.open + 8:
        rank.most_open = math.inf
    else:
        rank.most_open = rank.most_open * 1.1 + 1


def _learn_rates(rank: RankState, rates: PoolRates, before: Gauges, gauges: Gauges) -> None:
    """Streams report no token counts, and whole replies hide their first token's time."""
    polled, tokens = rank.polled, gauges.prompt_tokens - before.prompt_tokens
    if polled.prompts and tokens and rates.others < 0.1 and not rank.foreign:
        rates.tokens.learn(polled.sizes, tokens)
