"""The search for the highest rate within the objective, as pure decisions."""

import math
from collections.abc import Mapping

IN_TIME_SHARE = 0.9
_PRECISION = 1.05
_MOST_TRIALS = 20
_MOST_HALVINGS = 3  # Each doubles a trial's time, and the first rate is already a gentle one.


def holds(requests: int, late: int, failed: int) -> bool:
    """A trial can stop as soon as this is false, since later replies cannot mend it."""
    return not failed and requests - late >= IN_TIME_SHARE * requests


def bounds(trials: Mapping[float, bool]) -> tuple[float, float | None]:
    """The highest rate that held, or 0, and the lowest that did not, or None."""
    held = max((rate for rate, has_held in trials.items() if has_held), default=0)
    return held, min((rate for rate, has_held in trials.items() if not has_held), default=None)


def next_rate(first: float, trials: Mapping[float, bool]) -> float | None:
    """Doubles or halves until the capacity lies between two rates, and then bisects."""
    low, high = bounds(trials)
    if len(trials) >= _MOST_TRIALS:
        return None
    if high is None:
        rate = 2 * low or first
    elif not low:
        rate = high / 2 if len(trials) <= _MOST_HALVINGS else 0
    else:
        rate = math.sqrt(low * high) if high / low > _PRECISION else 0
    return float(f"{rate:.3g}") or None
