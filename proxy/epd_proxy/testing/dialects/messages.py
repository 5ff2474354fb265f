"""Anthropic's Messages dialect. It reads neither uuids nor processing options."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field

from ..codec import dump_json, validated
from ..errors import SchemaError, WorkerError
from ..job import Json, Media, Result
from .base import Dialect, Request, named_event, transfer_params
from .chat import Message, conversation, tool_call

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


@dataclass
class _Source:
    type: str = "base64"
    media_type: str = "image/jpeg"
    data: str = ""
    url: str = ""


@dataclass
class _Block:
    type: Literal[
        "text",
        "image",
        "tool_use",
        "tool_result",
        "tool_reference",
        "thinking",
        "redacted_thinking",
    ]
    text: str | None = None
    thinking: str | None = None
    source: _Source | None = None
    id: str | None = None
    name: str | None = None
    input: Json | None = None
    content: "str | list[_Block] | None" = None


@dataclass
class _Turn:
    role: Literal["user", "assistant", "system"]
    content: str | list[_Block]


@dataclass(kw_only=True)
class CountRequest(Request):
    messages: Annotated[list[_Turn], Field(min_length=1)]
    system: str | list[_Block] | None = None
    tools: list[Any] | None = None

    def parts(self) -> list[str | Media]:
        system = _Turn("system", "".join(map(str, _content(self.system or ""))))
        turns = [system, *self.messages] if self.system else self.messages
        messages = [message for turn in turns for message in _messages(turn)]
        return list(conversation(messages, self.tools))


@dataclass(kw_only=True)
class _Request(CountRequest):
    max_tokens: Annotated[int, Field(ge=1)]
    stop_sequences: list[str] | None = None


class Messages(Dialect):
    def __init__(self, body: object, request_id: str, model: str) -> None:
        request = validated(body, _Request)
        request.stop = request.stop_sequences
        self.jobs = [request.job(request.parts(), max_tokens=request.max_tokens)]
        self._head = {
            "id": f"chatcmpl-{request_id}",
            "type": "message",
            "role": "assistant",
            "model": model,
        }

    def whole(self, result: Result) -> Json:
        return {
            **self._head,
            "content": [{"type": "text", "text": result.text()}],
            "stop_reason": _stop_reason(result),
            "usage": _usage(result),
            **{key: value for key, value in transfer_params(result).items() if value},
        }

    def opening(self, prompt_tokens: int) -> bytes:
        usage = {"input_tokens": prompt_tokens, "output_tokens": 0}
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        return named_event("message_start", message=self._head | empty)

    def token(self, result: Result, position: int) -> bytes:
        delta = {"type": "text_delta", "text": result.delta(0, position)}
        events = named_event("content_block_delta", delta=delta, index=0) if delta["text"] else b""
        if position:
            return events
        block = {"type": "text", "text": ""}
        return named_event("content_block_start", content_block=block, index=0) + events

    def closing(self, result: Result) -> bytes:
        delta = {"stop_reason": _stop_reason(result), "stop_sequence": result.stop}
        return (
            (named_event("content_block_stop", index=0) if result.choices[0] else b"")
            + named_event("message_delta", delta=delta, usage=_usage(result))
            + named_event("message_stop")
        )

    def failure(self, error: WorkerError) -> bytes:
        return named_event("error", error=self.error_body(error)["error"])

    @staticmethod
    def error_body(error: WorkerError) -> Json:
        if isinstance(error, SchemaError):
            return error.body()
        usual = "invalid_request_error" if error.status < 500 else "api_error"
        kind = _ERROR_TYPES.get(error.status, usual)
        return {"type": "error", "error": {"type": kind, "message": str(error)}}


def _stop_reason(result: Result) -> str | None:
    reasons = {"length": "max_tokens", "stop": "stop_sequence" if result.stop else "end_turn"}
    return reasons.get(result.finish_reason)


def _usage(result: Result) -> Json:
    return {"input_tokens": result.prompt_tokens, "output_tokens": len(result.choices[0])}


def _messages(turn: _Turn) -> Iterator[Message]:
    """As in vLLM, a tool's result becomes a tool message, and its pictures a user message."""
    blocks = [_Block("text", turn.content)] if isinstance(turn.content, str) else turn.content
    for block in (block for block in blocks if block.type == "tool_result"):
        parts = list(_content(block.content or ""))
        yield Message("tool", "\n".join(part for part in parts if isinstance(part, str)))
        if pictures := [part for part in parts if not isinstance(part, str)]:
            yield Message("user", [*pictures])
    calls = [
        tool_call(block.id, block.name, dump_json(block.input or {}).decode())
        for block in blocks
        if block.type == "tool_use"
    ]
    reasoning, content = "".join(block.thinking or "" for block in blocks), list(_content(blocks))
    if content or turn.role != "user":
        yield Message(turn.role, content, reasoning, calls)


def _content(blocks: str | list[_Block]) -> Iterator[str | Json]:
    if isinstance(blocks, str):
        yield blocks
        return
    for block in blocks:
        if block.text:
            yield block.text
        elif block.type == "image" and (source := block.source):
            inline = f"data:{source.media_type};base64,{source.data}"
            yield {"image_url": source.url if source.type == "url" else inline}
