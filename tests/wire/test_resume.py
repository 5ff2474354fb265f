"""Transcripts, with no socket: what passes, what is buffered, and the events that we write."""

import json
import random

import pytest
from anthropic.types import RawMessageStreamEvent
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from epd_proxy.wire import sse
from epd_proxy.wire.resume import TRANSCRIPTS
from epd_proxy.wire.resume.stitcher import ResumePoint
from tests.pipeline.fleets import Model
from tests.streams import BODIES
from tests.support import CHAT

MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
CALL = {"index": 0, "id": "c", "function": {"name": "f", "arguments": '{"a"'}}
RESPONSE = {"id": "r", "object": "response", "created_at": 1, "model": "m", "output": []} | {
    "parallel_tool_calls": True,
    "tool_choice": "auto",
    "tools": [],
}


def chunk(delta, ids=(7,), finish=None, **fields):
    choice = {"index": 0, "delta": delta, "token_ids": [*ids], "finish_reason": finish}
    return {"id": "a", "choices": [choice], **fields}


OPENINGS = {
    CHAT: [chunk({"role": "assistant"}, (), prompt_token_ids=[1, 2]), chunk({"reasoning": "Hm"})],
    MESSAGES: [
        {"type": "message_start", "message": {"usage": {"input_tokens": 2}}},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "thinking"}},
        {"type": "content_block_delta", "index": 0, "delta": {"thinking": "Hm"}},
    ],
    RESPONSES: [
        {"sequence_number": number, "type": f"response.{kind}", **fields}
        for number, (kind, fields) in enumerate(
            [
                ("created", {"response": RESPONSE}),
                ("output_item.added", {"item": {"id": "i", "type": "reasoning", "summary": []}}),
                ("reasoning_text.delta", {"delta": "Hm"}),
            ]
        )
    ],
}
REST = [
    chunk({"role": "assistant"}, (), prompt_token_ids=[1, 2, 7]),
    chunk({"reasoning": "m."}),
    chunk({"content": "So"}),
    chunk({"tool_calls": [CALL]}),
    chunk({"tool_calls": [{"index": 0, "function": {"arguments": ":1}"}}]}, finish="tool_calls"),
    {"choices": [], "usage": {"prompt_tokens": 3, "completion_tokens": 4}},
]


def written(events):
    return b"".join(b"data: %b\n\n" % json.dumps(event).encode() for event in events)


def transcript(path, **fields):
    return TRANSCRIPTS[path](Model("d1").request(BODIES[path](None, **fields), path))


def rest_of(path, events=REST):
    said = transcript(path)
    said.take(written(OPENINGS[path]))
    said.rejoin(ResumePoint([7], "Hm", 1))
    payloads = sse.payloads(said.take(written(events) + b"data: [DONE]\n\n"))
    return said, [json.loads(each) for each in payloads if each != b"[DONE]"]


def test_a_chat_goes_on_as_messages_blocks():
    _, events = rest_of(MESSAGES)
    TypeAdapter(list[RawMessageStreamEvent]).validate_python(events)
    deltas = [(e["index"], *e["delta"].values()) for e in events if "index" in e and "delta" in e]
    assert [each for each in deltas if each[1] != "signature_delta"] == [
        (0, "thinking_delta", "m."),
        (1, "text_delta", "So"),
        (2, "input_json_delta", '{"a"'),
        (2, "input_json_delta", ":1}"),
    ]
    assert [e["index"] for e in events if e["type"] == "content_block_stop"] == [0, 1, 2]
    assert events[-2]["delta"]["stop_reason"] == "tool_use"
    assert events[-2]["usage"] == {"input_tokens": 2, "output_tokens": 5}


def test_a_chat_goes_on_as_a_responses_items():
    _, events = rest_of(RESPONSES)
    last = TypeAdapter(list[ResponseStreamEvent]).validate_python(events)[-1].response
    assert [event["sequence_number"] for event in events] == list(range(3, 3 + len(events)))
    reasoning, _, call = last.output
    assert (reasoning.id, reasoning.content[0].text, last.output_text) == ("i", "Hmm.", "So")
    assert (call.call_id, call.name, call.arguments) == ("c", "f", '{"a":1}')
    assert (last.id, last.status, last.usage.output_tokens) == ("r", "completed", 5)


@pytest.mark.parametrize("path", OPENINGS)
def test_a_tool_call_that_has_begun_is_an_obstacle(path):
    assert rest_of(path, REST[:4])[0].obstacle == "tool_call"


@pytest.mark.parametrize(
    "events",
    [
        [chunk({}, (), prompt_token_ids=[1, 2])],  # The worker started again.
        [REST[0], chunk({"content": "m."})],  # The worker's parser missed the reasoning.
    ],
)
def test_what_does_not_follow_never_reaches_the_client(events):
    said, passed = rest_of(CHAT, events)
    assert (said.break_cause, passed) == ("diverged", [])


