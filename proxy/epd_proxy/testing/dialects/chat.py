"""The Chat Completions dialect: its requests become jobs, and results become its replies."""

import json
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field

from ..codec import validated
from ..errors import WorkerError
from ..job import Json, Media, Result
from ..tokens import continued
from .base import (
    DONE,
    FINGERPRINT,
    Choices,
    Dialect,
    Request,
    StreamOptions,
    event,
    stream_options,
    transfer_params,
    usage,
)

# The order matters: a part that has several of these keys is read as the first one listed.
_MODALITIES = {
    "image_url": "image",
    "image_pil": "image",
    "image_embeds": "image",
    "video_embeds": "video",
    "audio_embeds": "audio",
    "audio_url": "audio",
    "input_audio": "audio",
    "video_url": "video",
}
_TEXT_KEYS = {
    "text": "text",
    "input_text": "text",
    "output_text": "text",
    "refusal": "refusal",
    "thinking": "thinking",
    "tool_reference": "name",
}


@dataclass
class Message:
    role: str
    content: str | list[str | Json] | None = None
    reasoning: str | Json | None = None
    tool_calls: list[Any] | None = None


@dataclass(kw_only=True)
class _Request(Request):
    messages: Annotated[list[Message], Field(min_length=1)]
    stream_options: StreamOptions | None = None
    n: Choices | None = 1
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    min_tokens: int = 0
    logprobs: bool | None = False
    top_logprobs: Annotated[int, Field(ge=0, le=20)] | None = None
    tools: list[Any] | None = None
    continue_final_message: bool = False
    mm_processor_kwargs: Json | None = None
    media_io_kwargs: dict[str, Json] | None = None


class Chat(Dialect):
    def __init__(self, body: object, request_id: str, model: str) -> None:
        request = validated(body, _Request)
        self._options = stream_options(request.stream_options, request.stream)
        limit = request.max_completion_tokens
        job = request.job(
            list(conversation(request.messages, request.tools, request.continue_final_message)),
            choices=request.n or 1,
            max_tokens=request.max_tokens if limit is None else limit,
            min_tokens=request.min_tokens,
            top_logprobs=request.top_logprobs or 0 if request.logprobs else None,
            processor_options=request.mm_processor_kwargs or {},
            io_options=request.media_io_kwargs or {},
        )
        self.jobs = [job]
        self._head = {
            "id": f"chatcmpl-{request_id}",
            "object": "chat.completion.chunk",
            "created": int(time.time()),
            "model": model,
        }

    def whole(self, result: Result) -> Json:
        unused = dict.fromkeys(("refusal", "audio", "function_call", "reasoning"))
        choices = [
            {
                "index": index,
                "message": {"role": "assistant", "content": result.text(index), **unused},
                "logprobs": None if index else _logprobs(result, self.jobs[0].top_logprobs),
                **_finish(result),
                "token_ids": self.prompt_ids and result.ids(index),
                "routed_experts": None,
            }
            for index in range(len(result.choices))
        ]
        return {
            **self._head,
            "object": "chat.completion",
            "choices": choices,
            "system_fingerprint": FINGERPRINT,
            "usage": {**usage(result), "completion_tokens_details": None},
            **dict.fromkeys(("service_tier", "prompt_logprobs", "prompt_text")),
            "prompt_token_ids": self.prompt_ids,
            **transfer_params(result),
            "metrics": None,
        }

    def opening(self, prompt_tokens: int) -> bytes:
        delta = {"role": "assistant", "content": ""}
        return b"".join(
            self._chunk(
                index, delta, {}, {"prompt_token_ids": self.prompt_ids, "prompt_text": None}
            )
            for index in range(self.jobs[0].choices)
        )

    def token(self, result: Result, position: int) -> bytes:
        last = position + 1 >= len(result.choices[0])
        ending = _finish(result) if last else {}
        extra: Json = {"kv_transfer_params": result.kv_params if last else None}
        if last and not self._options.include_usage:
            extra["system_fingerprint"] = FINGERPRINT
        if self._options.include_usage and self._options.continuous_usage_stats:
            extra["usage"] = usage(result, position + 1)
        return b"".join(
            self._chunk(
                index,
                {"content": result.delta(index, position)} if text else {},
                ending | {"token_ids": self.prompt_ids and result.ids(index, position)},
                extra,
            )
            for index, text in enumerate(result.choices)
        )

    def closing(self, result: Result) -> bytes:
        # An encoder generates no tokens, so its finish reason needs a chunk of its own.
        events = b"" if result.choices[0] else self.token(result, 0)
        if self._options.include_usage:
            last = {"choices": [], "usage": usage(result), "system_fingerprint": FINGERPRINT}
            events += event({**self._head, **last})
        return events + DONE

    def _chunk(self, index: int, delta: Json, ending: Json, extra: Json) -> bytes:
        choice = {"index": index, "delta": delta, "logprobs": None, "finish_reason": None, **ending}
        return event({**self._head, "choices": [choice], **extra})


