"""The token-in, token-out dialect, with media in `content_parts`."""

import time
from base64 import b64decode, b64encode
from dataclasses import dataclass

from .. import layouts
from ..codec import validated
from ..errors import WorkerError
from ..job import Json, Media, Prompt, Result
from ..tokens import Token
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
    input_audio: dict[str, str] | None = None


@dataclass(kw_only=True)
class _Request(Request):
    token_ids: list[Token]
    sampling_params: _Sampling
    content_parts: list[_Part] | None = None
    features: Json | None = None
    mm_processor_kwargs: Json | None = None
    media_io_kwargs: Json | None = None
    return_prompt_features: bool = False
    stream_options: StreamOptions | None = None


class Generate(Dialect):
    def __init__(self, body: object, request_id: str, model: str) -> None:
        request = validated(body, _Request)
        self._ids, self._asks_for_layout = request.token_ids, request.return_prompt_features
        media = [_media(part) for part in request.content_parts or ()]
        if self._asks_for_layout and (request.stream or request.features or not media):
            raise WorkerError("return_prompt_features needs raw media, and no stream.")
        if request.features is None:
            parts = layouts.with_media(request.token_ids, media)
        else:
            parts = layouts.with_spans(request.token_ids, _spans(request.features))
        sampling = request.sampling_params
        request.stop = sampling.stop
        limits = {"max_tokens": sampling.max_tokens, "min_tokens": sampling.min_tokens}
        options = {
            "processor_options": request.mm_processor_kwargs or {},
            "io_options": request.media_io_kwargs or {},
        }
        self.jobs = [request.job(parts, choices=sampling.n, **limits, **options)]
        self._layout: Json = {}
        self._options = request.stream_options or StreamOptions()
        self._head = {"request_id": f"generate-tokens-{request_id}", "output_mode": "tokens"}
        self._model = model

    def admitted(self, prompt: Prompt) -> None:
        if self._asks_for_layout:
            ids, spans = layouts.lay_out(self._ids, prompt)
            features: Json = {"mm_hashes": {}, "mm_placeholders": {}, "mm_metadata": {}}
            for span in spans:
                place = {"offset": span.offset, "length": span.length, "is_embed": None}
                values = (span.identifier, place, b64encode(span.metadata).decode())
                for key, value in zip(features, values, strict=True):
                    features[key].setdefault(span.modality, []).append(value)
            self._layout = {"prompt_token_ids": ids, "features": features}

    def whole(self, result: Result) -> Json:
        choices = [_choice(*each, result.finish_reason) for each in enumerate(result.choices)]
        return {
            **self._head,
            "model": self._model,
            "created": int(time.time()),
            "choices": choices,
            "usage": usage(result),
            **transfer_params(result),
            **self._layout,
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


def _media(part: _Part) -> Media:
    if part.type == "input_audio" and (sound := part.input_audio):
        return Media(
            "audio", part.uuid, f"data:audio/{sound.get('format')};base64,{sound.get('data')}"
        )
    if part.type not in _MODALITIES:
        raise WorkerError("This type of part is not supported.", param="content_parts")
    return Media(_MODALITIES[part.type], part.uuid, part.url)


def _spans(features: Json) -> list[layouts.Span]:
    try:
        return [
            layouts.Span(modality, name, place["offset"], place["length"], b64decode(metadata))
            for modality, names in features["mm_hashes"].items()
            for name, place, metadata in zip(
                names,
                features["mm_placeholders"][modality],
                features["mm_metadata"][modality],
                strict=True,
            )
        ]
    except (LookupError, TypeError, ValueError, AttributeError):
        raise WorkerError(
            "This worker takes only an encoder's features.", param="features"
        ) from None


def _choice(index: int, text: str, reason: str | None) -> Json:
    ids = list(text.encode())
    return {"index": index, "token_ids": ids, "logprobs": None, "finish_reason": reason}
