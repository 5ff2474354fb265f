"""Messages and Responses resume as a chat, which is how vLLM serves them too.

Messages cannot be asked to continue an answer, and neither API shows that a worker has done so.
"""

from typing import Any

import orjson

from epd_proxy.wire.apis.chat import Chat
from epd_proxy.wire.body import Json
from epd_proxy.wire.media import Media
from epd_proxy.wire.request import JsonRequest
from epd_proxy.wire.resume.events import EventTranscript
from epd_proxy.wire.resume.stitcher import ResumePoint
from epd_proxy.wire.resume.transcript import Obstacle

_STREAMED = {"stream": True, "stream_options": {"include_usage": True}, "return_token_ids": True}


class _RawChat(Chat):
    """A chat with media spelled as in the first request, so workers find the same embeddings."""

    takes_metadata = False

    def __init__(self, takes_uuid: bool) -> None:
        self.takes_uuid = takes_uuid

    def raw_part(self, media: Media, uuid: str | None) -> Json:
        if media.modality != "image" or media.is_reference:
            return media.chat_part(uuid)
        wrapper = {"url": media.as_url(uuid)}
        return {"type": "image_url", "image_url": wrapper, **media.uuid_field(uuid)}


class ViaChat(EventTranscript):
    """A subclass translates the chat's chunks into its own API's events."""

    def __init__(self, request: JsonRequest) -> None:
        super().__init__(request)
        self._chat = _RawChat(request.api.takes_uuid)
        self._last: Json = {}  # The chat's choice that has the finish reason.
        self._call: int | None = None  # The index of the chat's latest tool call.
        self._reasoning_tokens = 0
        if request.engine.name != "vllm":
            self.give_up(Obstacle.UNSUPPORTED)

    def chat_trees(self, tree: Json) -> list[Json]:
        """The request as chats. Raises LookupError or TypeError if a chat cannot express it."""
        raise NotImplementedError

    def on_text(self, kind: str, text: str) -> list[Json]:
        """`kind` is reasoning or content."""
        raise NotImplementedError

    def on_call(self, call: Json) -> list[Json]:
        raise NotImplementedError

    def on_arguments(self, text: str) -> list[Json]:
        raise NotImplementedError

    def on_end(self, usage: Json) -> list[Json]:
        raise NotImplementedError

    def as_chats(self, request: JsonRequest) -> list[JsonRequest]:
        try:
            trees = self.chat_trees(request.tree)
        except (AttributeError, LookupError, TypeError):
            return []
        return [request.translated(self._chat, tree | _STREAMED) for tree in trees]

    def rejoin(self, point: ResumePoint) -> None:
        super().rejoin(point)
        self._api, self._last = self._chat, {}

    def translate(self, event: Json) -> list[Json]:
        if not event["choices"]:
            return self.on_end(event["usage"])
        choice, events = event["choices"][0], []
        delta = choice["delta"]
        for kind in filter(delta.get, ("reasoning", "content")):
            events += self.on_text(kind, delta[kind])
        if delta.get("reasoning"):
            self._reasoning_tokens += len(choice.get("token_ids") or ())
        for call in delta.get("tool_calls") or ():
            function = call.get("function") or {}
            if function.get("name") and call["index"] != self._call:
                self._call = call["index"]
                events += self.on_call(call)
            if function.get("arguments"):
                events += self.on_arguments(function["arguments"])
        if choice.get("finish_reason"):
            self._last = choice
        return events

    def written(self, event: Json) -> bytes:
        return b"event: %b\ndata: %b\n\n" % (event["type"].encode(), orjson.dumps(event))


def given(fields: Json, *keys: str) -> Json:
    return {key: fields[key] for key in keys if fields.get(key) is not None}


def tool(name: str, parameters: Any, fields: Json) -> Json:
    described = {"name": name, "description": fields.get("description"), "parameters": parameters}
    return {"type": "function", "function": described | given(fields, "strict", "defer_loading")}


def tool_call(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
