"""A prompt's shape in the request log: enough to replay its load, but none of its content."""

import hashlib
import os
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from blake3 import blake3

_BLOCK_BYTES, _MEDIA_BYTES = 5, 8


class Input(NamedTuple):
    """A media item."""

    name: str
    modality: str
    size: int
    pixels: int
    block: int


def shape_key(admin_key: str | None) -> bytes:
    """Replicas with one admin key get one key, so that their logs can be read together."""
    if admin_key is None:
        return os.urandom(32)
    # This is slow on purpose, so that a log is no quick way of testing guesses of the admin key.
    return hashlib.pbkdf2_hmac("sha256", admin_key.encode(), b"epd-proxy request log", 50_000)


def shape_of(
    key: bytes, hashes: Sequence[int], ends: Sequence[float], inputs: Iterable[Input]
) -> dict[str, Any]:
    """Without `key`, nobody can test a guess of a prompt or a picture against these hashes."""
    return {
        "prefix": [
            [blake3(block_hash.to_bytes(4), key=key).hexdigest(_BLOCK_BYTES), round(end)]
            for block_hash, end in zip(hashes, ends, strict=True)
        ],
        "inputs": [
            {
                "hash": blake3(each.name.encode(errors="replace"), key=key).hexdigest(_MEDIA_BYTES),
                "modality": each.modality,
                "bytes": each.size,
                "pixels": each.pixels,
                "piece": each.block,
            }
            for each in inputs
        ],
    }
