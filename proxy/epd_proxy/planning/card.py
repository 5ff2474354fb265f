"""What a modelled worker's work costs, and the limits of its batches and caches."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from epd_proxy.planning.recording import Item
from epd_proxy.testing.batching import BLOCK_TOKENS
from epd_proxy.testing.options import Timing
from epd_proxy.wire.body import Json
from epd_proxy.wire.prefix import USUAL_TOKENS

PREPROCESSED_ITEMS = 256  # About what an API server's cache holds.


class Costs(NamedTuple):
    """The seconds for one unit of each kind of work. The fit also uses it to count the units."""

    call: float = 0  # The network and the worker's handling, which delay no other request.
    step: float = 0
    decode_sequence: float = 0  # In each step.
    context_token: float = 0  # In each step, for the prompts of the running answers.
    prefill_token: float = 0
    encode_item: float = 0
    picture_megapixel: float = 0
    clip_megapixel: float = 0  # Of video and sound, whose size the proxy can only estimate.
    encoder_call: float = 0
    handoff_token: float = 0
    attention_pair: float = 0  # Attention grows with the square of a prompt's tokens.
    picture_pair: float = 0  # The encoder's attention grows with the square of a picture's tokens.
    front_end_token: float = 0  # The API server preprocesses media on one thread, in a queue.
    load_token: float = 0  # A consumer reads an embedding from the store.

    def prefill(self, tokens: float, cached: float = 0) -> float:
        attention = self.attention_pair * (tokens**2 - cached**2)
        return self.prefill_token * (tokens - cached) + attention

    def encoding(self, items: Iterable[Item]) -> float:
        seconds = 0.0
        for item in items:
            rate = self.picture_megapixel if item.is_picture else self.clip_megapixel
            seconds += self.encode_item + rate * item.pixels / 1e6 + self.picture_pair * item.pairs
        return seconds


@dataclass(frozen=True)
class Card:
    costs: Costs
    cache_tokens: int = Timing.prefix_cache_tokens
    sequences: int = 256  # This and `batch_tokens` are vLLM's defaults.
    batch_tokens: int = 2048
    block_tokens: int = BLOCK_TOKENS
    kept_items: int = 16  # The size of a consumer's own cache of embeddings.
    encoder_speed: float = 1  # The speed of an encoder's card, relative to the other cards.
    # For a mixture of experts: the seconds to read the experts that one token does not use, and the
    # fraction of experts that one token uses.
    other_experts: tuple[float, float] = (0, 1)

    def experts_seconds(self, tokens: float) -> float:
        """What a step takes beyond `costs.step`, since more tokens use more experts."""
        seconds, part = self.other_experts
        return seconds and seconds * (1 - math.pow(1 - part, max(tokens - 1, 0)))

    def cost_table(self) -> Json:
        costs = self.costs
        return cost_table(
            self.cache_tokens,
            lambda tokens: (
                costs.step * math.ceil(tokens / self.batch_tokens) + costs.prefill(tokens)
            ),
            lambda n, tokens: (
                costs.step + n * (costs.decode_sequence + tokens * costs.context_token)
            ),
            lambda tokens: costs.encoding([Item(0, round(tokens / USUAL_TOKENS[2]), 0)]),
        )

    def timing(self) -> Timing:
        return Timing(
            prefill_token=self.costs.prefill_token,
            attention_pair=self.costs.attention_pair,
            decode_token=self.costs.step,
            decode_sequence=self.costs.decode_sequence,
            context_token=self.costs.context_token,
            consumer_slots=self.sequences,
            prefix_cache_tokens=self.cache_tokens,
            batch_tokens=self.batch_tokens,
        )


def cost_table(
    kv_tokens: int,
    prefill: Callable[[int], float],
    decode: Callable[[int, int], float],
    encode: Callable[[int], float] | None,
) -> Json:
    """One worker's times at a few lengths. A decode key is the batch size by the context."""
    times = {
        "prefill_ms": {str(n): prefill(n) for n in (512, 2048, 8192)},
        "decode_ms": {f"{b}x{n}": decode(b, n) for b, n in ((1, 1024), (32, 2048))},
        "encode_ms": {str(n): encode(n) for n in (400, 2025)} if encode else {},
    }
    ms = {name: {n: round(1000 * s, 2) for n, s in each.items()} for name, each in times.items()}
    return {"kv_tokens": kv_tokens, **ms}
