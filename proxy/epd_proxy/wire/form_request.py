"""Multipart bodies. They are written anew, so that a worker reads exactly the parts that we saw."""

import os
from dataclasses import dataclass, field

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from epd_proxy.errors import ProxyError, bad_request
from epd_proxy.wire.apis import Api
from epd_proxy.wire.apis.base import is_true
from epd_proxy.wire.body import Buffer, Json, dumps, loads
from epd_proxy.wire.request import Output, Request
from epd_proxy.wire.rewrite import Rewrite
from epd_proxy.wire.sanitise import INTERNAL_KEYS
from epd_proxy.wire.usage import Meter

_MAX_PARTS = 1000
_MAX_FIELD_BYTES = 64 * 1024
_MAX_PIECES = 100_000
_TOTAL, _RUNNING = "stream_include_usage", "stream_continuous_usage_stats"
_PACKED_SOUND_BYTES_PER_SECOND = 16_000  # An MP3 of 128 kbit/s.


@dataclass
class _Part:
    headers: dict[bytes, bytes] = field(default_factory=dict)
    pieces: list[Buffer] = field(default_factory=list)

    def field_value(self, name: str) -> bytes:
        if sum(map(len, self.pieces)) > _MAX_FIELD_BYTES:
            raise bad_request(name, "is too long")
        return b"".join(self.pieces)


class FormRequest(Request):
    def __init__(self, api: Api, raw: bytes, content_type: str) -> None:
        super().__init__(api, None, len(raw))
        self._boundary = os.urandom(16).hex().encode()
        self.content_type = f"multipart/form-data; boundary={self._boundary.decode()}"
        self._pieces: list[Buffer] = []
        self._switches: dict[str, bool] = {}
        for part in _parse(raw, content_type):
            options = parse_options_header(part.headers.get(b"content-disposition"))[1]
            name = options.get(b"name", b"").decode("utf-8", "replace")
            # A key may also be spelled vllm_xargs[key].
            if any(key in name for key in INTERNAL_KEYS):
                continue
            if name in ("stream", _TOTAL, _RUNNING):
                self._switches[name] = is_true(part.field_value(name).decode("utf-8", "replace"))
            elif name == "model":
                self.model = part.field_value(name).decode("utf-8", "replace")
            elif name == "file":
                self.sound_seconds = _seconds_of(part)
            elif name == "vllm_xargs":
                part.pieces = [_without_internal_keys(part.field_value(name))]
            self._add(part)
        self.is_stream = self._switches.get("stream", False)

    def meter(self, *, is_running: bool, is_isolated: bool) -> Meter:
        if not self.is_stream:
            return Meter(is_text=True)
        has_total = self._switches.get(_TOTAL, False)
        has_running = has_total and self._switches.get(_RUNNING, False)
        for name, is_on in ((_TOTAL, True), (_RUNNING, is_running or has_running)):
            heading = {b"content-disposition": b'form-data; name="%b"' % name.encode()}
            self._add(_Part(heading, [dumps(is_on)]))  # Of two fields, workers take the last.
        return Meter(hides_total=not has_total, hides_running=is_running and not has_running)

    def body(self, rewrite: Rewrite | None, added: Json | None, output: Output) -> list[Buffer]:
        return [*self._pieces, b"--%b--\r\n" % self._boundary]

    def _add(self, part: _Part) -> None:
        head = b"".join(b"%b: %b\r\n" % header for header in part.headers.items())
        self._pieces += [b"--%b\r\n%b\r\n" % (self._boundary, head), *part.pieces, b"\r\n"]


def _seconds_of(file: _Part) -> float:
    start = b"".join(piece[:32] for piece in file.pieces[:32])
    is_wav = start[:4] == b"RIFF" and start[12:16] == b"fmt "
    rate = is_wav and int.from_bytes(start[28:32], "little")
    return sum(map(len, file.pieces)) / max(rate, _PACKED_SOUND_BYTES_PER_SECOND)


def _without_internal_keys(text: bytes) -> bytes:
    try:
        return dumps({key: v for key, v in loads(text).items() if key not in INTERNAL_KEYS})
    except (ValueError, RecursionError, AttributeError):
        return b"{}"


def _parse(raw: bytes, content_type: str) -> list[_Part]:
    parts: list[_Part] = []
    name, value, ended = bytearray(), bytearray(), []

    def begin_part() -> None:
        parts.append(_Part())
        if len(parts) > _MAX_PARTS:
            raise ValueError("too many parts")

    def end_header() -> None:
        if bytes(name).lower() in (b"content-disposition", b"content-type"):
            parts[-1].headers[bytes(name).lower()] = bytes(value)
        name.clear()
        value.clear()

    def take_data(data: bytes, start: int, end: int) -> None:
        parts[-1].pieces.append(memoryview(data)[start:end])
        # The parser cuts the data wherever it resembles the boundary.
        if len(parts[-1].pieces) > _MAX_PIECES:
            raise ValueError("too many near-boundaries")

    try:
        kind, options = parse_options_header(content_type)
        if kind.lower() == b"multipart/form-data" and options.get(b"boundary"):
            MultipartParser(
                options[b"boundary"],
                {
                    "on_part_begin": begin_part,
                    "on_header_field": lambda data, start, end: name.extend(data[start:end]),
                    "on_header_value": lambda data, start, end: value.extend(data[start:end]),
                    "on_header_end": end_header,
                    "on_part_data": take_data,
                    "on_end": lambda: ended.append(True),
                },
            ).write(raw)
    except (FormParserError, ValueError):
        ended.clear()
    if not ended:
        raise ProxyError(400, "The request body must be complete multipart/form-data")
    return parts
