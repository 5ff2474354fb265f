"""The message classes of inference.proto, and what the proxy reads from a worker's replies."""

from collections.abc import Iterator
from importlib.resources import files
from itertools import islice
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, struct_pb2
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from epd_proxy.wire.body import Json
from epd_proxy.wire.media import Modality
from epd_proxy.wire.replies import TRANSFER_KEYS, loads_object

SERVICE = "vllm.Inference"
ABORTED = 3
MODALITIES: dict[int, Modality] = {1: "image", 2: "video", 3: "audio"}
_FIXED_SIZES = {1: 8, 5: 4}  # In bytes, by wire type.
_MOST_SEARCHED = 2048  # Nested messages. A request of 1 MB can hold 500,000.


def _message_class(name: str) -> Any:
    # Generated code would tie us to one release of protobuf, so the class comes from a descriptor.
    compiled = files(__package__).joinpath("inference.binpb").read_bytes()
    (file,) = descriptor_pb2.FileDescriptorSet.FromString(compiled).file
    file.name = "epd_proxy/inference.proto"
    added = descriptor_pool.Default().AddSerializedFile(file.SerializeToString())
    return message_factory.GetMessageClass(added.message_types_by_name[name])


GenerateRequest = _message_class("GenerateRequest")
GenerateResponse = _message_class("GenerateResponse")


def field_sizes(message: bytes) -> Iterator[tuple[int, int]]:
    """The number and size of each top-level field, without parsing any. Raises DecodeError."""
    at = 0
    while at < len(message):
        tag, start = _varint(message, at)
        if tag & 7 in (0, 2):
            value, start = _varint(message, start)
            size = value if tag & 7 == 2 else 0
        elif (size := _FIXED_SIZES.get(tag & 7, 0)) == 0:
            raise DecodeError
        yield tag >> 3, min(size, len(message) - start)
        at = start + size


def _varint(message: bytes, at: int) -> tuple[int, int]:
    """The varint's value, and the offset after it."""
    value = 0
    for count, byte in enumerate(message[at : at + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, at + count + 1
    raise DecodeError


def from_struct(value: Any) -> Any:
    """Converts a Struct, making whole doubles ints, as workers need. Raises ValueError."""
    if isinstance(value, struct_pb2.Struct):
        return {key: from_struct(item) for key, item in sorted(value.items())}
    if isinstance(value, struct_pb2.ListValue):
        return [from_struct(item) for item in value.items()]
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) < 2**63
    return int(value) if is_whole else value


def parsed(reply: bytes) -> Any:
    try:
        return GenerateResponse.FromString(reply)
    except DecodeError:
        return GenerateResponse()


def has_output(reply: bytes) -> bool:
    """False for a stream's opening message, which has only the prompt's details."""
    return bool(parsed(reply).HasField("outputs"))


def finish_reason(reply: bytes) -> int:
    """The reply's finish reason, which is zero until the answer has ended."""
    return int(parsed(reply).outputs.finish_info.finish_reason)


def transfer_params(finish: Any, key: str) -> Json:
    if text := getattr(finish, f"{key}_json"):
        return loads_object(text.encode())
    return dict(from_struct(getattr(finish, key)))


def read_handoff(reply: bytes) -> Json | None:
    return transfer_params(parsed(reply).outputs.finish_info, "kv_transfer_params") or None


def for_client(reply: bytes) -> tuple[bytes, int]:
    """The reply without what is internal or unknown, and its finish reason."""
    message = parsed(reply)
    message.DiscardUnknownFields()
    if message.prompt_info.media:
        message.prompt_info.ClearField("media")
    if message.outputs.HasField("finish_info"):
        drop_transfer_params(message.outputs.finish_info)
    return bytes(message.SerializeToString()), int(message.outputs.finish_info.finish_reason)


def drop_transfer_params(wrapper: Any) -> None:
    for key in TRANSFER_KEYS:
        wrapper.ClearField(key)
        wrapper.ClearField(f"{key}_json")


def drop_unknown_fields(message: Any) -> bool:
    """Returns whether the message had any field that inference.proto lacks, at any depth."""
    size = message.ByteSize()
    message.DiscardUnknownFields()
    return bool(message.ByteSize() != size)


def unknown_field(message: Any) -> tuple[str, int] | None:
    """The path and number of an unknown field, if a short search finds one."""
    places = [("", message)]
    for path, each in places:  # The list grows meanwhile, so outer messages come first.
        if len(unknown := UnknownFieldSet(each)):
            return path, unknown[0].field_number
        places += islice(_nested(each, path), _MOST_SEARCHED - len(places))
    return None


def _nested(message: Any, path: str) -> Iterator[tuple[str, Any]]:
    for field, value in message.ListFields():
        kind = field.message_type
        if kind is None or kind.GetOptions().map_entry or kind.name == "Struct":
            continue
        where = f"{path}.{field.name}".lstrip(".")
        if field.is_repeated:
            yield from ((f"{where}[{n}]", each) for n, each in enumerate(value))
        else:
            yield where, value
