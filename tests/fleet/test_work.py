"""What is learned of an engine's work, from our calls and from its metrics."""

import math
import random

import pytest

from epd_proxy.fit import Fit
from epd_proxy.fleet.work.rank import PoolRates, RankState, Work
from epd_proxy.fleet.work.readings import let_time_pass, take_reading
from epd_proxy.wire.gauges import Gauges
from epd_proxy.wire.prefix import USUAL_TOKENS, Prefix


def prompt(name, tokens=1000):
    return Prefix([name * 4 * tokens, "."], "", USUAL_TOKENS)


@pytest.fixture
def rates():
    rates = PoolRates()
    rates.most_pieces = 1000
    return rates


def send(rank, rates, prefix, now=0):
    work = Work(rank, rates, prefix.tokens, 0, now)
    work.reads(prefix, rank.index.held(prefix.marks))
    return work


@pytest.mark.parametrize("factor", [0.02, 1, 50])
def test_rates_are_learned_from_a_guess_that_is_far_off(factor):
    fit, rng, true = Fit((0.05, 1e-4), 0.005), random.Random(0), (0.05, 1e-4 * factor)
    for _ in range(600):
        tokens = rng.choice((10, 3000, 20_000))
        fit.learn((1, tokens), (true[0] + tokens * true[1]) * rng.uniform(0.8, 1.2))
    assert fit.rates[0] + 20_000 * fit.rates[1] == pytest.approx(0.05 + 2 * factor, rel=0.25)


def test_work_that_fails_leaves_no_trace(rates):
    rank, kept, lost = RankState(), prompt("a"), prompt("b", 9000)
    send(rank, rates, kept)
    before = (rank.backlog(0), rank.paced_until, rank.index.tokens, rank.open)
    send(rank, rates, lost).end()
    assert (rank.backlog(0), rank.paced_until, rank.index.tokens, rank.open) == pytest.approx(
        before
    )


def test_the_index_is_no_larger_than_the_cache_and_drops_the_oldest(rates):
    rank, prompts = RankState(), [prompt(name) for name in "abcd"]
    take_reading(rank, rates, Gauges(cache_tokens=2500), 0, 0, True)
    for each in [*prompts, prompt("z", 3000)]:
        send(rank, rates, each).answered(1)
    held = [each.ends[rank.index.held(each.marks)] for each in prompts]
    assert held == pytest.approx([0, 500, 1000, 1000], abs=70)


@pytest.mark.parametrize(("prompt_tokens", "is_kept"), [(600, True), (400, False)])
def test_counters_that_fall_show_a_restart(rates, prompt_tokens, is_kept):
    rank = RankState()
    take_reading(rank, rates, Gauges(prompt_tokens=500), 0, 0, True)
    send(rank, rates, prompt("a")).answered(0.5)
    take_reading(rank, rates, Gauges(prompt_tokens=prompt_tokens), 0, 1, True)
    assert bool(rank.index.tokens) == is_kept


def test_other_senders_load_is_seen_and_then_forgotten(rates):
    rank = RankState()
    take_reading(rank, rates, Gauges(running=9, waiting=3), 2, 0, True)
    let_time_pass([rank], rates, 1, 1)
    assert rank.foreign == 10
    let_time_pass([rank], rates, 60, 59)
    assert (rank.foreign, rates.others) == (0, 0)


def test_an_engine_that_is_slow_is_known_for_it_until_the_evidence_is_old(rates):
    ranks, now = [RankState() for _ in range(4)], 0
    for _ in range(100):
        for rank, seconds in zip(ranks, (0.15, 0.15, 0.15, 0.9), strict=True):
            work = Work(rank, rates, 1000, 0, now)
            work.answered(now := now + seconds)
            work.end()
    assert ranks[3].slowness > 2.5 * ranks[0].slowness
    let_time_pass(ranks, rates, now + 120, 120)
    assert ranks[3].slowness == 1


@pytest.mark.parametrize(("waiting", "is_full"), [(0, False), (10, True)])
def test_requests_that_keep_waiting_there_show_that_it_is_full(rates, waiting, is_full):
    rank = RankState()
    rank.open = 8 + waiting
    for now in range(3):
        take_reading(rank, rates, Gauges(running=8, waiting=waiting), rank.open, now, True)
    assert rank.most_open == (9 if is_full else math.inf)


def test_slower_streams_leave_less_time_for_prompts(rates):
    def duty(seconds_per_token):
        rank, rates.tpot = RankState(), 0.1
        for now in range(5):
            gauges = Gauges(running=10, output_tokens=now * 10 / seconds_per_token)
            take_reading(rank, rates, gauges, 10, now, True)
        return rank.duty

    assert duty(0.02) > duty(0.05) > duty(0.2) > 0


def test_a_prompt_that_was_far_quicker_than_expected_is_not_paid_for(rates):
    rank = RankState()
    send(rank, rates, prompt("a", 200_000)).answered(0.1)
    assert (rank.backlog(0.1), rank.paced_until) == pytest.approx((0, 0.2))


def test_a_hang_up_leaves_the_prefix_that_a_later_request_shares(rates):
    rank, shared = RankState(), prompt("a")
    first = send(rank, rates, shared)
    send(rank, rates, shared)
    first.end()
    assert rank.index.held(shared.marks) == len(shared.marks)
