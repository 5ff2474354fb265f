"""Fits a card's costs to a recording.

The log shows all that a worker was doing at any moment. So each stream, and each period in which
a worker had prompts or media waiting, gives an equation: its length is the sum of the steps, the
prefill and the encoding within it. The equations are true at any load, and separate encoding from
prefill even where one worker does both. The rest of a wait for a first token was spent in the
front end, which is the worker's API server.
"""

import math
from bisect import bisect
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from operator import itemgetter
from statistics import fmean, median
from typing import Any, NamedTuple

from epd_proxy.planning.card import PREPROCESSED_ITEMS, Card, Costs
from epd_proxy.planning.recording import Call, Item, Recording, Served
from epd_proxy.planning.regression import Row, Solution, solve
from epd_proxy.testing.batching import PrefixCache
from epd_proxy.testing.store import Lru

# These proportions, scaled to the log, stand in for the costs that the log does not show.
_USUAL = Costs(0.005, 0.03, 3e-4, 5e-8, 1e-4, 0.005, 0.1, 0.1, 0.003, 2e-6, 2e-9, 1e-8, 1e-5, 5e-6)
# The front end's cost decides which request waited for which, so the fit tries two guesses.
_FRONT_END_GUESSES, _REFITS = (3e-6, 3e-5), 3
# With no encoders in the log, an embedding is taken to have 32 KiB a token, read at 4 GB a second.
ASSUMED_LOAD = 8e-6
UNKNOWN_ABOVE = 0.5  # Above this relative error, the time for encoding counts as unknown.
# Encoding usually takes 0.7 of the time to prefill the same tokens, give or take a factor of 4.
_USUAL_ENCODING, _PLAUSIBLE = 0.7, 4
_ENCODING = ("encode_item", "picture_megapixel", "clip_megapixel", "picture_pair")
# Each setting has a threshold and other values to try. A value is kept if it multiplies the error
# by less than the threshold.
# Few equations depend on `kept_items`, so it needs stronger evidence.
_SETTINGS: dict[str, tuple[float, tuple[Any, ...]]] = {
    "batch_tokens": (0.97, (4096, 8192, 16384)),
    "kept_items": (0.9, (1, 4, 64, 256, 4096)),
}
_SAME_STEP = 0.3  # Tokens less than this fraction of a step apart came from one step.
_LARGEST_BLOCK = 256
_LONGEST_STALL = 3  # A wait beyond this many times the fitted time had some other cause.
_OVERLAP = 0.01
# If this many requests arrive at the largest batch and it never grows, it is at its limit.
_ARRIVALS_AT_LIMIT = 10
_SHORTEST = 1e-4  # The log gives times in tenths of a millisecond.


class Fit(NamedTuple):
    card: Card
    error: float  # The median relative error of the equations.
    encoding_uncertainty: float  # The relative standard error of the time for encoding.
    # The relative standard error of what a running answer adds to a step.
    decoding_uncertainty: float


@dataclass(slots=True)
class _Visit:
    """A request's stay on a prefill or decode worker."""

    request: Served
    call: Call
    tokens: int  # The prompt's uncached tokens.
    encoded: list[Item]
    loaded: float  # The tokens of the embeddings that the worker read from the store.
    has_handoff: bool
    start: float  # When the request left the front end.
    first: float  # When its prefill ended.
    end: float

    @property
    def is_seen(self) -> bool:
        """Whether the log shows when its first token came."""
        return self.call.stage == "prefill" or self.request.prompt.is_stream

    def work(self, costs: Costs) -> float:
        whole = self.request.prompt.tokens
        prefill = 0 if self.has_handoff else costs.prefill(whole, whole - self.tokens)
        return prefill + costs.encoding(self.encoded) + costs.load_token * self.loaded


def fit(recording: Recording, card: Card) -> Fit:
    """`card` gives the limits that are known. Its costs are ignored."""
    workers: dict[tuple[str, str], list[tuple[Call, Served]]] = defaultdict(list)
    for request in recording.requests:
        for call in request.calls:
            workers[call.stage, call.worker].append((call, request))
    for calls in workers.values():
        calls.sort(key=lambda each: each[0].start)
    hits = {request.cached for request in recording.requests} - {0}
    if len(hits) > 2:  # One or two counts could share a large divisor by chance.
        card = replace(card, block_tokens=math.gcd(_LARGEST_BLOCK, *hits))

    def refit(card: Card) -> tuple[Card, Solution, list[Row]]:
        rows: list[Row] = []
        for (stage, _), calls in workers.items():
            if stage == "encode":
                rows += _encoder_rows([call for call, _ in calls], card)
            else:
                rows += _Timeline(_visits(calls, card, trusts_log=bool(hits)), card).rows()
        solution = solve(rows, _USUAL)
        return replace(card, costs=Costs(*solution.rates)), solution, rows

    def settled(front_end: float) -> tuple[Card, Solution, list[Row]]:
        """The equations depend on the costs, so each fit prepares the next."""
        found = refit(replace(card, costs=_USUAL._replace(front_end_token=front_end)))
        for _ in range(_REFITS):
            found = refit(found[0])
        return found

    best = min(map(settled, _FRONT_END_GUESSES), key=lambda each: each[1].error)
    for name, (part, values) in _SETTINGS.items():
        fits = [refit(replace(best[0], **{name: value})) for value in values]
        other = min(fits, key=lambda each: each[1].error)
        if other[1].error < part * best[1].error:
            best = other
    return _judged(*refit(best[0]), recording)


