"""How much work a media item is for an encoder, estimated in pixels.

The headers are a client's bytes and are read on the event loop. So each format is read in a fixed
number of steps, which libraries for this do not promise.
"""

import re
import struct

import pybase64

from epd_proxy.wire.body import Buffer
from epd_proxy.wire.media import FRAMES_TYPE, Media

_MIN_PIXELS = 256 * 256  # A call costs something, however small its picture is.
# Processors shrink larger pictures, and a header can claim any size.
_MAX_PIXELS = 4096 * 4096
_UNSEEN_PIXELS = 1024 * 1024
_PIXELS_PER_BYTE = 4  # This is typical of a photograph in JPEG.
_MAX_ITEM_PIXELS = 16 * _MAX_PIXELS
_HEADER_CHARACTERS = 1024
_MAX_JPEG_SEGMENTS = 128
_MAX_TIFF_FIELDS = 8  # Fields are sorted by tag, and width and height come early.
_JPEG_FRAME_MARKERS = frozenset(range(0xFFC0, 0xFFD0)) - {0xFFC4, 0xFFC8, 0xFFCC}
_FRAME_END = re.compile(rb",")
_FIRST_FRAME_BYTES = 64 * 1024


def encoding_cost(media: Media) -> int:
    if (data := media.data) is None or media.cost:
        return media.cost or _UNSEEN_PIXELS
    pixels = 0
    if media.modality == "image":
        pixels = _pixels(data)
    elif media.mime == FRAMES_TYPE and (comma := _FRAME_END.search(data, 0, _FIRST_FRAME_BYTES)):
        pixels = _pixels(data[: comma.start()]) * round(len(data) / (comma.start() + 1))
    pixels = pixels or len(data) * 3 // 4 * _PIXELS_PER_BYTE
    media.cost = _MIN_PIXELS if pixels < _MIN_PIXELS else min(pixels, _MAX_ITEM_PIXELS)
    return media.cost


def _pixels(data: Buffer) -> int:
    try:
        width, height = _dimensions(data)
    except (ValueError, struct.error):  # The encoder will judge a cut or corrupt header.
        return 0
    return pixels if (pixels := abs(width * height)) < _MAX_PIXELS else _MAX_PIXELS


def _dimensions(data: Buffer) -> tuple[int, ...]:
    head = _decoded(data, 0)
    if head[:4] == b"\x89PNG" and head[12:16] == b"IHDR":
        return struct.unpack_from(">II", head, 16)
    if head[:2] == b"\xff\xd8":
        return _jpeg(data, head)
    if head[:4] == b"GIF8":
        return struct.unpack_from("<HH", head, 6)
    if head[:2] == b"BM":
        return struct.unpack_from("<ii", head, 18)
    if head[8:12] == b"WEBP":
        return _webp(head)
    if head[:4] in (b"II*\0", b"MM\0*"):
        return _tiff(data, head)
    if head[4:8] == b"ftyp" and (at := head.find(b"ispe")) >= 0:  # AVIF and HEIC.
        return struct.unpack_from(">II", head, at + 8)
    return 0, 0


def _decoded(data: Buffer, at: int) -> bytes:
    """Decodes a few hundred bytes of the file, from offset `at`."""
    start = at // 3 * 4
    return pybase64.b64decode(data[start : start + _HEADER_CHARACTERS], validate=True)[at % 3 :]


def _jpeg(data: Buffer, block: bytes) -> tuple[int, ...]:
    """Finds the size, skipping the EXIF block and the thumbnail without decoding them."""
    block_at, at = 0, 2
    for _ in range(_MAX_JPEG_SEGMENTS):
        if at + 9 > block_at + len(block):
            block_at, block = at, _decoded(data, at)
        marker, length, height, width = struct.unpack_from(">HHxHH", block, at - block_at)
        if marker in _JPEG_FRAME_MARKERS:
            return width, height
        if marker < 0xFFC0:
            break
        at += 1 if marker == 0xFFFF else 2 + length
    return 0, 0


def _webp(head: bytes) -> tuple[int, ...]:
    if head[12:16] == b"VP8X":
        return tuple(int.from_bytes(head[at : at + 3], "little") + 1 for at in (24, 27))
    if head[12:16] == b"VP8L":
        (bits,) = struct.unpack_from("<I", head, 21)
        return (bits & 0x3FFF) + 1, (bits >> 14 & 0x3FFF) + 1
    return tuple(side & 0x3FFF for side in struct.unpack_from("<HH", head, 26))


def _tiff(data: Buffer, head: bytes) -> tuple[int, ...]:
    order = "<" if head[:2] == b"II" else ">"
    directory, sizes = _decoded(data, struct.unpack_from(f"{order}I", head, 4)[0]), {}
    for at in range(2, 2 + 12 * _MAX_TIFF_FIELDS, 12):
        tag, kind = struct.unpack_from(f"{order}HH", directory, at)
        (sizes[tag],) = struct.unpack_from(f"{order}{'H' if kind == 3 else 'I'}", directory, at + 8)
    return sizes.get(256, 0), sizes.get(257, 0)
