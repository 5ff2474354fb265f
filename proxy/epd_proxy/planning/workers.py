"""Modelled workers, and the virtual clock that they run on."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from heapq import heappop, heappush
from itertools import count

from epd_proxy.planning.card import PREPROCESSED_ITEMS, Card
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


class _FrontEnd:
    """A worker's API server. It preprocesses raw media on one thread, ahead of its engine."""

    def __init__(self, card: Card, clock: Clock) -> None:
        self.card, self._clock = card, clock
        self.most_running = 0
        self.front_end_until = 0.0
        self._counts = Gauges(cache_tokens=card.cache_tokens)
        self._preprocessed: Lru[int, bool] = Lru(PREPROCESSED_ITEMS)

    def _preprocess(self, raw: list[Item], then: Wake, delay: float) -> None:
        now, seconds = self._clock.now, 0.0
        for item in raw if self.card.costs.front_end_token else ():
            if not self._preprocessed.get(item.name):
                self._preprocessed.put(item.name, True)
                seconds += self.card.costs.front_end_token * item.tokens
        if seconds:
            self.front_end_until = max(self.front_end_until, now) + seconds
            seconds = self.front_end_until - now

        def done() -> None:
            self._counts.rendered += 1
            self._counts.render_seconds += seconds
            then()

        self._clock.call_at(now + seconds + delay, done)


class Encoder(_FrontEnd):
    """An encode worker, which serves one call at a time."""

    _free_at = 0.0
    _calls = 0

    def submit(self, items: list[Item], wake: Wake) -> None:
        def end() -> None:
            self._calls -= 1
            self._counts.output_tokens += 1
            wake()

        def begin() -> None:
            seconds = self.card.costs.encoding(items) / self.card.encoder_speed
            self._free_at = (
                max(self._free_at, self._clock.now) + self.card.costs.encoder_call + seconds
            )
            self._calls += 1
            self._clock.call_at(self._free_at, end)

        self._preprocess(items, begin, self.card.costs.call)

    def gauges(self) -> Gauges:
        return replace(self._counts, running=min(self._calls, 1), waiting=max(self._calls - 1, 0))


class ModelledEngine(_FrontEnd):
    """A prefill or decode worker. For speed, it takes a run of identical decode steps at once."""

    def __init__(self, card: Card, clock: Clock) -> None:
        super().__init__(card, clock)
        self.batch = Batch(card.timing(), card.block_tokens)
        self.wakes: dict[Sequence, Wake] = {}
        self._kept: Lru[int, bool] = Lru(card.kept_items)
        # These describe the current run of identical steps. `_steps` is 0 while the engine is idle.
        self._began = self._step_seconds = 0.0
        self._steps = self._run = 0

    def submit(
        self, prompt: Prompt, output: int, raw: list[Item], wake: Wake, *, has_handoff: bool
    ) -> Sequence:
        """`wake` is called at the first token, and again at the last token of a longer answer."""
        encodes: list[tuple[int, Callable[[], float]]] = [
            (prompt.pieces[item.piece][1], partial(self._encode, item, item in raw))
            for item in (() if has_handoff else prompt.items if self.card.costs.load_token else raw)
        ]
        sequence = Sequence(prompt.tokens, output, prompt.pieces, encodes, has_handoff)
        self.wakes[sequence], costs = wake, self.card.costs
        delay = costs.call + has_handoff * prompt.tokens * costs.handoff_token
        self._preprocess(raw, partial(self._arrive, sequence), delay)
        return sequence

    def gauges(self) -> Gauges:
        batch, counts = self.batch, self._counts
        output = counts.output_tokens + (batch.decoding and batch.decoding * self._steps_done())
        return replace(
            counts, running=len(batch.running), waiting=len(batch.waiting), output_tokens=output
        )

    def generated(self, sequence: Sequence) -> int:
        made = self.batch.generated(sequence)
        return made and made + max(self._steps_done(), 0)

    def _encode(self, item: Item, is_raw: bool) -> float:
        if self._kept.get(item.name):
            return 0
        self._kept.put(item.name, True)
        costs = self.card.costs
        return costs.encoding([item]) if is_raw else costs.load_token * item.tokens

    def _steps_done(self) -> int:
        done = int((self._clock.now - self._began) / (self._step_seconds or 1))
        return min(done, self._steps - 1)

    def _arrive(self, sequence: Sequence) -> None:
        self.batch.waiting.append(sequence)
        if not self._steps:
            self._begin()
        elif (steps := self._steps_done() + 1) < self._steps:
            self._end_after(steps)

    def _begin(self) -> None:
        batch = self.batch
        has_prompt = batch.waiting or batch.decoding < len(batch.running)
        experts = self.card.experts_seconds(
            self.card.batch_tokens if has_prompt else batch.decoding
        )
        self._began, self._step_seconds = self._clock.now, batch.begin_step() + experts
        self.most_running = max(self.most_running, len(self.batch.running))
        self._end_after(self.batch.identical_steps())

    def _end_after(self, steps: int) -> None:
        self._steps, self._run = steps, self._run + 1
        self._clock.call_at(self._began + steps * self._step_seconds, partial(self._end, self._run))

    def _end(self, run: int) -> None:
        if run != self._run:  # An arrival has cut this run short, and scheduled an earlier end.
            return
        batch = self.batch
        self._counts.output_tokens += self._steps * batch.decoding
        started, ended = batch.end_steps(self._steps)
        self._steps = 0
        for sequence in started:
            self._counts.prompt_tokens += sequence.prompt_tokens
            if sequence.output_tokens > 1:
                self.wakes[sequence]()
        for sequence in ended:
            self.wakes.pop(sequence)()
        if batch.waiting or batch.running:
            self._begin()
