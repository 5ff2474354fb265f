"""Pictures that cost the load generator almost nothing and never repeat."""

import base64
import os
import struct
import zlib

_IHDR = b"IHDR" + struct.pack(">IIBBBBB", 448, 448, 8, 2, 0, 0, 0)
_HEADER = b"\x89PNG\r\n\x1a\n" + struct.pack(">I", 13) + _IHDR + zlib.crc32(_IHDR).to_bytes(4)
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
