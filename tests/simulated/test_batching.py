import asyncio

import pytest

from epd_proxy.testing import SimulatedFleet, Timing
from epd_proxy.testing.batching import Batch, Sequence
from tests.support import CHAT, chat, client_of, image, until

COSTS = {"batch_tokens": 100, "decode_token": 1, "prefill_token": 0.1, "decode_sequence": 0.01}


def steps(batch):
    """Each step's time, and how many sequences it gave a token."""
    seen = []
    while batch.waiting or batch.running:
        seen.append((round(batch.begin_step(), 2), batch.decoding))
        batch.end_steps()
    return seen


@pytest.mark.parametrize(
    ("limits", "expected"),
    [
        ({}, [(11, 1), (10.92, 1), (7.11, 1), (1.01, 1)]),
        ({"consumer_slots": 1}, [(2, 1), (1.01, 1), (11, 0), (11.01, 0), (6.01, 1), (1.01, 1)]),
        (
            {"prefix_cache_tokens": 255},
            [(2, 1), (1.01, 1), (11, 0), (11.01, 0), (6.01, 1), (1.01, 1)],
        ),
    ],
)
def test_a_long_prompt_is_read_in_chunks_beside_running_answers(limits, expected):
    batch = Batch(Timing(**COSTS, **limits))
    batch.waiting += [Sequence(10, 2, []), Sequence(250, 2, [])]
    assert steps(batch) == expected


def test_what_is_cached_is_neither_computed_nor_encoded():
    batch = Batch(Timing(**COSTS))
    for expected in (1 + 4 + 5, 1 + 0.8):
        batch.waiting.append(Sequence(40, 1, [(1, 16), (2, 32)], [(32, lambda: 5)]))
        assert steps(batch) == [(expected, 1)]


def test_a_picture_that_ends_inside_a_block_is_encoded_again():
    batch = Batch(Timing(**COSTS))
    for question, expected in ((2, 1 + 4 + 5), (3, 1 + 2.4 + 5)):
        batch.waiting.append(Sequence(40, 1, [(1, 30), (question, 40)], [(30, lambda: 5)]))
        assert steps(batch) == [(expected, 1)]


def test_steps_that_are_alike_can_be_taken_at_once():
    batch = Batch(Timing(**COSTS, context_token=0.001))
    batch.waiting += [short := Sequence(10, 4, []), long := Sequence(20, 9, [])]
    seen = []
    while batch.waiting or batch.running:
        seconds, count = round(batch.begin_step(), 2), batch.identical_steps()
        seen.append((seconds, count, *batch.end_steps(count)))
    assert seen == [(4, 1, [short, long], []), (1.05, 3, [], [short]), (1.03, 5, [], [long])]


@pytest.mark.parametrize("batch_tokens", [0, 64])
async def test_answers_and_metrics_are_the_same_with_batching(batch_tokens):
    body, timing = chat(image(), text="word " * 100), Timing(batch_tokens=batch_tokens)
    async with (
        SimulatedFleet(timing=timing) as fleet,
        SimulatedFleet() as usual,
        client_of(fleet.plain.url) as client,
    ):
        right = await client.post(body, usual.plain.url + CHAT)
        assert (await client.post(body)).text == right.text
        assert (await client.post({**body, "stream": True})).text == right.text
        lines = (await client.get("/metrics")).raw.decode().splitlines()
    values = {line.partition("{")[0][5:]: float(line.split()[-1]) for line in lines}
    tokens = right.json["usage"]["prompt_tokens"]
    assert (values["prompt_tokens_total"], values["generation_tokens_total"]) == (2 * tokens, 32)
    assert values["prefix_cache_hits_total"] == (tokens - 1) // 16 * 16
    assert values["num_requests_running"] == 0


async def test_a_request_that_hangs_up_leaves_the_batch():
    timing = Timing(batch_tokens=64, decode_token=30, consumer_slots=1)
    async with SimulatedFleet(timing=timing) as fleet, client_of(fleet.plain.url) as client:

        async def counts_are(*wanted):
            lines = (await client.get("/metrics")).raw.splitlines()
            return tuple(float(line.split()[-1]) for line in lines[:2]) == wanted

        tasks = [client.start(chat()) for _ in range(3)]
        await until(lambda: counts_are(1, 2))
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        await until(lambda: counts_are(0, 0))
