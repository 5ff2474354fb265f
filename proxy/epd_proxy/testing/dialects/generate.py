"""The token-in, token-out dialect, with media in `content_parts`."""

import time
from dataclasses import dataclass

from ..codec import validated
from ..errors import WorkerError
from ..job import Json, Media, Result
from ..tokens import Token, from_ids
from .base import (
    DONE,
    Choices,
    Dialect,
    Request,
    StreamOptions,
    Temperature,
    event,
    transfer_params,
    usage,
)

_MODALITIES = {"image_url": "image", "video_url": "video", "audio_url": "audio"}


@dataclass
class _Sampling:
    n: Choices = 1
    temperature: Temperature | None = None
    max_tokens: int | None = None
    min_tokens: int = 0
    stop: str | list[str] | None = None


@dataclass
class _Part:
    type: str = ""
    url: str | None = None
    uuid: str | None = None


@dataclass(kw_only=True)
class _Request(Request):
    token_ids: list[Token]
    sampling_params: _Sampling
    content_parts: list[_Part] | None = None
    features: Json | None = None
    stream_options: StreamOptions | None = None


class Generate(Dialect):
    def __init__(self, body: object, request_id: str, model: str) -> None:
        request = validated(body, _Request)
        if request.features is not None:
            raise WorkerError("This worker does not accept features.", param="features")
        media = [
            Media(_MODALITIES[part.type], part.uuid, part.url)
            for part in request.content_parts or ()
            if part.type in _MODALITIES  # vLLM skips the others silently.
        ]
        sampling = request.sampling_params
        request.stop = sampling.stop
        limits = {"max_tokens": sampling.max_tokens, "min_tokens": sampling.min_tokens}
        parts: list[str | Media] = [*media, *from_ids(request.token_ids)]
        self.jobs = [request.job(parts, choices=sampling.n, **limits)]
        self._options = request.stream_options or StreamOptions()
        self._head = {"request_id": f"generate-tokens-{request_id}", "output_mode": "tokens"}
        self._model = model

    def whole(self, result: Result) -> Json:
        choices = [_choice(*each, result.finish_reason) for each in enumerate(result.choices)]
        return {
            **self._head,
            "model": self._model,
            "created": int(time.time()),
            "choices": choices,
            "usage": usage(result),
            **transfer_params(result),
        }

    def token(self, result: Result, position: int) -> bytes:
        reason = result.finish_reason if position + 1 == len(result.choices[0]) else None
        return b"".join(
            event({**self._head, "choices": [_choice(index, text[position], reason)]})
            for index, text in enumerate(result.choices)
        )

    def closing(self, result: Result) -> bytes:
        last = event({**self._head, "choices": [], "usage": usage(result)})
        return last + DONE if self._options.include_usage else DONE


def _choice(index: int, text: str, reason: str | None) -> Json:
    ids = list(text.encode())
    return {"index": index, "token_ids": ids, "logprobs": None, "finish_reason": reason}
