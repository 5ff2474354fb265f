"""Requests that are as costly to read as their size allows. Each maker takes that size in bytes."""

import base64
import gzip
import io
import json
import struct
import zipfile
from collections.abc import Callable
from typing import NamedTuple

from epd_proxy.wire.tensors import Array, torch_save

CHAT, COMPLETIONS, FORM = "/v1/chat/completions", "/v1/completions", "/v1/audio/transcriptions"
MODEL = "costly"
_START = b'{"model":"%b",' % MODEL.encode()


class Costly(NamedTuple):
    body: bytes
    path: str = CHAT
    headers: dict[str, str] | None = None


def _filled(unit: bytes, size: int) -> bytes:
    return unit * max(size // len(unit), 1)


def _parts(parts: bytes) -> Costly:
    return Costly(_START + b'"messages":[{"role":"user","content":[%b]}]}' % parts)


def _text(text: bytes) -> Costly:
    return _parts(b'{"type":"text","text":"%b"}' % text)


def _values(unit: bytes, size: int, last: bytes = b"0") -> Costly:
    return Costly(_START + b'"prompt":"a","x":[%b%b]}' % (_filled(unit, size), last), COMPLETIONS)


def _picture(data: bytes, kind: bytes = b"image") -> bytes:
    mime = b"image/png" if kind == b"image" else b"video/jpeg"
    return b'{"type":"%b_url","%b_url":{"url":"data:%b;base64,%b"}}' % (kind, kind, mime, data)


def _pictures(content: Callable[[int], bytes], size: int, kind: bytes = b"image") -> Costly:
    count = min(max(size // 4096, 1), 1024)
    data = base64.b64encode(content(size // count * 3 // 4 - 96))
    return _parts(b",".join(_picture(data + b"%04d" % n, kind) for n in range(count)))


def _avif(size: int) -> bytes:
    """Its `iloc` box lists many items, each with 65,535 extents that take no bytes."""

    def box(kind: bytes, content: bytes) -> bytes:
        return struct.pack(">I", len(content) + 8) + kind + content

    count = min(size // 6, 65535)
    iloc = bytes(6) + struct.pack(">H", count) + struct.pack(">HHH", 1, 0, 65535) * count
    start = box(b"ftyp", b"avif" + bytes(4) + b"avif")
    return (start + box(b"meta", bytes(4) + box(b"iloc", iloc))).ljust(size - size % 3, b"\0")


def _tensors(size: int) -> Costly:
    """Valid tensors, each with the longest pickle that the proxy reads."""
    with zipfile.ZipFile(io.BytesIO(torch_save(Array([1.0, 2, 3, 4], (2, 2))))) as saved:
        files = {name: saved.read(name) for name in saved.namelist()}
    files["archive/data.pkl"] = b"\x80\x02" * 1900 + files["archive/data.pkl"]
    files["archive/padding"] = bytes(max(size // 1024 * 3 // 4 - 6000, 0))
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    tensor = base64.b64encode(file.getvalue()).decode()
    body = {"model": MODEL, "prompt_embeds": [tensor] * min(max(size // len(tensor), 1), 1024)}
    return Costly(json.dumps(body).encode(), COMPLETIONS)


def _form(head: bytes, data: bytes) -> Costly:
    part = b'--bbbb\r\nContent-Disposition: form-data; name="file"%b\r\n\r\n%b\r\n' % (head, data)
    kind = {"Content-Type": "multipart/form-data; boundary=bbbb"}
    model = b'--bbbb\r\nContent-Disposition: form-data; name="model"\r\n\r\n%b\r\n' % MODEL.encode()
    return Costly(model + part + b"--bbbb--\r\n", FORM, kind)


def _zipped(size: int) -> Costly:
    body = _parts(_picture(b"A" * size)).body
    return Costly(gzip.compress(body, 1), CHAT, {"Content-Encoding": "gzip"})


MAKERS: dict[str, Callable[[int], Costly]] = {
    "plain text": lambda n: _text(b"a b " * (n // 4)),
    "text with one emoji": lambda n: _text(b"a b " * (n // 4) + "😀".encode()),
    "text with half a surrogate pair": lambda n: _text("é".encode() * (n // 2) + rb"\ud800"),
    "escaped data strings": lambda n: _text(_filled(rb"\"data", n)),
    "backslashes": lambda n: _text(_filled(rb"\\", n)),
    "short data strings": lambda n: _values(b'"data:",', n),
    "data strings of 70 bytes": lambda n: _values(b'"data:%b",' % (b"A" * 64), n),
    "long data strings": lambda n: _values(b'"data:%b",' % (b"A" * 1024), n),
    "empty parts": lambda n: _parts(_filled(b"{},", n) + b"{}"),
    "messages": lambda n: Costly(_START + b'"messages":[%b{}]}' % _filled(b'{"content":[]},', n)),
    "many keys": lambda n: Costly(
        _START + b'"prompt":"a",%b"z":0}' % b"".join(b'"%x":0,' % k for k in range(n // 10)),
        COMPLETIONS,
    ),
    "token ids": lambda n: Costly(_START + b'"prompt":[%b1]}' % _filled(b"1000,", n), COMPLETIONS),
    "long integers": lambda n: _values(b"7" * 4000 + b",", n),
    "integers of 63 digits": lambda n: _values(b"7" * 63 + b",", n),
    "fractions": lambda n: _values(b"1.5,", n),
    "fractions and half a surrogate pair": lambda n: _values(b"1.5,", n, rb'"\ud800"'),
    "nested lists": lambda n: _values(b"[" * 100 + b"]" * 100 + b",", n),
    "one picture": lambda n: _parts(_picture(b"A" * n)),
    "base64 in lines": lambda n: _parts(_picture(_filled(b"A" * 76 + rb"\n", n))),
    "base64 of escaped slashes": lambda n: _parts(_picture(_filled(rb"\/", n))),
    "AVIF headers": lambda n: _pictures(_avif, n),
    "JPEGs of tiny segments": lambda n: _pictures(
        lambda size: (b"\xff\xd8" + b"\xff\xfe\0\2" * (size // 4))[: size - size % 3], n
    ),
    "videos": lambda n: _pictures(lambda size: bytes(size - size % 3), n, b"video"),
    "tensors": _tensors,
    "gzip": _zipped,
    "a form of near-boundaries": lambda n: _form(b"", _filled(b"\r\n--bbb", n)),
    "a form of line breaks": lambda n: _form(b"", _filled(b"\r", n)),
    "a form with a long header": lambda n: _form(_filled(b";a=b", n), b"a"),
    "a form with many headers": lambda n: _form(_filled(b"\r\na: b", n), b"a"),
}
