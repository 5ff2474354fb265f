"""Trials, searches and advice, on cases whose answers can be worked out by hand."""

from dataclasses import replace

import pytest

from epd_proxy.errors import ConfigError
from epd_proxy.planning.basis import Basis
from epd_proxy.planning.capacity import Capacity, Simulator
from epd_proxy.planning.card import Card, Costs
from epd_proxy.planning.layouts import Layout, layouts_of
from epd_proxy.planning.ranking import fewest, in_order, rank
from epd_proxy.planning.recording import Item, Prompt, Recording, Served
from epd_proxy.planning.report import advice, report
from epd_proxy.planning.traffic import Replayed
from epd_proxy.planning.trial import Settings, Trial

CARD = Card(Costs(step=0.01, prefill_token=1e-5, picture_megapixel=0.1, handoff_token=2e-5))
SETTINGS = Settings(ttft=0.5, tpot=0.05)


def prompt(number, picture=None, megapixels=1):
    """Alone, the prompt takes 100 ms to encode and 10 to prefill, and then 11 steps of 10 ms."""
    return Prompt(1000, 11, [(number, 1000)], (Item(picture or number, megapixels * 10**6, 0),))


def simulator(card=CARD, sizes=(1,), **settings):
    requests = [Served(prompt(n, None, sizes[n % len(sizes)]), n / 10) for n in range(1, 200)]
    return Simulator(Recording(requests), card, replace(SETTINGS, **settings))


@pytest.mark.parametrize(
    ("layout", "picture", "expected"),
    [
        # The second request arrives 5 ms into the first's third step, and stalls that stream.
        (Layout(0, 0, 1), 2, [(120, 330), (125, 225)]),
        (Layout(0, 0, 2), 2, [(120, 220), (120, 220)]),
        (Layout(1, 0, 1), 2, [(120, 220), (120, 220)]),
        (Layout(1, 0, 1), 1, [(120, 230), (25, 125)]),  # The picture is not encoded again.
        (Layout(1, 1, 1), 2, [(150, 250), (150, 250)]),
    ],
)
def test_the_times_of_two_requests(layout, picture, expected):
    arrivals = [(0, [(0, Replayed(prompt(1)))]), (0.135, [(0, Replayed(prompt(2, picture)))])]
    served = sorted(Trial(layout, CARD, SETTINGS, ()).run(arrivals), key=lambda each: each.at)
    assert [(round(1000 * s.ttft), round(1000 * (s.end - s.at))) for s in served] == expected


@pytest.mark.parametrize(
    ("layout", "card", "expected"),
    [
        (Layout(1, 0, 2), CARD, 10),
        (Layout(2, 1, 1), CARD, 20),
        (Layout(2, 0, 2), replace(CARD, encoder_speed=0.5), 10),
        (Layout(3, 1, 1), replace(CARD, sequences=1), 1 / 0.11),
        (Layout(3, 1, 1), replace(CARD, cache_tokens=2100), 2 / 0.11),
        (Layout(0, 0, 2), replace(CARD, costs=CARD.costs._replace(step=0.06)), 0),
    ],
)
def test_capacity_is_that_of_the_tightest_pool(layout, card, expected):
    assert simulator(card).capacity(layout, 14).rate == pytest.approx(expected, rel=0.08)


@pytest.mark.parametrize(("decode_sequence", "expected"), [(0, "encode"), (0.02, "decode")])
def test_the_busiest_pool_is_the_one_that_fails_in_the_trials(decode_sequence, expected):
    planned = simulator(replace(CARD, costs=CARD.costs._replace(decode_sequence=decode_sequence)))
    # The bounds overstate encoding, as when faster traffic finds the log's media cached.
    planned.encode_seconds *= 10
    layout = Layout(1, 0, 1)
    assert planned.busiest(layout, planned.capacity(layout, 5)) == expected


def test_a_bypass_lets_decoders_help_the_encoder():
    layout = Layout(1, 0, 3)
    assert not simulator(ttft=1).trial(layout, 16).holds
    assert simulator(ttft=1, bypass=True).trial(layout, 16).holds


def test_holding_keeps_more_in_time_under_overload():
    layout, sizes = Layout(0, 0, 1), (0, 0, 0, 5)
    assert simulator(sizes=sizes, ttft=2, tpot=1).trial(layout, 8).in_time < 0.3
    assert simulator(sizes=sizes, ttft=2, tpot=1, hold=True).trial(layout, 8).in_time > 0.5
    assert (
        not simulator(sizes=sizes, ttft=2, tpot=1, hold=True).trial(layout, 12, may_stop=True).holds
    )


