"""JSON bodies whose media is never parsed or copied.

Nearly all of a body is base64. `Body` lifts those strings out and parses the small remainder;
`dump` writes a tree as pieces, with views of the original bytes in between.
"""

import codecs
import gc
import json
import os
import re
from collections.abc import Callable
from typing import Any

import msgspec

from epd_proxy.config.schema import Limits
from epd_proxy.errors import ProxyError

Json = dict[str, Any]
Buffer = bytes | memoryview

MIN_LIFTED_BYTES = 1024

# The start of a string that begins with `data:`, or of the value of a key named `data`.
_MEDIA_STRING = re.compile(rb'"data(?<!\\"data)(?::|"\s*:\s*"())')
_ENDS_A_KEY = re.compile(rb'"\s*:')
_BLOCK_BYTES = 128 * 1024
_SHORT_BYTES = 4096
# This mark never leaves `dump`, so no client can learn it.
_SPLICE_MARK = os.urandom(16).hex()
_SPLICE_BYTES = _SPLICE_MARK.encode()


class Spliced:
    """A JSON string made of `prefix` and then `data`, which holds no quote or backslash.

    Like everything that `dump` must convert, it is no dataclass: msgspec writes those itself.
    """

    __slots__ = ("data", "prefix")

    def __init__(self, prefix: str, data: Buffer) -> None:
        self.prefix = prefix
        self.data = data


# A client's fractions stay text, so that they arrive as spelled whatever a double makes of them.
_decode_exactly = msgspec.json.Decoder(float_hook=msgspec.Raw).decode


def loads(data: Buffer) -> Any:
    """What Python's `json` makes of UTF-8, as that is what workers use. Raises ValueError."""
    try:
        return _decode_exactly(data)
    except (msgspec.DecodeError, UnicodeDecodeError):
        # Half a surrogate pair, NaN and integers of thousands of digits are legal there.
        exact = msgspec.Raw
        return json.loads(
            str(data, "utf-8"), parse_float=exact, parse_int=_int, parse_constant=exact
        )


def _int(text: str) -> int | msgspec.Raw:
    return int(text) if len(text) < 4000 else msgspec.Raw(text)


def plain_number(value: Any) -> Any:
    """A value from `loads`, with a fraction as a float."""
    return float(bytes(value)) if isinstance(value, msgspec.Raw) else value


class Body:
    """A client's body. Long media-like strings are marks in `tree` until claimed or restored."""

    def __init__(self, raw: bytes, limits: Limits) -> None:
        remainder = raw = self.raw = raw.removeprefix(codecs.BOM_UTF8)
        self.lifted: dict[str, memoryview] = {}  # What each mark stands for.
        if found := _MEDIA_STRING.search(raw):
            remainder = self._lift(found)
        # A value of two bytes takes up to a hundred once parsed, so values are counted first.
        most = limits.max_json_values
        if len(remainder) > most and sum(map(remainder.count, b",[{")) > most:
            raise ProxyError(
                400, f"The request body has over {most} values (limits.max_json_values)"
            )
        try:
            try:
                tree = loads(remainder)
            except ValueError:
                # Parse it whole, so that the position in the error is the client's.
                self.lifted.clear()
                tree = _parse_or_refuse(self.raw)
        except RecursionError:
            raise _too_deep(limits) from None
        if not isinstance(tree, dict):
            raise ProxyError(400, "The request body must be a JSON object")
        # Counting brackets is quicker than a walk, and clears nearly every short body.
        levels = limits.max_nesting
        is_short = len(remainder) < _SHORT_BYTES
        is_flat = is_short and remainder.count(b"{") + remainder.count(b"[") <= levels
        if not is_flat and _is_deeper_than(levels, tree):
            raise _too_deep(limits)
        self.tree: Json = tree

    def is_mark(self, value: str) -> bool:
        return value in self.lifted

    def claim(self, value: str) -> memoryview | None:
        """The bytes that `value` stands for, if it is a mark. The caller must replace it."""
        return self.lifted.pop(value, None)

    def restore_unclaimed(self) -> None:
        """Put back the long strings that turned out not to be media."""
        texts = {
            mark: _parse_or_refuse(b'"%b"' % bytes(view), positions=False)
            for mark, view in self.lifted.items()
        }
        self.lifted.clear()
        pending: list[Any] = [self.tree]
        while pending:
            node = pending.pop()
            for key, value in node.items() if isinstance(node, dict) else enumerate(node):
                if isinstance(value, dict | list):
                    pending.append(value)
                elif isinstance(value, str) and value in texts:
                    node[key] = texts[value]

    def _lift(self, found: re.Match[bytes] | None) -> bytes:
        """The body with a mark in place of each long string that may be media."""
        pieces: list[bytes] = []
        raw, lifted, view, copied = self.raw, self.lifted, memoryview(self.raw), 0
        secret = os.urandom(12).hex()  # No client can forge a mark without it.
        while found is not None:
            start = found.end() if found.lastindex else found.start() + 1
            end = raw.find(b'"', start, start + _BLOCK_BYTES)
            if end >= 0:
                has_escape = raw.find(b"\\", start, end) >= 0
            else:
                end, has_escape = _next_quote(raw, start)
                if end < 0:
                    break
            if (
                end - start >= MIN_LIFTED_BYTES
                and not has_escape
                and raw.find(b"\n", start, start + 256) < 0  # `base64` output, pasted into JSON.
                and not _ENDS_A_KEY.match(raw, end)
            ):
                mark = f"@{secret}{start}"
                lifted[mark] = view[start:end]
                pieces += (raw[copied:start], mark.encode())
                copied = end
            found = _MEDIA_STRING.search(raw, end)
        return b"".join([*pieces, raw[copied:]]) if pieces else raw


def _next_quote(raw: bytes, start: int) -> tuple[int, bool]:
    """Its place or -1, and whether a backslash comes before it."""
    # Block by block, so that the second search finds its bytes in the processor's cache.
    while (stop := start + _BLOCK_BYTES) < len(raw) and raw.find(b'"', start, stop) < 0:
        if raw.find(b"\\", start, stop) >= 0:
            return raw.find(b'"', stop), True
        start = stop
    end = raw.find(b'"', start)
    return end, raw.find(b"\\", start, end) >= 0


def _is_deeper_than(limit: int, tree: Json) -> bool:
    level: list[Any] = [tree]
    for _ in range(limit):
        # This lists the items of all the containers in one call to C.
        if not (level := gc.get_referents(*level)):
            return False
    return any(isinstance(value, dict | list) for value in level)


def _too_deep(limits: Limits) -> ProxyError:
    levels = limits.max_nesting
    return ProxyError(400, f"The request body is nested over {levels} deep (limits.max_nesting)")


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
        if isinstance(value, msgspec.Raw):  # msgspec writes these itself, but `json` cannot.
            return f"{_SPLICE_MARK}={bytes(value).decode()}"
        if render is None:
            raise TypeError(f"{type(value).__name__} is not JSON")
        return render(value)

    try:
        text = msgspec.json.encode(tree, enc_hook=convert)
    except UnicodeEncodeError:  # Half a surrogate pair can only be written as an escape.
        spliced.clear()
        text = json.dumps(tree, default=convert, separators=(",", ":")).encode()
        text = re.sub(rb'"%b=([^"]*)"' % _SPLICE_BYTES, rb"\1", text)
    if not spliced:
        return [text]
    pieces: list[Buffer] = [b""] * (2 * len(spliced) + 1)
    pieces[::2], pieces[1::2] = text.split(_SPLICE_BYTES), spliced
    return pieces


def dumps(tree: Any) -> bytes:
    return b"".join(dump(tree))
