"""Chooses among fleets that serve one model. Every process and replica chooses alike."""

import math
from collections.abc import Callable, Sequence
from hashlib import blake2b

from epd_proxy.fleet.fleets import Fleet


def side_of(
    fleets: Sequence[Fleet], key: int, model: str | None, engines: Sequence[str], has_media: bool
) -> Fleet:
    """Picks by rendezvous hashing, so that changing the weights moves few conversations."""
    needs: list[Callable[[Fleet], object]] = [
        lambda fleet: fleet.config.engine in engines,
        lambda fleet: (
            not model or any(model in (w.models or [model]) for w in fleet.decode.workers.values())
        ),
        lambda fleet: fleet.config.weight,
        lambda fleet: fleet.can_serve,
        lambda fleet: not has_media or fleet.can_encode,
    ]
    for need in needs:
        fleets = list(filter(need, fleets)) or fleets

    def score(fleet: Fleet) -> float:
        draw = blake2b(f"{key} {fleet.name}".encode(errors="replace"), digest_size=6).digest()
        return -(fleet.config.weight or 1) / math.log((int.from_bytes(draw) + 0.5) / 2**48)

    return max(fleets, key=score)
