"""Reads the shape and type of a saved tensor. Nothing is executed, and torch is not needed."""

import io
import math
import pickletools
import re
import struct
import zipfile
from typing import Any, NamedTuple

_HOW_TO_SAVE = "save a dense tensor with torch.save(tensor.to_dense().contiguous(), file)"
_LEGACY_MAGIC = b"\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19"
_NPY_MAGIC = b"\x93NUMPY"
_NPY_HEADER = re.compile(
    rb"\{'descr': '[<>|=]([fiub])([1248])', 'fortran_order': (?:True|False), "
    rb"'shape': \(([\d, ]{0,200})\), \}"
)
_MAX_ENTRIES = 64
_MAX_PICKLE_BYTES = 4096  # The pickle of a real tensor takes about 160.
_MAX_RANK = 32
# Bytes per element, by the name of a storage class or of a dtype.
_FLOATS = {"Double": 8, "Float": 4, "Half": 2, "BFloat16": 2}
_OTHERS = {"Long": 8, "Int": 4, "Short": 2, "Char": 1, "Byte": 1, "Bool": 1}
_STORAGES = {f"torch {name}Storage": size for name, size in (_FLOATS | _OTHERS).items()}
_NEWER_DTYPE = re.compile(r"torch (float|uint)(8|16|32|64)\w{0,16}")
_CONSTANTS: dict[str, Any] = {
    "NONE": None,
    "NEWTRUE": True,
    "NEWFALSE": False,
    "EMPTY_TUPLE": (),
    "EMPTY_DICT": {},
}
_LITERALS = frozenset({"BININT", "BININT1", "BININT2", "LONG1", "BINUNICODE", "SHORT_BINUNICODE"})


class UnreadableTensorError(ValueError):
    """`quoted` is text that came from the payload or about it, and may be of any length."""

    def __init__(self, cause: str, quoted: str = "") -> None:
        super().__init__(cause)
        self.quoted = quoted


class TensorInfo(NamedTuple):
    shape: tuple[int, ...]
    is_float: bool


class _Call(NamedTuple):
    function: Any
    arguments: Any


_NO_HOOKS = _Call("collections OrderedDict", ())


def inspect_tensor(payload: bytes, *, allow_npy: bool) -> TensorInfo:
    if payload.startswith(b"PK\x03\x04"):
        info = _inspect_archive(payload)
    elif payload.startswith(_NPY_MAGIC) and allow_npy:
        info = _inspect_npy(payload)
    elif _LEGACY_MAGIC in payload[:32]:
        raise UnreadableTensorError(f"torch's legacy format is not read; {_HOW_TO_SAVE}")
    else:
        kinds = "torch.save or numpy.save" if allow_npy else "torch.save"
        raise UnreadableTensorError(f"not a tensor from {kinds}")
    if 0 in info.shape:
        raise UnreadableTensorError("the tensor is empty")
    return info


def _inspect_npy(payload: bytes) -> TensorInfo:
    start = 10 if payload[6:7] == b"\x01" else 12
    end = start + int.from_bytes(payload[8:start], "little")
    header = _NPY_HEADER.match(payload, start, end)
    if header is None:
        raise UnreadableTensorError("not a .npy array of numbers")
    shape = tuple(map(int, re.findall(rb"\d+", header[3])))
    if math.prod(shape) * int(header[2]) > len(payload) - end:
        raise UnreadableTensorError("the shape claims more than the payload holds")
    return TensorInfo(shape, header[1] == b"f")


def _inspect_archive(payload: bytes) -> TensorInfo:
    if payload.count(b"PK\x01\x02") > _MAX_ENTRIES:
        raise UnreadableTensorError("the archive holds more than one tensor")
    try:
        with zipfile.ZipFile(io.BytesIO(payload)) as archive:
            entries = {info.filename.partition("/")[2]: info for info in archive.infolist()}
            if len(entries) < len(archive.infolist()) or "data.pkl" not in entries:
                raise UnreadableTensorError("the archive holds no tensor")
            # torch never compresses, and only then do the sizes prove anything.
            for info in entries.values():
                if info.compress_type or not info.file_size == info.compress_size <= len(payload):
                    raise UnreadableTensorError(f"the archive is compressed; {_HOW_TO_SAVE}")
            with archive.open(entries["data.pkl"]) as file:
                saved = _unpickle(file.read(_MAX_PICKLE_BYTES))
    except UnreadableTensorError:
        raise
    except (
        zipfile.BadZipFile,
        ValueError,
        OSError,
        EOFError,
        RuntimeError,
        OverflowError,
        struct.error,
    ) as error:
        raise UnreadableTensorError("the archive is cut short or damaged", str(error)) from None
    return _describe(saved, {name: info.file_size for name, info in entries.items()})


