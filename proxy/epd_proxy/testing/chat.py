"""The Chat Completions dialect: its requests become jobs, and results become its replies."""

import json
import time
from collections.abc import Iterator
from typing import Annotated, Any

import msgspec

from .errors import WorkerError
from .job import Job, Json, Media, Result

_FINGERPRINT = "vllm-0.35.0-simulated"
# In the order in which key presence is tested.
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


class _Message(msgspec.Struct):
    role: str
    content: str | list[str | Json] | None = None
    reasoning: str | Json | None = None
    tool_calls: list[Any] | None = None


class _StreamOptions(msgspec.Struct):
    include_usage: bool | None = False
    continuous_usage_stats: bool | None = False


class _Request(msgspec.Struct):
    messages: Annotated[list[_Message], msgspec.Meta(min_length=1)]
    model: str | None = None
    stream: bool | None = False
    stream_options: _StreamOptions | None = None
    n: Annotated[int, msgspec.Meta(ge=1, le=128)] | None = 1
    temperature: Annotated[float, msgspec.Meta(ge=0)] | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    min_tokens: int = 0
    tools: list[Any] | None = None
    cache_salt: Annotated[str, msgspec.Meta(min_length=1)] | None = None
    mm_processor_kwargs: Json | None = None
    media_io_kwargs: dict[str, Json] | None = None
    ec_transfer_params: Json | None = None
    kv_transfer_params: Json | None = None


class Chat:
    """One exchange. Another API needs a class with the same members, and a route."""

    def __init__(self, body: object, request_id: str, model: str) -> None:
        try:
            request = msgspec.convert(body, _Request, strict=False)
        except (msgspec.ValidationError, UnicodeError) as error:
            raise WorkerError(str(error)) from None
        if request.stream_options and not request.stream:
            raise WorkerError("stream_options needs stream: true.", param="stream_options")
        limit = request.max_completion_tokens
        self.job = Job(
            parts=list(_parts(request)),
            model=request.model,
            stream=bool(request.stream),
            choices=request.n or 1,
            max_tokens=request.max_tokens if limit is None else limit,
            min_tokens=request.min_tokens,
            cache_salt=request.cache_salt,
            processor_options=request.mm_processor_kwargs or {},
            io_options=request.media_io_kwargs or {},
            ec_params=request.ec_transfer_params or {},
            kv_params=request.kv_transfer_params or {},
        )
        self._options = request.stream_options or _StreamOptions()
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
                "message": {"role": "assistant", "content": text, **unused},
                "logprobs": None,
                **_finish(result),
                "routed_experts": None,
            }
            for index, text in enumerate(result.choices)
        ]
        return {
            **self._head,
            "object": "chat.completion",
            "choices": choices,
            "system_fingerprint": _FINGERPRINT,
            "usage": {**_usage(result), "completion_tokens_details": None},
            **dict.fromkeys(("service_tier", "prompt_logprobs", "prompt_token_ids", "prompt_text")),
            "kv_transfer_params": result.kv_params,
            "ec_transfer_params": result.ec_params,
            "metrics": None,
        }

    def opening(self) -> bytes:
        delta = {"role": "assistant", "content": ""}
        return b"".join(
            self._chunk(index, delta, {}, {"prompt_token_ids": None, "prompt_text": None})
            for index in range(self.job.choices)
        )

    def token(self, result: Result, position: int) -> bytes:
        """One token of every choice."""
        last = position + 1 >= len(result.choices[0])
        ending = _finish(result) if last else {"token_ids": None}
        extra: Json = {"kv_transfer_params": result.kv_params if last else None}
        if last and not self._options.include_usage:
            extra["system_fingerprint"] = _FINGERPRINT
        if self._options.include_usage and self._options.continuous_usage_stats:
            extra["usage"] = _usage(result, position + 1)
        return b"".join(
            self._chunk(index, {"content": text[position]} if text else {}, ending, extra)
            for index, text in enumerate(result.choices)
        )

    def closing(self, result: Result) -> bytes:
        # An encoder has no last token to carry the finish reason.
        events = b"" if result.choices[0] else self.token(result, 0)
        if self._options.include_usage:
            usage = {"choices": [], "usage": _usage(result), "system_fingerprint": _FINGERPRINT}
            events += _event({**self._head, **usage})
        return events + b"data: [DONE]\n\n"

    def failure(self, error: WorkerError) -> bytes:
        return _event(error.body()) + b"data: [DONE]\n\n"

    def _chunk(self, index: int, delta: Json, ending: Json, extra: Json) -> bytes:
        choice = {"index": index, "delta": delta, "logprobs": None, "finish_reason": None, **ending}
        return _event({**self._head, "choices": [choice], **extra})


def _event(value: Json) -> bytes:
    return b"data: " + msgspec.json.encode(value) + b"\n\n"


def _finish(result: Result) -> Json:
    unused = dict.fromkeys(("stop_reason", "token_ids", "weight_versions"))
    return {"finish_reason": result.finish_reason, **unused}


def _usage(result: Result, tokens: int | None = None) -> Json:
    made = sum(map(len, result.choices)) if tokens is None else tokens
    prompt = result.prompt_tokens
    return {"prompt_tokens": prompt, "total_tokens": prompt + made, "completion_tokens": made}


def _parts(request: _Request) -> Iterator[str | Media]:
    if request.tools:
        yield json.dumps(request.tools)
    for message in request.messages:
        yield f"<{message.role}>"
        content = message.content or []
        yield from map(_part, [content] if isinstance(content, str) else content)
        if message.reasoning:
            yield _part(message.reasoning)
        if message.tool_calls:
            yield json.dumps(message.tool_calls)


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
