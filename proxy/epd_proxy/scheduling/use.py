"""How much of each engine is in use, by the cost model. The page and autoscaling go by it."""

import math

from epd_proxy.scheduling.engines import Engine

_MEMORY_SECONDS = 5
_LEAST_SHARE = 0.25  # An objective that leaves prompts less cannot be met by more workers.


class Use:
    """The parts of an engine's recent time that its card and its front end were at work."""

    def __init__(self, engine: Engine) -> None:
        self.card = self.front_end = 0.0
        self._spent = (engine.spent, engine.spent_front_end)

    def follow(self, engine: Engine, seconds: float) -> None:
        """`seconds` have passed since the last call."""
        card, front_end = engine.spent - self._spent[0], engine.spent_front_end - self._spent[1]
        self._spent = (engine.spent, engine.spent_front_end)
        pool = engine.pool
        if pool.stage == "decode" and pool.tpot and pool.costs.knows_pace:
            # The rest of its time belongs to its streams.
            card /= max(engine.prefill_share(), _LEAST_SHARE)
        part = 1 - math.exp(-seconds / _MEMORY_SECONDS)
        self.card += (card / seconds - self.card) * part
        self.front_end += (front_end / seconds - self.front_end) * part
