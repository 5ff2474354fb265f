"""How much of each engine is in use, by the cost model. The page and autoscaling go by it."""

import math

from epd_proxy.scheduling.engines import Engine

_MEMORY_SECONDS = 5


class Use:
    """The parts of an engine's recent time that each place was given work for."""

    def __init__(self, engine: Engine) -> None:
        self.card = self.front_end = 0.0
        self._given = (engine.given, engine.given_front_end)

    def follow(self, engine: Engine, seconds: float) -> None:
        """`seconds` have passed since the last call."""
        card, front_end = engine.given - self._given[0], engine.given_front_end - self._given[1]
        self._given = (engine.given, engine.given_front_end)
        pool = engine.pool
        if pool.stage == "decode" and pool.tpot and pool.costs.knows_pace:
            card /= engine.prefill_share()  # The rest of its time belongs to its streams.
        part = 1 - math.exp(-seconds / _MEMORY_SECONDS)
        self.card += (card / seconds - self.card) * part
        self.front_end += (front_end / seconds - self.front_end) * part
