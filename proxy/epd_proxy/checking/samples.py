"""Pictures and sounds for trials. A model must answer the two variants differently."""

import math
import os
import struct
import zlib
from enum import Enum

import pybase64

from epd_proxy.wire.media_files import SAMPLE_RATE, png_chunk, png_start, wav

_SIDE = 448


class Variant(Enum):
    """A picture's colour, and a sound's pitch in hertz."""

    RED = (220, 30, 30), 220
    BLUE = (30, 30, 220), 3520


def sample(modality: str, variant: Variant) -> str:
    """Returns a data URL whose content ends in random bytes, so that no cache has seen it."""
    (colour, pitch), end = variant.value, os.urandom(12)
    if modality == "audio":
        levels = (16_000 * math.sin(math.tau * pitch * n / SAMPLE_RATE) for n in range(SAMPLE_RATE))
        tone = b"".join(struct.pack("<h", round(level)) for level in levels)
        return "data:audio/wav;base64," + pybase64.b64encode_as_string(wav(tone + end))
    row = b"\0" + bytes(colour) * _SIDE
    pixels = row * (_SIDE - 1) + row[:-12] + end
    start = png_start(_SIDE, _SIDE, bit_depth=8, colour_type=2)
    png = start + png_chunk(b"IDAT", zlib.compress(pixels)) + png_chunk(b"IEND", b"")
    return "data:image/png;base64," + pybase64.b64encode_as_string(png)
