"""What SGLang's servers do and vLLM's do not: their own routes, refusals and `encoder_handoff`."""

import asyncio
import time
from dataclasses import dataclass
from typing import Literal

from .codec import parse_json, validated
from .engine import Engine
from .errors import WorkerError
from .job import Job, Json, Media
from .options import Settings
from .rooms import POLL_SECONDS
from .store import Store

MEDIA_KEYS = ("image_data", "video_data", "audio_data")
VERSION = "1.0.1"
_MESSAGE_KEYS = ("role", "content", "reasoning_content")
_WAIT_SECONDS = 30  # SGLang waits for 180 s.


@dataclass
class _Encode:
    req_id: str
    part_idx: int
    num_parts: int
    modality: Literal["IMAGE", "VIDEO", "AUDIO"]
    mm_items: list[str | Json]


@dataclass
class _Part:
    modality: Literal["IMAGE", "VIDEO", "AUDIO"]
    items: int


@dataclass
class _Handoff:
    encoder_url: str
    parts: list[_Part]


def info(path: str, settings: Settings) -> Json:
    if path == "/model_info":
        model = {"model_path": settings.model, "served_model_name": settings.model}
        return {**model, "model_type": "qwen3_vl", "reasoning_parser": None}
    limit = settings.max_model_len
    return {"version": VERSION, "max_req_input_len": limit, "incremental_streaming_output": False}


def as_sglang_reply(path: str, reply: Json) -> Json:
    """A whole chat, or a prompt's tokens, with SGLang's fields in place of vLLM's."""
    if path == "/tokenize":
        return {key: reply[key] for key in ("tokens", "count", "max_model_len")}
    if path != "/v1/chat/completions":
        return reply
    choices = [
        {
            **{key: choice[key] for key in ("index", "logprobs", "finish_reason")},
            "message": {key: choice["message"].get(key) for key in _MESSAGE_KEYS},
            "matched_stop": None,
        }
        for choice in reply["choices"]
    ]
    details = {
        "reasoning_tokens": 0,
        "completion_tokens_details": {"reasoning_tokens": 0},
        "prompt_tokens_details": {"cached_tokens": 0},
    }
    heading = {key: reply[key] for key in ("id", "object", "created", "model")}
    return heading | {"choices": choices, "usage": reply["usage"] | details}


async def encode(raw: bytes, url: str, engine: Engine, store: Store) -> None:
    """Answers only once a language server has taken the embeddings."""
    request = validated(parse_json(raw), _Encode)
    urls = [str(each.get("url") if isinstance(each, dict) else each) for each in request.mm_items]
    job = Job([Media(request.modality.lower(), url=each) for each in urls])
    async with engine.run(job, await engine.admit(job), 0):
        room, expires = f"{url}/{request.req_id}", time.time() + _WAIT_SECONDS
        store.leases.put(room, {"urls": urls, "owner": engine.id, "expires": expires})
    try:
        while (part := store.leases.get(room)) and store.is_live(part):
            await asyncio.sleep(POLL_SECONDS)
    finally:
        store.leases.pop(room)


async def admitted(body: Json, role: str, settings: Settings, store: Store) -> Json:
    """The body, with the media that its encoder delivers."""
    entries = [each for key in MEDIA_KEYS for each in _listed(body.get(key))]
    if not settings.takes_precomputed and any(type(e) is dict and "format" in e for e in entries):
        raise WorkerError("unknown field `format`, expected one of `url`, `detail`")
    if role in ("prefill", "decode") and body.get("n") not in (None, 1):
        raise WorkerError("With prefill and decode apart, send separate requests.")
    if body.get("messages") and body.get("stream") and body.get("return_token_ids"):
        raise WorkerError("A streamed chat has no token ids.")
    takes_handoff = settings.connector == "encoder_handoff" and role not in ("decode", "plain")
    if body.get("encoder_handoff") is None:
        if takes_handoff and (entries or _has_media(body)):
            raise WorkerError("Media needs encoder_handoff here.")
        return body
    if not takes_handoff or entries or not (body.get("rid") and body.get("input_ids")):
        raise WorkerError("encoder_handoff needs its own server, a rid, input_ids and no media.")
    handoff, delivered = validated(body["encoder_handoff"], _Handoff), {}
    for index, part in enumerate(handoff.parts):
        room = f"{handoff.encoder_url}/{body['rid']}_local_part_{index}"
        delivered[f"{part.modality.lower()}_data"] = await _take(store, room)
    return {**body, **delivered}


def _has_media(body: Json) -> bool:
    contents = [each.get("content") for each in _listed(body.get("messages")) if type(each) is dict]
    parts = [part for content in contents for part in _listed(content) if type(part) is dict]
    return any(part.get("type") != "text" for part in parts)


async def _take(store: Store, room: str) -> list[str]:
    give_up_at = time.monotonic() + _WAIT_SECONDS
    while not (part := store.leases.pop(room)):
        if time.monotonic() > give_up_at:
            raise WorkerError("No embedding arrived.", 408)
        await asyncio.sleep(POLL_SECONDS)
    return list(part["urls"])


def _listed(value: object) -> list[object]:
    return value if isinstance(value, list) else [value] if value else []
