"""How busy each engine is, by the cost model. The status page and autoscaling use this."""

import math

from epd_proxy.scheduling.engines import Engine

_MEMORY_SECONDS = 5
_LEAST_SHARE = 0.25  # If the objective leaves prompts less than this, more workers cannot help.


class Use:
    """The recent utilisation of an engine's card and of its front end, from 0 to 1."""

    def __init__(self, engine: Engine) -> None:
        self.card = self.front_end = 0.0
        self._spent = (engine.spent, engine.spent_front_end)

    def follow(self, engine: Engine, seconds: float) -> None:
        """Updates the averages, `seconds` after the last update."""
        card, front_end = engine.spent - self._spent[0], engine.spent_front_end - self._spent[1]
        self._spent = (engine.spent, engine.spent_front_end)
        pool = engine.pool
        if pool.stage == "decode" and pool.tpot and pool.costs.knows_pace:
            # Only the prompts' share of the time counts as capacity. The streams need the rest.
            card /= max(engine.prefill_share(), _LEAST_SHARE)
        part = 1 - math.exp(-seconds / _MEMORY_SECONDS)
        self.card += (card / seconds - self.card) * part
        self.front_end += (front_end / seconds - self.front_end) * part
