"""Finds what each of a few things costs, from many totals that mix them."""

import math
from collections.abc import Sequence
from operator import mul
from statistics import median
from typing import NamedTuple

_ROUNDS = 8
_OUTLIER = 3  # A row whose error is this many times the median gets half the weight.
_LEAST_ERROR = 1e-3  # This is a fraction of the median total. No log is more exact.

Row = tuple[Sequence[float], float]  # How many of each thing there were, and their total.


class Solution(NamedTuple):
    rates: list[float]
    covariance: list[list[float]]
    error: float  # The mean size of the errors, on a scale that discounts outliers.

    def standard_error(self, amounts: Sequence[float]) -> float:
        """The standard error of the total for those amounts."""
        return math.sqrt(max(_dot(amounts, [_dot(amounts, row) for row in self.covariance]), 0))


def solve(rows: Sequence[Row], guess: Sequence[float]) -> Solution:
    """Least squares that discounts outliers and gives no negative rate.

    Only the proportions of `guess` matter. They decide the rates that the rows do not determine.
    """
    totals = [total for _, total in rows]
    scale = sum(totals) / sum(_dot(amounts, guess) for amounts, _ in rows)
    guess = [rate * scale for rate in guess]
    columns = list(zip(*(amounts for amounts, _ in rows), strict=True))
    used = [place for place, column in enumerate(columns) if any(column)]
    rates, least = list(guess), _LEAST_ERROR * median(totals)
    for _ in range(_ROUNDS):
        errors = [abs(_dot(amounts, rates) - total) for amounts, total in rows]
        usual = max(median(errors), least)
        weights = [1 / (usual**2 + (error / _OUTLIER) ** 2) for error in errors]
        matrix, sums = [[0.0] * len(guess) for _ in guess], [0.0] * len(guess)
        for i in used:
            weighted = list(map(mul, columns[i], weights))
            sums[i] = _dot(weighted, totals)
            for j in used[used.index(i) :]:
                matrix[i][j] = matrix[j][i] = _dot(weighted, columns[j])
        for i, rate in enumerate(guess):
            trust = 1 / max(rate, rates[i]) ** 2
            matrix[i][i] += trust
            sums[i] += trust * rate
        rates = _non_negative(matrix, sums)
    misses = [math.log(least + abs(_dot(amounts, rates) - total)) for amounts, total in rows]
    return Solution(rates, _inverse(matrix), math.exp(sum(misses) / len(rows)))


def _dot(left: Sequence[float], right: Sequence[float]) -> float:
    return float(sum(map(mul, left, right)))


def _non_negative(matrix: list[list[float]], sums: list[float]) -> list[float]:
    """Fixes the most clearly negative rate at zero and solves again, until none is negative."""
    free = list(range(len(sums)))
    while True:
        inverse = _inverse([[matrix[i][j] for j in free] for i in free])
        rates = [_dot(row, [sums[j] for j in free]) for row in inverse]
        if min(rates) >= 0:
            found = dict(zip(free, rates, strict=True))
            return [found.get(place, 0) for place in range(len(sums))]
        del free[min(range(len(free)), key=lambda i: rates[i] / abs(inverse[i][i]) ** 0.5)]


def _inverse(matrix: list[list[float]]) -> list[list[float]]:
    """Gauss-Jordan elimination, which needs no pivoting for a positive definite matrix."""
    size = len(matrix)
    rows = [[*row, *(float(i == j) for j in range(size))] for i, row in enumerate(matrix)]
    for i in range(size):
        pivot = [value / rows[i][i] for value in rows[i]]
        rows = [[a - row[i] * b for a, b in zip(row, pivot, strict=True)] for row in rows]
        rows[i] = pivot
    return [row[size:] for row in rows]
