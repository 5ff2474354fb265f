"""Valid pictures that cost almost nothing to make or keep."""

import random
import struct
import zlib
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import cycle
from pathlib import Path

import orjson
from pybase64 import b64encode

from epd_proxy.errors import ConfigError

_TYPES = {".jpg": "jpeg", ".jpeg": "jpeg", ".png": "png", ".webp": "webp", ".gif": "gif"}


class Picture:
    """A data URL in two pieces, so that many pictures can share the long one."""

    def __init__(self, head: bytes, tail: bytes) -> None:
        self._pieces = (b'"', head, tail, b'"')

    def as_json(self) -> orjson.Fragment:
        return orjson.Fragment(b"".join(self._pieces))


def generated(rng: random.Random, width: int, height: int) -> Iterator[Picture]:
    """PNGs of four-colour noise: two bits a pixel, about the size of a good JPEG.

    Each has its own palette, so that their pixels differ although they share the pixel data.
    """
    start = png_start(width, height, bit_depth=2, colour_type=3)
    while True:
        # These 57 bytes are a multiple of three, so there is no padding before the shared base64.
        head = b64encode(start + png_chunk(b"PLTE", rng.randbytes(12)))
        yield Picture(b"data:image/png;base64," + head, _noise(width, height))


@cache
def _noise(width: int, height: int) -> bytes:
    rng = random.Random(0)
    rows = b"".join(b"\0" + rng.randbytes((width + 3) // 4) for _ in range(height))
    return b64encode(png_chunk(b"IDAT", zlib.compress(rows, 0)) + png_chunk(b"IEND", b""))


def png_start(width: int, height: int, *, bit_depth: int, colour_type: int) -> bytes:
    header = struct.pack(">IIBBBBB", width, height, bit_depth, colour_type, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + png_chunk(b"IHDR", header)


def png_chunk(kind: bytes, data: bytes) -> bytes:
    return len(data).to_bytes(4) + kind + data + zlib.crc32(kind + data).to_bytes(4)


def read_folder(folder: Path, limit: int) -> list[Picture]:
    """Reads the first `limit` pictures by name in advance, so that no run waits for the disk."""
    try:
        files = sorted(f for f in folder.iterdir() if f.suffix.lower() in _TYPES and f.is_file())
        if not files:
            raise ConfigError(f"{folder} holds no {', '.join(_TYPES)} file")
        return [_read(file) for file in files[:limit]]
    except OSError as error:
        raise ConfigError(f"{error.filename}: {error.strerror}") from None


def _read(file: Path) -> Picture:
    head = f"data:image/{_TYPES[file.suffix.lower()]};base64,"
    return Picture(head.encode(), b64encode(file.read_bytes()))


def shuffled_cycle(rng: random.Random, pictures: Sequence[Picture]) -> Iterator[Picture]:
    """Yields every picture once, in random order, before it repeats any."""
    return cycle(rng.sample(pictures, len(pictures)))
