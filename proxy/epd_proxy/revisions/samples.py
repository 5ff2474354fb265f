"""The media that probes send. A change to the fixed picture or sound renames every embedding."""

import random
import zlib
from functools import cache
from hashlib import shake_128

from pybase64 import b64encode

from epd_proxy.wire.media import FRAMES_TYPE, Media, Modality
from epd_proxy.wire.media_files import SAMPLE_RATE, jpeg, png_chunk, png_start, wav

_SIDE, _SQUARES = 224, 7


def fixed(modality: Modality, *, is_decoy: bool = False) -> Media:
    """The probe's picture or sound. The decoy has the same size and other content."""
    if modality == "audio":
        return _media(modality, "audio/wav", _noise(is_decoy))
    return _media(modality, "image/png", _squares(is_decoy))


def picture(width: int, height: int) -> Media:
    return _media("image", "image/png", _blank(width, height))


def video(frames: int, side: int) -> Media:
    frame = b64encode(jpeg(random.Random(0), side, side))
    return _media("video", FRAMES_TYPE, b",".join([frame] * frames))


def _media(modality: Modality, mime: str, data: bytes) -> Media:
    media = Media("probe", modality, f"{modality}_url", {})
    media.mime, media.data, media.shows_uuid = mime, data, True
    return media


@cache
def _squares(seed: bool) -> bytes:
    colours, width = shake_128(bytes([seed])).digest(3 * _SQUARES**2), _SIDE // _SQUARES
    pixels = [colours[at : at + 3] * width for at in range(0, len(colours), 3)]
    rows = (b"\0" + b"".join(pixels[at : at + _SQUARES]) for at in range(0, len(pixels), _SQUARES))
    start = png_start(_SIDE, _SIDE, bit_depth=8, colour_type=2)
    return _png(start, b"".join(row * width for row in rows))


@cache
def _blank(width: int, height: int) -> bytes:
    start = png_start(width, height, bit_depth=1, colour_type=0)
    return _png(start, bytes((width // 8 + 1) * height))


def _png(start: bytes, rows: bytes) -> bytes:
    return b64encode(start + png_chunk(b"IDAT", zlib.compress(rows)) + png_chunk(b"IEND", b""))


@cache
def _noise(seed: bool) -> bytes:
    """Half a second of noise. The decoy is much higher in pitch."""
    noise, repeats = shake_128(bytes([seed])).digest(SAMPLE_RATE), 1 if seed else 16
    samples = (noise[at : at + 2] * repeats for at in range(0, SAMPLE_RATE // repeats, 2))
    return b64encode(wav(b"".join(samples)))