@pytest.mark.parametrize(
    ("cards", "price", "expected"),
    [
        (1, 1, "1 plain"),
        (3, 1, "3 plain, 1P2D, 2P1D, 1E2D, 1E1P1D, 2E1D"),
        (3, 0.4, "3 plain, 1P2D, 2P1D, 2E2D, 2E1P1D, 5E1D"),
        (3, 2, "3 plain, 1P2D, 2P1D, 1E1D"),
    ],
)
def test_layouts_stay_within_the_price_of_the_cards(cards, price, expected):
    assert ", ".join(map(str, layouts_of(cards, price))) == expected


def search_with(planned):
    """A search that finds four fifths of the rough rate, at a cost that soon ends the trials."""
    return lambda searches: [Capacity(0.8 * planned.rough_rate(s[0]), 1, 20_000) for s in searches]


def test_layouts_that_were_not_tried_are_estimated():
    planned = simulator()
    ranking = rank(planned, 16, 1, search_with(planned))
    rates = [found.rate for found in ranking.values()]
    assert rates == sorted(rates, reverse=True)
    assert rates == pytest.approx([0.8 * planned.rough_rate(each) for each in ranking], rel=0.03)
    tried = [layout for layout, found in ranking.items() if found.decisions]
    assert len(tried) < len(ranking) == 136
    assert {next(iter(ranking)), Layout(0, 0, 16)} <= set(tried)


@pytest.mark.parametrize(("rate", "cards"), [(1, 1), (15, 3), (20, 4), (100, 15)])
def test_the_fewest_cards_for_a_rate(rate, cards):
    planned = simulator()
    assert {sum(layout) for layout in fewest(planned, rate, 1, search_with(planned))} == {cards}


def test_a_rate_beyond_any_fleet_is_refused(monkeypatch):
    monkeypatch.setattr("epd_proxy.planning.ranking.MOST_CARDS", 10)
    with pytest.raises(ConfigError, match="--rate 100 needs more than 10 workers"):
        fewest(planned := simulator(), 100, 1, search_with(planned))


@pytest.mark.parametrize(
    ("rates", "wanted", "expected"),
    [
        ((20, 30, 10), None, "Split as 1E3D: it serves 30 requests a second, and plain"),
        (
            (28, 30, 10),
            None,
            "A tie: plain workers serve about 28 requests a second, and the best",
        ),
        ((20, 30, 30.5), None, "Split as 1E3D"),
        ((20, 30, 32), None, "It ties with 1E3D, so measure"),
        ((30, 20, 10), None, "Do not split: plain workers serve 30 requests a second, and the"),
        ((30, 30.5, 10), None, "A tie"),
        ((30, 28, 10), None, "split, 1E3D, about 28. Measure both"),
        ((30, 20, 10), 40, "That is short of 40"),
        ((30, 20, 10), 25, "serves 20. That is enough for 25, with --workers 4."),
        ((0, 0, 0), None, "No layout meets the objective"),
    ],
)
def test_advice(rates, wanted, expected):
    pairs = zip((Layout(0, 0, 4), Layout(1, 0, 3), Layout(1, 1, 2)), rates, strict=True)
    ranking = in_order({layout: Capacity(rate, 1, 1) for layout, rate in pairs})
    assert expected in advice(ranking, Basis({}, [], 0.1), wanted)


def test_neither_an_estimate_nor_a_large_batch_wins_a_tie():
    estimated, large, small = Layout(1, 0, 3), Layout(0, 3, 1), Layout(2, 0, 2)
    found = {estimated: Capacity(40), large: Capacity(30.5, 90, 1), small: Capacity(30, 40, 1)}
    ranked = [(layout, each.rate) for layout, each in in_order(found).items()]
    assert ranked == [(small, 30), (estimated, 30), (large, 30)]


@pytest.mark.parametrize(("front_end", "is_named"), [(1e-5, False), (3e-4, True)])
def test_a_plan_says_when_preprocessing_is_the_limit(front_end, is_named):
    planned = simulator(replace(CARD, costs=CARD.costs._replace(front_end_token=front_end)), ttft=2)
    ranking = {(layout := Layout(0, 0, 2)): planned.capacity(layout, 6)}
    plan = report(Basis({}, [], 0.1), planned, ranking, 1, None)
    (entry,) = plan["layouts"]
    assert entry["limited_by_preprocessing"] == ("--api-server-count" in plan["advice"]) == is_named
    assert (entry["capacity_per_s"] < 2 / 0.27) == is_named
    low, high = entry["capacity_range_per_s"]
    assert low < entry["capacity_per_s"] < high
