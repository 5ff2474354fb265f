"""Made-up traffic for the goodput benchmark. A session is the requests of one user, in order."""

import itertools
import random
from collections.abc import Callable, Iterator

from epd_proxy.wire.body import Json

from .pictures import stand_in

Session = list[Json]


def _words(rng: random.Random, tokens: int) -> str:
    return rng.randbytes(2 * tokens).hex()


def _picture(rng: random.Random, width: int, height: int) -> Json:
    return {"type": "image_url", "image_url": {"url": stand_in(rng, width, height, 1500)}}


def _question(rng: random.Random, pictures: list[Json]) -> Json:
    text = {"type": "text", "text": _words(rng, rng.randint(10, 60))}
    return {"role": "user", "content": [*pictures, text]}


def _request(rng: random.Random, messages: list[Json]) -> Json:
    return {"model": "m", "messages": messages, "stream": True, "max_tokens": rng.randint(20, 60)}


def documents(rng: random.Random) -> Iterator[Session]:
    """Single questions about 80 scanned documents of 1 to 6 pages, some far more popular."""
    rules = {"role": "system", "content": _words(rng, 300)}
    shelf = [[_picture(rng, 700, 980) for _ in range(rng.randint(1, 6))] for _ in range(80)]
    popularity = [rank**-0.7 for rank in range(1, len(shelf) + 1)]
    while True:
        (pages,) = rng.choices(shelf, popularity)
        yield [_request(rng, [rules, _question(rng, pages)])]


def agents(rng: random.Random) -> Iterator[Session]:
    """Three applications with long instructions. Each of 3 to 7 turns adds a screenshot."""
    for instructions in itertools.cycle([_words(rng, 1500) for _ in range(3)]):
        messages: list[Json] = [{"role": "system", "content": instructions}]
        session = []
        for _ in range(rng.randint(3, 7)):
            messages = [*messages, _question(rng, [_picture(rng, 1008, 560)])]
            session.append(_request(rng, messages))
            messages = [*messages, {"role": "assistant", "content": _words(rng, 40)}]
        yield session


def photos(rng: random.Random) -> Iterator[Session]:
    """One or two new pictures of very different sizes. Nothing repeats, so only balance counts."""
    while True:
        sides = rng.choices((336, 672, 1344), (3, 3, 1), k=rng.randint(1, 2))
        yield [_request(rng, [_question(rng, [_picture(rng, side, side) for side in sides])])]


WORKLOADS: dict[str, Callable[[random.Random], Iterator[Session]]] = {
    each.__name__: each for each in (documents, agents, photos)
}
