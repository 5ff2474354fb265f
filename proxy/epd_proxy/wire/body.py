"""JSON bodies whose media is never parsed or copied.

Nearly all of a body is base64. `Body` lifts those strings out, leaves a *sentinel* in place of
each, and parses the small remainder. `dump` writes a tree as pieces, with views of the original
bytes in between.

A call into C blocks every other request, even from a thread. So each such call here is either
bounded by the limits on the remainder, or made block by block.
"""

import codecs
import gc
import io
import json
import os
import re
from collections.abc import Callable
from typing import Any

import msgspec

from epd_proxy.config.schema import Limits
from epd_proxy.errors import ProxyError
from epd_proxy.wire.json_weight import MOST_PER_BYTE, STRING_WEIGHT, weight

Json = dict[str, Any]
Buffer = bytes | memoryview

MIN_LIFTED_BYTES = 1024

# The start of a string that begins with `data:`, or of the value of a key named `data`.
_MEDIA_STRING = re.compile(rb'"data(?<!\\"data)(?::|"\s*:\s*"())(?=[^"]{64})')
# Also matches any other base64, such as a tensor, but is slower to search for.
_BASE64_STRING = re.compile(rb'"(?<!\\")(?:data(?::|"\s*:\s*"())|[A-Za-z0-9+/]{64})')
_ENDS_A_KEY = re.compile(rb'"\s*:')
# The escapes that JSON writers and `base64` put in media, and what each stands for.
_MEDIA_ESCAPES = {rb"\/": b"/", rb"\n": b"", rb"\r": b"", rb"\u002B": b"+", rb"\u003d": b"="}
_WIDE_CHARACTER_STARTS = (*range(0xF0, 0xF5), rb"\ud", rb"\uD")
_PRINTABLE = bytes(range(0x20, 0x7F))
_BLOCK_BYTES = 128 * 1024
_LIGHT_BYTES = 128 * 1024  # A remainder of this size is quick to parse, whatever is in it.
_UNESCAPED_ABOVE_BYTES = 2**20
_BYTES_PER_VALUE, _BYTES_PER_CONTAINER, _BYTES_PER_WEIGHT = 80, 190, 32
# This sentinel never leaves `dump`, so no client can learn it.
_SPLICE_SENTINEL = os.urandom(16).hex()
_SPLICE_BYTES = _SPLICE_SENTINEL.encode()


class Spliced:
    """A JSON string made of `prefix`, `data` and `suffix`. `data` holds no quote or backslash.

    It must not be a dataclass, because msgspec would then write it without calling `dump`'s hook.
    """

    __slots__ = ("data", "prefix", "suffix")

    def __init__(self, prefix: str, data: Buffer, suffix: str = "") -> None:
        self.prefix = prefix
        self.data = data
        self.suffix = suffix


# A client's fractions stay as text, so that they reach the worker exactly as spelled.
_decode_exactly = msgspec.json.Decoder(float_hook=msgspec.Raw).decode


def loads(data: Buffer) -> Any:
    """Parses all that Python's `json` accepts, as workers do. Raises ValueError."""
    try:
        return _decode_exactly(data)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return _loads_loosely(data)


def _loads_loosely(data: Buffer) -> Any:
    """Also accepts half surrogate pairs, NaN and huge integers, which workers allow."""
    exact = msgspec.Raw
    return json.loads(str(data, "utf-8"), parse_float=exact, parse_int=_int, parse_constant=exact)


def _int(text: str) -> int | msgspec.Raw:
    return int(text) if len(text) < 4000 else msgspec.Raw(text)


def plain_number(value: Any) -> Any:
    """Converts a fraction that `loads` left as text into a float."""
    return float(bytes(value)) if isinstance(value, msgspec.Raw) else value


