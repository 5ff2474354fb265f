"""Valid pictures, video and sound that cost almost nothing to make or keep."""

import math
import random
import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

import orjson
from pybase64 import b64encode

from epd_proxy.errors import ConfigError
from epd_proxy.wire.media_files import jpeg, png_chunk, png_start, wav

#: A URL is built only when its request is sent, so a long run does not keep all in memory.
DataUrl = Callable[[], orjson.Fragment]

PIXELS_PER_BYTE = 4  # As in a good JPEG.
_TYPES = {".jpg": "jpeg", ".jpeg": "jpeg", ".png": "png", ".webp": "webp", ".gif": "gif"}
_FRAME_PIXELS = 448 * 448
_MAX_FRAMES = 32  # vLLM drops the rest.
_MAX_PIXELS = _MAX_BYTES = 2**28


class SyntheticMedia(NamedTuple):
    """Media that is generated to a recorded size. Items with one key have the same content."""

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
    frames = (b64encode(jpeg(rng, *sides).ljust(size, b"\0")) for _ in range(count))
    return _quoted(f"data:{modality}/jpeg;base64,".encode(), b",".join(frames))


def _sound(seed: str, size: int) -> orjson.Fragment:
    noise = random.Random(seed).randbytes(4096)
    samples = (noise * (size // len(noise) + 1))[: size - size % 2]
    return _quoted(b"data:audio/wav;base64,", b64encode(wav(samples)))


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
