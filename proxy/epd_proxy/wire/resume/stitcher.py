"""Checks that a new worker's stream follows from what the client has, and stitches it on."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from epd_proxy.wire.body import Json

_MAX_PENDING = 256


class DivergenceError(Exception):
    """The new stream does not fit. The client has seen none of it, so we can try again."""


@dataclass(frozen=True, slots=True)
class ResumePoint:
    """The part of the answer that is appended to the prompt for a resume.

    It may be shorter than what the client has. The new worker must then repeat the rest.
    """

    ids: Sequence[int] | None
    text: str  # It includes the model's markers round any reasoning.
    tokens: int  # How many of the answer's tokens this covers.
    repeated_text: str = ""
    repeated_ids: Sequence[int] = ()
    added_tokens: int | None = None  # How much the prompt grows, if the text is tokenized again.
    prompt_end: Sequence[int] = ()  # The ids that the new prompt must end with.

    @property
    def added(self) -> int:
        return self.tokens if self.added_tokens is None else self.added_tokens


class Stitcher:
    def __init__(
        self, point: ResumePoint, prompt_tokens: int | None, is_thinking: bool, has_content: bool
    ) -> None:
        self.point = point
        self.has_caught_up = False  # Whether the new worker has got past what the client has.
        self.has_old_prompt = False  # Whether the new worker ignored the appended answer.
        self._prompt_tokens = prompt_tokens
        self._text, self._ids = point.repeated_text, list(point.repeated_ids)
        self._is_thinking, self._has_content = is_thinking, has_content
        self._pending: list[Any] = []

    def check_prompt(self, count: int, ids: Sequence[int] = ()) -> None:
        end, first = list(self.point.prompt_end), self._prompt_tokens
        self.has_old_prompt = count == first
        if (first is not None and count != first + self.point.added) or (
            ids and end and list(ids[-len(end) :]) != end
        ):
            raise DivergenceError

    def trim(self, text: str, ids: Sequence[int]) -> tuple[str, int]:
        """Strips what the client has. Returns the new text, and the number of repeated ids."""
        size, count = min(len(text), len(self._text)), min(len(ids), len(self._ids))
        if text[:size] != self._text[:size] or list(ids[:count]) != self._ids[:count]:
            raise DivergenceError
        self._text, self._ids = self._text[size:], self._ids[count:]
        return text[size:], count

    def release(self, event: Any, *, is_last: bool) -> list[Any]:
        """Buffers events until the worker has caught up. Pass None for an event with no news."""
        if event is not None:
            self._pending.append(event)
        if self._text or self._ids:
            if is_last or len(self._pending) > _MAX_PENDING:
                raise DivergenceError
            return []
        ready, self._pending = self._pending, []
        self.has_caught_up |= bool(ready)
        return ready

    def chunks(self, event: Json) -> list[Json]:
        """Stitches one event with `choices`, as chat, Completions and generate send them."""
        choice = (event.get("choices") or [{}])[0]
        for wrapper in (event, choice):
            if ids := wrapper.pop("prompt_token_ids", None):
                self.check_prompt(len(ids), ids)
        for key in ("prompt_text", "mm_placeholders", "mm_hashes"):
            event.pop(key, None)
        if usage := event.get("usage"):
            self._count_as_one(usage)
        if not choice:
            return self.release(event if usage else None, is_last=bool(usage))
        delta, ids = choice.get("delta", choice), choice.get("token_ids") or []
        delta.pop("role", None)
        self._check_channel(delta, ids)
        keys = [key for key in ("reasoning", "content", "text") if delta.get(key)]
        for key in keys:
            delta[key], _ = self.trim(delta[key], ())
        if count := self.trim("", ids)[1]:
            choice["token_ids"] = ids = ids[count:]
        self._fit_logprobs(choice.get("logprobs") or {}, count)
        is_last = bool(choice.get("finish_reason"))
        is_new = ids or is_last or any(map(delta.get, (*keys, "tool_calls", "reasoning_content")))
        return self.release(event if is_new or choice.get("logprobs") else None, is_last=is_last)

    def _check_channel(self, delta: Json, ids: list[int]) -> None:
        """Checks that the new worker's parser knows whether reasoning has ended."""
        if self._has_content and (delta.get("reasoning") or delta.get("reasoning_content")):
            raise DivergenceError
        if self._is_thinking and len(ids) == 1 and delta.get("content"):
            raise DivergenceError  # The marker that ends reasoning would have come first.
        self._is_thinking &= not ids
        self._has_content &= not self.has_caught_up

    def _fit_logprobs(self, logprobs: Json, repeated: int) -> None:
        for key, values in logprobs.items():
            if repeated and isinstance(values, list):
                logprobs[key] = values[repeated:]
        if offsets := logprobs.get("text_offset"):
            logprobs["text_offset"] = [at + len(self.point.text) for at in offsets]

    def _count_as_one(self, usage: Json) -> None:
        prompt = usage["prompt_tokens"] = usage["prompt_tokens"] - self.point.added
        output = (usage.get("completion_tokens") or 0) + self.point.tokens
        usage |= {"completion_tokens": output, "total_tokens": prompt + output}
        details, left = usage.get("prompt_tokens_details") or {}, prompt
        for key in filter(details.get, ("cached_tokens", "created_cache_tokens")):
            details[key] = min(details[key], left)
            left -= details[key]
