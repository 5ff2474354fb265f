"""The search for the highest rate within the objective, as pure decisions."""

import math
from collections.abc import Mapping

IN_TIME_SHARE = 0.9
_PRECISION = 1.05
_MOST_TRIALS = 20
# The search gives up below this fraction of its first rate, since slow trials take long.
_MIN_FRACTION = 1 / 8


def holds(requests: int, late: int, failed: int) -> bool:
    """Whether a trial passes. Later replies cannot undo a failure, so the trial can stop."""
    return not failed and requests - late >= IN_TIME_SHARE * requests


def bounds(trials: Mapping[float, bool]) -> tuple[float, float | None]:
    """The highest rate that passed, or 0, and the lowest rate that failed, or None."""
    best = max((rate for rate, passed in trials.items() if passed), default=0)
    return best, min((rate for rate, passed in trials.items() if not passed), default=None)


def next_rate(
    first: float, trials: Mapping[float, bool], step: float = 2, min_fraction: float = _MIN_FRACTION
) -> float | None:
    """Steps away from `first` until the capacity lies between two rates, and then bisects.

    Give a small `step` if `first` is a good guess. Each further step is longer, up to a doubling.
    """
    low, high = bounds(trials)
    if len(trials) >= _MOST_TRIALS:
        return None
    step = min(step**2 ** min(len(trials) - 1, 8), 2)
    if high is None:
        rate = step * low or first
    elif not low:
        rate = high / step if high / step > 0.99 * min_fraction * first else 0
    else:
        rate = math.sqrt(low * high) if high / low > _PRECISION else 0
    return float(f"{rate:.3g}") or None
