"""The proxy's own request log as a trace."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from epd_proxy.loadgen.media import PIXELS_PER_BYTE, SyntheticMedia
from epd_proxy.loadgen.request_log import read_log
from epd_proxy.loadgen.traces.recorded import MAX_TOKENS, Piece, Recorded
from epd_proxy.wire.body import Json

_GENERATES = re.compile(r"/(completions|messages|responses|invocations|generate(stream)?)$", re.I)
_NOT_THE_REQUESTS_FAULT = (429, 499)
_PIXELS_BEHIND_A_URL = 1024 * 1024
_LEFT_OUT = (
    "Requests that generate no text, or were refused before they were planned, are left out."
)


def read(path: Path, notes: list[str]) -> Iterator[Recorded]:
    keys_by_size: dict[int, str] = {}
    for number, line in enumerate(read_log(path, notes)):
        if not _is_load(line):
            if _LEFT_OUT not in notes:
                notes.append(_LEFT_OUT)
            continue
        tokens = line["tokens"] or {}
        prompt = tokens.get("prompt") or round(line["estimated_tokens"] or 0)
        pieces = line["prefix"] or [(f"request {number}", 1)]
        if line["format_version"] == 1:
            shape = [*_guessed_media(line["items"], number, keys_by_size), *_shape(pieces, [])]
        else:
            shape = _shape(pieces, line["inputs"])
        yield Recorded(
            line["time"],
            shape=shape,
            prompt_tokens=min(prompt, MAX_TOKENS) or None,
            output_tokens=min(tokens.get("output", 0), MAX_TOKENS) or None,
            model=line["model"],
        )


def _is_load(line: Json) -> bool:
    """A valid request counts as load even if the fleet failed to serve it."""
    status = line["status"]
    was_valid = status in _NOT_THE_REQUESTS_FAULT or status >= 500
    return bool(
        _GENERATES.search(line["route"]) and (status == 200 or (was_valid and line["prefix"]))
    )


def _shape(pieces: list[tuple[str, float]], inputs: list[Json]) -> list[Piece | SyntheticMedia]:
    media: dict[int, list[SyntheticMedia]] = defaultdict(list)
    for item in inputs:
        synthetic = SyntheticMedia(
            item["hash"], item["modality"], item["pixels"], item["bytes"] * 3 // 4
        )
        media[min(item["piece"], len(pieces) - 1)].append(synthetic)
    shape: list[Piece | SyntheticMedia] = []
    start = 0.0
    for index, (key, end) in enumerate(pieces):
        # A piece with media has little text, since the media ends the piece.
        shape += (Piece(key, 1 if index in media else max(end - start, 1)), *media.get(index, ()))
        start = end
    return shape


def _guessed_media(
    items: list[Json], number: int, keys_by_size: dict[int, str]
) -> Iterator[SyntheticMedia]:
    """Version 1 has no media hashes, so a repeated item is recognised by its size in bytes."""
    for index, item in enumerate(items):
        size = item["bytes"] * 3 // 4
        if item["outcome"] == "encoded" or size not in keys_by_size:
            keys_by_size[size] = f"{number} {index}"
        pixels = size * PIXELS_PER_BYTE or _PIXELS_BEHIND_A_URL
        yield SyntheticMedia(keys_by_size[size], "image", pixels, size)
