"""The prompts that one engine probably has in its prefix cache."""

from collections import OrderedDict
from typing import Annotated

from msgspec import Meta, Struct

from epd_proxy.wire.prefix import Prefix

Amount = Annotated[float, Meta(ge=0, le=1e30)]


class PrefixBlocks(Struct, array_like=True, gc=False):
    """The hashes and sizes of a `Prefix`, as sent between processes."""

    hashes: list[int]
    ends: list[Amount]
    tokens: Amount
    sizes: tuple[Amount, Amount, Amount, Amount]


class PrefixIndex:
    """Like the engine's cache, drops the least recently used blocks, and a prompt's end first.

    So if the index has a block, it has all the earlier blocks of that prompt.
    """

    __slots__ = ("blocks", "tokens")

    def __init__(self) -> None:
        self.blocks: OrderedDict[int, float] = OrderedDict()  # Tokens by block hash.
        self.tokens = 0.0

    def cached(self, hashes: list[int]) -> int:
        """How many of a prompt's leading blocks the index has."""
        blocks, low, high = self.blocks, 1, len(hashes)
        if not hashes or hashes[0] not in blocks:
            return 0
        while low < high:
            middle = (low + high) >> 1
            if hashes[middle] in blocks:
                low = middle + 1
            else:
                high = middle
        return low

    def add(self, prompt: Prefix | PrefixBlocks) -> None:
        blocks, ends, hashes = self.blocks, prompt.ends, prompt.hashes
        for place in range(len(hashes) - 1, -1, -1):
            if (block := hashes[place]) in blocks:
                blocks.move_to_end(block)
            else:
                blocks[block] = tokens = ends[place + 1] - ends[place]
                self.tokens += tokens

    def remove(self, hashes: list[int]) -> None:
        for block in hashes:
            self.tokens -= self.blocks.pop(block, 0)

    def trim(self, most_tokens: float, most_blocks: int) -> None:
        blocks = self.blocks
        while blocks and (self.tokens > most_tokens or len(blocks) > most_blocks):
            self.tokens -= blocks.popitem(last=False)[1]
