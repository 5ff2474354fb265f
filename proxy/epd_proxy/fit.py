"""Learns the unit cost of several things, from totals that mix them."""

import math
from collections.abc import Sequence
from operator import mul

_RANGE = 1000  # A rate stays within this factor of its first guess.
# These are variances of logarithms: of a first guess, of a total, and of a rate's drift per sample.
_OWN_DOUBT, _NOISE, _DRIFT = 0.25, 0.25, 1e-4
_MAX_ERROR = math.log(8)  # One sample's error is capped, so an odd request teaches little.


class Fit:
    """A Kalman filter on the rates' logarithms.

    Logarithms keep the rates positive, and converge even from a guess that is 100 times off.
    """

    __slots__ = ("_doubts", "_floor", "_guess", "rates", "samples")

    def __init__(self, guess: Sequence[float], floor: float, common_doubt: float = 1) -> None:
        """Totals below `floor` are taken for noise."""
        self.rates = list(guess)
        self.samples = 0
        self._guess, self._floor = guess, floor
        # The guesses are partly wrong together, as when a card is faster at everything.
        places = range(len(guess))
        self._doubts = [[common_doubt + _OWN_DOUBT * (i == j) for i in places] for j in places]

    def learn(self, amounts: Sequence[float], total: float) -> float:
        """Updates the rates. Returns log(actual total / expected total)."""
        parts = list(map(mul, self.rates, amounts))
        expected = sum(parts) + self._floor
        error = max(-_MAX_ERROR, min(math.log((total + self._floor) / expected), _MAX_ERROR))
        blame = [sum(map(mul, row, parts)) / expected for row in self._doubts]
        spread = sum(map(mul, blame, parts)) / expected + _NOISE
        # A large error shrinks the variances less, so the filter stays open after a run of them.
        settling = spread + error**2
        for place, (row, own) in enumerate(zip(self._doubts, blame, strict=True)):
            row[:] = [each - own * other / settling for each, other in zip(row, blame, strict=True)]
            row[place] += _DRIFT * (row[place] < _OWN_DOUBT)
            rate, guess = self.rates[place] * math.exp(own * error / spread), self._guess[place]
            self.rates[place] = max(guess / _RANGE, min(rate, guess * _RANGE))
        self.samples += 1
        return error
