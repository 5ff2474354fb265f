"""Makes test pictures, and loads and measures the media in a request."""

import io
import math
import struct
import zlib

import aiohttp
import imagesize  # type: ignore[import-untyped, unused-ignore]
import pybase64
from blake3 import blake3

from .errors import WorkerError

MAX_DOWNLOAD_BYTES = 256 << 20
_PNG = b"\x89PNG\r\n\x1a\n"
_SIGNATURES = (_PNG, b"\xff\xd8", b"GIF8", b"RIFF", b"BM", b"II*\0", b"MM\0*", b"\0\0\0")
_PATCH = 14
_CELL = 2 * _PATCH  # Four patches merge into one token, as in Qwen2.5-VL.


def picture(seed: int = 0, width: int = 64, height: int = 64) -> str:
    """A PNG of noise, as a data URL. It holds three bytes for each pixel."""

    def chunk(body: bytes) -> bytes:
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    row = 3 * width
    noise = blake3(str(seed).encode()).digest(row * height)
    rows = b"".join(b"\0" + noise[at : at + row] for at in range(0, len(noise), row))
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    png = _PNG + chunk(header) + chunk(b"IDAT" + zlib.compress(rows, 0)) + chunk(b"IEND")
    return "data:image/png;base64," + pybase64.b64encode_as_string(png)


def decode_base64(text: str) -> bytes:
    try:
        return pybase64.b64decode(text, validate=True)
    except ValueError:
        raise WorkerError("The payload is not strict base64.") from None


async def load(url: str) -> bytes:
    scheme = url[:8].partition(":")[0].lower()
    if scheme in ("http", "https"):
        return await _download(url)
    if scheme != "data":
        raise WorkerError("Media must be an http(s) or data URL; local files are not allowed.")
    header, comma, payload = url.partition(",")
    if not comma:
        raise WorkerError("The data URL has no payload.")
    if not header.endswith(";base64"):
        raise WorkerError("Data URLs must be in base64.", 501)
    if header[5:].partition(";")[0].lower() == "video/jpeg":
        return b",".join(map(decode_base64, payload.split(",")))
    return decode_base64(payload)


async def _download(url: str) -> bytes:
    data = bytearray()
    try:
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=30)) as session,
            session.get(url, raise_for_status=True) as response,
        ):
            async for piece in response.content.iter_any():
                data += piece
                if len(data) > MAX_DOWNLOAD_BYTES:
                    raise WorkerError("The media is too large.", 422)
    except (aiohttp.ClientError, TimeoutError, ValueError):
        raise WorkerError("The media URL could not be fetched.", 422) from None
    return bytes(data)


def image_size(data: bytes) -> tuple[int, int]:
    try:
        width, height = imagesize.get(io.BytesIO(data)) if data.startswith(_SIGNATURES) else (0, 0)
    except (ValueError, struct.error):
        width = height = 0
    if min(width, height) <= 0:
        raise WorkerError("Failed to load image: not a known format")
    if data.startswith(_PNG) and data.rfind(b"IEND") < 0:
        raise WorkerError("Failed to load image: the file is cut short")
    return width, height


def image_grid(width: int, height: int, min_pixels: float, max_pixels: float) -> list[float]:
    """Returns `image_grid_thw`, after scaling to whole tokens within the pixel limits."""
    sides = (height / _CELL, width / _CELL)
    cells = [round(side) for side in sides]
    area = math.prod(cells) * _CELL**2
    if not min_pixels <= area <= max_pixels:
        target, snap = (max_pixels, math.floor) if area > max_pixels else (min_pixels, math.ceil)
        scale = math.sqrt(target / (width * height))
        cells = [snap(round(side * scale, 6)) for side in sides]
    return [1, *(2 * max(1, count) for count in cells)]


def picture_in(data: bytes) -> bytes:
    """Decoders ignore what follows a picture's end."""
    if data.startswith(_PNG):
        return data[: data.rfind(b"IEND") + 8]
    if data.startswith(b"RIFF"):
        return data[: 8 + int.from_bytes(data[4:8], "little")]
    end = b"\xff\xd9" if data.startswith(b"\xff\xd8") else b";" if data.startswith(b"GIF8") else b""
    return data[: data.rfind(end) + len(end)] if end in data else data
