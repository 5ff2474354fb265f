"""/generate's events as a chat's, however the server cuts and repeats its answer."""

import json
import random

import pytest

from epd_proxy.wire import sse
from epd_proxy.wire.apis import APIS
from epd_proxy.wire.body import Body
from epd_proxy.wire.request import JsonRequest
from epd_proxy.wire.sglang.chat import ChatAnswer
from epd_proxy.wire.sglang.handoff import read_facts
from tests.support import CHAT, chat, configured, fleet_of

CONFIG = configured(fleet_of(decode="http://d"))


def answer(is_incremental):
    body = chat(logprobs=True, stream_options={"include_usage": True})
    request = JsonRequest(APIS[CHAT], Body(json.dumps(body).encode(), CONFIG.limits), CONFIG)
    return ChatAnswer(request, read_facts({}, {"incremental_streaming_output": is_incremental}), 0)


def event(tokens, start, end):
    meta = {
        "id": "a",
        "prompt_tokens": 5,
        "completion_tokens": end,
        "finish_reason": {"type": "length"} if end == len(tokens) else None,
        "output_token_logprobs": [[-at, at, tokens[at]] for at in range(start, end)],
    }
    return {"text": "".join(tokens[start:end]), "meta_info": meta}


@pytest.mark.parametrize("is_incremental", [False, True])
def test_a_stream_adds_up_to_the_whole_answer(is_incremental):
    for seed in range(100):
        dice = random.Random(seed)
        tokens = dice.choices(["a", " b", "é", "\n\n", '"', "😀", ""], k=dice.randint(1, 20))
        ends = sorted({*dice.choices(range(1, len(tokens) + 1), k=5), len(tokens)})
        stream = answer(is_incremental)
        written = b"".join(
            stream.events(event(tokens, start * is_incremental, end))
            for start, end in zip([0, *ends], ends, strict=False)
        )
        *chunks, last = map(json.loads, sse.payloads(written))
        choices = [chunk["choices"][0] for chunk in chunks]
        whole = json.loads(answer(is_incremental).whole(event(tokens, 0, len(tokens))))
        assert "".join(each["delta"].get("content", "") for each in choices) == "".join(tokens)
        logprobs = [t for each in choices if each["logprobs"] for t in each["logprobs"]["content"]]
        assert logprobs == whole["choices"][0]["logprobs"]["content"]
        assert [each["finish_reason"] for each in choices if each["finish_reason"]] == ["length"]
        assert last["usage"] == whole["usage"]
