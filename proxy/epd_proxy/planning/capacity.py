"""The highest rate that one layout serves in time, found by trials."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from statistics import fmean, median

from epd_proxy.config.schema import Stage
from epd_proxy.loadgen.capacity import IN_TIME_SHARE, next_rate
from epd_proxy.planning.card import Card
from epd_proxy.planning.layouts import Layout
from epd_proxy.planning.recording import Recording, Served
from epd_proxy.planning.traffic import Replayed, TrialTraffic
from epd_proxy.planning.trial import Settings, Trial

WARM_UP_FRACTION = 0.25
_FEWEST_REQUESTS, _ENOUGH_REQUESTS, _MOST_REQUESTS = 200, 3000, 20_000
_TRIAL_TTFTS = 40  # A trial lasts this many times the TTFT objective, so that queues settle.
_MOST_GROWTH = 0.05  # A queue that grows by this many seconds a second would never stop.
_USUAL_TTFTS, _ANY_TPOT = (0.5, 1, 2, 5), 5
_FIRST_STEP, _MIN_FRACTION = 1.1, 0.01


@dataclass
class Outcome:
    """The result of one trial, without the requests of its warm-up."""

    requests: list[Served]
    in_time: float
    holds: bool
    most_running: int
    decisions: int


@dataclass
class Capacity:
    rate: float
    most_running: int = 0  # The largest batch on any worker at this rate.
    # The scheduler's decisions during the search, or 0 if the rate is an estimate.
    decisions: int = 0
    has_slow_answers: bool = False  # Whether a higher rate misses TPOT more often than TTFT.


class Simulator:
    """Runs a recording's traffic on modelled workers, for any layout and rate."""

    def __init__(self, recording: Recording, card: Card, settings: Settings) -> None:
        self.card, self.settings = card, settings
        self._traffic = TrialTraffic(recording)
        self.has_finite_catalogue = self._traffic.has_finite_catalogue
        self._stored, self._recorded_seconds = recording.stored, recording.seconds
        prompts, costs = self._traffic.prompts, card.costs
        self._output = fmean(prompt.output for prompt in prompts)
        self._tokens = fmean(prompt.tokens for prompt in prompts)
        items = {item.name: item for prompt in prompts for item in prompt.items}
        new_items = [item for name, item in items.items() if name not in self._stored]
        # These are a request's mean costs, as if all workers shared one unlimited cache.
        self.encode_seconds = costs.encoding(new_items) / len(prompts)
        per_token = fmean(costs.prefill(prompt.tokens) for prompt in prompts) / self._tokens
        self.prefill_seconds = per_token * self._traffic.new_tokens / len(prompts)
        media_tokens = sum(item.tokens for item in new_items) / len(prompts)
        self._front_end_seconds = costs.front_end_token * media_tokens
        self._load_seconds = costs.load_token * media_tokens
        self._sequence_seconds = costs.decode_sequence + costs.context_token * self._tokens
        self.decode_seconds = self._output * self._sequence_seconds
        answer = self._output * min(settings.tpot, 3 * costs.step)
        self.settling_seconds = max(answer, self._traffic.mean_age) / WARM_UP_FRACTION

    def bounds(self, layout: Layout) -> dict[Stage, float]:
        """The rate at which each pool would never be idle. These rates only guide the trials."""
        bounds = self._cards_bounds(layout)
        first = next(iter(bounds))
        return bounds | {first: min(bounds[first], self._front_end_bound(layout))}

    def is_limited_by_front_end(self, layout: Layout) -> bool:
        """Whether preprocessing would fill its threads before any pool's cards were full."""
        if self.settings.bypass:  # With a bypass, any worker can preprocess and encode.
            layout = Layout(0, 0, sum(layout))
        return self._front_end_bound(layout) < min(self._cards_bounds(layout).values())

    def _front_end_bound(self, layout: Layout) -> float:
        """Only the first stage gets raw media, so only its API servers preprocess."""
        return next(filter(None, layout)) / (self._front_end_seconds or 1e-9)

    def _cards_bounds(self, layout: Layout) -> dict[Stage, float]:
        card, bounds = self.card, dict[Stage, float]()
        work = self.prefill_seconds + (self._load_seconds if layout.encode else self.encode_seconds)
        if layout.encode:
            bounds["encode"] = layout.encode * card.encoder_speed / (self.encode_seconds or 1e-9)
        if layout.prefill:
            bounds["prefill"], work = layout.prefill / (work + card.costs.step / 2 or 1e-9), 0
        work += self.decode_seconds
        fitting = (card.cache_tokens or math.inf) / (self._tokens + self._output)
        most = max(min(card.sequences, fitting), 1)
        by_pace = max(1 - card.costs.step / self.settings.tpot, 0.01) / (work or 1e-9)
        by_room = 1 / (work + card.costs.step * self._output / most or 1e-9)
        bounds["decode"] = layout.decode * min(by_pace, by_room)
        return bounds

    def busiest(self, layout: Layout, found: Capacity) -> Stage:
        """Trials overrule the bounds, which ignore that faster traffic may hit caches more."""
        bounds = self.bounds(layout)
        return "decode" if found.has_slow_answers else min(bounds, key=bounds.__getitem__)

    def rough_rate(self, layout: Layout) -> float:
        rate = min(self.bounds(layout).values())
        if not self.settings.bypass:
            return rate
        # A bypass moves work to later stages, so each pool is merged with the pools after it.
        encode, prefill, decode = layout
        merged = ((1, 1, decode), (1, 0, prefill + decode), (0, 0, encode + prefill + decode))
        return max(rate, min(self.bounds(Layout(*each))["decode"] for each in merged))

    def replays(self, recording: Recording) -> Iterator[list[Served]]:
        """The requests at their recorded times, on the recorded layout and with its bypass.

        A log does not say for which objective requests were held, so several are tried.
        """
        pairs = list(zip(recording.requests, self._traffic.prompts, strict=True))
        asked = replace(self.settings, bypass=recording.has_bypassed, hold=recording.has_held)
        others = [replace(asked, ttft=ttft, tpot=_ANY_TPOT) for ttft in _USUAL_TTFTS if asked.hold]
        for settings in (asked, *others):
            trial = Trial(recording.layout(), self.card, settings, self._stored)
            yield list(trial.run([(each.at, [(0, Replayed(prompt))]) for each, prompt in pairs]))

    def trial(
        self, layout: Layout, rate: float, skipped: float = 0, *, may_stop: bool = False
    ) -> Outcome:
        """`skipped` is the fraction of the recording to skip. `may_stop` ends a failure early."""
        settings = self.settings
        # A trial longer than the log would have to guess at its cache hits.
        seconds = min(self._recorded_seconds, _TRIAL_TTFTS * settings.ttft, _ENOUGH_REQUESTS / rate)
        settling = min(self.settling_seconds, _MOST_REQUESTS / rate)
        seconds = max(seconds, settling, _FEWEST_REQUESTS / rate)
        arrivals = self._traffic.arrivals(round(rate * seconds), rate, skipped)
        trial = Trial(layout, self.card, settings, self._stored)
        counted, late, warm_at = [], 0, seconds * WARM_UP_FRACTION
        # Sessions may send a few more requests than the rate says, so there is a margin.
        hopeless = 1.1 * (1 - IN_TIME_SHARE) * rate * (seconds - warm_at) if may_stop else math.inf
        for served in trial.run(arrivals, seconds):
            if served.at >= warm_at:
                counted.append(served)
                late += served.ttft > settings.ttft or served.tpot > settings.tpot
                if late + trial.held_too_long(warm_at) > hopeless:
                    return Outcome(counted, 0, False, 0, trial.proxy.decisions)
        in_time = 1 - late / len(counted) if counted else 0
        holds = in_time >= IN_TIME_SHARE and not trial.has_refused and not _falls_behind(counted)
        most_running = max(engine.most_running for engine in trial.models.values())
        return Outcome(counted, in_time, holds, most_running, trial.proxy.decisions)

    def capacity(self, layout: Layout, guess: float, skipped: float = 0) -> Capacity:
        found, trials = Capacity(0), dict[float, bool]()
        while rate := next_rate(guess, trials, _FIRST_STEP, _MIN_FRACTION):
            outcome = self.trial(layout, rate, skipped, may_stop=True)
            trials[rate] = outcome.holds
            found.decisions += outcome.decisions
            if outcome.holds:
                found.rate, found.most_running = rate, outcome.most_running
            else:
                objective = self.settings
                slow = sum(each.tpot > objective.tpot for each in outcome.requests)
                late = sum(each.ttft > objective.ttft for each in outcome.requests)
                found.has_slow_answers = slow > late
        return found


def _falls_behind(requests: list[Served]) -> bool:
    """A short trial could end before a growing queue has made its requests late."""
    ordered = sorted(requests, key=lambda request: request.at)
    third = len(ordered) // 3 or 1
    early, late = ordered[:third], ordered[-third:]
    growth = median(r.ttft for r in late) - median(r.ttft for r in early)
    return growth > _MOST_GROWTH * (late[0].at - early[0].at)
