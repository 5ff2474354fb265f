"""Usage in each API's spelling, and in replies that are not what they should be."""

import json
import random

import pytest

from epd_proxy.wire.usage import Meter

OPENAI = {"prompt_tokens": 9, "completion_tokens": 2, "prompt_tokens_details": {"cached_tokens": 4}}
RESPONSES = {"input_tokens": 9, "output_tokens": 2, "input_tokens_details": {"cached_tokens": 4}}
ANTHROPIC = {"input_tokens": 4, "cache_read_input_tokens": 4, "cache_creation_input_tokens": 1}
SGLANG = {"meta_info": {"prompt_tokens": 9, "completion_tokens": 2, "cached_tokens": 4}}
COHERE = {"usage": {"tokens": {"input_tokens": 9.0, "output_tokens": 2.0}}}
DETAILS = {"prompt_tokens_details": {"multimodal_tokens": {"image": 4}}}
REPLIES = [
    ({"usage": OPENAI}, (9, 4, 2)),
    ({"usage": RESPONSES, "tools": [{"usage": {"input_tokens": 1}}]}, (9, 4, 2)),
    ({"response": {"usage": RESPONSES}}, (9, 4, 2)),
    ({"message": {"usage": ANTHROPIC}}, (9, 4, 0)),
    (SGLANG, (9, 4, 2)),
    ([SGLANG, SGLANG], (18, 8, 4)),
    (COHERE, (9, 0, 2)),
    ({"delta": COHERE}, (9, 0, 2)),
    ({"meta": {"billed_units": {"input_tokens": 9}}}, (9, 0, 0)),
    ({"usage": {"total_tokens": 9}}, (9, 0, 0)),
    ({"usage": {"type": "duration", "seconds": 3}}, (0, 0, 0)),
    ({"usage": {"prompt_tokens": -1, "completion_tokens": "2"}}, (0, 0, 0)),
    ({"data": "x" * 2**20, "usage": OPENAI, "more": 1}, (9, 4, 2)),
]


@pytest.mark.parametrize(("reply", "expected"), REPLIES)
def test_spellings(reply, expected):
    meter = Meter()
    meter.read(json.dumps(reply).encode())
    assert meter.reported == expected


def event(index, count, text="x"):
    choice = {"index": index, "delta": {"content": text}, "finish_reason": None}
    usage = {"usage": {"prompt_tokens": 9, "completion_tokens": count, **DETAILS}} if count else {}
    return b"data: %b\n\n" % json.dumps({"choices": [choice], **usage}).encode()


def test_running_counts_are_summed_over_choices_and_text_is_left_alone():
    meter, text = Meter(hides_total=True, hides_running=True), ',"usage":{"prompt_tokens":1}'
    shown = meter.take(event(0, 1, text) + event(1, 1) + event(0, 2))
    assert shown == event(0, 0, text) + event(1, 0) + event(0, 0)
    assert meter.reported == (9, 0, 3)


def test_damaged_events_raise_nothing_and_pass_unchanged():
    rng, seeds = random.Random(0), [json.dumps(reply).encode() for reply, _ in REPLIES[:-1]]
    for _ in range(3000):
        data = bytearray(rng.choice([*seeds, event(0, 1)[6:-2]]))
        for _ in range(rng.randrange(3)):
            at = rng.randrange(len(data))
            data[at : at + rng.randrange(4)] = rng.choice(
                [b"[]", b"{}", b"null", b"1e999", b'"', b"-"]
            )
        meter, raw = Meter(), b"data: %b\n\n" % data
        assert meter.take(raw) == raw
        assert 0 <= meter.reported.cached <= meter.reported.prompt


def compact(value):
    text = json.dumps(value, separators=(",", ":"), ensure_ascii=False)
    return b"data: %b\n\n" % text.encode()


def test_running_counts_are_the_same_wherever_the_reads_end():
    rng = random.Random(1)
    for _ in range(200):
        counts, events, plain = [0, 0], [], b""
        for _ in range(rng.randint(1, 12)):
            counts[index := rng.choice([0, 0, 0, 1])] += rng.randint(1, 16)
            choice = {"index": index, "delta": {"content": '"usage":{}'}, "finish_reason": None}
            details = rng.choice([{}, DETAILS, {"completion_tokens_details": {"reasoning": 1}}])
            usage = {"prompt_tokens": 9, "completion_tokens": counts[index], **details}
            events.append(compact({"choices": [choice], "usage": usage}))
            plain += compact({"choices": [choice]})
        meter, shown = Meter(hides_total=True, hides_running=True), b""
        while events:
            size = rng.randint(1, 3)
            shown, events = shown + meter.take(b"".join(events[:size])), events[size:]
        assert (shown, meter.reported) == (plain, (9, 0, sum(counts)))


@pytest.mark.parametrize(
    ("value", "words"),
    [
        ({"choices": [{"delta": {"role": "assistant", "content": ""}}]}, 0),
        ({"choices": [{"delta": {"content": " internationally"}}]}, 1),
        ({"choices": [{"delta": {"content": "     "}}]}, 1),
        ({"choices": [{"delta": {"reasoning": "Yes, 1234.", "reasoning_content": "Yes"}}]}, 5),
        ({"choices": [{"delta": {"tool_calls": [{"function": {"arguments": '{"a": b'}}]}}]}, 4),
        ({"choices": [{"text": "one two"}]}, 2),
        ({"delta": {"type": "text_delta", "text": "你好世界"}}, 2),
        ({"type": "response.output_text.delta", "delta": "one two"}, 2),
        ({"type": "response.output_text.done", "text": "one two"}, 0),
    ],
)
def test_text_without_a_count_is_counted_in_words(value, words):
    meter = Meter()
    meter.take(compact(value) * 2)
    assert meter.words == 2 * words
