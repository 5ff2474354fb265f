"""Reads the metadata of `*_embeds` parts: flat arrays, or `torch.save` in base64."""

import io
import math
import pickle
import struct
import zipfile
from collections.abc import Collection
from contextlib import suppress
from typing import Any, NamedTuple

from .errors import WorkerError
from .media import decode_base64

# The first field of each modality decides the number of placeholder tokens.
FIELDS = {
    "image": ("image_grid_thw",),
    "video": ("video_grid_thw", "timestamps"),
    "audio": ("audio_feature_lengths",),
}
_MAX_TENSOR_BYTES = 128 << 20
_STORAGES = {
    "LongStorage": "q",
    "IntStorage": "i",
    "DoubleStorage": "d",
    "FloatStorage": "f",
    "HalfStorage": "e",
    "BFloat16Storage": "e",  # Only embeddings use it, and their values are never interpreted.
}


class Tensor(NamedTuple):
    shape: tuple[int, ...]
    code: str
    data: bytes


class _Reader(pickle.Unpickler):
    """Unpickles a saved tensor without torch, and refuses any other class or function."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda storage, offset, shape, *_: (storage, offset, shape)
        if (module, name) == ("collections", "OrderedDict"):
            return lambda: None
        if module == "torch" and name in _STORAGES:
            return _STORAGES[name]
        raise pickle.UnpicklingError(name)

    def persistent_load(self, pid: Any) -> Any:
        return pid


def read_tensor(text: str, modality: str) -> Tensor:
    saved = decode_base64(text)
    with suppress(Exception):  # A damaged archive or pickle can raise almost anything.
        archive = zipfile.ZipFile(io.BytesIO(saved))
        if sum(entry.file_size for entry in archive.infolist()) <= _MAX_TENSOR_BYTES:
            root = archive.namelist()[0].partition("/")[0]
            reader = _Reader(io.BytesIO(archive.read(f"{root}/data.pkl")))
            (_, code, key, _, _), offset, shape = reader.load()
            width = struct.calcsize(f"<{code}")
            size = width * math.prod(shape)
            data = archive.read(f"{root}/data/{key}")[offset * width :][:size]
            if len(data) == size:
                return Tensor(tuple(shape), code, data)
    raise WorkerError(
        "The value is not a tensor written by torch.save.", param=f"{modality}_embeds"
    )


def read_metadata(modality: str, embeds: object, forms: Collection[str]) -> dict[str, list[float]]:
    if not isinstance(embeds, dict):
        raise WorkerError(f"{modality}_embeds must be an object or a string.")
    fields = FIELDS[modality]
    for key, value in embeds.items():
        form = "base64" if isinstance(value, str) else "json"
        if form not in forms:
            raise WorkerError(f"{key} cannot be given as {form}.")
        if form == "json" and key not in fields:
            raise WorkerError(f"{key} is not a metadata field, so it cannot be an array.")
    if missing := [key for key in fields if key not in embeds]:
        raise WorkerError(f"{modality}_embeds lacks {', '.join(missing)}.")
    return {key: _numbers(modality, key, embeds[key]) for key in fields}


def _numbers(modality: str, key: str, value: object) -> list[float]:
    if isinstance(value, str):
        shape, code, data = read_tensor(value, modality)
        if len(shape) != 1:
            raise WorkerError(f"{key} must have one dimension.")
        value = list(struct.unpack(f"<{shape[0]}{code}", data))
    if isinstance(value, list):
        with suppress(TypeError, ValueError, OverflowError):
            # vLLM's schema turns true and "4" into integers before it checks them.
            numbers = [item if isinstance(item, float) else int(item) for item in value]
            if all(abs(number) < 2**63 for number in numbers):
                return numbers
    raise WorkerError(f"{key} must be a flat array of finite numbers.")
