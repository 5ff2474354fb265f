"""Text of a wanted length in tokens. No tokenizer is used: the server is asked how it counts."""

from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from hashlib import shake_128
from itertools import pairwise

from epd_proxy.loadgen.media import SyntheticMedia
from epd_proxy.wire.prefix import USUAL_TOKENS

# With its space, each word is one token in most vocabularies. It is also four bytes long, which the
# proxy estimates as one token.
_VOCABULARY = """
    the and for are but not you all any can had her was one our out day get has him his how man new
    now old see two way who boy did its let put say she too use air big car cut end eye far few job
    key law lot low map oil own pay red run sea set sun top try war
"""
_WORD_BY_BYTE = [f" {word}" for word in _VOCABULARY.split()] * 4
_SHORT_PROBE, _LONG_PROBE = 8, 136  # In words.
_SIZES_TO_PROBE = 6  # For each modality.


def words(runs: Iterable[tuple[str, int]]) -> str:
    """Each run is a seed and a number of words."""
    picks = b"".join(shake_128(seed.encode()).digest(count) for seed, count in runs)
    return "".join(map(_WORD_BY_BYTE.__getitem__, picks))


@dataclass(frozen=True)
class TokenCounts:
    per_word: float = 1
    template: float = 0  # What the chat template adds to one message.
    #: For each modality, the pixels and tokens of some items, from the smallest to the largest.
    samples: Mapping[str, Sequence[tuple[int, float]]] = field(default_factory=dict)

    def words_for(self, tokens: float) -> int:
        return max(round(tokens / self.per_word), 1)

    def of(self, item: SyntheticMedia) -> float:
        if not (samples := self.samples.get(item.modality)):
            _, per_item, per_pixel, _ = USUAL_TOKENS
            return per_item + per_pixel * item.pixels
        for (smaller, fewer), (larger, more) in pairwise(samples):
            if item.pixels <= larger:
                return fewer + (more - fewer) * max(item.pixels - smaller, 0) / (larger - smaller)
        return samples[-1][1]


async def measure_counts(
    count: Callable[[str, SyntheticMedia | None], Awaitable[int | None]],
    media: Iterable[SyntheticMedia],
) -> TokenCounts:
    """`count` sends a prompt, and returns its length if the server gives one."""
    text = words([("probe", _SHORT_PROBE)])
    short, long = await count(text, None), await count(words([("probe", _LONG_PROBE)]), None)
    if not (short and long and long > short):
        return TokenCounts()
    per_word = (long - short) / (_LONG_PROBE - _SHORT_PROBE)
    by_size: dict[str, dict[int, SyntheticMedia]] = defaultdict(dict)
    for item in media:
        by_size[item.modality][item.pixels] = item
    samples: dict[str, list[tuple[int, float]]] = defaultdict(list)
    for modality, items in by_size.items():
        sizes, last = sorted(items), _SIZES_TO_PROBE - 1
        # Models shrink or tile large pictures, so no single rate fits all sizes.
        for pixels in sorted({sizes[(len(sizes) - 1) * n // last] for n in range(last + 1)}):
            if tokens := await count(text, items[pixels]):
                samples[modality].append((pixels, tokens - short))
    return TokenCounts(per_word, short - per_word * _SHORT_PROBE, samples)
