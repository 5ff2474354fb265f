"""Reads an item's metadata from flat JSON arrays or base64 tensors, and writes it as JSON."""

import io
from collections.abc import Collection
from typing import Any

import numpy
import pybase64
import torch

from epd_proxy.errors import bad_request
from epd_proxy.wire.tensor_files import inspect_tensor
from epd_proxy.wire.tensors import is_number
from epd_proxy.workers.chat import Item
from epd_proxy.workers.families import Metadata
from epd_proxy.workers.store import JsonMetadata

_MAX_VALUES = 1024
_MAX_BASE64 = 16384


def read(item: Item, keys: Collection[str]) -> Metadata:
    if not isinstance(item.embeds, dict) or set(item.embeds) != set(keys):
        cause = f"{item.modality}_embeds must be an object with exactly {', '.join(keys)}"
        raise bad_request(item.where, cause)
    return {key: _tensor(item.embeds[key], f"{item.where}.{key}") for key in keys}


def to_json(metadata: Metadata) -> JsonMetadata:
    return {key: value.tolist() for key, value in metadata.items()}


def _tensor(value: Any, where: str) -> torch.Tensor:
    values = _unpack(value, where) if isinstance(value, str) else value
    is_list = isinstance(values, list) and 0 < len(values) <= _MAX_VALUES
    # orjson reads an integer beyond 64 bits as a float, so floats need the size check too.
    if not (is_list and all(is_number(number) and abs(number) < 2**63 for number in values)):
        raise bad_request(where, "needs a short, flat array of finite numbers")
    is_float = any(isinstance(number, float) for number in values)
    return torch.tensor(values, dtype=torch.float64 if is_float else torch.int64)


def _unpack(text: str, where: str) -> Any:
    if len(text) > _MAX_BASE64:
        raise bad_request(where, "the tensor is too large to be metadata")
    try:
        payload = pybase64.b64decode(text, validate=True)
        # A tiny file can declare a huge tensor, so it is checked before torch loads it.
        inspect_tensor(payload, allow_npy=True)
        if payload.startswith(b"PK"):
            return torch.load(io.BytesIO(payload), map_location="cpu", weights_only=True).tolist()
        return numpy.load(io.BytesIO(payload), allow_pickle=False).tolist()
    except Exception:  # Both loaders raise many kinds of exception, which may quote the input.
        raise bad_request(where, "not a dense tensor from torch.save, in base64") from None