def batch_limit(recording: Recording) -> int | None:
    """The largest batch of streams, if more requests kept arriving and it never grew."""
    events: dict[str, list[tuple[float, int]]] = defaultdict(list)
    for request in recording.requests:
        if not request.prompt.is_stream:
            return None  # The log does not show when an unstreamed request began to run.
        for call in (call for call in request.calls if call.stage == "decode"):
            # A client's next request can be logged just before the end of its previous request.
            waiting = min(call.start + _OVERLAP, call.end)
            events[call.worker] += ((waiting, 0), (call.end, 1), (request.end, -1))
    most, arrivals = 0, Counter[int]()
    for own in events.values():
        running = 0
        for _, change in sorted(own):
            running += change
            most = max(most, running)
            arrivals[running] += not change
    return most if most and arrivals[most] >= _ARRIVALS_AT_LIMIT else None


def _judged(card: Card, solution: Solution, rows: list[Row], recording: Recording) -> Fit:
    def total(amounts: Sequence[float]) -> float:
        return sum(a * rate for a, rate in zip(amounts, card.costs, strict=True))

    def uncertainty(amounts: Costs) -> float:
        return solution.standard_error(amounts) / max(total(amounts), 1e-12)

    prompts = [request.prompt for request in recording.requests]
    # The regression discounts outliers, but a worker's occasional stalls do cost capacity.
    pairs = [(total(amounts), seconds) for amounts, seconds in rows]
    with_stalls = sum(min(real, _LONGEST_STALL * usual) for usual, real in pairs)
    scale = with_stalls / sum(usual for usual, _ in pairs)
    costs = Costs(*(rate * scale for rate in card.costs))
    encoding_uncertainty = uncertainty(
        _encoding([item for prompt in prompts for item in prompt.items], 1)
    )
    if not recording.layout().encode:
        costs = costs._replace(load_token=ASSUMED_LOAD)
        if encoding_uncertainty > UNKNOWN_ABOVE:
            costs = _with_usual_encoding(costs, recording.requests)
    return Fit(
        replace(card, costs=costs),
        median(abs(usual / real - 1) for usual, real in pairs),
        encoding_uncertainty,
        uncertainty(Costs(decode_sequence=1, context_token=fmean(each.tokens for each in prompts))),
    )


def _with_usual_encoding(costs: Costs, requests: list[Served]) -> Costs:
    """Where pictures all have one size, the log shows only the sum of encoding and prefill.

    If least squares gave nearly all of the sum to one of them, this divides it in the usual ratio.
    """
    items, media = list[Item](), 0
    for prompt, cached in ((each.prompt, each.cached) for each in requests):
        ends = [0, *(end for _, end in prompt.pieces)]
        items += (new := [item for item in prompt.items if ends[item.piece + 1] > cached])
        media += sum(ends[at + 1] - max(ends[at], cached) for at in {item.piece for item in new})

    def prefill(rates: Costs) -> float:
        return sum(rates.prefill(each.prompt.tokens, each.cached) for each in requests)

    ratio = _USUAL_ENCODING * media / (sum(r.prompt.tokens - r.cached for r in requests) or 1)
    encoding, reading = costs.encoding(items), costs if prefill(costs) else _USUAL
    if not media or 1 / _PLAUSIBLE < encoding / (ratio * prefill(costs) or 1e-9) < _PLAUSIBLE:
        return costs
    wanted = (prefill(costs) + encoding) / (1 + ratio)
    down, up = wanted / prefill(reading), wanted * ratio / _USUAL.encoding(items)
    return costs._replace(
        **{name: getattr(reading, name) * down for name in ("prefill_token", "attention_pair")},
        **{name: getattr(_USUAL, name) * up for name in _ENCODING},
    )


def _encoding(items: Sequence[Item], slowness: float) -> Costs:
    return Costs(
        encode_item=len(items) * slowness,
        picture_megapixel=sum(i.pixels for i in items if i.is_picture) * slowness / 1e6,
        clip_megapixel=sum(i.pixels for i in items if not i.is_picture) * slowness / 1e6,
        picture_pair=sum(item.pairs for item in items) * slowness,
    )


