"""What a client has been sent of one answer, in any protocol."""

from array import array
from collections.abc import Sequence
from enum import StrEnum, auto
from typing import Any

from epd_proxy.wire.body import Json, plain_number
from epd_proxy.wire.request import JsonRequest, Request
from epd_proxy.wire.resume.stitcher import ResumePoint, Stitcher

_GRAMMAR_KEYS = (
    *("structured_outputs", "structural_tag", "regex", "ebnf", "json_schema"),
    *("guided_json", "guided_regex", "guided_choice", "guided_grammar"),
)
# With these, a longer prompt would change what comes back, or the worker hides part of its work.
_OTHER_KEYS = (
    *("echo", "truncate_prompt_tokens", "prompt_embeds", "stop_regex", "custom_logit_processor"),
    *("trace_decode_token_ids", "repetition_detection"),
)
PENALTIES = ("presence_penalty", "frequency_penalty")  # They count only the new answer's tokens.


class Obstacle(StrEnum):
    """Why a stream cannot be continued. The values stand in the metrics and the log."""

    GRAMMAR = auto()
    PENALTIES = auto()
    TOOL_CALL = auto()
    UNSUPPORTED = auto()
    MEMORY = auto()


class BreakCause(StrEnum):
    """What ends the relay before the worker's stream has ended."""

    FAILED = auto()
    DRAINED = auto()  # The worker was removed, and its time to finish is up.
    DIVERGED = auto()  # The new worker's answer does not follow from what the client has.


class Transcript:
    """It sees all that a worker sends, and says what the client gets."""

    shows_text = True
    # Whether the client has each token's id or log probability, so that none can be taken back.
    shows_tokens = False
    stops: Sequence[str] = ()
    default_penalties: Sequence[str] = ()  # Those that the request leaves to the model.
    limit: int | None = None  # Of the answer's tokens.
    prompt_tokens: int | None = None
    obstacle: Obstacle | None = None
    break_cause: BreakCause | None = None
    is_finished = False  # Whether the client has been told why the answer ended.
    is_over = False  # Whether it has had the stream's last event too.
    stitcher: Stitcher | None = None  # Set from the first resume on.

    def __init__(self) -> None:
        self.prompt_ids = array("I")  # Kept only if a worker can be sent them.
        self.ids = array("I")  # Empty if workers do not tell.
        self._reasoning, self._content = bytearray(), bytearray()  # A string would be copied whole.

    @property
    def reasoning(self) -> str:
        return self._reasoning.decode(errors="surrogatepass")

    @property
    def content(self) -> str:
        return self._content.decode(errors="surrogatepass")

    def take(self, data: bytes) -> bytes:
        """What the client gets for this. It may set `trouble`, after which nothing passes."""
        raise NotImplementedError

    def settle(self) -> None:
        """Bring the attributes up to date."""

    def ending(self) -> bytes | None:
        """What is left to send of a finished answer; None if only its worker knew."""
        return b""

    def can_continue(self, request: Any) -> bool:
        """False if it is plain, without asking any worker, that none could go on."""
        return bool(self.ids or self.as_chats(request))

    def text_prompt(self, request: Any) -> str | None:
        """The prompt, if it must become `prompt_ids` before the answer's ids can follow it."""
        return None

    def with_ids(self, request: Any, point: ResumePoint) -> Request | None:
        """The request that goes on from the seam's ids, if workers take any."""
        return None

    def as_chats(self, request: Any) -> list[JsonRequest]:
        """The chats that may have the request's own prompt, for going on from the seam's text."""
        return []

    def size(self) -> int:
        texts = len(self._reasoning) + len(self._content)
        return texts + 4 * (len(self.prompt_ids) + len(self.ids))

    def give_up(self, obstacle: Obstacle | None) -> None:
        if obstacle and not self.obstacle:
            self.obstacle = obstacle
            del self.prompt_ids[:], self.ids[:], self._reasoning[:], self._content[:]

    def rejoin(self, point: ResumePoint) -> None:
        """A new worker's stream is next."""
        has_content = bool(self._content)
        is_thinking = bool(self._reasoning) and not has_content
        self.stitcher = Stitcher(point, self.prompt_tokens, is_thinking, has_content)
        self.break_cause = None

    def _joined(self, point: ResumePoint) -> None:
        """The tokens that were made again take the place of those that the client never saw."""
        if point.ids is not None and self.ids:
            self.ids = array("I", [*point.ids, *point.repeated_ids])

    def _said(self, reasoning: str | None, content: str | None, ids: Sequence[int] | None) -> None:
        if reasoning and self._content:
            self.give_up(Obstacle.UNSUPPORTED)
        if not self.obstacle:
            if reasoning:
                self._reasoning += reasoning.encode(errors="surrogatepass")
            if content:
                self._content += content.encode(errors="surrogatepass")
            self.ids.extend(ids or ())

    def _read_sampling(self, fields: Json, limit: object, stops: object) -> None:
        """Notes the limits, and any field that would not mean the same after a break."""
        listed = stops if isinstance(stops, list) else [stops]
        self.stops = [stop for stop in listed if isinstance(stop, str) and stop]
        self.limit = limit if type(limit) is int else None
        self.default_penalties = [key for key in PENALTIES if fields.get(key) is None]
        minimum = fields.get("min_tokens") or fields.get("min_new_tokens") or 0
        if any(map(fields.get, _GRAMMAR_KEYS)):
            self.give_up(Obstacle.GRAMMAR)
        elif any(plain_number(fields.get(key)) for key in PENALTIES):
            self.give_up(Obstacle.PENALTIES)
        elif (
            any(map(fields.get, _OTHER_KEYS))
            or fields.get("include_reasoning") is False
            or limit is not self.limit
            or type(minimum) is not int
        ):
            self.give_up(Obstacle.UNSUPPORTED)

    def lowered(self, fields: Json, point: ResumePoint, limit_key: str = "max_tokens") -> Json:
        """The same fields, for what is left of the answer."""
        minimum_key, left = limit_key.replace("max", "min"), dict(fields)
        left.pop("max_completion_tokens", None)
        if self.limit is not None:
            left[limit_key] = self.limit - point.tokens
        if left.get(minimum_key):
            left[minimum_key] = max(left[minimum_key] - point.tokens, 0)
        return left