def _logprobs(result: Result, top: int | None) -> Json | None:
    def entry(letter: str, value: float) -> Json:
        return {"token": letter, "logprob": value, "bytes": list(letter.encode())}

    content = [
        entry(letter, each[letter]) | {"top_logprobs": [entry(*e) for e in each.items()][:top]}
        for letter, each in zip(result.choices[0], result.logprobs or (), strict=False)
    ]
    return {"content": content} if result.logprobs else None


def _finish(result: Result) -> Json:
    unused = dict.fromkeys(("token_ids", "weight_versions"))
    return {"finish_reason": result.finish_reason, "stop_reason": result.stop, **unused}


def conversation(
    messages: list[Message], tools: list[Any] | None = None, is_continued: bool = False
) -> Iterator[str | Media]:
    """Yields the prompt. As in vLLM, the other APIs convert their input to messages first."""
    if tools:
        yield json.dumps(list(map(_tool, tools)))
    for message in messages:
        content = message.content or []
        if is_continued and message is messages[-1] and message.role == "assistant":
            parts = [content] if isinstance(content, str) else content
            yield from continued("".join(str(_part(part)) for part in parts))
            return
        yield f"<{message.role}>"
        yield from map(_part, [content] if isinstance(content, str) else content)
        reasoning = message.reasoning
        if reasoning and (isinstance(reasoning, str) or reasoning.get("type") == "prompt_embeds"):
            yield _part(reasoning)
        if message.tool_calls:
            yield json.dumps(message.tool_calls)


def tool_call(call_id: str | None, name: str | None, arguments: str | None) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _tool(tool: Any) -> Any:
    """Reduces a tool to one form, since every API spells a function differently."""
    if not isinstance(tool, dict) or not isinstance(fields := tool.get("function", tool), dict):
        return tool
    schema = fields.get("parameters") or fields.get("input_schema")
    return [fields.get("name"), fields.get("description"), schema]


def _part(part: str | Json) -> str | Media:
    if isinstance(part, str):
        return part
    kind, uuid = part.get("type"), part.get("uuid")
    if not isinstance(kind, str | None) or not isinstance(uuid, str | None):
        raise WorkerError("A part's type and uuid must be strings.")
    by_keys = kind is None or uuid is not None
    if by_keys:
        kind = next((key for key in _MODALITIES if key in part), kind)
    if kind in _TEXT_KEYS:
        if not isinstance(text := part.get(_TEXT_KEYS[kind]), str):
            raise WorkerError(f"A {kind} part needs a string.")
        return text
    if kind == "input_image":
        kind, by_keys = "image_url", True
    if kind not in _MODALITIES:
        param = kind if kind == "prompt_embeds" else None
        raise WorkerError(f"This worker does not accept parts of type {kind!r}.", param=param)
    modality, payload = _MODALITIES[kind], part.get(kind)
    if kind.endswith("_embeds"):
        track = part.get("audio_embeds") if modality == "video" else None
        return Media(modality, uuid, is_embeds=True, embeds=payload, track_embeds=track)
    return Media(modality, uuid, _url(kind, payload, by_keys))


def _url(kind: str, payload: object, may_be_string: bool) -> str | None:
    if isinstance(payload, dict):
        payload = payload.get("data" if kind == "input_audio" else "url")
    elif payload is not None and (not may_be_string or not kind.endswith("_url")):
        raise WorkerError(f"{kind} must be an object.")
    if not isinstance(payload, str | None):
        raise WorkerError(f"The payload of {kind} must be a string.")
    return f"data:audio/wav;base64,{payload}" if payload and kind == "input_audio" else payload
