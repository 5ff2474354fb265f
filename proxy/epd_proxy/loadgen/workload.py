"""What a run sends and when. `Workload` generates that from a seed, and `Replay` from a trace."""

import json
import random
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, count
from typing import NamedTuple

import orjson

from epd_proxy.loadgen.media import (
    PIXELS_PER_BYTE,
    DataUrl,
    StandIn,
    generated,
    jpeg_frames,
    shuffled_cycle,
)
from epd_proxy.loadgen.tokens import TokenCounts, words
from epd_proxy.wire.body import Json

#: A URL, a generated picture, or a whole content part.
Attachment = str | DataUrl | Json


class Turn(NamedTuple):
    body: Json
    pause: float = 0  # Seconds from the end of the turn before.


Conversation = list[Turn]


@dataclass(frozen=True, kw_only=True)
class Traffic(ABC):
    seed: int = 0
    requests: int = 100
    max_tokens: int = 32
    extra_body: Json = field(default_factory=dict)
    counts: TokenCounts = field(default_factory=TokenCounts)

    @abstractmethod
    def conversations(self, model: str, run: str) -> list[Conversation]:
        """All runs have the same shape, but each has its own content, so none warms a cache."""

    @abstractmethod
    def arrivals(self, rate: float, round_number: int) -> list[float]:
        """Seconds at which conversations begin, so that `rate` requests come each second."""

    @abstractmethod
    def to_measure(self) -> Sequence[StandIn] | None:
        """The media whose tokens `counts` must know, or None if no prompt has a wanted length."""

    def body(self, model: str, messages: Sequence[object], **fields: object) -> Json:
        usual = {"max_tokens": self.max_tokens, "stream_options": {"include_usage": True}}
        chosen = {"model": model, **usual, **fields, **verbatim(self.extra_body)}
        return {**chosen, "stream": True, "messages": messages}

    def _poisson(self, per_second: float, starts: int, round_number: int) -> list[float]:
        rng = random.Random(f"{self.seed} arrivals {round_number}")
        gaps = (rng.expovariate(per_second) for _ in range(starts - 1))
        return list(accumulate(gaps, initial=0.0))


@dataclass(frozen=True, kw_only=True)
class Workload(Traffic):
    images: int = 1
    image_size: tuple[int, int] = (512, 512)
    own_pictures: Sequence[DataUrl] = ()
    videos: int = 0
    video_frames: int = 8
    repeat_share: float = 0
    turns: int = 1
    prompt_tokens: tuple[int, int] = (0, 0)  # The least and the most that a turn adds.
    prefix_tokens: int = 0
    prefixes: int = 1

    def conversations(self, model: str, run: str) -> list[Conversation]:
        salt = f"{self.seed} {run}"
        content, shape = random.Random(salt), random.Random(f"{self.seed} texts")
        own = self.own_pictures
        new = shuffled_cycle(content, own) if own else generated(content, *self.image_size)
        pictures = self._with_repeats(new, "repeats")
        videos = self._with_repeats(self._videos(salt), "video repeats")
        result = []
        for first in range(0, self.requests, self.turns):
            question = f"Case {content.getrandbits(32):08x}, turn {{}}: describe this in detail."
            opening = []
            if self.prefix_tokens:
                seed = f"{salt} prefix {shape.randrange(self.prefixes)}"
                opening = [{"role": "system", "content": self._text(seed, self.prefix_tokens)}]
            by_turn = []
            for number in range(first, min(first + self.turns, self.requests)):
                parts: list[Attachment] = [next(pictures) for _ in range(self.images)]
                parts += (media_part("video", next(videos)) for _ in range(self.videos))
                if tokens := shape.randint(*self.prompt_tokens):
                    parts.append(text_part(self._text(f"{salt} text {number}", tokens)))
                by_turn.append(parts)
            result.append([Turn(self.body(model, m)) for m in prompts(question, by_turn, *opening)])
        return result

    def arrivals(self, rate: float, round_number: int) -> list[float]:
        starts = len(range(0, self.requests, self.turns))
        return self._poisson(rate / self.turns, starts, round_number)

    def to_measure(self) -> Sequence[StandIn] | None:
        return () if self.prefix_tokens or any(self.prompt_tokens) else None

    def _text(self, seed: str, tokens: int) -> partial[str]:
        return partial(words, [(seed, self.counts.words_for(tokens))])

    def _videos(self, salt: str) -> Iterator[DataUrl]:
        sides = width, height = self.image_size
        size = width * height // PIXELS_PER_BYTE
        for number in count():
            yield partial(jpeg_frames, f"{salt} {number}", "video", self.video_frames, sides, size)

    def _with_repeats(self, new: Iterator[DataUrl], name: str) -> Iterator[DataUrl]:
        shape = random.Random(f"{self.seed} {name}")
        seen: list[DataUrl] = []
        while True:
            if seen and shape.random() < self.repeat_share:
                yield shape.choice(seen)
            else:
                seen.append(next(new))
                yield seen[-1]


def verbatim(fields: Json) -> Json:
    """`json` writes the user's own fields, because orjson refuses integers beyond 64 bits."""
    return {key: orjson.Fragment(json.dumps(value)) for key, value in fields.items()}


def text_part(text: str | partial[str]) -> Json:
    return {"type": "text", "text": text}


def media_part(modality: str, url: str | DataUrl) -> Json:
    return {"type": f"{modality}_url", f"{modality}_url": {"url": url}}


def user(text: str, *attachments: Attachment) -> Json:
    return {"role": "user", "content": [*map(_part, attachments), text_part(text)]}


def _part(attachment: Attachment) -> Json:
    if isinstance(attachment, dict):
        return attachment
    is_video = isinstance(attachment, str) and attachment.startswith("data:video")
    return media_part("video" if is_video else "image", attachment)


def prompts(
    question: str, attachments_by_turn: Sequence[Sequence[Attachment]], *opening: Json
) -> list[list[Json]]:
    """Returns each turn's messages. Earlier answers are fixed, so all servers get the same."""
    history, result = list(opening), []
    for turn, attachments in enumerate(attachments_by_turn, 1):
        result.append([*history, user(question.format(turn), *attachments)])
        history = [*result[-1], {"role": "assistant", "content": "A picture."}]
    return result
