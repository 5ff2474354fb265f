"""Made-up traffic. A session is one user's prompts, each with the pause that comes before it."""

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass

from epd_proxy.planning.recording import Item, Prompt

Session = list[tuple[float, Prompt]]
Span = tuple[int, int]

PIXELS_PER_TOKEN = 1024
_PIECE_TOKENS = 512


@dataclass(frozen=True)
class Mix:
    text: Span = (20, 60)  # The tokens of each turn's own text.
    output: Span = (15, 80)
    system: int = 0  # The tokens of a system prompt,
    systems: int = 1  # and how many there are.
    pictures: Span = (0, 0)  # In each turn, or in each document.
    picture_tokens: tuple[int, ...] = (900,)
    documents: int = 0  # If set, pictures come from that many documents, some far more popular.
    turns: Span = (1, 1)
    pause: float = 0.4

    def sessions(self, rng: random.Random) -> Iterator[Session]:
        shelf = [self._pictures(rng) for _ in range(self.documents)]
        popularity = [rank**-0.7 for rank in range(1, self.documents + 1)]
        while True:
            prompt, session = _text(Prompt(0, 0, []), rng.randrange(self.systems), self.system), []
            for turn in range(rng.randint(*self.turns)):
                for name, tokens in (
                    rng.choices(shelf, popularity)[0] if shelf else self._pictures(rng)
                ):
                    item = Item(name, tokens * PIXELS_PER_TOKEN, len(prompt.pieces))
                    prompt = _piece(prompt, name, tokens)._replace(items=(*prompt.items, item))
                prompt = _text(prompt, rng.getrandbits(60), _skewed(rng, self.text))
                output = _skewed(rng, self.output)
                pause = rng.uniform(0, 2 * self.pause) if turn else 0
                session.append((pause, prompt._replace(output=output)))
                prompt = _text(prompt, rng.getrandbits(60), output)
            yield session

    def _pictures(self, rng: random.Random) -> list[tuple[int, int]]:
        count = rng.randint(*self.pictures)
        return [(rng.getrandbits(60), rng.choice(self.picture_tokens)) for _ in range(count)]


def _skewed(rng: random.Random, span: Span) -> int:
    return round(math.exp(rng.uniform(math.log(span[0]), math.log(span[1]))))


def _text(prompt: Prompt, name: int, tokens: int) -> Prompt:
    size = max(_PIECE_TOKENS, tokens // 8)
    for start in range(0, tokens, size):
        prompt = _piece(prompt, name, min(size, tokens - start))
    return prompt


def _piece(prompt: Prompt, name: int, tokens: int) -> Prompt:
    key, end = hash((prompt.pieces[-1][0] if prompt.pieces else 0, name)), prompt.tokens + tokens
    return prompt._replace(tokens=end, pieces=[*prompt.pieces, (key, end)])


MIXES = {
    "documents": Mix(system=300, pictures=(1, 6), picture_tokens=(700,), documents=160),
    "agents": Mix(
        system=1500, systems=3, pictures=(1, 1), picture_tokens=(550, 1000), turns=(3, 7)
    ),
    "photos": Mix((30, 1500), (20, 300), pictures=(1, 2), picture_tokens=(150, 400, 400, 1700)),
    "scans": Mix(system=150, pictures=(1, 3), picture_tokens=(1000, 1000, 2200, 2200, 2200, 6000)),
    "chat": Mix((50, 5000), (10, 200), system=100, turns=(1, 4), pause=2),
    "essays": Mix((50, 1000), (100, 600), system=500, systems=8),
}
