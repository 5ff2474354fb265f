"""The costs that made a recording are found again from it."""

import random
from dataclasses import replace

import pytest

from epd_proxy.planning.card import Card, Costs
from epd_proxy.planning.fit import batch_limit, fit
from epd_proxy.planning.layouts import Layout
from epd_proxy.planning.recording import Item
from epd_proxy.planning.regression import solve
from epd_proxy.planning.synthetic import CARD, example

PICTURE = [Item(0, 500_000, 0)]


def totals(costs):
    """A step of ten answers, a prompt and a picture."""
    step = costs.step + 10 * (costs.decode_sequence + 2000 * costs.context_token)
    return step, 1000 * costs.prefill_token, costs.encoding(PICTURE)


@pytest.mark.parametrize(
    ("layout", "changes", "is_stream", "within"),
    [
        (Layout(0, 0, 4), {}, False, 0.15),
        (Layout(3, 2, 1), {"encoder_speed": 0.5}, True, 0.05),
        (
            Layout(2, 0, 4),
            {"costs": CARD.costs._replace(step=0.04, prefill_token=1e-4)},
            True,
            0.05,
        ),
    ],
)
def test_the_costs_are_found_from_any_layout(layout, changes, is_stream, within):
    card = replace(CARD, **changes)
    recording = example(layout, card, is_stream=is_stream)
    fitted = fit(recording, replace(card, costs=Costs()))
    assert recording.layout() == layout
    assert totals(fitted.card.costs) == pytest.approx(totals(card.costs), rel=within)
    assert fitted.error < within


@pytest.mark.parametrize("layout", [Layout(0, 0, 4), Layout(3, 0, 3)])
def test_the_front_end_and_the_squares_are_told_from_the_rest(layout):
    more = {"front_end_token": 6e-5, "picture_pair": 4e-8, "attention_pair": 1e-8}
    card = replace(CARD, costs=CARD.costs._replace(picture_megapixel=0.03, **more))
    found = fit(example(layout, card), replace(card, costs=Costs())).card.costs

    def figures(costs):
        return costs.front_end_token, costs.prefill(4000), costs.encoding([Item(0, 2 * 10**6, 0)])

    assert figures(found) == pytest.approx(figures(card.costs), rel=0.15)


@pytest.mark.parametrize(("sequences", "expected"), [(7, 7), (40, None)])
def test_a_batchs_limit_is_found_only_if_it_was_met(sequences, expected):
    card = replace(CARD, sequences=sequences)
    recording = example(card=card)
    assert batch_limit(recording) == expected
    fitted = fit(recording, replace(card, costs=Costs()))
    assert totals(fitted.card.costs) == pytest.approx(totals(card.costs), rel=0.05)


def test_a_log_that_shows_little_is_known_to():
    recording = example()
    recording.requests = recording.requests[:1]
    assert fit(recording, Card(Costs())).encoding_uncertainty > 0.3


def rows_of(rates, count=200):
    rng = random.Random(0)
    rows = [[rng.uniform(1, 9) for _ in rates] for _ in range(count)]
    return [(row, sum(a * rate for a, rate in zip(row, rates, strict=True))) for row in rows]


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (rows_of([2, 500]), [2, 500]),
        (rows_of([2, 5]) + rows_of([90, 5], 20), [2, 5]),  # A tenth of the rows are outliers.
        # The guess gives a rate that no row shows.
        ([([n, 0], 3 * n) for n in range(1, 50)], [3, 3]),
        # The guess divides a sum that is never split.
        ([([n, n], 8 * n) for n in range(1, 50)], [4, 4]),
    ],
)
def test_rates_are_found_from_totals(rows, expected):
    assert solve(rows, [1, 1]).rates == pytest.approx(expected, rel=0.02)


def test_no_rate_is_negative():
    assert solve(rows_of([9, -0.5]), [1, 1]).rates[1] == 0