class Body:
    """A client's body. In `tree`, long strings are sentinels until claimed or restored."""

    tree: Json
    has_spliced_text = False  # Whether some restored strings are `Spliced` rather than `str`.

    def __init__(self, raw: bytes, limits: Limits) -> None:
        """Only finds the media. Call `parse` next."""
        self.raw: Buffer = raw
        self.memory = len(raw)  # The estimated bytes in memory, which grow during parsing.
        self.lifted: dict[str, memoryview] = {}  # The bytes behind each sentinel.
        self._spellings: dict[str, memoryview] = {}  # Lifted strings with their original escapes.
        self._limits = limits
        self._text = raw
        if len(raw) > _LIGHT_BYTES or b'"data' in raw or raw.startswith(codecs.BOM_UTF8):
            self._text = self._lift(raw)
        elif len(raw) > limits.max_text_bytes:
            raise self._too_much_text()
        self.memory += _memory_for(self._text)

    @property
    def is_heavy(self) -> bool:
        """Whether parsing the body, and checking its tensors, could block the event loop."""
        return len(self._text) > _LIGHT_BYTES or (bool(self.lifted) and b"_embeds" in self._text)

    def parse(self) -> Json:
        text, self._text, limits = self._text, b"", self._limits
        most = limits.max_json_values
        cost = weight(text, most) if len(text) * MOST_PER_BYTE > most // 10 else 0
        if cost > most:
            raise self._too_many_values()
        try:
            try:
                tree = _decode_exactly(text)
            except (msgspec.DecodeError, UnicodeDecodeError):
                tree = self._parse_loosely(text, cost)
        except RecursionError:
            raise self._too_deep() from None
        if type(tree) is not dict:
            raise ProxyError(400, "The request body must be a JSON object")
        self._text_bytes = len(text)
        level, is_too_deep, size = [tree], True, 0
        for _ in range(limits.max_nesting):
            # This lists the items of all the containers in one call to C.
            if not (items := gc.get_referents(*level)):
                is_too_deep = False
                break
            containers, values, level = len(level), len(items), items
            size += _BYTES_PER_VALUE * values
            size += _BYTES_PER_CONTAINER * (containers if containers < values else values)
        self.memory += max(size, cost * _BYTES_PER_WEIGHT)
        if is_too_deep and any(isinstance(value, dict | list) for value in level):
            raise self._too_deep()
        self.tree = tree
        return tree

    def claim(self, value: str) -> memoryview | None:
        """The bytes behind `value`, if it is a sentinel. The caller must then replace it."""
        return self.lifted.pop(value, None)

    def restore_unclaimed(self) -> None:
        """Put back the long strings that turned out not to be media."""
        views = {
            sentinel: self._spellings.get(sentinel, view) for sentinel, view in self.lifted.items()
        }
        self.lifted.clear()
        room = self._limits.max_text_bytes - self._text_bytes
        self.has_spliced_text = sum(map(len, views.values())) > room
        texts: dict[str, object] = {}
        for sentinel, view in views.items():
            if self.has_spliced_text and sentinel not in self._spellings and _is_printable(view):
                texts[sentinel] = Spliced("", view)  # Such a string is usually a tensor or a file.
                continue
            if (room := room - len(view)) < 0:
                raise self._too_much_text()
            text = b'"%b"' % bytes(view)
            self.memory += _memory_for(text)
            texts[sentinel] = _parse_or_refuse(text, "a string holds a control character")
        pending: list[Any] = [self.tree] if texts else []
        while pending:
            node = pending.pop()
            for key, value in node.items() if isinstance(node, dict) else enumerate(node):
                if isinstance(value, dict | list):
                    pending.append(value)
                elif isinstance(value, str) and value in texts:
                    node[key] = texts[value]

    def _lift(self, raw: bytes) -> bytes:
        """The body with a sentinel in place of each long string that may be media."""
        pieces: list[bytes] = []
        view, lifted, limits = memoryview(raw), self.lifted, self._limits
        copied = end = len(codecs.BOM_UTF8) if raw.startswith(codecs.BOM_UTF8) else 0
        self.raw = view[copied:]
        # The search stops at the horizon. Each lifted string moves the horizon by its length.
        horizon, strings_left = copied + limits.max_text_bytes, limits.max_json_values
        search = (_BASE64_STRING if len(raw) > horizon else _MEDIA_STRING).search
        secret = os.urandom(12).hex()  # This keeps clients from forging a sentinel.
        while (found := search(raw, end, horizon)) is not None:
            if (strings_left := strings_left - STRING_WEIGHT) < 0:
                raise self._too_many_values()
            start = found.end() if found.lastindex else found.start() + 1
            if (end := raw.find(b'"', start, start + _BLOCK_BYTES)) >= 0:
                has_escape = raw.find(b"\\", start, end) >= 0
            else:
                end, has_escape = _next_quote(raw, start)
                if end < 0:
                    break
            if (
                end - start < MIN_LIFTED_BYTES
                or raw.find(b"\n", start, start + 256) >= 0  # `base64` output, pasted into JSON.
                or _ENDS_A_KEY.match(raw, end, end + _BLOCK_BYTES)
            ):
                continue
            sentinel, data = f"@{secret}{start}", view[start:end]
            if has_escape:
                # In a small body the parser is left to undo the escapes.
                if len(raw) < _UNESCAPED_ABOVE_BYTES or not (plain := _unescaped(raw, start, end)):
                    continue
                self._spellings[sentinel], data = data, memoryview(plain)
                self.memory += len(plain)
            lifted[sentinel] = data
            pieces += (raw[copied:start], sentinel.encode())
            copied, horizon = end, horizon + end - start
        if len(raw) > horizon:
            raise self._too_much_text()
        return b"".join([*pieces, raw[copied:]]) if pieces else raw[copied:]

    def _parse_loosely(self, text: bytes, cost: int) -> Any:
        # This parser is several times slower, and so is the writer that such a body needs.
        if cost > self._limits.max_json_values // 10:
            cause = "so it may have only a tenth of limits.max_json_values"
            raise ProxyError(400, f"The request body is not strict JSON in UTF-8, {cause}")
        if not self.lifted:
            return _parse_or_refuse(text)
        try:
            return _loads_loosely(text)
        except ValueError:
            if len(self.raw) > _UNESCAPED_ABOVE_BYTES:
                raise ProxyError(400, "The request body is not valid JSON in UTF-8") from None
        self.lifted.clear()  # Parse the whole body, so that the error has the true position.
        return _parse_or_refuse(self.raw)

    def _too_much_text(self) -> ProxyError:
        cause = f"over {self._limits.max_text_bytes} bytes that are not media"
        return ProxyError(413, f"The request body has {cause} (limits.max_text_bytes)")

    def _too_many_values(self) -> ProxyError:
        cause = f"values count for over {self._limits.max_json_values}"
        return ProxyError(400, f"The request body's {cause} (limits.max_json_values)")

    def _too_deep(self) -> ProxyError:
        cause = f"nested over {self._limits.max_nesting} deep"
        return ProxyError(400, f"The request body is {cause} (limits.max_nesting)")


