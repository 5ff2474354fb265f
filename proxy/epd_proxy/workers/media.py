"""Turns a data URL into pictures."""

import io

import pybase64
from PIL import Image, ImageOps

from epd_proxy.errors import ProxyError, bad_request
from epd_proxy.workers.chat import Item

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
_MAX_PIXELS = 64_000_000  # This counts all frames of one item.
_MAX_FRAMES = 768


def decode(item: Item) -> Image.Image | list[Image.Image]:
    header, _, payload = (item.url or "").partition(",")
    if not (header.startswith("data:") and header.endswith(";base64")):
        cause = "only base64 data URLs are read; the proxy downloads with `media.urls: fetch`"
        raise bad_request(item.where, cause)
    if item.modality == "image":
        return _picture(payload, _MAX_PIXELS, item.where)
    count = payload.count(",") + 1
    if not header.startswith("data:video/jpeg;") or count > _MAX_FRAMES:
        raise bad_request(item.where, f"a video must be video/jpeg, of up to {_MAX_FRAMES} frames")
    frames = [_picture(frame, _MAX_PIXELS // count, item.where) for frame in payload.split(",")]
    if len({frame.size for frame in frames}) > 1:
        raise bad_request(item.where, "the frames differ in size")
    return frames


def _picture(payload: str, max_pixels: int, where: str) -> Image.Image:
    try:
        file = Image.open(io.BytesIO(pybase64.b64decode(payload, validate=True)), formats=_FORMATS)
        if file.width * file.height > max_pixels:
            raise bad_request(where, f"more than {_MAX_PIXELS:,} pixels")
        picture = ImageOps.exif_transpose(file)
        if picture.has_transparency_data:  # vLLM also puts transparent pictures on white.
            white = Image.new("RGBA", picture.size, "white")
            picture = Image.alpha_composite(white, picture.convert("RGBA"))
        return picture.convert("RGB")
    except ProxyError:
        raise
    except Exception:  # Pillow's decoders raise many kinds of exception.
        raise bad_request(where, f"not a readable {', '.join(_FORMATS)} picture") from None
