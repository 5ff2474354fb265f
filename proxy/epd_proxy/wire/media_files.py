"""Writes simple JPEG, PNG and WAV files, for probes and benchmarks."""

import io
import math
import random
import struct
import wave
import zlib

SAMPLE_RATE = 16_000


def jpeg(rng: random.Random, width: int, height: int) -> bytes:
    """A picture of grey squares. One-entry code tables make each square exactly one byte."""
    one_code = b"\x01" + bytes(15)
    segments = {
        0xDB: b"\0" + b"\x08" * 64,
        0xC0: struct.pack(">BHHBBBB", 8, height, width, 1, 1, 0x11, 0),
        0xC4: b"\x00" + one_code + b"\x06" + b"\x10" + one_code + b"\x00",
        0xDA: b"\x01\x01\x00\x00\x3f\x00",
    }
    head = b"".join(struct.pack(">BBH", 0xFF, k, len(v) + 2) + v for k, v in segments.items())
    # Each square is coded as a difference from the last, so every step up is then undone.
    steps = bytes(b << 1 for up in rng.choices(range(32, 64), k=16) for b in (up, 63 - up))
    squares = math.ceil(width / 8) * math.ceil(height / 8)
    return b"\xff\xd8" + head + (steps * (squares // len(steps) + 1))[:squares] + b"\xff\xd9"


def png_start(width: int, height: int, *, bit_depth: int, colour_type: int) -> bytes:
    header = struct.pack(">IIBBBBB", width, height, bit_depth, colour_type, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + png_chunk(b"IHDR", header)


def png_chunk(kind: bytes, data: bytes) -> bytes:
    return len(data).to_bytes(4) + kind + data + zlib.crc32(kind + data).to_bytes(4)


def wav(samples: bytes) -> bytes:
    """A WAV file with one channel of 16 bits."""
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
        sound.writeframes(samples)
    return file.getvalue()
