"""The routes that one worker answers alone: tokenizing, pooling and transcription."""

import email
import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from email.message import Message as MimePart

import pybase64

from .codec import parse_json, validated
from .dialects.base import Request
from .dialects.chat import Message, conversation
from .dialects.messages import CountRequest
from .engine import Engine
from .errors import WorkerError
from .job import Job, Json, Media, Result
from .options import Settings
from .tokens import Token, detokenize, prompt_length, tokenize


@dataclass(frozen=True)
class Call:
    raw: bytes
    content_type: str
    engine: Engine
    settings: Settings

    async def compute(self, model: str | None, parts: list[str | Media]) -> Result:
        job = Job(parts, model)
        async with self.engine.run(job, await self.engine.admit(job), 0) as result:
            return result


@dataclass
class _Content:
    content: list[str | Json]


@dataclass(kw_only=True)
class _Request(Request):
    prompt: str | None = None
    messages: list[Message] | None = None
    tools: list[Json] | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool = True
    tokens: list[Token] | None = None
    input: str | list[str] | None = None
    query: str | _Content | None = None
    text_1: str | _Content | None = None
    documents: str | _Content | list[str | _Content] | None = None
    text_2: str | _Content | list[str | _Content] | None = None
    top_n: int = 0


def _read(call: Call) -> _Request:
    return validated(parse_json(call.raw), _Request)


async def _tokenize(call: Call) -> Json:
    request = _read(call)
    is_sglang = call.settings.engine == "sglang"
    if is_sglang and request.continue_final_message and not request.add_generation_prompt:
        raise WorkerError("continue_final_message needs add_generation_prompt.")
    text: list[str | Media] = [request.prompt or ""]
    chat = conversation(request.messages or [], request.tools, request.continue_final_message)
    parts = list(chat) or text
    ids = tokenize(await call.engine.admit(request.job(parts), must_fit=is_sglang))
    limit = call.settings.max_model_len
    return {"count": len(ids), "max_model_len": limit, "tokens": ids, "token_strs": None}


async def _detokenize(call: Call) -> Json:
    request = _read(call)
    await call.engine.admit(request.job([]))
    return {"prompt": detokenize(request.tokens or [])}


async def _count_tokens(call: Call) -> Json:
    request = validated(parse_json(call.raw), CountRequest)
    count = prompt_length(await call.engine.admit(request.job(request.parts())))
    return {"input_tokens": count, "context_management": {"original_input_tokens": count}}


async def _embeddings(call: Call) -> Json:
    request = _read(call)
    texts = [request.input] if isinstance(request.input, str) else request.input or []
    prompts: list[list[str | Media]] = [[text] for text in texts]
    if request.messages:
        prompts = [list(conversation(request.messages))]
    results = [await call.compute(request.model, parts) for parts in prompts]
    data = [
        {"index": index, "object": "embedding", "embedding": _vector(result)}
        for index, result in enumerate(results)
    ]
    return _listed(call, "embd", data, results)


async def _score(call: Call) -> Json:
    results = await _pairs(call, _read(call))
    data = [
        {"index": index, "object": "score", "score": _relevance(result)}
        for index, result in enumerate(results)
    ]
    return _listed(call, "score", data, results)


async def _rerank(call: Call) -> Json:
    request = _read(call)
    results = await _pairs(call, request)
    ranked = sorted(enumerate(map(_relevance, results)), key=lambda pair: -pair[1])
    documents = list(map(_document, _documents(request)))
    best = [
        {"index": index, "document": documents[index], "relevance_score": score}
        for index, score in ranked[: request.top_n or None]
    ]
    return {"id": f"score-{results[0].choices[0]}", **_totals(call, results), "results": best}


async def _transcribe(call: Call) -> Json:
    form = email.message_from_bytes(
        f"Content-Type: {call.content_type}\r\n\r\n".encode() + call.raw
    )
    fields = {_name(part): part.get_payload(decode=True) for part in form.walk()}
    file, model = fields.get("file"), fields.get("model")
    if not isinstance(file, bytes) or not file:
        raise WorkerError("The form needs a file.", param="file")
    sound = Media("audio", url="data:audio/wav;base64," + pybase64.b64encode_as_string(file))
    name = model.decode(errors="replace") if isinstance(model, bytes) else None
    return {"text": (await call.compute(name, [sound])).choices[0]}


async def _pairs(call: Call, request: _Request) -> list[Result]:
    query, documents = request.query or request.text_1, _documents(request)
    if not query or not documents:
        raise WorkerError("A query and documents are needed.")
    return [
        await call.compute(request.model, list(conversation([_message(query), _message(each)])))
        for each in documents
    ]


def _documents(request: _Request) -> list[str | _Content]:
    given = request.documents or request.text_2 or []
    return given if isinstance(given, list) else [given]


def _document(given: str | _Content) -> Json:
    if isinstance(given, str):
        return {"text": given, "multi_modal": None}
    return {"text": None, "multi_modal": given.content}


def _message(given: str | _Content) -> Message:
    return Message("user", given if isinstance(given, str) else given.content)


def _name(part: MimePart) -> object:
    return part.get_param("name", header="content-disposition")


def _vector(result: Result) -> list[float]:
    values = [ord(letter) - ord("m") - 0.5 for letter in result.choices[0]]
    return [value / math.hypot(*values) for value in values]


def _relevance(result: Result) -> float:
    return sum(value**2 for value in _vector(result) if value > 0)


def _listed(call: Call, prefix: str, data: list[Json], results: list[Result]) -> Json:
    """The id and the time do not vary, so that a test can compare two replies whole."""
    totals = _totals(call, results)
    totals["usage"] |= {"completion_tokens": 0, "completion_tokens_details": None}
    heading = {"id": f"{prefix}-{results[0].choices[0]}", "object": "list", "created": 0}
    return {**heading, "data": data, **totals}


def _totals(call: Call, results: list[Result]) -> Json:
    if not results:
        raise WorkerError("The input is empty.")
    count = sum(result.prompt_tokens for result in results)
    return {"model": call.settings.model, "usage": {"prompt_tokens": count, "total_tokens": count}}


SIDE_ROUTES: dict[str, Callable[[Call], Awaitable[Json]]] = {
    "/tokenize": _tokenize,
    "/detokenize": _detokenize,
    "/v1/messages/count_tokens": _count_tokens,
    "/v1/embeddings": _embeddings,
    **dict.fromkeys(("/score", "/v1/score"), _score),
    **dict.fromkeys(("/rerank", "/v1/rerank", "/v2/rerank"), _rerank),
    **dict.fromkeys(("/v1/audio/transcriptions", "/v1/audio/translations"), _transcribe),
}
