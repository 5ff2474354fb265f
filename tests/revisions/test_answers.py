"""Telling other weights from noise, and reading what workers show."""

import math
import random

import pytest

from epd_proxy.revisions.answers import MOST_SAMPLES, agrees, distance, read_answer
from epd_proxy.revisions.signals import MODEL_PATH, VERSION, difference, media_fingerprint
from epd_proxy.wire.gauges import read_start_time


def answer(logits, noise=0, rng=None, step=0, top=20):
    values = [value + (rng.gauss(0, noise) if noise else 0) for value in logits]
    values = [round(value / step) * step for value in values] if step else values
    total = math.log(sum(map(math.exp, values)))
    best = sorted(range(len(values)), key=lambda token: -values[token])[:top]
    return {(str(token), 1): values[token] - total for token in best}


def is_alike(ask, reference):
    samples = []
    while len(samples) < MOST_SAMPLES:
        samples.append(ask())
        if agrees(samples, reference):
            return True
    return False


def verdicts(noise, change, top=20):
    rng = random.Random(0)
    for _ in range(300):
        old = [rng.gauss(0, 2) for _ in range(60)]
        new = [value + rng.gauss(0, change) for value in old]
        reference = answer(old, noise, rng, top=top)
        yield is_alike(lambda new=new: answer(new, noise, rng, top=top), reference)


@pytest.mark.parametrize("noise", [0, 1e-5, 0.003, 0.05, 0.2])
def test_noise_is_no_change(noise):
    assert all(verdicts(noise, 0))


@pytest.mark.parametrize(("noise", "change"), [(0, 0.005), (0.003, 0.05), (0.05, 0.8)])
def test_a_change_well_beyond_the_noise_is_noticed(noise, change):
    assert not any(verdicts(noise, change))


def test_one_log_probability_alone_seldom_gives_a_false_alarm():
    assert sum(verdicts(0.02, 0, top=1)) >= 294


@pytest.mark.parametrize(("change", "expected"), [(0.04, True), (0.5, False)])
def test_two_idle_cards_may_round_differently(change, expected):
    rng = random.Random(1)
    logits = [20 + rng.gauss(0, 2) for _ in range(60)]
    other = answer(logits, change, rng, step=0.125)
    assert agrees([other, other], answer(logits, step=0.125)) is expected


def test_a_worker_that_answers_at_random_agrees_with_nobody():
    rng = random.Random(2)
    samples = [answer([0] * 60, 5, rng) for _ in range(MOST_SAMPLES + 1)]
    assert not agrees(samples[1:], samples[0])


def test_any_reply_gives_an_answer_or_none():
    rng = random.Random(3)
    values = [None, True, "a", "", -1, -0.5, -9999, -math.inf, math.nan, 10**400, [], {}]
    for _ in range(2000):
        entries = [{"token": rng.choice(values), "logprob": rng.choice(values)} for _ in range(4)]
        first = {**entries[0], "top_logprobs": rng.choice([entries, rng.choice(values)])}
        if found := read_answer({"choices": [{"logprobs": {"content": [first]}}]}):
            assert distance(found, found) == 0
            assert agrees([found], found)


@pytest.mark.parametrize(
    ("one", "other", "is_same"),
    [
        ({MODEL_PATH: "Qwen/Qwen3-VL"}, {MODEL_PATH: "/models/Qwen3-VL/"}, True),
        ({MODEL_PATH: "/models/v1"}, {MODEL_PATH: "/models/v2"}, False),
        ({VERSION: "0.35.0"}, {VERSION: "0.36.0"}, False),
        ({VERSION: "0.35.0"}, {}, True),
        ({"tokens": 256}, {"tokens": 64}, False),
        ({"tokens": -1000}, {"tokens": 4096}, True),
        ({"tokens": -1000}, {"tokens": -8000}, True),
        ({"tokens": -1000}, {"tokens": 256}, False),
    ],
)
def test_signals(one, other, is_same):
    assert [difference(one, other) is None, difference(other, one) is None] == [is_same] * 2


@pytest.mark.parametrize(
    ("files", "flags", "is_same"),
    [
        ({"chat_template.jinja": "x"}, {"reasoning_parser": "qwen3", "max_model_len": 9}, True),
        ({"config.json": "x"}, {}, False),
        ({}, {"mm_processor_kwargs": {"max_pixels": 9}}, False),
    ],
)
def test_only_a_fingerprints_media_settings_count(files, flags, is_same):
    replies = [{"manifest": {"files": f, "flags": g}} for f, g in ((files, flags), ({}, {}))]
    assert (len(set(map(media_fingerprint, replies))) == 1) is is_same


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (b"process_start_time_seconds 1.5e+09\n", 1.5e9),
        (b'# HELP process_start_time_seconds 7\nprocess_start_time_seconds{a="b"} 2', 2),
        (b"process_start_time_seconds nan", None),
        (b"", None),
    ],
)
def test_the_start_time(text, expected):
    assert read_start_time(text) == expected
