from collections import Counter

import pytest

from epd_proxy.config.schema import PoolConfig, Probes
from epd_proxy.fleet import scheduler
from epd_proxy.fleet.pool import Pool
from epd_proxy.wire.identity import digest


def pool_of(weights, policy="affinity"):
    workers = [{"url": f"http://w{i}", "weight": weight} for i, weight in enumerate(weights)]
    config, pool = PoolConfig(workers=workers, policy=policy), Pool("f", "decode")
    pool.configure(config, config.workers, Probes())
    return pool


def choose(pool, key, release=True):
    choice = scheduler.choose(pool, pool.up, lambda: int(digest(str(key))[:16], 16))
    lease, pool.turn = scheduler.Lease(pool, *choice, 1), pool.turn + 1
    if release:
        lease.release()
    return lease.worker.url


def test_a_new_worker_takes_only_its_share():
    four, five = pool_of([1] * 4), pool_of([1] * 5)
    moved = [new for key in range(2000) if (new := choose(five, key)) != choose(four, key)]
    assert set(moved) == {"http://w4"}
    assert len(moved) == pytest.approx(400, rel=0.15)


@pytest.mark.parametrize(
    ("policy", "release"), [("affinity", True), ("round_robin", True), ("least_loaded", False)]
)
def test_weights_set_the_shares(policy, release):
    pool = pool_of([1, 3], policy)
    shares = Counter(choose(pool, key, release) for key in range(2000))
    assert shares["http://w1"] == pytest.approx(1500, rel=0.05)


def test_a_hot_key_spills_at_the_bound_and_an_idle_pool_never():
    pool = pool_of([1] * 4)
    (home,) = {choose(pool, "hot") for _ in range(50)}
    loads = Counter(choose(pool, "hot", release=False) for _ in range(400))
    assert loads[home] == max(loads.values()) == 125


def test_keys_spread_evenly_over_a_large_pool():
    pool = pool_of([1] * 200)
    shares = Counter(choose(pool, key) for key in range(20_000))
    assert len(shares) == 200
    assert 60 < min(shares.values()) <= max(shares.values()) < 140


def test_a_clients_uuid_keeps_its_encoder_from_one_release_to_the_next():
    pool = pool_of([1, 1, 2, 1])
    chosen = [scheduler.choose_encoder(pool, pool.up, digest(str(n)), 1, True) for n in range(24)]
    assert "".join(worker.url[-1] for worker in chosen) == "121132122112103202221220"
