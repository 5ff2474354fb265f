"""Checks precomputed input on SGLang's /generate, which is then forwarded unchanged.

Values that SGLang would silently ignore are refused, since the caller meant to spare it work.
"""

from typing import Any

from epd_proxy.errors import bad_request
from epd_proxy.wire.body import Json
from epd_proxy.wire.media import Modality

MEDIA_FIELDS: dict[str, Modality] = {
    "image_data": "image",
    "video_data": "video",
    "audio_data": "audio",
}
_FORMATS = ("processor_output", "precomputed_embedding")


def check_precomputed(entry: Json, where: str, length: int | None) -> None:
    """`length` is the number of the prompt's input_ids, or None if it has none."""
    given = {key: value for key, value in entry.items() if value is not None}

    def require(key: str, holds: object, cause: str) -> None:
        if key in given and not holds:
            raise bad_request(f"{where}.{key}", cause)

    if given.get("format") not in _FORMATS:
        raise bad_request(where, f"expected a url, or a format of {' or '.join(_FORMATS)}")
    is_modality = str(given.get("modality")).lower() in ("image", "video", "audio")
    require("modality", is_modality, "expected image, video or audio")
    is_hash = type(given.get("hash")) is int and 0 <= given["hash"] < 2**64
    require("hash", is_hash, "expected an integer from 0 to 2**64 - 1")
    require("pad_value", type(given.get("pad_value")) is int, "expected an integer")
    require("pad_value", "hash" in given, "is ignored without hash")
    require("pad_value", given["format"] == _FORMATS[0], f"is read only for {_FORMATS[0]}")
    for key in ("image_grid_thw", "video_grid_thw"):
        require(key, _shape(given.get(key))[1:] == [3], "expected integers of shape [N, 3]")
    for key in ("offsets", "mrope_positions"):
        require(key, length is not None, "needs input_ids, with placeholders expanded")
    spans = given.get("offsets", [])
    require("offsets", _shape(spans)[1:] == [2], "expected [start, end] pairs of integers")
    is_inside = all(0 <= start <= end < (length or 0) for start, end in spans)
    require("offsets", is_inside, f"must lie within the prompt's {length} tokens, end included")
    fits = _shape(given.get("mrope_positions")) in ([3, length], [3, 1, length])
    require(
        "mrope_positions", fits, f"expected integers of shape [3, {length}] or [3, 1, {length}]"
    )
    require("mrope_positions", "mrope_position_delta" in given, "is ignored without its delta")
    is_one = _shape(given.get("mrope_position_delta")) in ([], [1], [1, 1])
    require("mrope_position_delta", is_one, "expected an integer, or shape [1] or [1, 1]")
    require(
        "mrope_position_delta", "mrope_positions" in given, "is ignored without mrope_positions"
    )


def _shape(value: Any) -> list[int]:
    """The shape of a rectangular array of integers; [-1] for anything else."""
    level, shape = [value], []
    while level and all(isinstance(row, list) and len(row) == len(level[0]) for row in level):
        shape.append(len(level[0]))
        level = [item for row in level for item in row]
    return shape if level and all(type(item) is int for item in level) else [-1]
