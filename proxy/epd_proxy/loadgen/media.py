"""Valid pictures, video and sound that cost almost nothing to make or keep."""

import io
import math
import random
import struct
import wave
import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

import orjson
from pybase64 import b64encode

from epd_proxy.errors import ConfigError

#: Called as its request is sent, so that a long run does not hold every data URL in memory.
DataUrl = Callable[[], orjson.Fragment]

PIXELS_PER_BYTE = 4  # As in a good JPEG.
SAMPLE_RATE = 16_000
_TYPES = {".jpg": "jpeg", ".jpeg": "jpeg", ".png": "png", ".webp": "webp", ".gif": "gif"}
_FRAME_PIXELS = 448 * 448
_MAX_FRAMES = 32  # vLLM drops the rest.
_MAX_PIXELS = _MAX_BYTES = 2**28


class StandIn(NamedTuple):
    """Media of which only the size is known. Items with one key have the same content."""

    key: str
    modality: str
    pixels: int
    size: int  # In bytes, before base64.

    def url(self, salt: str) -> DataUrl:
        seed, pixels = f"{salt} {self.key}", min(self.pixels, _MAX_PIXELS)
        size = min(self.size or pixels // PIXELS_PER_BYTE, _MAX_BYTES)
        if self.modality == "audio":
            return partial(_sound, seed, size)
        frames = 1
        if self.modality == "video":
            frames = min(max(round(pixels / _FRAME_PIXELS), 2), _MAX_FRAMES)
        side = max(round(math.sqrt(pixels / frames)), 1)
        return partial(jpeg_frames, seed, self.modality, frames, (side, side), size // frames)


def _quoted(*pieces: bytes) -> orjson.Fragment:
    return orjson.Fragment(b"".join((b'"', *pieces, b'"')))


def jpeg_frames(
    seed: str, modality: str, count: int, sides: tuple[int, int], size: int
) -> orjson.Fragment:
    """A picture, or a video as vLLM takes it: frames joined by commas. Each has `size` bytes."""
    rng = random.Random(seed)
    # Decoders ignore what follows the end of a picture.
    frames = (b64encode(_jpeg(rng, *sides).ljust(size, b"\0")) for _ in range(count))
    return _quoted(f"data:{modality}/jpeg;base64,".encode(), b",".join(frames))


def _jpeg(rng: random.Random, width: int, height: int) -> bytes:
    """Grey squares. The code tables have one entry each, which makes a square exactly one byte."""
    one_code = b"\x01" + bytes(15)
    segments = {
        0xDB: b"\0" + b"\x08" * 64,
        0xC0: struct.pack(">BHHBBBB", 8, height, width, 1, 1, 0x11, 0),
        0xC4: b"\x00" + one_code + b"\x06" + b"\x10" + one_code + b"\x00",
        0xDA: b"\x01\x01\x00\x00\x3f\x00",
    }
    head = b"".join(struct.pack(">BBH", 0xFF, k, len(v) + 2) + v for k, v in segments.items())
    # A square holds its difference from the last, so each step up is followed by its way back.
    steps = bytes(b << 1 for up in rng.choices(range(32, 64), k=16) for b in (up, 63 - up))
    squares = math.ceil(width / 8) * math.ceil(height / 8)
    return b"\xff\xd8" + head + (steps * (squares // len(steps) + 1))[:squares] + b"\xff\xd9"


def _sound(seed: str, size: int) -> orjson.Fragment:
    noise = random.Random(seed).randbytes(4096)
    samples = (noise * (size // len(noise) + 1))[: size - size % 2]
    return _quoted(b"data:audio/wav;base64,", b64encode(wav(samples)))


def wav(samples: bytes) -> bytes:
    """One channel of 16 bits."""
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
        sound.writeframes(samples)
    return file.getvalue()


def generated(rng: random.Random, width: int, height: int) -> Iterator[DataUrl]:
    """PNGs of four-colour noise: two bits a pixel, about the size of a good JPEG.

    Each has its own palette, so that their pixels differ although they share the pixel data.
    """
    start = png_start(width, height, bit_depth=2, colour_type=3)
    while True:
        # These 57 bytes are a multiple of three, so there is no padding before the shared base64.
        head = b64encode(start + png_chunk(b"PLTE", rng.randbytes(12)))
        yield partial(_quoted, b"data:image/png;base64," + head, _noise(width, height))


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


def read_folder(folder: Path, limit: int) -> list[DataUrl]:
    """Reads the first `limit` pictures by name in advance, so that no run waits for the disk."""
    try:
        files = sorted(f for f in folder.iterdir() if f.suffix.lower() in _TYPES and f.is_file())
        if not files:
            raise ConfigError(f"{folder} holds no {', '.join(_TYPES)} file")
        return [read_file(f, f"image/{_TYPES[f.suffix.lower()]}") for f in files[:limit]]
    except OSError as error:
        raise ConfigError(f"{error.filename}: {error.strerror}") from None


def read_file(file: Path, mime: str) -> DataUrl:
    return partial(_quoted, f"data:{mime};base64,".encode(), b64encode(file.read_bytes()))


def shuffled_cycle(rng: random.Random, pictures: Sequence[DataUrl]) -> Iterator[DataUrl]:
    """Yields every picture once, in random order, before it repeats any."""
    return cycle(rng.sample(pictures, len(pictures)))
