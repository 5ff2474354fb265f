"""Pictures that cost the load generator almost nothing."""

import base64
import os
import random

from epd_proxy.wire.media_files import png_start


def _header(width: int, height: int) -> bytes:
    return png_start(width, height, bit_depth=8, colour_type=2)


_HEADER = _header(448, 448)
# Both lengths are multiples of three, so their base64 can be joined to more base64.
_UNIQUE = 24


class Pictures:
    """Data URLs of `size` bytes before base64: a valid PNG header, then noise."""

    def __init__(self, size: int) -> None:
        self._tail = base64.b64encode(os.urandom(size - len(_HEADER) - _UNIQUE))

    def new(self) -> list[bytes]:
        """A new picture's URL, in pieces, so that the long shared tail is not copied."""
        head = base64.b64encode(_HEADER + os.urandom(_UNIQUE))
        return [b"data:image/png;base64," + head, self._tail]


def stand_in(rng: random.Random, width: int, height: int, size: int) -> str:
    """A data URL of `size` bytes that simulated workers take for a picture of these dimensions."""
    data = _header(width, height) + rng.randbytes(size - len(_HEADER) - 4) + b"IEND"
    return "data:image/png;base64," + base64.b64encode(data).decode()
