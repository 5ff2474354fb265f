import random

import pytest

from tests.fuzz.targets import SEEDS


@pytest.mark.parametrize("target", SEEDS, ids=lambda target: target.__name__)
def test_each_parsers_properties_hold_near_its_seeds(target):
    rng = random.Random(0)
    for seed in SEEDS[target]:
        target(seed)
        for _ in range(1000):
            data, at = bytearray(seed), rng.randrange(len(seed))
            data[at : at + rng.randrange(3)] = rng.choice(
                [rng.randbytes(1), rng.choices(seed, k=2)]
            )
            target(bytes(data))
