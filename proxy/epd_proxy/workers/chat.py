"""A chat request as typed values: its settings, its messages and the media items in them."""

import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import orjson
from blake3 import blake3
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import ErrorDetails

from epd_proxy.errors import ProxyError, bad_request
from epd_proxy.wire.body import Json
from epd_proxy.workers.options import MODALITIES

_UUID = re.compile(r"[\w.:=-]{1,128}", re.ASCII)  # A uuid becomes the name of a folder.
# In an error's location, pydantic also names the member of a union that it tried, such as `str` or
# `list[str]`. This matches only the names of fields.
_FIELD_NAME = re.compile(r"(?!str$)[a-z_]+")
_RAW_KEYS = {f"{modality}_url": modality for modality in MODALITIES} | {"input_audio": "audio"}
_EMBEDS_KEYS = {f"{modality}_embeds": modality for modality in MODALITIES}
# These fields change the answer, so the worker refuses them instead of ignoring them.
_UNSUPPORTED = (
    *("tools", "structured_outputs", "logit_bias", "presence_penalty", "frequency_penalty"),
    *("min_p", "min_tokens", "bad_words", "stop_token_ids", "use_beam_search", "echo"),
    *("chat_template", "chat_template_kwargs", "truncate_prompt_tokens"),
    *("mm_processor_kwargs", "media_io_kwargs", "kv_transfer_params", "allowed_token_ids"),
)
# These fields are accepted only with their default value.
_FIXED_DEFAULTS = {
    "skip_special_tokens": True,
    "prompt_logprobs": None,
}

_Count = Annotated[int, Field(ge=1)]
_Stop = Annotated[str, Field(min_length=1, max_length=256)]


class _Schema(BaseModel):
    model_config = ConfigDict(strict=True)


class _Message(_Schema):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    # Without fail_fast, pydantic would build an error for each of millions of bad parts.
    content: str | Annotated[list[Json | str], Field(fail_fast=True)] | None = None


class _StreamOptions(_Schema):
    include_usage: bool | None = None


class Chat(_Schema):
    messages: Annotated[list[_Message], Field(min_length=1, max_length=4096, fail_fast=True)]
    model: str | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    max_tokens: _Count | None = None
    max_completion_tokens: _Count | None = None
    n: Annotated[int, Field(ge=1, le=1)] | None = None
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    seed: Annotated[int, Field(ge=-(2**63), le=2**63 - 1)] | None = None
    stop: _Stop | Annotated[list[_Stop], Field(max_length=16, fail_fast=True)] | None = None
    ignore_eos: bool | None = None
    logprobs: bool | None = None
    top_logprobs: Annotated[int, Field(ge=0, le=20)] | None = None
    return_token_ids: bool | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool = True


@dataclass(frozen=True)
class Item:
    """One media item. Either `url` holds the media, or `embeds` holds its unparsed metadata."""

    where: str
    modality: str
    identifier: str
    url: str | None = None
    embeds: Any = None


@dataclass(frozen=True)
class Request:
    chat: Chat
    conversation: list[Json]  # The messages in the form that the chat template takes.
    items: list[Item]


def parse(body: bytes) -> Request:
    try:
        fields = orjson.loads(body)
        chat = Chat.model_validate(fields)
    except orjson.JSONDecodeError as error:
        raise ProxyError(400, f"invalid request: the body is not JSON: {error}") from None
    except ValidationError as error:
        raise ProxyError(400, f"invalid request: {_explain(error)}") from None
    for key in _UNSUPPORTED:
        if fields.get(key):
            raise bad_request(key, "the built-in workers do not support this")
    for key, default in _FIXED_DEFAULTS.items():
        if fields.get(key) not in (None, default):
            raise bad_request(key, "the built-in workers do not support this")
    if chat.continue_final_message == chat.add_generation_prompt:
        raise bad_request("add_generation_prompt", "must be the opposite of continue_final_message")
    if any(message.get("tool_calls") for message in fields["messages"]):
        raise bad_request("messages", "the built-in workers do not support tool calls")
    if fields.get("response_format") not in (None, {"type": "text"}):
        raise bad_request("response_format", "the built-in workers write only text")
    conversation, items = [], []
    for number, message in enumerate(chat.messages):
        content = []
        parts = message.content if isinstance(message.content, list) else [message.content or ""]
        for index, part in enumerate(parts or [""]):
            read = _read_part(part, f"messages[{number}].content[{index}]")
            if isinstance(read, Item):
                items.append(read)
                content.append({"type": read.modality})
            else:
                content.append({"type": "text", "text": read})
        conversation.append({"role": message.role, "content": content})
    return Request(chat, conversation, items)


def _explain(error: ValidationError) -> str:
    """Names one field and what is wrong with it. pydantic's own text would quote the input."""
    # Each member of a union reports an error. The member that got furthest has the real cause.
    detail = max(error.errors(), key=lambda e: (len(_path(e)), not e["type"].endswith("_type")))
    cause = re.sub(r" or instance of \w+", "", detail["msg"])
    return f"Invalid value at ${''.join(_path(detail))}: {cause}"


def _path(detail: ErrorDetails) -> list[str]:
    return [
        f"[{step}]" if isinstance(step, int) else f".{step}"
        for step in detail["loc"]
        if isinstance(step, int) or _FIELD_NAME.fullmatch(step)
    ]


def _read_part(part: Json | str, where: str) -> Item | str:
    if isinstance(part, str):
        return part
    if part.get("type") in ("text", "input_text") and isinstance(text := part.get("text"), str):
        return text
    uuid = part.get("uuid")
    if uuid is not None and not (isinstance(uuid, str) and _UUID.fullmatch(uuid)):
        raise bad_request(where, "a uuid is 1 to 128 letters, digits or any of _.:=-")
    for key, modality in _RAW_KEYS.items():
        if key in part:
            value = part[key]
            url = value.get("url", value.get("data")) if isinstance(value, dict) else value
            if not isinstance(url, str):
                raise bad_request(where, f"{key} holds no media")
            identifier = f"uuid:{uuid}" if uuid else f"content:{blake3(url.encode()).hexdigest()}"
            return Item(where, modality, identifier, url=url)
    for key, modality in _EMBEDS_KEYS.items():
        if key in part:
            if not uuid:
                raise bad_request(where, "metadata needs the uuid that the encoder was given")
            return Item(where, modality, f"uuid:{uuid}", embeds=part[key])
    raise bad_request(where, "not a text, media or embeds part")
