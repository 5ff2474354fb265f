"""The wanted size of a pool, with an autoscaler that obeys it. A step is five seconds."""

import random
from itertools import pairwise

import pytest

from epd_proxy.telemetry.status.scaling import Load, Scaler

STARTING_STEPS = 24


def run(demands, workers, seed=0, slots=None):
    """A demand is in workers. With `slots`, a worker shows its use only once it is full."""
    rng, scaler, wanted = random.Random(seed), Scaler(workers, batches=bool(slots)), []
    for demand in demands:
        demand *= rng.uniform(0.7, 1.3)
        served, excess = min(demand, workers), max(demand - workers, 0)
        busy, each = (served / 10, slots) if slots else (served, 1)
        scaler.observe(Load(workers, busy, served * each, 8 * excess * each, excess > 0))
        wanted.append(scaler.wanted)
        workers = min(wanted[-STARTING_STEPS:]) if len(wanted) > STARTING_STEPS else workers
    return wanted


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("demand", [0.3, 2, 6, 40])
@pytest.mark.parametrize("slots", [None, 32])
def test_it_settles_under_noise(demand, seed, slots):
    settled = run([demand] * 1200, 4, seed, slots)[480:]
    assert demand <= min(settled) <= max(settled) <= 2 * demand + 1
    assert max(settled) - min(settled) <= max(1, 0.15 * demand)
    assert sum(a != b for a, b in pairwise(settled)) <= 12


def test_it_rises_within_a_minute_and_not_further_while_workers_start():
    wanted = run([2] * 12 + [50] * STARTING_STEPS, 4)
    assert wanted[11] == 4 < wanted[23] <= wanted[-1] <= 8


def test_it_falls_only_after_five_quiet_minutes_and_never_to_nothing():
    wanted = run([3] * 60 + [0] * 80, 4)
    assert (wanted[110] >= 4, wanted[-1]) == (True, 1)


def test_an_outage_changes_nothing():
    scaler = Scaler(4, batches=False)
    for _ in range(100):
        scaler.observe(Load(0, 0, 0, 500, True))
    assert scaler.wanted == 4


def test_a_short_stall_teaches_no_capacity():
    scaler = Scaler(3, batches=True)
    for is_full in (True, True, False):
        scaler.observe(Load(3, 0.09, 3, 9 * is_full, is_full))
    assert scaler.use == pytest.approx(0.03)