def _row(amounts: Costs, seconds: float, card: Card) -> Row:
    """Weights an equation. A long time sums many small errors, so it gets less weight."""
    seconds = max(seconds, _SHORTEST)
    weight = (seconds + card.costs.step) ** -0.5
    return [amount * weight for amount in amounts], seconds * weight


def _busy_periods(spans: list[tuple[float, float]]) -> Iterator[tuple[slice, float]]:
    """Yields each run of overlapping spans, with its end. `spans` must be sorted by start."""
    begin, until = 0, -math.inf
    for place, (start, end) in enumerate([*spans, (math.inf, 0)]):
        if place and start >= until:
            yield slice(begin, place), until
            begin = place
        until = max(until, end)


def _encoder_rows(calls: list[Call], card: Card) -> Iterator[Row]:
    starts = _past_the_front_end(calls, card)
    spans = [(start, call.end) for start, call in zip(starts, calls, strict=True)]
    for period, end in _busy_periods(spans):
        own = calls[period]
        amounts = _encoding([item for call in own for item in call.items], 1 / card.encoder_speed)
        waited = _waited(starts[period.start], own[0], card)
        amounts = amounts._replace(call=1, encoder_call=len(own), front_end_token=waited)
        yield _row(amounts, end - own[0].start, card)


def _past_the_front_end(calls: Iterable[Call], card: Card) -> list[float]:
    """When each of one worker's calls would have been preprocessed, at this card's cost."""
    known: Lru[int, bool] = Lru(PREPROCESSED_ITEMS)
    starts, free_at = [], -math.inf
    for call in calls:
        new = [item for item in call.items if not known.get(item.name)]
        for item in new:
            known.put(item.name, True)
        if new:
            free_at = max(free_at, call.start) + _front_end(card) * sum(i.tokens for i in new)
        starts.append(free_at if new else call.start)
    return starts


def _waited(start: float, call: Call, card: Card) -> float:
    """The tokens that the front end preprocessed while the call waited, its own included."""
    return (start - call.start) / _front_end(card)


def _front_end(card: Card) -> float:
    return max(card.costs.front_end_token, 1e-8)


def _visits(calls: list[tuple[Call, Served]], card: Card, *, trusts_log: bool) -> list[_Visit]:
    """Where workers do not say what they had cached, their caches are modelled."""
    cache = PrefixCache(card.cache_tokens, card.block_tokens)
    kept: Lru[int, bool] = Lru(card.kept_items)
    visits, costs, free_at = [], card.costs, -math.inf
    starts = _past_the_front_end((call for call, _ in calls), card)
    for start, (call, request) in sorted(zip(starts, calls, strict=True), key=itemgetter(0)):
        prompt, is_split = request.prompt, any(c.stage == "prefill" for c in request.calls)
        cached = cache.hits(prompt.pieces, prompt.tokens)
        cached = request.cached if trusts_log and not is_split else cached
        cache.add(prompt.pieces)
        has_handoff, needed = is_split and call.stage == "decode", []
        for item in () if has_handoff else prompt.items:
            if prompt.pieces[item.piece][1] > cached and not kept.get(item.name):
                kept.put(item.name, True)
                needed.append(item)
        encoded = [item for item in needed if item in call.items]
        loaded = sum(item.tokens for item in needed if item not in call.items)
        end = request.end if call.stage == "decode" and prompt.is_stream else call.end
        work = (prompt.tokens - cached, encoded, loaded, has_handoff)
        visit = _Visit(request, call, *work, start, call.end, end)
        if not visit.is_seen:
            free_at = max(start + costs.call + costs.step, free_at) + visit.work(costs)
            visit.first = free_at = min(free_at, end)
        visits.append(visit)
    return visits


