"""Metadata arrays, and the `torch.save` container for them, written without torch."""

import io
import math
import struct
import zipfile
from typing import NamedTuple

import pybase64

_MAX_INT64 = 2**63 - 1


class Array(NamedTuple):
    # The list is flat. 2 and 2.0 are kept apart, since they select the worker's dtype.
    values: list[int | float]
    shape: tuple[int, ...]

    def base64(self) -> str:
        return pybase64.b64encode_as_string(torch_save(self))


def is_number(value: object) -> bool:
    if isinstance(value, float):
        return math.isfinite(value)
    return type(value) is int and ~_MAX_INT64 <= value <= _MAX_INT64


def torch_save(array: Array) -> bytes:
    is_float = any(isinstance(number, float) for number in array.values)
    count = len(array.values)
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as files:
        for name, content in (
            ("data.pkl", _tensor_pickle(b"Double" if is_float else b"Long", array.shape)),
            ("byteorder", b"little"),
            ("data/0", struct.pack(f"<{count}{'d' if is_float else 'q'}", *array.values)),
            ("version", b"3\n"),
        ):
            files.writestr(zipfile.ZipInfo(f"archive/{name}"), content)
    return archive.getvalue()


def _tensor_pickle(storage: bytes, shape: tuple[int, ...]) -> bytes:
    """Protocol 2 for `_rebuild_tensor_v2(storage, 0, shape, strides, False, OrderedDict())`."""

    def integer(value: int) -> bytes:
        return b"J" + struct.pack("<i", value)

    def text(value: bytes) -> bytes:
        return b"X" + struct.pack("<I", len(value)) + value

    def group(*items: bytes) -> bytes:
        return b"(" + b"".join(items) + b"t"

    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    storage_id = group(
        text(b"storage"),
        b"ctorch\n%bStorage\n" % storage,
        text(b"0"),
        text(b"cpu"),
        integer(math.prod(shape)),
    )
    arguments = group(
        storage_id + b"Q",
        integer(0),
        group(*map(integer, shape)),
        group(*map(integer, strides)),
        b"\x89",
        b"ccollections\nOrderedDict\n)R",
    )
    return b"\x80\x02ctorch._utils\n_rebuild_tensor_v2\n" + arguments + b"R."
