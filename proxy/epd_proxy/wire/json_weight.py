"""What a JSON text would cost to parse, counted without parsing it."""

# A whole number weighs 1. Other values weigh more, by their cost in time and memory.
STRING_WEIGHT = 5  # Keys and fractions cost as much.
_CONTAINER_WEIGHT = 20
_LONG_NUMBER = b"0" * 64
_LONG_NUMBER_WEIGHT = 200  # Converting digits takes time that grows with the square of their count.
MOST_PER_BYTE = _CONTAINER_WEIGHT  # A text of nothing but opening brackets weighs this much.

_BY_KIND = bytes.maketrans(b"123456789{E", b"000000000[e")


def weight(text: bytes, enough: int) -> int:
    """The text's weight. Counting may stop once it is over `enough`."""
    if b"\\" in text:
        text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    total = text.count(b'"') // 2 * STRING_WEIGHT
    if total > enough:
        return total
    outside = b"".join(text.split(b'"')[::2]).translate(_BY_KIND)
    return (
        total
        + outside.count(b",")
        + outside.count(b"[") * _CONTAINER_WEIGHT
        + max(outside.count(b"."), outside.count(b"0e")) * (STRING_WEIGHT - 1)
        + outside.count(_LONG_NUMBER) * _LONG_NUMBER_WEIGHT
    )
