"""Learns how much each of a few things costs, from totals that mix them."""

import math
from collections.abc import Sequence
from operator import mul

_FIRST_STEP, _LEAST_STEP = 0.8, 0.04
_MAX_ERROR = math.log(8)  # No single sample counts for more, so one odd request teaches little.
_RANGE = 1000  # A rate stays within this factor of its first guess.


class Fit:
    """Each sample scales the rates by their share in its error.

    That keeps them positive, and works alike whether the first guess is near or a hundredfold off.
    """

    __slots__ = ("_floor", "_guess", "rates", "samples")

    def __init__(self, guess: Sequence[float], floor: float) -> None:
        """Totals below `floor` are taken for noise."""
        self.rates = list(guess)
        self.samples = 0
        self._guess, self._floor = guess, floor

    def learn(self, amounts: Sequence[float], total: float) -> float:
        """Returns the logarithm of the total over what was expected."""
        parts = list(map(mul, self.rates, amounts))
        expected = sum(parts) + self._floor
        error = max(-_MAX_ERROR, min(math.log((total + self._floor) / expected), _MAX_ERROR))
        self.samples += 1
        step = max(_FIRST_STEP / self.samples**0.5, _LEAST_STEP) * error / expected
        self.rates = [
            max(guess / _RANGE, min(rate * math.exp(step * part), guess * _RANGE))
            for rate, part, guess in zip(self.rates, parts, self._guess, strict=True)
        ]
        return error