def _next_quote(raw: bytes, start: int) -> tuple[int, bool]:
    """The next quote's index or -1, and whether any backslash comes before it."""
    has_escape = False
    # Going block by block lets the second search find its bytes in the processor's cache.
    for at in range(start, len(raw), _BLOCK_BYTES):
        end = raw.find(b'"', at, at + _BLOCK_BYTES)
        has_escape = has_escape or raw.find(b"\\", at, at + _BLOCK_BYTES if end < 0 else end) >= 0
        if end >= 0:
            return end, has_escape
    return -1, has_escape


def _unescaped(raw: bytes, start: int, end: int) -> bytes | None:
    """The unescaped bytes of a string, or None if it has escapes that media never has."""
    plain = io.BytesIO()
    while start < end:
        stop = min(start + _BLOCK_BYTES, end)
        if stop < end and (cut := raw.find(b"\\", stop - 6, stop)) >= 0:
            stop = cut  # An escape must not be cut in two.
        block = raw[start:stop]
        if b"\\\\" in block or block.endswith(b"\\"):
            return None
        for escape, character in _MEDIA_ESCAPES.items():
            if b"\\" in block:
                block = block.replace(escape, character)
        if b"\\" in block:
            return None
        plain.write(block.replace(b" ", b""))
        start = stop
    return plain.getvalue()


def _is_printable(view: memoryview) -> bool:
    blocks = (bytes(view[at : at + _BLOCK_BYTES]) for at in range(0, len(view), _BLOCK_BYTES))
    return not any(block.translate(None, _PRINTABLE) for block in blocks)


def _memory_for(text: bytes) -> int:
    """Estimates the bytes that the text takes as Python strings, plus its copy for a worker.

    One emoji makes Python keep its whole string at four bytes a character, and as UTF-8 besides.
    """
    if text.isascii() and b"\\u" not in text:
        return 2 * len(text)
    return len(text) * (7 if any(start in text for start in _WIDE_CHARACTER_STARTS) else 4)


def _parse_or_refuse(data: Buffer, cause: str | None = None) -> Any:
    try:
        return loads(data)
    except UnicodeDecodeError:
        raise ProxyError(400, "The request body is not valid UTF-8") from None
    except ValueError as error:
        raise ProxyError(400, f"The request body is not valid JSON: {cause or error}") from None


def dump(tree: Any, render: Callable[[Any], Any] | None = None) -> list[Buffer]:
    """Writes `tree` as pieces to send in order. `render` converts objects that are not JSON."""
    spliced: list[Buffer] = []

    def convert(value: Any) -> Any:
        if isinstance(value, Spliced):
            spliced.append(value.data)
            return value.prefix + _SPLICE_SENTINEL + value.suffix
        if isinstance(value, msgspec.Raw):  # msgspec writes these itself, but `json` cannot.
            return f"{_SPLICE_SENTINEL}={bytes(value).decode()}"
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
