"""The Responses dialect, without stored responses, which vLLM also turns off by default."""

import itertools
import json
import time
from dataclasses import dataclass
from typing import Any

from ..codec import validated
from ..errors import SchemaError, WorkerError
from ..job import Json, Media, Result
from .base import Dialect, Request, named_event, transfer_params
from .chat import Message, conversation, tool_call


@dataclass
class _Item:
    type: str = "message"
    role: str = "assistant"
    content: str | list[str | Json] | None = None
    output: str | list[str | Json] | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None

    def message(self) -> Message:
        if self.type == "message":
            return Message(self.role, self.content)
        if self.type.endswith("_output"):
            return Message("tool", self.output)
        if self.type == "function_call":
            return Message(
                self.role, tool_calls=[tool_call(self.call_id, self.name, self.arguments)]
            )
        return Message(self.role, json.dumps([self.name, self.arguments, self.content]))


@dataclass(kw_only=True)
class _Request(Request):
    input: str | list[_Item]
    instructions: str | None = None
    tools: list[Any] | None = None
    max_output_tokens: int | None = None
    previous_response_id: str | None = None
    background: bool | None = False
    mm_processor_kwargs: Json | None = None
    media_io_kwargs: dict[str, Json] | None = None


class Responses(Dialect):
    def __init__(self, body: object, request_id: str, model: str) -> None:
        request = validated(body, _Request)
        if request.previous_response_id:
            raise WorkerError("There is no such response.", 404, "response_id")
        if request.background:
            raise WorkerError("This worker stores no responses.", param="background")
        job = request.job(
            _parts(request),
            max_tokens=request.max_output_tokens,
            processor_options=request.mm_processor_kwargs or {},
            io_options=request.media_io_kwargs or {},
        )
        self.jobs = [job]
        self._numbers = itertools.count()
        self._item_id = f"msg_{request_id}"
        self._place = {"item_id": self._item_id, "output_index": 0, "content_index": 0}
        self._head: Json = {
            "id": f"resp_{request_id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "output": [],
            "instructions": request.instructions,
            "max_output_tokens": request.max_output_tokens,
            "parallel_tool_calls": True,
            "tool_choice": "auto" if request.tools else "none",
            "tools": request.tools or [],
            **dict.fromkeys(("incomplete_details", "usage")),
            **dict.fromkeys(("kv_transfer_params", "ec_transfer_params")),
        }

    def whole(self, result: Result) -> Json:
        text, read, made = result.text(), result.prompt_tokens, len(result.choices[0])
        is_cut = result.finish_reason == "length"
        status = "incomplete" if is_cut else "completed"
        return {
            **self._head,
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": [self._item(status, [_text(text)])],
            "usage": {
                "input_tokens": read,
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": made,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": read + made,
            },
            **transfer_params(result),
        }

    def opening(self, prompt_tokens: int) -> bytes:
        kinds = ("created", "in_progress")
        return b"".join(self._event(kind, response=self._head) for kind in kinds)

    def token(self, result: Result, position: int) -> bytes:
        events = b""
        if position == 0:
            item = self._item("in_progress", [])
            events += self._event("output_item.added", item=item, output_index=0)
            events += self._event("content_part.added", part=_text(""), **self._place)
        if not (delta := result.delta(0, position)):
            return events
        return events + self._event("output_text.delta", delta=delta, logprobs=[], **self._place)

    def closing(self, result: Result) -> bytes:
        response, text = self.whole(result), result.text()
        return (
            self._event("output_text.done", text=text, logprobs=[], **self._place)
            + self._event("content_part.done", part=_text(text), **self._place)
            + self._event("output_item.done", item=response["output"][0], output_index=0)
            + self._event(response["status"], response=response)
        )

    def failure(self, error: WorkerError) -> None:
        """vLLM's error event fails its own validation on this route, so none is sent."""

    def _item(self, status: str, content: list[Json]) -> Json:
        fields = {"type": "message", "role": "assistant", "status": status, "content": content}
        return {"id": self._item_id, **fields}

    def _event(self, kind: str, **fields: object) -> bytes:
        return named_event(f"response.{kind}", sequence_number=next(self._numbers), **fields)


def _text(text: str) -> Json:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": None}


def _parts(request: _Request) -> list[str | Media]:
    given = request.input
    items = [_Item(role="user", content=given)] if isinstance(given, str) else given
    messages = [Message("system", request.instructions)] if request.instructions else []
    messages += (item.message() for item in items)
    for message in messages:
        for part in message.content if isinstance(message.content, list) else ():
            # Only `type` is checked, so a part with a uuid and another type can hold embeddings.
            if isinstance(part, dict) and str(part.get("type")).endswith("_embeds"):
                raise SchemaError("Responses take no embeddings.", param="input")
    return list(conversation(messages, request.tools))