def test_however_a_stream_is_cut_the_same_passes_and_is_noted():
    for seed in range(200):
        dice = random.Random(seed)
        words = dice.choices(
            ["a", '"error"', "[DONE]", '"token_ids":[1]', "data: {", "é\n\n"], k=400
        )
        events = [OPENINGS[CHAT][0], *(chunk({"content": w}, [n]) for n, w in enumerate(words))]
        whole, said = written(events), transcript(CHAT)
        ends = [at + 2 for at in range(len(whole)) if whole.startswith(b"\n\n", at)]
        ends = sorted(
            {*dice.sample(ends, 90), *dice.sample(range(len(whole)), seed % 3), len(whole)}
        )
        passed = b"".join(said.take(whole[a:b]) for a, b in zip([0, *ends], ends, strict=False))
        said.settle()
        assert (said.content, said.ids.tolist()) == ("".join(words), list(range(400))), seed
        choices = [json.loads(each)["choices"][0] for each in sse.payloads(passed)[1:]]
        assert [(c["delta"]["content"], c["token_ids"]) for c in choices] == [
            (w, None) for w in words
        ]


@pytest.mark.parametrize("path", OPENINGS)
def test_events_of_any_shape_raise_nothing_and_pass_until_a_break(path):
    def damaged(value, dice):
        if dice.random() < 0.08:
            return dice.choice([None, -1, 2**70, "", "a", [], [None], {}, {"a": 1}])
        if isinstance(value, dict):
            return {key: damaged(item, dice) for key, item in value.items()}
        return [damaged(item, dice) for item in value] if isinstance(value, list) else value

    for seed in range(500):
        dice, said = random.Random(seed), transcript(path, return_token_ids=True)
        for event in OPENINGS[path]:
            raw = written([{key: damaged(item, dice) for key, item in event.items()}])
            assert said.take(raw) == raw, seed
        said.settle()
        said.rejoin(ResumePoint([7], "Hm", 1))
        for event in REST:
            said.take(written([damaged(event, dice)]))


def token_event(path, number, kind, text, dice):
    if path == CHAT:
        both = {"reasoning": None, "content": None} if number % 97 == 0 else {}
        return chunk(both | {kind: text}, dice.sample(range(999), dice.choice([0, 1, 1, 1, 3])))
    if path == MESSAGES:
        name = "thinking" if kind == "reasoning" else "text"
        return {"type": "content_block_delta", "delta": {name: text}, "index": 0}
    name = "reasoning" if kind == "reasoning" else "output"
    return {"delta": text, "sequence_number": number, "type": f"response.{name}_text.delta"}


@pytest.mark.parametrize("path", OPENINGS)
def test_events_that_come_one_at_a_time_say_what_they_would_in_one_piece(path):
    odd = ['"', "\\", '\\"', "", "12", "é\n\n", "😀", '"}, "token_ids": [', '", "content": "']
    for seed in range(40):
        dice = random.Random(seed)
        words = dice.choices([" a", "b", *odd], [seed + 1, seed + 1, *[1] * len(odd)], k=300)
        kinds = ["reasoning"] * (count := dice.randrange(300)) + ["content"] * (300 - count)
        tokens = zip(range(3, 303), kinds, words, strict=True)
        events = [*OPENINGS[path], *(token_event(path, *token, dice) for token in tokens)]
        singly, at_once = transcript(path), transcript(path)
        passed = b"".join(singly.take(written([event])) for event in events)
        assert passed == at_once.take(written(events)), seed
        singly.settle()
        assert singly.reasoning == "Hm" + "".join(words[:count]), seed
        assert (singly.content, singly.ids) == ("".join(words[count:]), at_once.ids), seed
        assert singly.size() == at_once.size()
        assert getattr(singly, "_number", 302) == 302


def test_a_tool_call_among_events_that_are_alike_is_noticed():
    said, alike = transcript(CHAT), [chunk({"content": "a"})] * 3
    for event in [*OPENINGS[CHAT], *alike, chunk({"content": "a", "tool_calls": [CALL]}), *alike]:
        said.take(written([event]))
    said.settle()
    assert said.obstacle == "tool_call"


def test_tokens_that_cannot_be_read_are_an_obstacle():
    said = transcript(CHAT)
    for event in [*OPENINGS[CHAT][:1], *[chunk({"content": "a"})] * 3]:
        said.take(written([event]))
    said.take(written([chunk({"content": "!"})]).replace(b"!", b"\\x"))
    said.settle()
    assert said.obstacle == "unsupported"
