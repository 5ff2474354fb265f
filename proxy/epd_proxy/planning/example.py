"""A recording to try the planner on: made-up traffic, served by four modelled plain replicas."""

import itertools
import random
from collections.abc import Iterator

from epd_proxy.planning.card import Card, Costs
from epd_proxy.planning.layouts import Layout
from epd_proxy.planning.recording import Item, Prompt, Recording
from epd_proxy.planning.traffic import Replayed
from epd_proxy.planning.trial import Settings, Trial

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
_PIXELS_PER_TOKEN = 28 * 28


def example(layout: Layout = LAYOUT, card: Card = CARD, *, is_stream: bool = True) -> Recording:
    rng = random.Random(0)
    times = itertools.accumulate(rng.expovariate(_RATE) for _ in range(_REQUESTS))
    requests = ([(0.0, Replayed(each._replace(is_stream=is_stream)))] for each in _prompts(rng))
    served = Trial(layout, card, Settings(1, 1), ()).run(list(zip(times, requests, strict=False)))
    ordered = sorted(served, key=lambda request: request.at)
    return Recording(ordered, _REQUESTS, cache_tokens=card.cache_tokens, notes=[_NOTE])


def _prompts(rng: random.Random) -> Iterator[Prompt]:
    """Questions about one to three photographs, after instructions that all have in common."""
    while True:
        pieces, items = [(1, 300)], []
        for _ in range(rng.choice((1, 1, 2, 3))):
            pixels = rng.choice((448, 672, 1008)) ** 2
            items.append(Item(rng.getrandbits(60), pixels, len(pieces)))
            pieces.append((rng.getrandbits(60), pieces[-1][1] + pixels // _PIXELS_PER_TOKEN))
        pieces.append((rng.getrandbits(60), pieces[-1][1] + rng.randint(10, 400)))
        yield Prompt(pieces[-1][1], rng.randint(20, 120), pieces, tuple(items))
