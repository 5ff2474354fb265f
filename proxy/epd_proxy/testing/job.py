"""A request as the engine sees it, whichever API it came through."""

import json
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from blake3 import blake3

Json = dict[str, Any]
PROBE_PREFIX = "epd-probe-"  # The ids and uuids of epd-proxy's probes begin with this.


def digest(*values: object) -> str:
    return blake3(json.dumps(values, sort_keys=True).encode()).hexdigest()


@dataclass(frozen=True)
class Media:
    """One media part. With neither `url` nor `embeds` it relies on the worker's cache."""

    modality: str
    uuid: str | None = None
    url: str | None = None
    is_embeds: bool = False
    embeds: object = None
    track_embeds: object = None
    # The item's feature from an encoder's layout, on a token route.
    laid_out: "Feature | None" = None


class AnswerPrefix(str):
    """Letters at a prompt's end that may be the start of its answer. Each is one token."""

    __slots__ = ()


class AnswerPrefixTokens(bytes):
    """An `AnswerPrefix` in a prompt that has been processed."""


@dataclass(frozen=True)
class Job:
    parts: list[str | Media]
    model: str | None = None
    stream: bool = False
    choices: int = 1
    max_tokens: int | None = None
    min_tokens: int = 0
    cache_salt: str | None = None
    processor_options: Json = field(default_factory=dict)
    io_options: Json = field(default_factory=dict)
    ec_params: Json = field(default_factory=dict)
    kv_params: Json = field(default_factory=dict)
    stops: list[str | int] = field(default_factory=list)
    request_id: str = ""
    top_logprobs: int | None = None  # None if the request asks for no log probabilities.
    room: str | None = None  # SGLang's bootstrap fields, as host:port/room


@dataclass(frozen=True)
class Feature:
    """One picture, video or audio track, as the encoder sees it.

    `content` is a hash that stands in for its pixels. It is None if only metadata was sent.
    """

    modality: str
    identifier: str
    metadata: dict[str, list[float]]
    tokens: int
    content: str | None = None
    pixels: int = 0
    is_embedding: bool = False
    is_fatal: bool = False


Prompt = list[bytes | Feature]
WaitForTokens = Callable[[int], Awaitable[None]]  # Waits until an answer has that many tokens.


def features_of(prompt: Prompt) -> list[Feature]:
    return [piece for piece in prompt if isinstance(piece, Feature)]


@dataclass(frozen=True)
class Result:
    """The tokens of every choice (all equally long), and the next stage's transfer params."""

    choices: list[str]
    prompt_tokens: int
    finish_reason: str = "length"
    ec_params: Json | None = None
    kv_params: Json | None = None
    wait_for_tokens: WaitForTokens | None = None  # This is None without batching.
    stop: str | None = None  # The stop string that the tokens end with.
    logprobs: list[dict[str, float]] | None = None  # For each token of the first choice.
    withheld: int = 0  # How many letters a stream holds back, in case they begin a stop string.

    def text(self, index: int = 0) -> str:
        return self.choices[index].removesuffix(self.stop or "")

    def delta(self, index: int, position: int) -> str:
        """The text that a stream sends along with the token at that position."""
        tokens, start = self.choices[index], max(position - self.withheld, 0)
        if position + 1 >= len(tokens):
            return self.text(index)[start:]
        return tokens[start : max(position + 1 - self.withheld, 0)]

    def ids(self, index: int, position: int | None = None) -> list[int]:
        tokens = self.choices[index]
        return list((tokens if position is None else tokens[position : position + 1]).encode())


@dataclass
class Stats:
    """Counters over a worker's whole life, restarts included."""

    items_received: int = 0
    media_bytes_received: int = 0
    encodes: int = 0
    embeddings_loaded: int = 0
    prefix_hit_tokens: int = 0
    prompt_tokens: int = 0

    def __getitem__(self, name: str) -> int:
        return int(vars(self)[name])
