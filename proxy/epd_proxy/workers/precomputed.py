"""Turns the precomputed input of a /generate body into what SGLang's engine takes.

Sizes that disagree would kill the engine, so all sizes are checked. The checks need the model's
layout, which is known only for Qwen-VL.
"""

import io
import math
from itertools import accumulate, groupby, pairwise
from typing import Any, NamedTuple

import pybase64
import torch

from epd_proxy.errors import bad_request
from epd_proxy.wire.body import Json
from epd_proxy.wire.sglang.precomputed import MEDIA_FIELDS, check_precomputed
from epd_proxy.wire.tensor_files import UnreadableTensorError, inspect_tensor

_MODEL_TYPES = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe")
_PIXELS = {"image": "pixel_values", "video": "pixel_values_videos"}
_EMBEDDINGS = ("feature", "precomputed_embeddings")
_KEPT = ("hash", "pad_value", "mrope_positions", "mrope_position_delta")
# A processor's output also has these keys, which only repeat what the request says.
_DROPPED = ("format", "modality", "input_ids", "attention_mask", "mm_token_type_ids")


class Layout(NamedTuple):
    tokens: dict[str, int]  # The placeholder of each modality.
    merge: int  # A token is this many patches high and wide.
    patch_width: int
    embedding_width: int
    context: int


def layout_of(config: Any, context: int) -> Layout | None:
    """`config` is the model's Transformers configuration."""
    if config.model_type not in _MODEL_TYPES:
        return None
    vision = config.vision_config
    depths = 1 + len(getattr(vision, "deepstack_visual_indexes", ()))
    return Layout(
        {"image": config.image_token_id, "video": config.video_token_id},
        vision.spatial_merge_size,
        3 * vision.temporal_patch_size * vision.patch_size**2,
        config.get_text_config().hidden_size * depths,
        context,
    )


def take_precomputed(body: Json, layout: Layout | None) -> dict[str, Json]:
    """Removes each precomputed entry from `body`, and returns them by field."""
    taken = {}
    for key, modality in MEDIA_FIELDS.items():
        given = body.get(key)
        entry = given[0] if isinstance(given, list) and len(given) == 1 else given
        if not (isinstance(entry, dict) and "format" in entry):
            continue
        if layout is None or modality not in layout.tokens:
            raise bad_request(key, "precomputed input is taken for Qwen-VL's pictures and videos")
        ids = body.get("input_ids")
        if not (isinstance(ids, list) and ids and all(type(each) is int for each in ids)):
            raise bad_request(key, "needs the input_ids of one prompt, with placeholders expanded")
        check_precomputed(entry, key, len(ids))
        filled = {name: value for name, value in entry.items() if value is not None}
        taken[key] = _for_engine(filled, key, modality, ids, layout)
        del body[key]
        _check_positions(filled, key, len(ids), _most_new_tokens(body, layout), layout.context)
    if taken and (raw := next(filter(body.get, MEDIA_FIELDS), None)):
        raise bad_request(raw, "raw media cannot stand beside precomputed input")
    if len(taken) > 1:
        spans = sorted(span for entry in taken.values() for span in entry["offsets"])
        if any(before[1] >= after[0] for before, after in pairwise(spans)):
            raise bad_request("video_data.offsets", "overlap those of image_data")
        # The engine separates embeddings from pixels only between requests, and dies on a request
        # that has both.
        if len({"precomputed_embeddings" in entry for entry in taken.values()}) > 1:
            raise bad_request("video_data", "must be an embedding exactly if image_data is one")
        if "mrope_positions" in taken["video_data"]:
            raise bad_request("video_data.mrope_positions", "beside pictures, goes in image_data")
    return taken


def _most_new_tokens(body: Json, layout: Layout) -> int:
    sampling = body.get("sampling_params") or {}
    most = sampling.get("max_new_tokens") if isinstance(sampling, dict) else None
    return max(most, 1) if type(most) is int else layout.context


