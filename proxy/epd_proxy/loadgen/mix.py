"""Draws the shape of synthetic traffic from a seed: only names and sizes, with no content.

`Workload` adds content to send, and the planner turns the shapes into modelled prompts.
"""

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

Span = tuple[int, int]  # The least and the most.
Sides = tuple[int, int]


class Part(NamedTuple):
    """Parts with one name have the same content."""

    name: int
    tokens: int = 0  # The length of a text.
    sides: Sides = (0, 0)  # The size of a picture or of a video's frames, in pixels.
    is_video: bool = False


class TurnShape(NamedTuple):
    """What one turn adds to its conversation."""

    pause: float  # Seconds from the end of the turn before.
    media: list[Part]
    text: Part
    answer: Part


@dataclass(frozen=True)
class Mix:
    text: Span = (20, 60)  # The tokens of each turn's own text.
    output: Span = (15, 80)
    system: int = 0  # The tokens of a system prompt.
    systems: int = 1  # The number of different system prompts.
    pictures: Span = (0, 0)  # In each turn, or in each document.
    sizes: tuple[Sides, ...] = ((960, 960),)
    videos: int = 0
    repeat_share: float = 0  # The fraction of media items that were sent before.
    documents: int = 0  # If set, pictures come from that many documents, some far more popular.
    turns: Span = (1, 1)
    pause: float = 0.4
    is_skewed: bool = True  # Whether short texts are more common than long ones, as in real use.

    def sessions(self, rng: random.Random) -> Iterator[tuple[Part, list[TurnShape]]]:
        """Each user's system prompt and turns."""
        seen: dict[bool, list[Part]] = {False: [], True: []}

        def item(is_video: bool) -> Part:
            if seen[is_video] and rng.random() < self.repeat_share:
                return rng.choice(seen[is_video])
            part = Part(rng.getrandbits(60), 0, rng.choice(self.sizes), is_video)
            seen[is_video] += [part] * bool(self.repeat_share)
            return part

        def media() -> list[Part]:
            kinds = [False] * rng.randint(*self.pictures) + [True] * self.videos
            return [item(is_video) for is_video in kinds]

        documents = [media() for _ in range(self.documents)]
        popularity = [rank**-0.7 for rank in range(1, self.documents + 1)]
        while True:
            system, steps = Part(rng.randrange(self.systems), self.system), []
            for turn in range(rng.randint(*self.turns)):
                items = rng.choices(documents, popularity)[0] if documents else media()
                text = Part(rng.getrandbits(60), self._length(rng, self.text))
                output = self._length(rng, self.output)
                pause = rng.uniform(0, 2 * self.pause) if turn else 0
                steps.append(TurnShape(pause, items, text, Part(rng.getrandbits(60), output)))
            yield system, steps

    def _length(self, rng: random.Random, span: Span) -> int:
        if not (self.is_skewed and span[0]):
            return rng.randint(*span)
        return round(math.exp(rng.uniform(math.log(span[0]), math.log(span[1]))))
