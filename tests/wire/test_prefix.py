import json
import random

import pytest

from epd_proxy.wire.prefix import BLOCK_BYTES, USUAL_TOKENS
from tests.pipeline.fleets import Model
from tests.support import CHAT, chat, image

MODEL = Model("d1")
LONG = "".join(random.Random(0).choices("abcdefgh ", k=8000))
IDS = random.Random(0).choices(range(1000), k=2000)
MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"


def prefix(body, path=CHAT):
    return MODEL.request(body, path).prefix(USUAL_TOKENS)


def shared(one, other, path=CHAT):
    """The part of the first prompt that a cache would have after the second."""
    one, other = prefix(one, path), prefix(other, path)
    return (
        one.ends[sum(a == b for a, b in zip(one.hashes, other.hashes, strict=False))] / one.tokens
    )


def said(*contents, **fields):
    roles = ["user", "assistant"] * len(contents)
    return {"messages": [{"role": r, "content": c} for r, c in zip(roles, contents)], **fields}  # noqa: B905


def system(header, **marker):
    blocks = [f"x-anthropic-billing-header: {header}", LONG]
    return said("Hi", system=[{"type": "text", "text": text, **marker} for text in blocks])


def ids(tail):
    return {"token_ids": [*IDS, tail], "sampling_params": {}}


@pytest.mark.parametrize(
    ("path", "one", "other"),
    [
        (CHAT, said(LONG + "Why?"), said(LONG + "How?")),
        (CHAT, said("Hi"), said("Hi", "Hello", "And?")),
        (CHAT, said(LONG), said([{"type": "text", "text": LONG}])),
        (CHAT, said(LONG), said(LONG, temperature=1, stream=True, user="u", max_tokens=9)),
        (CHAT, chat(image(1, 2048), text="Why?"), chat(image(1, 2048), text="How?")),
        ("/v1/completions", {"prompt": LONG + "a"}, {"prompt": LONG + "b"}),
        ("/v1/completions", {"prompt": [*IDS, 1]}, {"prompt": [*IDS, 2]}),
        ("/inference/v1/generate", ids(1), ids(2)),
        (RESPONSES, {"instructions": LONG, "input": "a"}, {"instructions": LONG, "input": "b"}),
        (MESSAGES, system("a"), system("b", cache_control={"type": "ephemeral"})),
    ],
)
def test_what_a_cache_would_share(path, one, other):
    assert shared(one, other, path) > 0.9


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (said("Why?" + LONG), said("How?" + LONG)),
        (said(LONG, cache_salt="a"), said(LONG, cache_salt="b")),
        (said(LONG, model="base"), said(LONG, model="adapter")),
        (said(LONG), said(LONG, tools=[{"type": "function", "function": {"name": "f"}}])),
        (chat(image(1), text=LONG), chat(image(2), text=LONG)),
        (chat(image(1), text=LONG), chat(image(1), text=LONG, mm_processor_kwargs={"a": 1})),
    ],
)
def test_what_a_cache_keeps_apart(one, other):
    assert shared(one, other) < 0.01


def test_a_picture_counts_by_its_pixels():
    small, large = (prefix(chat(image(0, size))).tokens for size in (320, 640))
    assert large - small == pytest.approx(300)


def test_two_texts_match_up_to_shortly_before_they_differ():
    rng = random.Random(0)
    for _ in range(100):
        common = "".join(rng.choices(rng.choice(["ab", "a\u00e9\u4e16"]), k=rng.randrange(30_000)))
        one, other = (said(common + letter * rng.randrange(600, 900)) for letter in "xy")
        first, second = prefix(one), prefix(other)
        assert first.ends == sorted(first.ends)
        same = sum(a == b for a, b in zip(first.hashes, second.hashes, strict=False))
        assert first.hashes[:same] == second.hashes[:same]
        whole = len(one["messages"][0]["content"])
        assert 0.9 * len(common) - 2 * BLOCK_BYTES <= shared(one, other) * whole <= len(common) + 40


def test_a_prompt_of_any_length_has_few_pieces():
    assert len(prefix(said("word " * 2_000_000)).hashes) < 300


def test_any_json_gives_a_prefix():
    rng = random.Random(0)
    keys = ["text", "content", "type", "tool_calls", "output", "uuid"]

    def value(depth):
        if depth and rng.random() < 0.4:
            return [value(depth - 1) for _ in range(rng.randrange(3))]
        if depth and rng.random() < 0.5:
            return {rng.choice(keys): value(depth - 1) for _ in range(rng.randrange(3))}
        return rng.choice([None, 1, 1.5, "", "a", "\ud800", True])

    for _ in range(500):
        message = {"role": value(2), "content": "a", "tool_calls": value(3)}
        for path, body in {
            CHAT: {"messages": [message], "tools": value(3), "cache_salt": "s"},
            "/v1/completions": {"prompt": value(3)},
            RESPONSES: {"input": "a", "instructions": value(3)},
        }.items():
            assert prefix(body, path).hashes == prefix(json.loads(json.dumps(body)), path).hashes
