"""What a run sends and when. `Workload` draws traffic from a seed; `Replay` reads a trace."""

import json
import math
import random
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import accumulate
from statistics import fmean
from typing import NamedTuple

import orjson

from epd_proxy.loadgen.media import (
    PIXELS_PER_BYTE,
    DataUrl,
    SyntheticMedia,
    generated,
    jpeg_frames,
    shuffled_cycle,
)
from epd_proxy.loadgen.mix import Mix, Part, TurnShape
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
    def media_to_measure(self) -> Sequence[SyntheticMedia] | None:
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
    """Generated traffic. Where the mix gives an answer no length, `max_tokens` applies."""

    mix: Mix
    own_pictures: Sequence[DataUrl] = ()
    video_frames: int = 8

    def conversations(self, model: str, run: str) -> list[Conversation]:
        salt = f"{self.seed} {run}"
        content = random.Random(salt)
        own = shuffled_cycle(content, self.own_pictures)

        @cache
        def attachment(part: Part) -> Attachment:
            if not part.is_video:
                return next(own, None) or next(generated(content, *part.sides))
            size, seed = math.prod(part.sides) // PIXELS_PER_BYTE, f"{salt} {part.name}"
            frames = partial(jpeg_frames, seed, "video", self.video_frames, part.sides, size)
            return media_part("video", frames)

        def text(part: Part) -> partial[str]:
            return partial(words, [(f"{salt} {part.name}", self.counts.words_for(part.tokens))])

        result: list[Conversation] = []
        for system, steps in self._sessions():
            question = f"Case {content.getrandbits(32):08x}, turn {{}}: describe this in detail."
            opening: Json = {"role": "system", "content": text(system)}
            history = [opening] if system.tokens else []
            result.append([])
            for number, (pause, media, asked, answer) in enumerate(steps, 1):
                parts = [*map(attachment, media), *[text_part(text(asked))] * bool(asked.tokens)]
                history = [*history, user(question.format(number), *parts)]
                length = answer.tokens or self.max_tokens
                result[-1].append(Turn(self.body(model, history, max_tokens=length), pause))
                # Earlier answers are fixed, so that all servers get the same prompts.
                said = text(answer) if answer.tokens else "A picture."
                history = [*history, {"role": "assistant", "content": said}]
        return result

    def arrivals(self, rate: float, round_number: int) -> list[float]:
        starts = sum(1 for _ in self._sessions())
        return self._poisson(rate / fmean(self.mix.turns), starts, round_number)

    def media_to_measure(self) -> Sequence[SyntheticMedia] | None:
        return () if self.mix.system or any(self.mix.text) else None

    def _sessions(self) -> Iterator[tuple[Part, list[TurnShape]]]:
        sessions, left = self.mix.sessions(random.Random(f"{self.seed} shapes")), self.requests
        while left > 0:
            system, steps = next(sessions)
            yield system, steps[:left]
            left -= len(steps)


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
