"""Cuts a prompt into *blocks* and hashes them, which shows how much of it another prompt shares.

No tokenizer is used, so lengths in tokens are estimates. A wrong guess costs only a cache hit.
"""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any
from zlib import crc32

from epd_proxy.wire.body import dump
from epd_proxy.wire.cost import encoding_cost
from epd_proxy.wire.media import Media

# What a prompt is made of: bytes of text, media items, pixels of pictures, and the size of clips.
Sizes = tuple[float, float, float, float]
USUAL_TOKENS: Sizes = (1 / 4, 16, 1 / 1024, 1 / 1024)  # Tokens per unit of each size, at first.
MAX_PARTS = 4096  # Later parts of a prompt are left out, which bounds the hashing time.
CUT = ...  # This part ends a block, so that a later prompt can match up to exactly here.

BLOCK_BYTES = 256
_BYTES_PER_ID = 4
# Blocks grow along the prompt, and only their ends are hashed. So any prompt has a few hundred
# blocks at most, and a match falls short by no more than 1/32 of its length.
_GROWTH = 32


class TokenIds:
    __slots__ = ("ids",)

    def __init__(self, ids: Sequence[Any]) -> None:
        self.ids = ids


class Prefix:
    """Two prompts have the same nth hash if they agree up to the end of their nth block."""

    __slots__ = ("ends", "hashes", "media", "sizes", "tokens")

    def __init__(self, parts: list[Any], options: str, rates: Sequence[float]) -> None:
        """Parts are text, media, token ids, `CUT` or any JSON. `options` apply to media."""
        hashes: list[int] = []
        ends: list[float] = [0]  # The tokens before each block, and after the last.
        self.media: list[tuple[int, Media, float]] = []  # Each item's block, and its tokens.
        per_byte, per_item, per_pixel, per_clip = rates
        chain = pixels = clips = 0
        size = before = 0.0
        run: Any
        part: Any
        for kind, run in groupby([*parts[:MAX_PARTS], CUT], type):
            for part in ("".join(run),) if kind is str else run:
                if part is CUT:
                    if hashes and hashes[-1] == chain:
                        continue
                elif kind is Media:
                    cost, is_picture = encoding_cost(part), part.modality == "image"
                    tokens = per_item + (per_pixel if is_picture else per_clip) * cost
                    pixels, clips = (pixels + cost, clips) if is_picture else (pixels, clips + cost)
                    self.media.append((len(hashes), part, tokens))
                    chain = crc32(f"{_name(part)} {options}".encode(), chain)
                    before += tokens
                else:
                    if part is not None:
                        chain, size = _add(part, chain, size, hashes, ends, per_byte, before)
                    continue
                hashes.append(chain)
                ends.append(size * per_byte + before)
        self.hashes, self.ends, self.tokens = hashes, ends, ends[-1]
        self.sizes: Sizes = (size, len(self.media), pixels, clips)


def _add(
    part: Any,
    chain: int,
    size: float,
    hashes: list[int],
    ends: list[float],
    per_byte: float,
    media_tokens: float,
) -> tuple[int, float]:
    """Appends the part's whole blocks. Returns the running hash and size after all of it."""
    items: Any = part
    read: Callable[[Any], bytes] = _of_text
    width, block = 1.0, BLOCK_BYTES
    if type(part) is TokenIds:
        items, width, block, read = part.ids, _BYTES_PER_ID, BLOCK_BYTES // _BYTES_PER_ID, _of_ids
    elif type(part) is not str:
        items, read = b"".join(dump(part, _name)[::2]), bytes  # The odd pieces are tensors.
    elif not part.isascii():
        sample = part[:: len(part) // BLOCK_BYTES + 1]
        width = len(_of_text(sample)) / len(sample)
    at, stop, earlier = 0, len(items), len(hashes) * block
    while stop > block and (end := at + max(block, (earlier + at) // _GROWTH)) < stop:
        hashes.append(chain := crc32(read(items[end - block : end]), chain))
        ends.append((size + end * width) * per_byte + media_tokens)
        at = end
    last = items if stop <= block else items[max(at, stop - block) :]
    return crc32(read(last), chain), size + stop * width


def _of_text(text: str) -> bytes:
    return text.encode("utf-8", "replace")


def _of_ids(ids: Sequence[Any]) -> bytes:
    return b"".join(dump(list(ids))[::2])


def _name(media: Media) -> str:
    return ascii(media.url) if media.url else media.uuid  # A URL's uuid is new in every request.
