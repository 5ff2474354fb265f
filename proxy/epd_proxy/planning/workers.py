"""Modelled workers, and the virtual clock that they run on."""

from collections.abc import Callable
from functools import partial
from heapq import heappop, heappush
from itertools import count

from epd_proxy.planning.card import Card
from epd_proxy.planning.recording import Item, Prompt
from epd_proxy.testing.batching import Batch, Sequence
from epd_proxy.testing.store import Lru
from epd_proxy.wire.gauges import Gauges

Wake = Callable[[], object]


class Clock:
    def __init__(self) -> None:
        self.now = 0.0
        self._due: list[tuple[float, int, Wake]] = []
        self._numbers = count()

    def call_at(self, at: float, wake: Wake) -> None:
        heappush(self._due, (at, next(self._numbers), wake))

    def advance(self) -> None:
        self.now, _, wake = heappop(self._due)
        wake()


class Encoder:
    """It works on one call at a time."""

    def __init__(self, card: Card, clock: Clock) -> None:
        self._card, self._clock = card, clock
        self._free_at = 0.0

    def submit(self, items: list[Item], wake: Wake) -> None:
        costs = self._card.costs
        seconds = costs.encoder_call + costs.encoding(items) / self._card.encoder_speed
        self._free_at = max(self._free_at, self._clock.now + costs.call) + seconds
        self._clock.call_at(self._free_at, wake)


class Engine:
    """A prefill or decode worker. It skips over the steps in which only answers go on."""

    def __init__(self, card: Card, clock: Clock) -> None:
        self.most_running = 0
        self._card, self._clock = card, clock
        self._batch = Batch(card.timing(), card.block_tokens)
        self._kept: Lru[int, bool] = Lru(card.kept_items)
        self._wakes: dict[Sequence, Wake] = {}
        self._output_tokens = 0
        # The run of like steps that is under way; `_steps` is zero while the engine is idle.
        self._began = self._step_seconds = 0.0
        self._steps = self._run = 0

    def submit(
        self, prompt: Prompt, output: int, raw: list[Item], wake: Wake, *, has_handoff: bool
    ) -> Sequence:
        """`wake` is called at the first token, and again at the last if that is another."""
        encodes: list[tuple[int, Callable[[], float]]]
        encodes = [(prompt.pieces[item.piece][1], partial(self._encode, item)) for item in raw]
        sequence = Sequence(prompt.tokens, output, prompt.pieces, encodes, has_handoff)
        self._wakes[sequence], costs = wake, self._card.costs
        delay = costs.call + has_handoff * prompt.tokens * costs.handoff_token
        self._clock.call_at(self._clock.now + delay, partial(self._arrive, sequence))
        return sequence

    def gauges(self) -> Gauges:
        batch = self._batch
        output = self._output_tokens + (batch.answering and batch.answering * self._steps_done())
        return Gauges(len(batch.running), len(batch.waiting), 0, output, self._card.cache_tokens)

    def _encode(self, item: Item) -> float:
        if self._kept.get(item.name):
            return 0
        self._kept.put(item.name, True)
        return self._card.costs.encoding([item])

    def _steps_done(self) -> int:
        done = int((self._clock.now - self._began) / (self._step_seconds or 1))
        return min(done, self._steps - 1)

    def _arrive(self, sequence: Sequence) -> None:
        self._batch.waiting.append(sequence)
        if not self._steps:
            self._begin()
        elif (steps := self._steps_done() + 1) < self._steps:
            self._end_after(steps)

    def _begin(self) -> None:
        self._began, self._step_seconds = self._clock.now, self._batch.begin_step()
        self.most_running = max(self.most_running, len(self._batch.running))
        self._end_after(self._batch.like_steps())

    def _end_after(self, steps: int) -> None:
        self._steps, self._run = steps, self._run + 1
        self._clock.call_at(self._began + steps * self._step_seconds, partial(self._end, self._run))

    def _end(self, run: int) -> None:
        if run != self._run:  # An arrival has cut that run short.
            return
        batch = self._batch
        self._output_tokens += self._steps * batch.answering
        started, ended = batch.end_steps(self._steps)
        self._steps = 0
        for sequence in started:
            if sequence.output_tokens > 1:
                self._wakes[sequence]()
        for sequence in ended:
            self._wakes.pop(sequence)()
        if batch.waiting or batch.running:
            self._begin()
