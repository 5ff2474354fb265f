"""The cost model: how long a call takes wherever it can wait. Each pool learns its own."""

import math
from collections.abc import Collection, Sequence
from operator import mul
from typing import Annotated

from msgspec import Meta, Struct

from epd_proxy.fit import Fit
from epd_proxy.wire.media import Media
from epd_proxy.wire.prefix import USUAL_TOKENS, Prefix

# What an engine computes for a call: prompt tokens, the pairs of tokens that attention compares,
# media tokens, and the pairs of tokens within each picture.
Amounts = tuple[float, float, float, float]
NOTHING: Amounts = (0, 0, 0, 0)

# First guesses, in seconds per call and per amount. Attention costs as much as all the rest at
# about 32,000 tokens of a prompt, and at about 2,000 tokens of a picture.
_CALL, _READING = 0.05, (1e-4, 3e-9, 5e-5, 2.5e-8)
_DECODING = (0.02, 2e-4, 1e-7)  # Seconds per step, per running request, and per token in the batch.
_RENDER_SECONDS = 0.005  # The time in the front end that a request takes even without media.
_FRONT_END_MEMORY = 16  # The average covers this many readings of the metrics.
_PACE_READINGS = 4  # Summed, since a prompt may be sent in one reading and computed in the next.
_SAMPLE_SECONDS = 0.05  # More samples than twenty a second would only cost time.
_SETTLED_SAMPLES = 16
# An open call weighs as much as 64 tokens that wait for prefill, and at least 1/8 of a call's fixed
# time. Without that floor, noise in an engine's speed would outweigh it on a fast card.
_OPEN_TOKENS, _OPEN_PART = 64, 1 / 8
_ANSWER_MEMORY = 50  # The average covers this many answers.


def amounts_of(prompt: Prefix, cached: int, raw: Collection[Media]) -> Amounts:
    """The work left after `cached` blocks. `raw` are the items that have no embedding yet."""
    tokens, before, media, pairs = prompt.tokens, prompt.ends[cached], 0.0, 0.0
    for block, item, size in prompt.media if raw else ():
        if block >= cached and item in raw:
            media, pairs = media + size, pairs + size * size * (item.modality == "image")
    return tokens - before, tokens * tokens - before * before, media, pairs


_Rate = Annotated[float, Meta(gt=0, le=1e9)]


class Learned(Struct):
    engine: Annotated[list[_Rate], Meta(min_length=8, max_length=8)]
    tokens: Annotated[list[_Rate], Meta(min_length=4, max_length=4)]
    front_end: _Rate
    answer_seconds: _Rate
    knows_pace: bool


class Costs:
    def __init__(self) -> None:
        self.tokens = Fit(USUAL_TOKENS, floor=16)  # Turns a prompt's sizes into tokens.
        # vLLM preprocesses media on one thread, before the engine and its gauges see a request.
        self.front_end = 1e-6  # Seconds per token of raw media.
        self._rendered = (0.0, 0.0)  # Recent front-end seconds, and the media tokens behind them.
        self._paces: list[tuple[float, ...]] = []
        self.answer_seconds = 1.0  # How long an answer usually takes after its first token.
        self._answers = 3  # The first guess weighs as much as this many answers.
        self.knows_pace = False  # Whether workers' metrics have shown how long their steps take.
        self._engine = Fit((_CALL, *_READING, *_DECODING), floor=0.005)
        self._usual: Sequence[float] = (1, 0, 0, 0)  # The mean amounts of recent calls.
        self._sampled_at = -math.inf
        self._take_rates()

    def seconds(self, amounts: Sequence[float]) -> float:
        """The time to encode and prefill, in which the engine gives its streams no token."""
        a, b, c, d = self._reading
        return a * amounts[0] + b * amounts[1] + c * amounts[2] + d * amounts[3]

    def step(self, requests: float, tokens: float) -> float:
        """The time per token, with that many requests and prompt tokens in the batch."""
        return self._decoding[0] + self._decoding[1] * requests + self._decoding[2] * tokens

    def wants_sample(self, now: float) -> bool:
        return now - self._sampled_at > _SAMPLE_SECONDS or self._engine.samples < _SETTLED_SAMPLES

    def learn_call(
        self, own: Amounts, others: float, steps: Sequence[float], took: float, now: float
    ) -> float:
        """Learns from a call that took `took` seconds, including `others` spent behind other calls.

        Returns log(actual time / expected time), or zero while there are few samples.
        """
        self._sampled_at = now
        self._usual = [
            mean + (each - mean) / 8 for mean, each in zip(self._usual, own, strict=True)
        ]
        reading = map(sum, zip(own, self._like_usual(others), strict=True))
        error = self._engine.learn((1, *reading, *steps), took)
        self._take_rates()
        return error if self._engine.samples > _SETTLED_SAMPLES else 0

    def learn_answer(self, took: float) -> None:
        self._answers += self._answers < _ANSWER_MEMORY
        self.answer_seconds *= (took / self.answer_seconds) ** (1 / self._answers)

    def learn_pace(self, took: float, others: float, steps: Sequence[float]) -> None:
        """Learns from streams that spent `took` seconds on `steps` and on `others` of prefill."""
        self._paces.append((took, others, *steps))
        if len(self._paces) == _PACE_READINGS:
            took, others, *steps = map(sum, zip(*self._paces, strict=True))
            self._engine.learn((0, *self._like_usual(others), *steps), took)
            self._take_rates()
            self._paces, self.knows_pace = [], True

    def learn_front_end(self, requests: float, took: float, expected: float) -> None:
        """Learns from the front end's actual and expected times, which both include queueing."""
        kept, (seconds, tokens) = 1 - 1 / _FRONT_END_MEMORY, self._rendered
        seconds = seconds * kept + max(took - requests * _RENDER_SECONDS, 0)
        self._rendered = (seconds, tokens := tokens * kept + expected / self.front_end)
        if expected:
            self.front_end = max(
                self.front_end / 2, min(seconds / tokens, self.front_end * 2), 1e-7
            )

    def learned(self) -> Learned:
        rates = (self._engine.rates, self.tokens.rates)
        return Learned(*rates, self.front_end, self.answer_seconds, self.knows_pace)

    def adopt(self, learned: Learned) -> None:
        self._engine.rates, self.tokens.rates = learned.engine, learned.tokens
        self.front_end, self.answer_seconds = learned.front_end, learned.answer_seconds
        self.knows_pace = learned.knows_pace
        self._take_rates()

    def _like_usual(self, seconds: float) -> list[float]:
        usual = sum(map(mul, self._reading, self._usual))
        return [amount * seconds / usual if usual > 1e-9 else 0 for amount in self._usual]

    def _take_rates(self) -> None:
        rates = self._engine.rates
        self.call, self._reading, self._decoding = rates[0], rates[1:5], rates[5:]
        self.per_call = max(_OPEN_TOKENS * rates[1], self.call * _OPEN_PART)
