import random

import pytest

from epd_proxy.loadgen.capacity import bounds, holds, next_rate


@pytest.mark.parametrize(
    ("trials", "expected"),
    [
        ({}, 4),
        ({4: True}, 8),
        ({4: False}, 2),
        ({4: True, 8: True, 16: False}, 11.3),
        ({4: False, 2: True}, 2.83),
        ({4: True, 4.2: False}, None),
        ({4: False, 2: False, 1: False}, 0.5),
        ({4: False, 2: False, 1: False, 0.5: False}, None),
        ({2**n: True for n in range(20)}, None),
    ],
)
def test_the_next_rate(trials, expected):
    assert next_rate(4, trials) == expected


@pytest.mark.parametrize(
    ("late", "failed", "expected"), [(0, 0, True), (10, 0, True), (11, 0, False), (0, 1, False)]
)
def test_what_holds(late, failed, expected):
    assert holds(100, late, failed) is expected


def test_any_capacity_is_found_within_five_percent():
    rng = random.Random(0)
    for _ in range(300):
        first, trials = 10 ** rng.uniform(-2, 2), {}
        capacity = first * 2 ** rng.uniform(-2.9, 12)
        while rate := next_rate(first, trials):
            assert rate not in trials
            trials[rate] = rate <= capacity
        low, high = bounds(trials)
        assert low <= capacity < high <= 1.0501 * low
