"""JSON bodies whose media is never parsed or copied.

Nearly all of a body is base64. `Body` lifts those strings out and parses the small remainder;
`dump` writes a tree as pieces, with views of the original bytes in between.
"""

import codecs
import json
import os
import re
from collections.abc import Callable
from typing import Any, Self

import msgspec

from epd_proxy.errors import ProxyError

Json = dict[str, Any]
Buffer = bytes | memoryview

MIN_LIFTED_BYTES = 1024

# A string that starts with `data:`, or the value of a key named `data`.
_OPENING = re.compile(rb'"(?=data:)|"data"\s*:\s*"')
_ENDS_A_KEY = re.compile(rb'"\s*:')
_BACKSLASH = ord("\\")
# Never leaves `dump`, so no client can learn it.
_SPLICE_MARK = os.urandom(16).hex()
_SPLICE_BYTES = _SPLICE_MARK.encode()


class Verbatim(float):
    """A number that is written back as it was spelled, whatever a double makes of it."""

    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = text
        return number


class Spliced:
    """A JSON string made of `prefix` and then `data`, which holds no quote or backslash.

    Like everything that `dump` must convert, it is no dataclass: msgspec writes those itself.
    """

    __slots__ = ("data", "prefix")

    def __init__(self, prefix: str, data: Buffer) -> None:
        self.prefix = prefix
        self.data = data


_decode = msgspec.json.Decoder(float_hook=Verbatim).decode


def loads(data: Buffer) -> Any:
    """What Python's `json` makes of UTF-8, as that is what workers use. Raises ValueError."""
    try:
        try:
            return _decode(data)
        except (msgspec.DecodeError, UnicodeDecodeError):
            # Half a surrogate pair, NaN and integers of thousands of digits are legal there.
            return json.loads(
                str(data, "utf-8"), parse_float=Verbatim, parse_int=_int, parse_constant=Verbatim
            )
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def _int(text: str) -> int | float:
    return int(text) if len(text) < 4000 else Verbatim(text)


def loads_object(data: Buffer) -> Json:
    """A worker's reply; empty if it is anything but a JSON object."""
    try:
        value = loads(data)
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}


class Body:
    """A client's body. Long media-like strings are marks in `tree` until claimed or restored."""

    def __init__(self, raw: bytes) -> None:
        self.raw = raw.removeprefix(codecs.BOM_UTF8)
        self._lifted: dict[str, memoryview] = {}
        self.remainder = self._lift()
        try:
            tree = loads(self.remainder)
        except ValueError:
            # Parse it whole, so that the position in the error is the client's.
            self._lifted.clear()
            tree = _parse_or_refuse(self.raw)
        if not isinstance(tree, dict):
            raise ProxyError(400, "The request body must be a JSON object")
        self.tree: Json = tree

    def claim(self, value: str) -> memoryview | None:
        """The bytes that `value` stands for, if it is a mark. The caller must replace it."""
        return self._lifted.pop(value, None)

    def restore_unclaimed(self) -> None:
        """Put back the long strings that turned out not to be media."""
        if not self._lifted:
            return
        texts = {
            mark: _parse_or_refuse(b'"%b"' % bytes(view), positions=False)
            for mark, view in self._lifted.items()
        }
        self._lifted.clear()
        pending: list[Any] = [self.tree]
        while pending:
            node = pending.pop()
            for key, value in node.items() if isinstance(node, dict) else enumerate(node):
                if isinstance(value, dict | list):
                    pending.append(value)
                elif isinstance(value, str) and value in texts:
                    node[key] = texts[value]

    def _lift(self) -> bytes:
        raw, pieces, copied, position, secret = self.raw, [], 0, 0, ""
        while (at := raw.find(b'"data', position)) >= 0:
            opening = _OPENING.match(raw, at)
            if opening is None or raw[at - 1] == _BACKSLASH:
                position = at + 1
                continue
            start = opening.end()
            end = position = raw.find(b'"', start)
            if end < 0:
                break
            if (
                end - start >= MIN_LIFTED_BYTES
                and raw.find(b"\\", start, end) < 0
                and raw.find(b"\n", start, start + 256) < 0  # `base64` output pasted into JSON
                and not _ENDS_A_KEY.match(raw, end)
            ):
                secret = secret or os.urandom(12).hex()  # so that no client can forge a mark
                mark = f"@{secret}{len(self._lifted)}"
                self._lifted[mark] = memoryview(raw)[start:end]
                pieces += [raw[copied:start], mark.encode()]
                copied = end
        return b"".join([*pieces, raw[copied:]]) if pieces else raw


def _parse_or_refuse(data: bytes, *, positions: bool = True) -> Any:
    try:
        return loads(data)
    except UnicodeDecodeError:
        raise ProxyError(400, "The request body is not valid UTF-8") from None
    except ValueError as error:
        cause = str(error) if positions else "a string holds a control character"
        raise ProxyError(400, f"The request body is not valid JSON: {cause}") from None


def dump(tree: Any, render: Callable[[Any], Any] | None = None) -> list[Buffer]:
    """`tree` as pieces to send in order. `render` gives the JSON value of any other object."""
    spliced: list[Buffer] = []

    def convert(value: Any) -> Any:
        if isinstance(value, Spliced):
            spliced.append(value.data)
            return value.prefix + _SPLICE_MARK
        if isinstance(value, Verbatim):
            return msgspec.Raw(value.text)
        if render is None:
            raise TypeError(f"{type(value).__name__} is not JSON")
        return render(value)

    try:
        text = msgspec.json.encode(tree, enc_hook=convert)
    except UnicodeEncodeError:  # half a surrogate pair, which only an escape can spell
        spliced.clear()
        text = json.dumps(tree, default=convert, separators=(",", ":")).encode()
    if not spliced:
        return [text]
    *between, last = text.split(_SPLICE_BYTES)
    return [*(piece for pair in zip(between, spliced, strict=True) for piece in pair), last]


def dumps(tree: Any) -> bytes:
    return b"".join(dump(tree))