def _unpickle(pickled: bytes) -> Any:
    """Reads a pickle without running it: a global becomes a string, and a call a _Call."""
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[Any, Any] = {}

    def pop_from(start: int) -> tuple[Any, ...]:
        popped = tuple(stack[start:])
        del stack[start:]
        return popped

    try:
        for opcode, argument, _ in pickletools.genops(pickled):
            match name := opcode.name:
                case _ if name == "GLOBAL" or name in _LITERALS:
                    stack.append(argument)
                case _ if name in _CONSTANTS:
                    stack.append(_CONSTANTS[name])
                case "MARK":
                    marks.append(len(stack))
                case "TUPLE":
                    stack.append(pop_from(marks.pop()))
                case "TUPLE1" | "TUPLE2" | "TUPLE3":
                    stack.append(pop_from(-int(name[-1])))
                case "REDUCE":
                    stack.append(_Call(*pop_from(-2)))
                case "BINPUT" | "LONG_BINPUT":
                    memo[argument] = stack[-1]
                case "BINGET" | "LONG_BINGET":
                    stack.append(memo[argument])
                case "PROTO" | "BINPERSID" | "STOP":
                    pass
                case _:
                    raise UnreadableTensorError("the archive holds something other than one tensor")
        return stack[0] if len(stack) == 1 else None
    except (LookupError, TypeError):
        raise UnreadableTensorError("the archive is cut short or damaged") from None


def _describe(saved: Any, sizes: dict[str, int]) -> TensorInfo:
    # Every argument is pinned, so that no other call can hide among them.
    match saved:
        case _Call("torch._utils _rebuild_parameter", (_Call() as tensor, bool(), hooks)) if (
            hooks == _NO_HOOKS
        ):
            saved = tensor
    match saved:
        case _Call(
            "torch._utils _rebuild_tensor_v2" | "torch._utils _rebuild_tensor_v3",
            (storage, offset, shape, strides, bool(), hooks, *rest),
        ) if hooks == _NO_HOOKS and len(rest) == saved.function.endswith("3"):
            dtype = rest[0] if rest else None
        case _Call(str(function), _) if "sparse" in function:
            raise UnreadableTensorError(f"sparse tensors are not read; {_HOW_TO_SAVE}")
        case _:
            named = saved.function if isinstance(saved, _Call) else ""
            quoted = named if isinstance(named, str) else ""
            raise UnreadableTensorError("the archive holds something other than a tensor", quoted)
    stored, is_float = _elements_stored(storage, dtype, sizes)
    if not (_are_counts(shape) and _are_counts(strides) and _are_counts((offset,))) or len(
        shape
    ) != len(strides):
        raise UnreadableTensorError("the tensor's shape is not valid")
    last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    # With a stride of 0, a few bytes could claim any size, which the worker would allocate.
    if 0 not in shape and (last >= stored or math.prod(shape) > stored):
        raise UnreadableTensorError(f"the shape claims more than the payload holds; {_HOW_TO_SAVE}")
    return TensorInfo(shape, is_float)


def _elements_stored(storage: Any, dtype: Any, sizes: dict[str, int]) -> tuple[int, bool]:
    match storage:
        case ("storage", str(kind), str(key), str(), int(count)) if f"data/{key}" in sizes:
            size = sizes[f"data/{key}"]
        case _:
            raise UnreadableTensorError("the archive lacks the tensor's data")
    if dtype is None and kind in _STORAGES:
        width, claimed = _STORAGES[kind], count * _STORAGES[kind]
        is_float = kind.removeprefix("torch ").removesuffix("Storage") in _FLOATS
    elif isinstance(dtype, str) and (newer := _NEWER_DTYPE.fullmatch(dtype)):
        width, claimed, is_float = int(newer[2]) // 8, count, newer[1] == "float"
    else:
        raise UnreadableTensorError("the tensor's type is not a real number", kind)
    if claimed != size:
        raise UnreadableTensorError("the shape claims more than the payload holds, or less")
    return size // width, is_float


def _are_counts(values: Any) -> bool:
    return (
        type(values) is tuple
        and len(values) <= _MAX_RANK
        and all(type(value) is int and 0 <= value < 2**63 for value in values)
    )
