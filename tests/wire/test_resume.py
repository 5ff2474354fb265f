"""Transcripts, with no socket: what passes, what is held, and the events that we write."""

import json
import random

import pytest
from anthropic.types import RawMessageStreamEvent
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from epd_proxy.wire import sse
from epd_proxy.wire.resume import TRANSCRIPTS
from epd_proxy.wire.resume.joint import Seam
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
    said.rejoin(Seam([7], "Hm", 1))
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
        [chunk({}, (), prompt_token_ids=[1, 2])],  # It started again.
        [REST[0], chunk({"content": "m."})],  # Its parser does not know that this is reasoning.
    ],
)
def test_what_does_not_follow_never_reaches_the_client(events):
    said, passed = rest_of(CHAT, events)
    assert (said.trouble, passed) == ("misfit", [])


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
        said.rejoin(Seam([7], "Hm", 1))
        for event in REST:
            said.take(written([damaged(event, dice)]))
