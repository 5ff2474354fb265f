"""The time that an engine takes when it batches, as vLLM does. It has no clock and no I/O.

Each step gives every answer its next token, and spends the rest of a token budget on prompts. So a
long prompt, or a picture that this engine must encode, slows every answer in the batch.
"""

from collections import OrderedDict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import takewhile

from .options import Timing

BLOCK_TOKENS = 16


@dataclass(eq=False)
class Sequence:
    prompt_tokens: int
    output_tokens: int
    blocks: list[int]  # A hash of the prompt up to the end of each whole block.
    # Where each item ends in the prompt, and a function that gives its encoding time when asked.
    encodes: list[tuple[int, Callable[[], float]]] = field(default_factory=list)
    has_handoff: bool = False
    cached: int = 0
    unread: int = 0  # The prompt's tokens that are still to be computed.
    generated: int = 0

    @property
    def size(self) -> int:
        return self.prompt_tokens + self.output_tokens


class PrefixCache:
    def __init__(self, tokens: int) -> None:
        self._most = tokens // BLOCK_TOKENS
        self._blocks: OrderedDict[int, None] = OrderedDict()

    def hits(self, blocks: list[int]) -> int:
        return BLOCK_TOKENS * len(list(takewhile(self._blocks.__contains__, blocks)))

    def add(self, blocks: list[int]) -> None:
        # The first blocks go in last, so that a prompt is evicted from its end.
        for block in reversed(blocks):
            self._blocks[block] = None
            self._blocks.move_to_end(block)
        for _ in range(len(self._blocks) - self._most):
            self._blocks.popitem(last=False)


class Batch:
    def __init__(self, timing: Timing) -> None:
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self._timing = timing
        self._cache = PrefixCache(timing.prefix_cache_tokens)

    def step(self) -> tuple[float, list[Sequence]]:
        """Returns how long the step takes, and the sequences that it gives a token."""
        timing = self._timing
        self.running = [each for each in self.running if each.generated < each.output_tokens]
        budget = timing.batch_tokens - sum(not each.unread for each in self.running)
        seconds = timing.decode_token + timing.decode_sequence * len(self.running)
        reading = [each for each in self.running if each.unread]
        while budget > 0 and (sequence := reading.pop(0) if reading else self._start_next()):
            chunk = min(sequence.unread, budget)
            budget, sequence.unread = budget - chunk, sequence.unread - chunk
            seconds += timing.prefill_token * chunk
            while sequence.encodes:  # All are encoded with the first chunk that is computed.
                end, encode = sequence.encodes.pop()
                seconds += encode() if end > sequence.cached else 0
            if not sequence.unread:
                self._cache.add(sequence.blocks)
        advanced = [each for each in self.running if not each.unread]
        for sequence in advanced:
            sequence.generated += 1
        return seconds, advanced

    def remove(self, sequence: Sequence) -> None:
        for holder in (self.waiting, self.running):
            if sequence in holder:
                holder.remove(sequence)

    def _start_next(self) -> Sequence | None:
        """Requests start in order, each once there is a slot and memory for its whole length."""
        timing, running = self._timing, self.running
        if not self.waiting or 0 < timing.consumer_slots <= len(running):
            return None
        needed = sum(each.size for each in (*running, self.waiting[0]))
        if running and 0 < timing.prefix_cache_tokens < needed:
            return None
        running.append(sequence := self.waiting.popleft())
        sequence.cached = self._cache.hits(sequence.blocks)
        sequence.unread = 1 if sequence.has_handoff else sequence.prompt_tokens - sequence.cached
        return sequence
