"""The time that an engine takes when it batches, as vLLM does. It has no clock and no I/O.

Each step gives every answer its next token, and spends the rest of a token budget on prompts. So a
long prompt, or a picture that this engine must encode, slows every answer in the batch.

The simulated workers run this model in real time, and `epd-proxy plan` runs it in virtual time.
"""

from collections import OrderedDict, deque
from collections.abc import Callable
from dataclasses import dataclass, field

from .options import Timing

BLOCK_TOKENS = 16

# For each piece of a prompt: a hash of the prompt up to its end, and the tokens up to there.
Pieces = list[tuple[int, int]]


@dataclass(eq=False, slots=True)
class Sequence:
    prompt_tokens: int
    output_tokens: int
    pieces: Pieces
    # For each item: where it ends in the prompt, and a function that returns its encoding time.
    encodes: list[tuple[int, Callable[[], float]]] = field(default_factory=list)
    has_handoff: bool = False
    cached: int = 0
    uncomputed: int = 0  # The prompt's tokens that are still to be computed.
    first_step: int | None = None  # The number of the step that gives its first token.

    @property
    def size(self) -> int:
        return self.prompt_tokens + self.output_tokens


class PrefixCache:
    def __init__(self, tokens: int, block_tokens: int = BLOCK_TOKENS) -> None:
        self._room = tokens
        self._block_tokens = block_tokens
        self._sizes: OrderedDict[int, int] = OrderedDict()

    def hits(self, pieces: Pieces, prompt_tokens: int) -> int:
        """Only whole blocks count, and the prompt's last token is always computed."""
        cached = 0
        for key, end in pieces:
            if key not in self._sizes:
                break
            cached = min(end, prompt_tokens - 1)
        return cached - cached % self._block_tokens

    def add(self, pieces: Pieces) -> None:
        sizes = self._sizes
        # The first pieces go in last, so that a prompt is evicted from its end.
        for place in range(len(pieces) - 1, -1, -1):
            key, end = pieces[place]
            if key in sizes:
                sizes.move_to_end(key)
            else:
                sizes[key] = size = end - (pieces[place - 1][1] if place else 0)
                self._room -= size
        while self._room < 0:
            self._room += sizes.popitem(last=False)[1]


class Batch:
    """Keeps running totals, so that the CPU time of a step does not grow with the batch."""

    def __init__(self, timing: Timing, block_tokens: int = BLOCK_TOKENS) -> None:
        self.waiting: deque[Sequence] = deque()
        self.running: set[Sequence] = set()
        self.decoding = 0  # The number of running sequences whose prefill is done.
        self.used_tokens = 0
        self._timing = timing
        self.cache = PrefixCache(timing.prefix_cache_tokens, block_tokens)
        self._prefilling: Sequence | None = None  # The prompt that the last step left unfinished.
        self._started: list[Sequence] = []  # The sequences that get their first token in this step.
        self._ending: dict[int, list[Sequence]] = {}  # By the step that gives their last token.
        self._step = 0
        self._context_tokens = 0

    def begin_step(self) -> float:
        """Returns how long the step takes."""
        timing = self._timing
        budget = timing.batch_tokens - self.decoding
        seconds = timing.decode_token + timing.decode_sequence * len(self.running)
        seconds += timing.context_token * self._context_tokens
        while budget > 0 and (sequence := self._prefilling or self._start_next()):
            chunk = min(sequence.uncomputed, budget)
            computed = sequence.prompt_tokens - sequence.uncomputed
            seconds += timing.attention_pair * chunk * (2 * computed + chunk)
            budget, sequence.uncomputed = budget - chunk, sequence.uncomputed - chunk
            seconds += timing.prefill_token * chunk
            for end, encode in sequence.encodes:  # All are encoded with the first chunk.
                seconds += encode() if end > sequence.cached else 0
            sequence.encodes = []
            self._prefilling = sequence if sequence.uncomputed else None
            if not sequence.uncomputed:
                self._start_answer(sequence)
        return seconds

    def identical_steps(self) -> int:
        """How many steps, from this one on, will be the same if no request arrives."""
        if self._prefilling or self._started or not self._ending:
            return 1
        return min(self._ending) - self._step + 1

    def end_steps(self, count: int = 1) -> tuple[list[Sequence], list[Sequence]]:
        """Returns the sequences that got their first token, and those that got their last."""
        self._step += count
        started, self._started = self._started, []
        ended = self._ending.pop(self._step - 1, [])
        for sequence in ended:
            self._free(sequence)
        return started, ended

    def generated(self, sequence: Sequence) -> int:
        if sequence.first_step is None:
            return 0
        return min(self._step - sequence.first_step, sequence.output_tokens)

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self._free(sequence)
            if sequence.first_step is None:
                self._prefilling = None
            else:
                self._ending[sequence.first_step + sequence.output_tokens - 1].remove(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def _start_next(self) -> Sequence | None:
        """Requests start in order, each once there is a slot and memory for its whole length."""
        timing, running = self._timing, self.running
        if not self.waiting or 0 < timing.consumer_slots <= len(running):
            return None
        needed = self.used_tokens + self.waiting[0].size
        if running and 0 < timing.prefix_cache_tokens < needed:
            return None
        running.add(sequence := self.waiting.popleft())
        self.used_tokens = needed
        sequence.cached = self.cache.hits(sequence.pieces, sequence.prompt_tokens)
        sequence.uncomputed = (
            1 if sequence.has_handoff else sequence.prompt_tokens - sequence.cached
        )
        return sequence

    def _start_answer(self, sequence: Sequence) -> None:
        self.cache.add(sequence.pieces)
        self._started.append(sequence)
        self._ending.setdefault(self._step + sequence.output_tokens - 1, []).append(sequence)
        sequence.first_step = self._step
        self.decoding += 1
        self._context_tokens += sequence.prompt_tokens

    def _free(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.used_tokens -= sequence.size
        if sequence.first_step is not None:
            self.decoding -= 1
            self._context_tokens -= sequence.prompt_tokens
