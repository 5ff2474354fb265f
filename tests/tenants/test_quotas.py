"""Quotas in virtual time, in one process and in several that hear of each other late."""

import random

import pytest

from epd_proxy.tenants.quotas import Quota, Use


def quota(limit):
    made = Quota("q")
    made.limit = limit
    return made


def take(each, amount, now):
    if (refusal := each.refusal(amount, now)) is None:
        each.spend(amount, now)
    return refusal is None


def test_a_minute_slides_and_a_refusal_says_when_there_is_room():
    each = quota(10)
    assert [take(each, n, at) for n, at in ((4, 0), (4, 20), (4, 30), (2, 30))] == [1, 1, 0, 1]
    assert [each.refusal(amount, 40).seconds for amount in (1, 4, 5, 10, 99)] == [
        20,
        20,
        40,
        50,
        50,
    ]
    assert (each.remaining(59), each.remaining(60), each.reset_seconds(60)) == (0, 4, 30)
    assert take(each, 99, 90)


def test_tokens_count_from_their_requests_arrival():
    each = quota(10)
    each.spend(3, 30)
    each.spend(5, 10)
    assert [each.remaining(now) for now in (69, 70, 90)] == [2, 7, 10]


def test_what_running_requests_hold_may_be_free_in_a_moment():
    each = quota(10)
    each.reserved = 8
    assert each.refusal(5, 0).seconds == 1


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("asked", "seconds"), [(3, 0.05), (3, 50), (30, 5), (0.9, 50)])
@pytest.mark.parametrize("processes", [2, 3, 8])
def test_processes_together_keep_to_the_quota(processes, asked, seconds, seed):
    rng, limit, served = random.Random(seed), 300, 0
    quotas, reports = [quota(limit) for _ in range(processes)], {}

    def exchange(each, now):
        reports[each] = each.report(now)
        each.hear([use for other, use in reports.items() if other is not each], processes)

    for each in quotas:
        exchange(each, 0)
    for now in sorted(rng.uniform(0, seconds) for _ in range(round(asked * limit))):
        each = rng.choice(quotas)
        if rng.random() < seconds / (asked * limit) * processes / 0.1:
            exchange(rng.choice(quotas), now)
        if (refusal := each.refusal(1, now)) and not refusal.is_final:
            exchange(each, now)
        served += take(each, 1, now)
    assert served == pytest.approx(min(asked, 1) * limit, rel=0.1)


@pytest.mark.parametrize(
    ("own", "others", "later", "room"),
    [(10, 20, 1, 20), (60, 0, 1, 10), (0, 90, 1, 0), (0, 90, 61, 30), (60, 0, 61, 70)],
)
def test_a_process_that_is_cut_off_keeps_its_use_and_a_part_of_the_rest(own, others, later, room):
    each = quota(90)
    each.spend(own, 0)
    each.report(0)
    each.hear([Use(others, 60, 60)], 3)
    each.cut_off(0)
    assert each.remaining(later) == room
