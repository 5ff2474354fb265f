"""Checks the tensors and metadata that a client sends, before any worker is called."""

import re
from typing import Any

import pybase64

from epd_proxy.errors import ProxyError
from epd_proxy.wire.body import Spliced, plain_number
from epd_proxy.wire.tensor_files import TensorInfo, UnreadableTensorError, inspect_tensor
from epd_proxy.wire.tensors import is_number

_MAX_QUOTED = 200
_MAX_VALUES_PER_PART = 16


def check_prompt_embeds(value: Any, where: str) -> None:
    shape, is_float = _tensor(value, "prompt_embeds", where)
    # Workers drop a batch dimension of one.
    if len(shape) != 2 and not (len(shape) == 3 and shape[0] == 1):
        cause = f"expected 2 dimensions, tokens by hidden size, and got {len(shape)}"
        raise _refusal("prompt_embeds", where, cause)
    if not is_float:
        raise _refusal("prompt_embeds", where, "expected a floating-point tensor")


def check_media_embeds(value: Any, field: str, where: str) -> None:
    """Accepts null, a tensor, or an object of tensors and metadata arrays."""
    if not isinstance(value, dict):
        if value is not None:
            _tensor(value, field, where)
        return
    if len(value) > _MAX_VALUES_PER_PART:
        raise _refusal(field, where, f"has more than {_MAX_VALUES_PER_PART} keys")
    for name, item in value.items():
        place = f"{where}.{_printable(name[:32])}"
        if not isinstance(item, list):
            _tensor(item, field, place)
        elif not item or not all(is_number(plain_number(number)) for number in item):
            raise _refusal(field, place, "expected a flat array of finite numbers within int64")


def _tensor(value: Any, field: str, where: str) -> TensorInfo:
    value = value.data if isinstance(value, Spliced) else value
    if not isinstance(value, str | memoryview) or not value:
        raise _refusal(field, where, "expected a tensor in base64")
    try:
        payload = pybase64.b64decode(value, validate=True)
    except ValueError:
        raise _refusal(field, where, "not standard base64 without line breaks") from None
    try:
        return inspect_tensor(payload, allow_npy=field in ("image_embeds", "video_embeds"))
    except UnreadableTensorError as error:
        quoted = f": {_printable(error.quoted[:_MAX_QUOTED])}" if error.quoted else ""
        if (cut := len(error.quoted) - _MAX_QUOTED) > 0:
            quoted += f"... ({cut} characters cut)"
        raise _refusal(field, where, f"{error}{quoted}") from None


def _refusal(field: str, where: str, cause: str) -> ProxyError:
    return ProxyError(400, f"{where[-96:]}: {cause}", field)


def _printable(text: str) -> str:
    """Keeps only characters that JSON writes in one byte, to bound the error's size."""
    return re.sub(r'[^ -~]|["\\]', "?", text)
