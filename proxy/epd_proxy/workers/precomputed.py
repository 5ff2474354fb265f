"""Turns the precomputed input of a /generate body into the tensors that SGLang's engine takes."""

import io
from typing import Any

import pybase64
import torch

from epd_proxy.errors import bad_request
from epd_proxy.wire.body import Json
from epd_proxy.wire.sglang.precomputed import MEDIA_FIELDS, check_precomputed
from epd_proxy.wire.tensor_files import UnreadableTensorError, inspect_tensor

_PLAIN_KEYS = ("format", "modality", "hash", "pad_value", "offsets")


def take_precomputed(body: Json) -> dict[str, Json]:
    """Removes each precomputed entry from `body`, and returns them by field."""
    taken = {}
    for key in MEDIA_FIELDS:
        given = body.get(key)
        entry = given[0] if isinstance(given, list) and len(given) == 1 else given
        if not (isinstance(entry, dict) and "format" in entry):
            continue
        ids = body.get("input_ids")
        if not (isinstance(ids, list) and ids and all(type(each) is int for each in ids)):
            raise bad_request(key, "needs the input_ids of one prompt, with placeholders expanded")
        check_precomputed(entry, key, len(ids))
        taken[key] = {
            name: value if name in _PLAIN_KEYS else _tensor(value, f"{key}.{name[:32]}")
            for name, value in entry.items()
            if value is not None
        }
        del body[key]
    return taken


def _tensor(value: Any, where: str) -> torch.Tensor:
    try:
        if not isinstance(value, str):
            return torch.tensor(value)
        payload = pybase64.b64decode(value, validate=True)
        # A tiny file can declare a huge tensor, so it is checked before torch loads it.
        inspect_tensor(payload, allow_npy=False)
        return torch.load(io.BytesIO(payload), map_location="cpu", weights_only=True)
    except UnreadableTensorError as error:
        raise bad_request(where, str(error)) from None
    except Exception:  # torch raises many kinds of exception, which may quote the input.
        raise bad_request(where, "expected numbers, or a torch.save tensor in base64") from None
