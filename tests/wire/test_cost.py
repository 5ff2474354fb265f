import base64
import io
import random

import pytest
from PIL import Image

from epd_proxy.wire.cost import encoding_cost
from epd_proxy.wire.media import Media


def cost(content, modality="image", mime="image/png", frames=1):
    media = Media("x", modality, f"{modality}_url", {})
    media.set_data(mime, b",".join([base64.b64encode(content)] * frames))
    return encoding_cost(media)


def saved(kind, **options):
    file = io.BytesIO()
    Image.new("RGB", (1000, 700)).save(file, kind, **options)
    return file.getvalue()


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF"])
def test_a_pictures_cost_is_its_pixels(kind):
    assert cost(saved(kind)) == 700_000


@pytest.mark.parametrize(
    "options", [{"progressive": True}, {"exif": Image.Exif()}, {"dpi": (9, 9)}]
)
def test_every_kind_of_jpeg(options):
    assert cost(saved("JPEG", **options)) == 700_000


@pytest.mark.parametrize("inserted", [b"\xff", b"\xff\xfe\x00\x02" * 100])
def test_a_jpeg_with_a_fill_byte_or_many_segments(inserted):
    jpeg = saved("JPEG")
    assert cost(jpeg[:2] + inserted + jpeg[2:]) == 700_000


def test_a_png_that_starts_with_another_chunk_goes_by_its_size():
    png = saved("PNG")
    odd = png[:8] + b"\0\0\0\4CgBI\x50\0\x20\6\x2c\xb8\x77\x66" + png[8:]
    assert cost(odd) == cost(bytes(len(odd)))


def test_a_jpeg_whose_size_comes_late_and_frames_of_it():
    assert cost(saved("JPEG", icc_profile=bytes(50_000))) == 700_000
    assert cost(saved("JPEG"), "video", "video/jpeg", frames=5) == 3_500_000


def test_other_media_goes_by_its_size():
    assert cost(bytes(600_000), "video", "video/mp4") == 2 * cost(bytes(300_000), "audio")


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF"])
def test_a_damaged_header_still_has_a_bounded_cost(kind):
    rng, header = random.Random(0), saved(kind)[:300]
    for _ in range(300):
        damaged = bytearray(header[: rng.randrange(8, 300)])
        damaged[rng.randrange(len(damaged))] = rng.choice([0, 255, rng.randrange(256)])
        assert 0 < cost(bytes(damaged)) <= 4096 * 4096