class _Timeline:
    """One worker's history: when it prefilled each prompt, and how full its other steps were."""

    def __init__(self, visits: list[_Visit], card: Card) -> None:
        self._visits, self._card = visits, card
        self._by_first = sorted(visits, key=lambda visit: visit.first)
        self._firsts = [visit.first for visit in self._by_first]
        events = [(v.first, 1, v.request.prompt.tokens, v.work(card.costs)) for v in visits]
        events += [(max(v.end, v.first + 1e-9), -1, -v.request.prompt.tokens, 0) for v in visits]
        events.sort()
        self._times = [event[0] for event in events]
        # A prompt is prefilled just before its first token. The remaining time went to decoding.
        spare, work = [0.0], 0.0
        for after, before in pairwise(reversed(events)):
            work += after[3]
            taken = min(work, 0.99 * (after[0] - before[0]))
            work -= taken
            spare.append(after[0] - before[0] - taken)
        self._loads = [(0, 0)]  # The running answers and their prompts' tokens, before each event.
        # Running totals at each event: steps, steps times answers, and steps times tokens.
        self._sums = [(0.0, 0.0, 0.0)]
        for (_, answers, tokens, _), seconds in zip(events, reversed(spare), strict=True):
            answers, tokens = answers + self._loads[-1][0], tokens + self._loads[-1][1]
            self._loads.append((answers, tokens))
            steps, (a, b, c) = seconds / self._step_seconds(answers, tokens), self._sums[-1]
            self._sums.append((a + steps, b + steps * answers, c + steps * tokens))

    def rows(self) -> Iterator[Row]:
        for visit in self._visits:
            if not visit.is_seen:
                yield self._whole_reply(visit)
            elif visit.call.stage == "decode" and visit.request.prompt.output > 1:
                yield self._stream(visit)
        seen = [visit for visit in self._visits if visit.is_seen]
        for period, end in _busy_periods([(visit.start, visit.first) for visit in seen]):
            own = seen[period]
            had_room = all(self._load(v.start)[0] < self._card.sequences for v in own)
            if had_room and (len(own) == 1 or not own[0].has_handoff):
                yield self._prefill_period(own, end)

    def _step_seconds(self, answers: float, tokens: float) -> float:
        costs = self._card.costs
        seconds = costs.step + answers * costs.decode_sequence + tokens * costs.context_token
        return max(seconds, _SHORTEST)

    def _stream(self, visit: _Visit) -> Row:
        margin = _SAME_STEP * self._card.costs.step
        amounts = self._prompts(self._prefilled_between(visit.first + margin, visit.end + margin))
        steps = self._steps(visit.request.prompt.output - 1, *self._mean_load(visit))
        return _row(amounts._replace(**steps), visit.end - visit.first, self._card)

    def _whole_reply(self, visit: _Visit) -> Row:
        start, load = min(visit.start, visit.first - _SHORTEST), self._mean_load(visit)
        amounts = self._prompts(self._prefilled_between(start, visit.end))
        steps = self._steps(visit.request.prompt.output + (self._load(start)[0] > 0) / 2, *load)
        moved = visit.has_handoff * visit.request.prompt.tokens
        waited = _waited(visit.start, visit.call, self._card)
        amounts = amounts._replace(call=1, handoff_token=moved, front_end_token=waited, **steps)
        return _row(amounts, visit.end - visit.call.start, self._card)

    def _prefill_period(self, own: list[_Visit], end: float) -> Row:
        """The equation for a run of prefills. It first waits for half of any running step."""
        start, card = own[0].start, self._card
        load, amounts = self._load(start), self._prompts(own)
        steps, tokens, last = (load[0] > 0) / 2, 0, -math.inf
        for visit in sorted(own, key=lambda visit: visit.first):
            if visit.first - last > _SAME_STEP * card.costs.step:
                steps, tokens = steps + math.ceil(tokens / card.batch_tokens), 0
            tokens, last = tokens + (1 if visit.has_handoff else visit.tokens or 1), visit.first
        steps += math.ceil(tokens / card.batch_tokens)
        moved = own[0].has_handoff * own[0].request.prompt.tokens
        amounts = amounts._replace(call=1, handoff_token=moved, **self._steps(steps, *load))
        amounts = amounts._replace(front_end_token=_waited(start, own[0].call, card))
        return _row(amounts, end - own[0].call.start, card)

    def _prefilled_between(self, start: float, end: float) -> list[_Visit]:
        return self._by_first[bisect(self._firsts, start) : bisect(self._firsts, end)]

    def _load(self, at: float) -> tuple[float, float]:
        return self._loads[bisect(self._times, at)]

    def _mean_load(self, visit: _Visit) -> tuple[float, float]:
        begin, end = (self._sums[bisect(self._times, at) - 1] for at in (visit.first, visit.end))
        steps, answers, tokens = (b - a for a, b in zip(begin, end, strict=True))
        return (answers / steps, tokens / steps) if steps > 1e-6 else self._load(visit.first)

    @staticmethod
    def _steps(count: float, answers: float, tokens: float) -> dict[str, float]:
        return {"step": count, "decode_sequence": count * answers, "context_token": count * tokens}

    @staticmethod
    def _prompts(visits: list[_Visit]) -> Costs:
        amounts = _encoding([item for visit in visits for item in visit.encoded], 1)
        read = [(v.tokens, v.request.prompt.tokens) for v in visits if not v.has_handoff]
        return amounts._replace(
            prefill_token=sum(new for new, _ in read),
            attention_pair=sum(new * (2 * whole - new) for new, whole in read),
            load_token=sum(visit.loaded for visit in visits),
        )
