"""The rules for judging workers, as tables. Time is a number that each test chooses."""

import pytest

from epd_proxy.fleet.budget import RetryBudget
from epd_proxy.fleet.health import EVERYTHING, Reason
from tests.pipeline.fleets import Model, name_of


def pool_of(layout="d1 d2 d3 d4"):
    model = Model(layout)
    return model, model.fleet.decode


def out(pool):
    return " ".join(name_of(w) for w in pool.workers.values() if not w.health.is_up)


def unreachable(pool, worker, now):
    pool.unreachable(worker, now)


def probe_fails(pool, worker, now):
    pool.probe_failed(worker, Reason.PROBE_FAILS, now, is_sure=False)


def probe_is_late(pool, worker, now):
    pool.probe_late(worker, now - 2, now)


def times_out(pool, worker, now):
    if pool.timed_out(worker, now - 5, now):
        pool.was_stuck(worker, now - 5, now)


def times_out_everywhere(pool, worker, now):
    pool.timed_out(worker, now - 5, now)


def stream_breaks(pool, worker, now):
    pool.stream_broke(worker, now)


def fails_alone(pool, worker, now):
    pool.failed_request(worker, now)


@pytest.mark.parametrize(
    ("evidence", "about", "delivering", "expected"),
    [
        (unreachable, "d1 d2 d3 d4", "", "d1 d2 d3 d4"),
        (probe_fails, "d1 d2 d3 d4", "d1", "d1 d2 d3 d4"),
        (probe_is_late, "d1", "d4", "d1"),
        (probe_is_late, "d1", "d1 d4", ""),
        (probe_is_late, "d1 d2 d3 d4", "", ""),
        (probe_is_late, "d1 d2 d3", "d4", "d1 d2"),
        (times_out, "d1", "d4", "d1"),
        (times_out, "d1 d2 d3 d4", "d1 d2 d3 d4", ""),
        (times_out, "d1 d2 d3 d4", "", ""),
        (times_out, "d1 d2 d3", "d4", "d1 d2"),
        (times_out_everywhere, "d1 d2 d3", "d4", ""),
        (stream_breaks, "d1", "d4", "d1"),
        (stream_breaks, "d1 d2 d3 d4", "", ""),
        (fails_alone, "d1 d2 d3", "d4", "d1 d2"),
    ],
)
def test_who_is_ejected_after_three_of_a_kind(evidence, about, delivering, expected):
    model, pool = pool_of()
    for now in (100, 105, 110):
        assert out(pool) == ""
        for worker in model.named(delivering):
            worker.health.delivered_at = worker.health.served_at = now - 1
        for name in about.split():
            evidence(pool, getattr(model, name), now)
    assert out(pool) == expected


def test_the_last_worker_that_is_up_is_never_ejected_on_doubt():
    model, pool = pool_of("d1 d2")
    for now in (100, 101, 102):
        unreachable(pool, model.d1, now)
    for now in (103, 104, 105):
        fails_alone(pool, model.d2, now)
    assert out(pool) == "d1"


def test_a_worker_is_eased_back_in_and_its_state_says_why_and_since_when():
    model, pool = pool_of()
    pool.probe_failed(model.d1, Reason.UNREACHABLE, 100, is_sure=True)
    assert model.d1.health.state(101) == ("ejected", Reason.UNREACHABLE, 100)
    pool.probe_passed(model.d1, 110)
    assert model.d1.health.state(110) == ("reduced", Reason.RETURNED, 110)
    weights = []
    for now in (110, 114, 120):
        pool.tick(now)
        weights.append(model.d1.engines[0].weight)
    assert weights == pytest.approx([0.1, 0.5, 1])
    assert model.d1.health.state(120) == ("up", None, 120)


def test_a_burst_of_time_outs_halves_a_share_once():
    model, pool = pool_of()
    for _ in range(50):
        times_out(pool, model.d1, 100)
    assert model.d1.engines[0].weight == 0.5


def test_a_backoff_doubles_up_to_two_seconds_and_is_then_forgotten():
    (model, pool), now, lengths = pool_of(), 100, []
    for _ in range(7):
        for _ in range(3):  # Requests that were already on their way add nothing.
            pool.refused(model.d1, EVERYTHING, Reason.BUSY, now)
        until = model.d1.health.backoffs[EVERYTHING].until
        lengths.append(until - now)
        now = until
    assert lengths == [0.125, 0.25, 0.5, 1, 2, 2, 2]
    assert model.d1.health.state(now) == ("backed_off", Reason.BUSY, 100)
    pool.tick(now + 5)
    assert not pool.has_backoffs


def test_a_backoff_holds_only_for_what_was_refused():
    model, pool = pool_of()
    pool.refused(model.d1, ("model", 1), Reason.LACKS_MODEL, 100)
    backed_off = [model.d1.health.is_backed_off([EVERYTHING, ("model", n)], 100) for n in (1, 2)]
    assert backed_off == [True, False]


def test_each_client_has_its_own_budget_which_time_and_successes_refill():
    budget = RetryBudget(5)
    budget.charge(1, 9, now=0)
    assert (budget.balance(1, 0), budget.balance(2, 0), budget.balance(1, 2)) == (0, 5, 2)
    for _ in range(30):
        budget.request_succeeded(1, 0)
    assert not budget.spent
