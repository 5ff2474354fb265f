"""Learning rates from totals that mix them."""

import random

import pytest

from epd_proxy.fit import Fit


@pytest.mark.parametrize("factor", [0.02, 1, 50])
def test_rates_are_learned_from_a_guess_that_is_far_off(factor):
    fit, rng, true = Fit((0.05, 1e-4), 0.005), random.Random(0), (0.05, 1e-4 * factor)
    for _ in range(600):
        tokens = rng.choice((10, 3000, 20_000))
        fit.learn((1, tokens), (true[0] + tokens * true[1]) * rng.uniform(0.8, 1.2))
    assert fit.rates[0] + 20_000 * fit.rates[1] == pytest.approx(0.05 + 2 * factor, rel=0.25)


@pytest.mark.parametrize("odd", [0, 1e9])
def test_one_odd_total_teaches_little(odd):
    fit, rng = Fit((1,), 0.005), random.Random(0)
    for _ in range(200):
        fit.learn((1,), 2 * rng.uniform(0.8, 1.2))
    fit.learn((1,), odd)
    assert fit.rates == pytest.approx([2], rel=0.1)