def _for_engine(entry: Json, where: str, modality: str, ids: list[int], layout: Layout) -> Json:
    grid_key, pixels_key = f"{modality}_grid_thw", _PIXELS[modality]
    tensor_keys = [key for key in (pixels_key, *_EMBEDDINGS) if key in entry]
    known = (*_KEPT, *_DROPPED, *tensor_keys, grid_key, "offsets", "second_per_grid_ts")
    if unknown := next((key for key in entry if key not in known), None):
        raise bad_request(f"{where}.{unknown[:32]}", "is not a field of precomputed input")
    if len(tensor_keys) != 1 or grid_key not in entry:
        raise bad_request(where, f"needs {grid_key}, and either {pixels_key} or feature")
    grids, merge = entry[grid_key], layout.merge
    if any(min(grid) < 1 or grid[1] % merge or grid[2] % merge for grid in grids):
        cause = f"expected positive sizes, with height and width multiples of {merge}"
        raise bad_request(f"{where}.{grid_key}", cause)
    counts = [math.prod(grid) // merge**2 for grid in grids]
    spans = entry.get("offsets") or _runs(ids, layout.tokens[modality])
    _check_spans(spans, counts, f"{where}.offsets", is_whole=modality == "image")
    # Qwen's models read an embedding only under this name, within a processor's output.
    name, shape = "precomputed_embeddings", (sum(counts), layout.embedding_width)
    if tensor_keys == [pixels_key]:
        name, shape = pixels_key, (sum(counts) * merge**2, layout.patch_width)
    made = {key: entry[key] for key in _KEPT if key in entry} | {
        "format": "processor_output",
        "modality": modality,
        "offsets": spans,
        grid_key: torch.tensor(grids),
        name: _tensor(entry[tensor_keys[0]], f"{where}.{tensor_keys[0]}", shape),
    }
    if (seconds := entry.get("second_per_grid_ts")) is not None:
        if type(seconds) is not list or [*map(_is_duration, seconds)] != [True] * len(grids):
            raise bad_request(f"{where}.second_per_grid_ts", "expected seconds for each video")
        made["second_per_grid_ts"] = torch.tensor(seconds)
    return made


def _runs(ids: list[int], token: int) -> list[list[int]]:
    runs = (list(run) for key, run in groupby(range(len(ids)), ids.__getitem__) if key == token)
    return [[run[0], run[-1]] for run in runs]


def _check_spans(spans: list[list[int]], counts: list[int], where: str, *, is_whole: bool) -> None:
    """A picture fills one span, and a video one or more."""
    ends, wanted = list(accumulate(end - start + 1 for start, end in spans)), [*accumulate(counts)]
    fits = ends == wanted if is_whole else ends[-1:] == wanted[-1:] and set(wanted) <= set(ends)
    if not fits or any(before[1] >= after[0] for before, after in pairwise(spans)):
        raise bad_request(where, f"must cover, in order, the {wanted[-1]} tokens of the grids")


def _check_positions(entry: Json, where: str, length: int, new: int, context: int) -> None:
    """The engine looks up every position in a table, including the positions of the answer."""
    if "mrope_positions" not in entry:
        return
    try:
        positions = torch.tensor(entry["mrope_positions"])
        following = length + int(torch.tensor(entry["mrope_position_delta"]))
        last = following + min(new, context - length)
        fits = (
            0 <= positions.min() <= positions.max() < context and 0 <= following < last <= context
        )
    except (OverflowError, RuntimeError, ValueError):
        fits = False
    if not fits:
        cause = f"all positions, the answer's by its delta too, must be from 0 to {context - 1}"
        raise bad_request(f"{where}.mrope_positions", cause)


def _is_duration(value: object) -> bool:
    return isinstance(value, int | float) and 0 < value <= 60


def _tensor(value: object, where: str, shape: tuple[int, int]) -> torch.Tensor:
    try:
        payload = pybase64.b64decode(value if isinstance(value, str) else "?", validate=True)
        # A tiny file can declare a huge tensor, so it is checked before torch loads it.
        if inspect_tensor(payload, allow_npy=False) == (shape, True):
            tensor = torch.load(io.BytesIO(payload), map_location="cpu", weights_only=True)
            if tensor.isfinite().all():
                return tensor
    except UnreadableTensorError as error:
        raise bad_request(where, str(error)) from None
    except Exception:  # torch raises many kinds of exception, which may quote the input.
        raise bad_request(where, "expected a tensor from torch.save, in base64") from None
    raise bad_request(where, f"expected finite floating-point values of shape {list(shape)}")
