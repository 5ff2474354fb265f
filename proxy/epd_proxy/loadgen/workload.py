"""Generates conversations and their arrival times from a seed."""

import json
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import orjson

from epd_proxy.loadgen.pictures import Picture, generated, shuffled_cycle
from epd_proxy.wire.body import Json

#: The body of each turn. Pictures stay in pieces until `serialise`.
Conversation = list[Json]


@dataclass(frozen=True)
class Workload:
    seed: int = 0
    requests: int = 100
    images: int = 1
    image_size: tuple[int, int] = (512, 512)
    repeat_share: float = 0
    turns: int = 1
    max_tokens: int = 32
    extra_body: Json = field(default_factory=dict)
    own_pictures: Sequence[Picture] = ()

    def conversations(self, model: str, run: str) -> list[Conversation]:
        """Returns the conversations of one run.

        All runs repeat pictures in the same pattern, but each has its own text and generated
        pictures, so that it does not warm a cache for the next.
        """
        content = random.Random(f"{self.seed} {run}")
        pictures = self._pictures(content)
        # `json` writes the user's own fields, because orjson refuses integers beyond 64 bits.
        extra = {key: orjson.Fragment(json.dumps(value)) for key, value in self.extra_body.items()}
        options = {"model": model, "max_tokens": self.max_tokens, **extra, "stream": True}
        options.setdefault("stream_options", {"include_usage": True})
        result = []
        for first in range(0, self.requests, self.turns):
            question = f"Case {content.getrandbits(32):08x}, turn {{}}: describe this in detail."
            turns = range(min(self.turns, self.requests - first))
            by_turn = [[next(pictures) for _ in range(self.images)] for _ in turns]
            result.append([{**options, "messages": m} for m in prompts(question, by_turn)])
        return result

    def arrivals(self, rate: float, round_number: int) -> list[float]:
        """Seconds at which conversations begin, so that `rate` requests come each second."""
        rng = random.Random(f"{self.seed} arrivals {round_number}")
        later = range(self.turns, self.requests, self.turns)
        return list(accumulate((rng.expovariate(rate / self.turns) for _ in later), initial=0.0))

    def _pictures(self, content: random.Random) -> Iterator[Picture]:
        shape = random.Random(f"{self.seed} repeats")
        own = self.own_pictures
        new = shuffled_cycle(content, own) if own else generated(content, *self.image_size)
        seen: list[Picture] = []
        while True:
            if seen and shape.random() < self.repeat_share:
                yield shape.choice(seen)
            else:
                seen.append(next(new))
                yield seen[-1]


def user(text: str, *media: str | Picture) -> Json:
    return {"role": "user", "content": [*map(_part, media), {"type": "text", "text": text}]}


def _part(url: str | Picture) -> Json:
    kind = "video_url" if isinstance(url, str) and url.startswith("data:video") else "image_url"
    return {"type": kind, kind: {"url": url}}


def prompts(
    question: str, media_by_turn: Sequence[Sequence[str | Picture]], *opening: Json
) -> list[list[Json]]:
    """Returns each turn's messages. Earlier answers are fixed, so all servers get the same."""
    history, result = list(opening), []
    for turn, media in enumerate(media_by_turn, 1):
        result.append([*history, user(question.format(turn), *media)])
        history = [*result[-1], {"role": "assistant", "content": "A picture."}]
    return result


def serialise(body: Json) -> bytes:
    return orjson.dumps(body, default=Picture.as_json)
