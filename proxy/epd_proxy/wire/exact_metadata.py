"""The cases in which an encoder's metadata says all that a consumer takes from the media.

A consumer does not refuse metadata that lacks a value. It assumes one, and gives another answer:
for a video that comes with only its grid, it assumes two frames a second. So each case here has
been compared with a plain server (`tests/interop/test_exact_media.py`), and all else goes raw.
"""

from typing import Any

from epd_proxy.wire.tensors import is_number


def is_exact(modality: str, metadata: dict[str, Any]) -> bool:
    """Also checks the values, since a malformed grid kills the consumer's engine."""
    if modality == "image":
        return len(metadata) == 1 and _is_counts(metadata.get("image_grid_thw"), 3)
    match modality, metadata:
        case "video", {"video_grid_thw": grid, "timestamps": times} if len(metadata) == 2:
            return _is_counts(grid, 3) and _is_numbers(times, grid[0])
        case "video", {"video_grid_thw": grid, "second_per_grid_ts": step} if len(metadata) == 2:
            return _is_counts(grid, 3) and _is_numbers(step, 1)
        case "audio", {"audio_feature_lengths": size} | {"audio_num_tokens": size}:
            return len(metadata) == 1 and _is_counts(size, 1)
    return False


def _is_counts(values: Any, length: int) -> bool:
    if type(values) is not list or len(values) != length:
        return False
    for value in values:  # noqa: SIM110 (a generator would take three times as long)
        if type(value) is not int or not 0 < value < 2**31:
            return False
    return True


def _is_numbers(values: Any, length: int) -> bool:
    return type(values) is list and len(values) == length and all(map(is_number, values))
