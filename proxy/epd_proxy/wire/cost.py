"""How much work a media item is for an encoder, estimated in pixels."""

import io
import re
import struct

import imagesize
import pybase64

from epd_proxy.wire.body import Buffer
from epd_proxy.wire.media import FRAMES_TYPE, Media

_MIN_PIXELS = 256 * 256  # A call costs something, however small its picture is.
_MAX_PIXELS = 4096 * 4096  # Processors shrink larger pictures, and a header can claim any size.
_UNSEEN_PIXELS = 1024 * 1024
_PIXELS_PER_BYTE = 4  # This is typical of a photograph in JPEG.
_MAX_ITEM_PIXELS = 16 * _MAX_PIXELS
# Only raster formats: the library would hand an SVG to an XML parser.
_RASTER = re.compile(rb"\x89PNG|\xff\xd8|GIF8|RIFF|BM|II\*|MM\x00|....ftyp", flags=re.DOTALL)
# A JPEG's size comes after its EXIF block and thumbnail.
_HEADER_SIZES = (1024, 128 * 1024)
_USUAL_JPEG_SEGMENTS = 64
_JPEG_FRAME_MARKERS = frozenset(range(0xFFC0, 0xFFD0)) - {0xFFC4, 0xFFC8, 0xFFCC}
_FRAME_END = re.compile(rb",")


def encoding_cost(media: Media) -> int:
    data = media.data
    if data is None:
        return _UNSEEN_PIXELS
    pixels = 0
    if media.modality == "image":
        pixels = _pixels(data)
    elif media.mime == FRAMES_TYPE:
        comma = _FRAME_END.search(data)
        first_frame = data[: comma.start()] if comma else data
        pixels = _pixels(first_frame) * round(len(data) / (len(first_frame) + 1))
    return min(max(pixels or len(data) * 3 // 4 * _PIXELS_PER_BYTE, _MIN_PIXELS), _MAX_ITEM_PIXELS)


def _pixels(data: Buffer) -> int:
    for size in _HEADER_SIZES:
        try:
            width, height = _dimensions(pybase64.b64decode(data[:size], validate=True))
        except (ValueError, struct.error):  # The encoder will judge a cut or corrupt header.
            continue
        if width > 0 and height > 0:
            return min(width * height, _MAX_PIXELS)
    return 0


def _dimensions(header: bytes) -> tuple[int, int]:
    """Ordinary PNG and JPEG are read here, as each call of the library costs far more."""
    if header[:4] == b"\x89PNG" and header[12:16] == b"IHDR":
        return struct.unpack_from(">II", header, 16)
    at = 2
    for _ in range(_USUAL_JPEG_SEGMENTS if header[:2] == b"\xff\xd8" else 0):
        marker, length, height, width = struct.unpack_from(">HHxHH", header, at)
        if marker in _JPEG_FRAME_MARKERS:
            return width, height
        if not 0xFFC0 <= marker < 0xFFFF:
            break
        at += 2 + length
    return imagesize.get(io.BytesIO(header)) if _RASTER.match(header) else (0, 0)
