"""The ways in which a number of cards can be divided among the stages."""

from collections.abc import Iterator
from typing import NamedTuple


class Layout(NamedTuple):
    """Plain workers are decoders with no stage before them."""

    encode: int
    prefill: int
    decode: int

    def __str__(self) -> str:
        if not self.is_split:
            return f"{self.decode} plain"
        return "".join(
            f"{count}{letter}" for count, letter in zip(self, "EPD", strict=True) if count
        )

    @property
    def is_split(self) -> bool:
        return bool(self.encode or self.prefill)

    def cost(self, encoder_price: float) -> float:
        return self.encode * encoder_price + self.prefill + self.decode


def layouts_of(cards: int, encoder_price: float) -> Iterator[Layout]:
    """Whatever the prefill and decode workers leave of the budget is spent on encoders."""
    for others in range(cards, 0, -1):
        encoders = int((cards - others) / encoder_price + 1e-9)
        if encoders or others == cards:
            yield from (Layout(encoders, prefill, others - prefill) for prefill in range(others))
