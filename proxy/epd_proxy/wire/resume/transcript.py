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
# With these options, a longer prompt would change the reply, or the worker hides some output.
_OTHER_KEYS = (
    *("echo", "truncate_prompt_tokens", "prompt_embeds", "stop_regex", "custom_logit_processor"),
    *("trace_decode_token_ids", "repetition_detection"),
)
PENALTIES = ("presence_penalty", "frequency_penalty")  # They forget the tokens before a break.


class Obstacle(StrEnum):
    """Why a stream cannot be resumed. The values appear in the metrics and the log."""

    GRAMMAR = auto()
    PENALTIES = auto()
    TOOL_CALL = auto()
    UNSUPPORTED = auto()
    MEMORY = auto()


class BreakCause(StrEnum):
    """Why the relay stops before the worker's stream has ended."""

    FAILED = auto()
    DRAINED = auto()  # The worker was removed, and `timeouts.drain` has passed.
    DIVERGED = auto()  # The new worker's answer does not follow from what the client has.


class Transcript:
    """Sees all that a worker sends, and decides what the client gets."""

    shows_text = True
    # Whether the client has each token's id or log probability, so that none can be taken back.
    shows_tokens = False
    stops: Sequence[str] = ()
    default_penalties: Sequence[str] = ()  # The penalties that the request leaves unset.
    limit: int | None = None  # The most tokens that the answer may have.
    prompt_tokens: int | None = None
    obstacle: Obstacle | None = None
    break_cause: BreakCause | None = None
    is_finished = False  # Whether the client has been told why the answer ended.
    is_over = False  # Whether the client has had the stream's last event too.
    stitcher: Stitcher | None = None  # Set from the first resume on.

    def __init__(self) -> None:
        self.prompt_ids = array("I")  # Kept only if a worker can be sent ids.
        self.ids = array("I")  # The answer's ids; empty if workers do not report them.
        self._reasoning, self._content = bytearray(), bytearray()  # Appending to a str copies it.

    @property
    def reasoning(self) -> str:
        return self._reasoning.decode(errors="surrogatepass")

    @property
    def content(self) -> str:
        return self._content.decode(errors="surrogatepass")

    def take(self, data: bytes) -> bytes:
        """The client's bytes for `data`. Once this sets `break_cause`, nothing more passes."""
        raise NotImplementedError

    def settle(self) -> None:
        """Parses any events that were put off, to bring the attributes up to date."""

    def ending(self) -> bytes | None:
        """The last events of a finished answer, or None if only the worker could write them."""
        return b""

    def can_continue(self, request: Any) -> bool:
        """False if we can tell, without asking a worker, that a resume is impossible."""
        return bool(self.ids or self.as_chats(request))

    def text_prompt(self, request: Any) -> str | None:
        """The prompt's text, if it must be tokenized before the answer's ids can follow it."""
        return None

    def with_ids(self, request: Any, point: ResumePoint) -> Request | None:
        """The request that continues from the point's ids, or None if it cannot take ids."""
        return None

    def as_chats(self, request: Any) -> list[JsonRequest]:
        """Chats that may render to the request's own prompt, for resuming from text."""
        return []

    def size(self) -> int:
        texts = len(self._reasoning) + len(self._content)
        return texts + 4 * (len(self.prompt_ids) + len(self.ids))

    def give_up(self, obstacle: Obstacle | None) -> None:
        if obstacle and not self.obstacle:
            self.obstacle = obstacle
            del self.prompt_ids[:], self.ids[:], self._reasoning[:], self._content[:]

    def rejoin(self, point: ResumePoint) -> None:
        """Prepares for a new worker's stream, which continues from `point`."""
        has_content = bool(self._content)
        is_thinking = bool(self._reasoning) and not has_content
        self.stitcher = Stitcher(point, self.prompt_tokens, is_thinking, has_content)
        self.break_cause = None

    def _joined(self, point: ResumePoint) -> None:
        """Replaces the recorded ids with the new worker's, once it has caught up."""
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
        """The same fields, with the token limits reduced by what was already generated."""
        minimum_key, left = limit_key.replace("max", "min"), dict(fields)
        left.pop("max_completion_tokens", None)
        if self.limit is not None:
            left[limit_key] = self.limit - point.tokens
        if left.get(minimum_key):
            left[minimum_key] = max(left[minimum_key] - point.tokens, 0)
        return left
