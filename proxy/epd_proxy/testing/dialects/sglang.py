"""SGLang's /generate, for one prompt."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from ..codec import validated
from ..errors import WorkerError
from ..job import Json, Media, Result, digest
from ..tokens import Token, from_ids
from .base import DONE, Dialect, Request, event

_PLACEHOLDER = re.compile(r"<\|vision_start\|><\|(image|video)_pad\|><\|vision_end\|>")
_Entries = str | Json | list[str | Json] | None


@dataclass
class _Sampling:
    max_new_tokens: int | None = None
    min_new_tokens: int = 0


@dataclass(kw_only=True)
class _Request(Request):
    text: str | None = None
    input_ids: list[Token] | None = None
    sampling_params: _Sampling | None = None
    rid: str | None = None
    image_data: _Entries = None
    video_data: _Entries = None
    audio_data: _Entries = None


class SglangGenerate(Dialect):
    def __init__(self, body: object, request_id: str, model: str) -> None:
        request = validated(body, _Request)
        if (request.text is None) == (request.input_ids is None):
            raise WorkerError("Give either text or input_ids.")
        text, *prefix = [request.text] if request.text else from_ids(request.input_ids or [])
        parts = [*_in_place(text, [*_media(request)]), *prefix]
        sampling = request.sampling_params or _Sampling()
        limits = {"max_tokens": sampling.max_new_tokens, "min_tokens": sampling.min_new_tokens}
        self.jobs = [request.job(parts, **limits)]
        self._id = request.rid or request_id

    def whole(self, result: Result) -> Json:
        return self._so_far(result, len(result.choices[0]))

    def token(self, result: Result, position: int) -> bytes:
        return event(self._so_far(result, position + 1))

    def closing(self, result: Result) -> bytes:
        return DONE

    def failure(self, error: WorkerError) -> bytes:
        reason = {"type": "abort", "message": str(error), "status_code": error.status}
        return event({"text": "", "meta_info": {"id": self._id, "finish_reason": reason}}) + DONE

    def _so_far(self, result: Result, count: int) -> Json:
        text = result.choices[0][:count]
        reason = {"type": "length", "length": count} if text == result.choices[0] else None
        counts = {"prompt_tokens": result.prompt_tokens, "completion_tokens": count}
        meta = {"id": self._id, "finish_reason": reason, **counts}
        return {"text": text, "output_ids": list(text.encode()), "meta_info": meta}


def _in_place(text: str, items: list[str | Media]) -> list[str | Media]:
    """Each item takes the place of its placeholder. A text with none follows the items."""
    pieces = _PLACEHOLDER.split(text)
    if len(pieces) == 1 or not items:
        return [*items, text]
    if sorted(pieces[1::2]) != sorted(getattr(item, "modality", "") for item in items):
        raise WorkerError("Failed to assemble multimodal inputs: the counts differ.", 500)
    queues = {
        kind: iter([item for item in items if getattr(item, "modality", "") == kind])
        for kind in set(pieces[1::2])
    }
    return [next(queues[piece]) if at % 2 else piece for at, piece in enumerate(pieces) if piece]


def _media(request: _Request) -> Iterator[str | Media]:
    for modality in ("image", "video", "audio"):
        given = getattr(request, f"{modality}_data") or []
        for entry in given if isinstance(given, list) else [given]:
            if isinstance(entry, dict) and "format" in entry:
                yield digest(entry)  # Any change to precomputed input must change the answer.
            else:
                url = str(entry.get("url") if isinstance(entry, dict) else entry)
                yield Media(modality, url=url if ":" in url else f"data:;base64,{url}")
