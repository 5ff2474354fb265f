"""The scheduler's invariants. `bench/simulate.py --replay SEED` shows a failure's scenario."""

from pathlib import Path

import pytest

import epd_proxy
from bench.simulation.checks import failure_of
from bench.simulation.safeguards import SAFEGUARDS
from bench.simulation.scenarios import draw
from bench.simulation.world import World

# Each of these has found a fault.
KEPT = [75, 102, 118, 121, 148, 157, 174, 184, 201, 226, 277, 290, 306, 313, 376, 465, 582, 897]
KEPT += [295, 617, 1800, 2161, 3503, 3794, 5040, 5138, 6160, 8677, 8710, 8933]


@pytest.mark.parametrize("seed", [*range(40), *KEPT])
def test_the_invariants_hold(seed):
    assert failure_of(seed) is None


def test_a_seed_replays_exactly():
    one, other = ([each.served.end for each in World(draw(157)).run()] for _ in range(2))
    assert one == other


@pytest.mark.parametrize("fault", SAFEGUARDS)
def test_each_safeguard_can_be_taken_out(fault):
    for file, code, _ in SAFEGUARDS[fault]:
        assert (Path(epd_proxy.__file__).parent / file).read_text().count(code) == 1
