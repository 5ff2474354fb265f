"""API keys, which the configuration may give as they are or as hashes."""

import hashlib
from collections.abc import Mapping

HASH_PREFIX = "sha256:"
# A template may have lost the value, which must not leave the proxy open.
BLANK_KEY = "is blank; give it a value, or leave the line out"


def key_hash(key: str) -> str:
    return hashlib.sha256(key.encode("utf-8", "replace")).hexdigest()


def is_hash(configured: str) -> bool:
    digits = configured.removeprefix(HASH_PREFIX).lower()
    return (
        digits != configured.lower() and len(digits) == 64 and not digits.strip("0123456789abcdef")
    )


def stored_hash(configured: str) -> str:
    is_hashed = is_hash(configured)
    return configured.removeprefix(HASH_PREFIX).lower() if is_hashed else key_hash(configured)


def offered_keys(headers: Mapping[str, str]) -> list[str]:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    offered = (token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
    return [key for key in offered if key]
