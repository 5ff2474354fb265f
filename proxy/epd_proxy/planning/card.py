"""What a modelled worker's work costs, and how much of it the worker holds at once."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from epd_proxy.planning.recording import Item
from epd_proxy.testing.batching import BLOCK_TOKENS
from epd_proxy.testing.options import Timing


class Costs(NamedTuple):
    """The seconds for one of each. The fit uses the same fields to count how many there were."""

    call: float = 0  # The network and the worker's front end, which hold no other request up.
    step: float = 0
    decode_sequence: float = 0  # In each step.
    context_token: float = 0  # In each step, for the prompts of the running answers.
    prefill_token: float = 0
    encode_item: float = 0
    picture_megapixel: float = 0
    clip_megapixel: float = 0  # Of video and sound, whose size the proxy can only estimate.
    encoder_call: float = 0
    handoff_token: float = 0

    def encoding(self, items: Iterable[Item]) -> float:
        seconds = 0.0
        for item in items:
            rate = self.picture_megapixel if item.is_picture else self.clip_megapixel
            seconds += self.encode_item + rate * item.pixels / 1e6
        return seconds


@dataclass(frozen=True)
class Card:
    costs: Costs
    cache_tokens: int = Timing.prefix_cache_tokens
    sequences: int = 256  # This is vLLM's default, as is the next.
    batch_tokens: int = 2048
    block_tokens: int = BLOCK_TOKENS
    kept_items: int = 16  # How many embeddings a worker keeps of those that it made for itself.
    encoder_speed: float = 1  # Of an encoder's card, against the others.
    attention_pair: float = 0
    picture_pair: float = 0
    front_end_token: float = 0
    load_token: float = 0

    def timing(self) -> Timing:
        return Timing(
            prefill_token=self.costs.prefill_token,
            attention_pair=self.attention_pair,
            decode_token=self.costs.step,
            decode_sequence=self.costs.decode_sequence,
            context_token=self.costs.context_token,
            consumer_slots=self.sequences,
            prefix_cache_tokens=self.cache_tokens,
            batch_tokens=self.batch_tokens,
        )
