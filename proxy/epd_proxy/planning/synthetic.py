"""Synthetic traffic as prompts for modelled workers, and the example that `plan` shows."""

import itertools
import math
import random
from collections.abc import Iterator

from epd_proxy.loadgen.mix import Mix, Part
from epd_proxy.planning.card import Card, Costs
from epd_proxy.planning.layouts import Layout
from epd_proxy.planning.recording import Item, Prompt, Recording
from epd_proxy.planning.traffic import Replayed
from epd_proxy.planning.trial import Settings, Trial

Prompts = list[tuple[float, Prompt]]  # One user's prompts, each with the pause before it.

_PIECE_TOKENS = 512

CARD = Card(
    Costs(
        call=0.004,
        step=0.015,
        decode_sequence=150e-6,
        context_token=4e-8,
        prefill_token=50e-6,
        encode_item=0.006,
        picture_megapixel=0.12,
    ),
    cache_tokens=200_000,
)
LAYOUT = Layout(0, 0, 4)
_NOTE = "No log was given, so this is the example: made-up traffic on workers with assumed costs."
_REQUESTS, _RATE = 300, 10
# Questions about one to three photographs, after instructions that all have in common.
_PHOTOS = Mix((10, 400), (20, 120), 300, 1, (1, 3), ((448, 448), (672, 672), (1008, 1008)))


def example(layout: Layout = LAYOUT, card: Card = CARD, *, is_stream: bool = True) -> Recording:
    rng = random.Random(0)
    times = itertools.accumulate(rng.expovariate(_RATE) for _ in range(_REQUESTS))
    prompts = (prompt._replace(is_stream=is_stream) for [(_, prompt)] in sessions_of(_PHOTOS, rng))
    arrivals = [(at, [(0.0, Replayed(each))]) for at, each in zip(times, prompts, strict=False)]
    served = Trial(layout, card, Settings(1, 1), ()).run(arrivals)
    ordered = sorted(served, key=lambda request: request.at)
    return Recording(ordered, _REQUESTS, cache_tokens=card.cache_tokens, notes=[_NOTE])


def sessions_of(mix: Mix, rng: random.Random) -> Iterator[Prompts]:
    for system, steps in mix.sessions(rng):
        prompt, session = _with_text(Prompt(0, 0, []), system), []
        for pause, media, text, answer in steps:
            for part in media:
                item = Item(part.name, math.prod(part.sides), len(prompt.pieces), not part.is_video)
                prompt = _with_piece(prompt, part.name, int(item.tokens))
                prompt = prompt._replace(items=(*prompt.items, item))
            prompt = _with_text(prompt, text)
            session.append((pause, prompt._replace(output=answer.tokens)))
            prompt = _with_text(prompt, answer)
        yield session


def _with_text(prompt: Prompt, text: Part) -> Prompt:
    size = max(_PIECE_TOKENS, text.tokens // 8)
    for start in range(0, text.tokens, size):
        prompt = _with_piece(prompt, text.name, min(size, text.tokens - start))
    return prompt


def _with_piece(prompt: Prompt, name: int, tokens: int) -> Prompt:
    key, end = hash((prompt.pieces[-1][0] if prompt.pieces else 0, name)), prompt.tokens + tokens
    return prompt._replace(tokens=end, pieces=[*prompt.pieces, (key, end)])
