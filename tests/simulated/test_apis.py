"""The APIs besides chat reach the same engine, and fail in their own ways."""

import aiohttp
import pytest

from epd_proxy.testing import Fault, SimulatedFleet, picture
from tests.simulated.client import CHAT, ask, call, raw

MESSAGES = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4}


async def test_responses_and_messages_see_what_chat_sees():
    source = {"type": "base64", "media_type": "image/png", "data": picture().split(",")[1]}
    result = {"type": "tool_result", "content": [{"type": "image", "source": source}]}
    messages = {"messages": [{"role": "user", "content": [result]}], "max_tokens": 16}
    part = {"type": "input_image", "image_url": picture()}
    async with SimulatedFleet() as fleet:
        # vLLM makes a tool's message of the result, and a user's of its pictures.
        turns = [{"role": "tool", "content": ""}, {"role": "user", "content": [raw(picture())]}]
        [choice] = (await call(fleet.plain, CHAT, {"messages": turns})).body["choices"]
        [block] = (await call(fleet.plain, "/v1/messages", messages)).body["content"]
        assert block["text"] == choice["message"]["content"]
        text = (await ask(fleet.plain, raw(picture()))).text
        body = {"input": [{"role": "user", "content": [part]}]}
        [item] = (await call(fleet.plain, "/v1/responses", body)).body["output"]
        assert item["content"][0]["text"] == text


async def test_generate_completes_the_tokens_of_a_prompt():
    async with SimulatedFleet() as fleet:

        async def post(path, **body):
            return (await call(fleet.plain, path, body)).body

        ids = (await post("/tokenize", prompt="Once upon"))["tokens"]
        reply = await post("/inference/v1/generate", token_ids=ids, sampling_params={})
        text = (await post("/detokenize", tokens=reply["choices"][0]["token_ids"]))["prompt"]
        other, same = (await post("/v1/completions", prompt=["Twice", "Once upon"]))["choices"]
        assert other["text"] != same["text"] == text


async def test_messages_has_anthropics_errors_except_for_its_schema():
    async with SimulatedFleet() as fleet:
        unknown = await call(fleet.plain, "/v1/messages", MESSAGES | {"model": "x"})
        assert (unknown.status, unknown.body["error"]["type"]) == (404, "not_found_error")
        invalid = await call(fleet.plain, "/v1/messages", MESSAGES | {"max_tokens": None})
        assert invalid.body["error"]["code"] == 400


@pytest.mark.parametrize("value", [2**70 + 1, "\ud800"])
async def test_values_that_orjson_cannot_hold_come_back_unchanged(value):
    body = {"input": "Hi", "tools": [{"const": value}]}
    async with SimulatedFleet() as fleet:
        assert (await call(fleet.plain, "/v1/responses", body)).body["tools"] == body["tools"]


async def test_a_failed_responses_stream_is_cut():
    async with SimulatedFleet() as fleet:
        fleet.plain.inject(Fault(stream_error=True))
        with pytest.raises(aiohttp.ClientPayloadError):
            await call(fleet.plain, "/v1/responses", {"input": "Hi", "stream": True})


@pytest.mark.parametrize(("kind", "items"), [("image_url", 0), ("prompt_embeds", 1)])
async def test_reasoning_is_a_part_only_if_typed_as_prompt_embeds(kind, items):
    message = {"role": "assistant", "reasoning": raw(picture(), "a") | {"type": kind}}
    async with SimulatedFleet() as fleet:
        assert (await call(fleet.plain, CHAT, {"messages": [message]})).status == 200
        assert fleet.plain.stats.items_received == items
