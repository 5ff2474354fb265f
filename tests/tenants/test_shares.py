"""Whose turn it is, and who gives up a place."""

from collections import Counter

import pytest

from epd_proxy.config.schema import TenantConfig
from epd_proxy.tenants.directory import Tenant
from epd_proxy.tenants.shares import Shares, most_over_share


def tenant(name, **settings):
    made = Tenant(name)
    made.config = TenantConfig(keys=[name], **settings)
    return made


def serve(shares, works, turns, start=0):
    """One turn a second. Returns who had each."""
    order = []
    for now in range(start, start + turns):
        order.append(first := shares.first(works, now))
        shares.charge(first, works[first], now)
    return [each.name for each in order]


def busy(works, patience=1e9):
    shares = Shares(patience)
    for each, work in works.items():
        shares.join(each, work, 0)
    return shares


@pytest.mark.parametrize(
    ("weights", "sizes", "ratio"),
    [((1, 1), (1, 1), 1), ((3, 1), (1, 1), 3), ((1, 1), (50, 1), 1), ((3, 1), (1, 20), 3)],
)
def test_work_follows_the_weights_whatever_the_requests_size(weights, sizes, ratio):
    works = {tenant(n, weight=w): size for n, w, size in zip("ab", weights, sizes, strict=True)}
    turns = Counter(serve(busy(works), works, 5000))
    assert turns["a"] * sizes[0] / (turns["b"] * sizes[1]) == pytest.approx(ratio, rel=0.03)


def test_a_wrong_estimate_is_made_good():
    a, b = tenant("a"), tenant("b")
    shares, turns = busy(works := {a: 1, b: 1}), Counter()
    for _ in range(1000):
        turns[first := shares.first(works, 0)] += 1
        shares.charge(first, 1, 0).correct(4 if first is a else 1)
    assert turns[b] == pytest.approx(4 * turns[a], rel=0.02)


def test_priority_comes_first_but_starves_nobody():
    works = {tenant("low", priority=1, weight=100): 1, tenant("high"): 1}
    assert serve(busy(works, patience=3.5), works, 9) == [
        *["high"] * 4,
        "low",
        *["high"] * 3,
        "low",
    ]


def test_a_newcomer_goes_first_once_and_is_owed_nothing_more():
    old, new = tenant("old"), tenant("new")
    serve(shares := busy({old: 1}), {old: 1}, 100)
    shares.join(new, 1, 100)
    assert shares.is_owed(new, 1)
    order = serve(shares, {old: 1, new: 1}, 11, 100)
    assert (order[0], order.count("new")) == ("new", 6)


def test_what_was_lent_is_not_owed_back_while_a_lower_priority_keeps_the_queue():
    old, new, low = tenant("old"), tenant("new"), tenant("low", priority=1)
    serve(shares := busy({old: 1, low: 1}), {old: 1, low: 1}, 100)
    shares.leave(old)
    for each in (new, old):
        shares.join(each, 1, 100)
    assert serve(shares, {old: 1, new: 1}, 10).count("old") == 5


@pytest.mark.parametrize(
    ("held", "loser"),
    [
        ([(9, {}), (1, {})], 0),
        ([(6, {"weight": 3}), (4, {})], 1),
        ([(9, {}), (1, {"priority": 5})], 0),
        ([(9, {}), (8, {"priority": 5}), (1, {})], 1),
        ([(1, {}), (1, {"priority": 5})], 1),
    ],
)
def test_who_gives_up_a_place(held, loser):
    amounts = {tenant(str(n), **settings): amount for n, (amount, settings) in enumerate(held)}
    assert most_over_share(amounts).name == str(loser)
