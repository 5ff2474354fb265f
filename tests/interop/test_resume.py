"""Streams that break on real workers. A relay cuts most; the last tests kill spare decoders."""

import asyncio
import json

import pytest
from anthropic import AsyncAnthropic

from tests.interop.breaks import assert_resumed, resumes
from tests.interop.parts import photograph, picture_url
from tests.interop.rig import (
    KIND,
    MODEL,
    client,
    kill,
    listener,
    only,
    setting,
    through_proxy,
)
from tests.streams import BODIES, QUESTION, told
from tests.support import CHAT, client_of, configured, merged

pytestmark = only("resume", "resume-smolvlm", "resume-reasoning", "rust", "qwen3")
GENERATE, MESSAGES, RESPONSES = "/inference/v1/generate", "/v1/messages", "/v1/responses"
PATHS = {
    "resume-reasoning": [CHAT, MESSAGES, RESPONSES],
    "rust": [CHAT, "/v1/completions"],
}.get(KIND, [path for path in BODIES if path != GENERATE or KIND != "resume-smolvlm"])
TOOL = {"name": "weather", "description": "The weather in a city"}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


def new_picture():
    return photograph()["image_url"]["url"] if KIND == "resume-smolvlm" else picture_url()


def asked(path, url, **fields):
    body = BODIES[path](url, temperature=0, **fields)
    if KIND == "resume-smolvlm" and url:  # Its answer would otherwise end before the break.
        body = json.loads(json.dumps(body).replace(QUESTION, "Describe this image in detail."))
    return body | {"token_ids": [259, 261, 260, 50] if url else [50]} if path == GENERATE else body


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("has_picture", [False, True])
async def test_two_breaks_change_nothing(pools, path, has_picture):
    body = asked(path, new_picture() if has_picture else None)
    await assert_resumed(pools, setting("EPD_PLAIN_URL"), path, body, 7, 4)


@pytest.mark.thorough
@pytest.mark.parametrize("pools", ["E+PD"], indirect=True)
@pytest.mark.parametrize("path", [path for path in PATHS if path != GENERATE])
@pytest.mark.parametrize("cut", [6, 8])
async def test_a_stop_string_across_the_break(pools, path, cut):
    url = new_picture()
    async with client_of(setting("EPD_PLAIN_URL")) as plain:
        whole = told(await plain.post(asked(path, url), path))
    text = whole["reasoning"] + whole["text"]
    stop = text[len(text) * 2 // 3 :][:7]
    if text.index(stop) < len(text) // 2:
        stop = "Never so"
    await assert_resumed(pools, setting("EPD_PLAIN_URL"), path, asked(path, url, stop=[stop]), cut)


@pytest.mark.thorough
@pytest.mark.parametrize("pools", ["E+PD"], indirect=True)
@pytest.mark.parametrize("path", [CHAT, "/v1/completions"])
async def test_a_seed_gives_the_same_samples(pools, path):
    body = asked(path, None, return_token_ids=True, seed=1) | {"temperature": 1, "top_k": 3}
    await assert_resumed(pools, setting("EPD_PLAIN_URL"), path, body, 7)


def after_a_tool(path):
    """A conversation that ends in a tool's result."""
    question, result = "What is the weather in Oslo, and in Rome? Think briefly.", "Rain in Oslo"
    user, call = {"role": "user", "content": question}, {"name": "weather"}
    arguments = call | {"arguments": '{"city": "Oslo"}'}
    if path == CHAT:
        calls = [{"id": "a", "type": "function", "function": arguments}]
        turns = [{"role": "assistant", "tool_calls": calls}]
        turns.append({"role": "tool", "tool_call_id": "a", "content": result})
        tools = [{"type": "function", "function": TOOL | {"parameters": SCHEMA}}]
        return {"messages": [user, *turns], "tools": tools, "max_tokens": 24}
    if path == MESSAGES:
        use = {"type": "tool_use", "id": "a", **call, "input": {"city": "Oslo"}}
        done = {"type": "tool_result", "tool_use_id": "a", "content": result}
        turns = [{"role": "assistant", "content": [use]}, {"role": "user", "content": [done]}]
        tools = [TOOL | {"input_schema": SCHEMA}]
        return {"messages": [user, *turns], "tools": tools, "max_tokens": 24}
    turns = [{"type": "function_call", "call_id": "a", **arguments}]
    turns.append({"type": "function_call_output", "call_id": "a", "output": result})
    tools = [{"type": "function", **TOOL, "parameters": SCHEMA}]
    return {"input": [user, *turns], "tools": tools, "max_output_tokens": 24}


@only("resume-reasoning")
@pytest.mark.parametrize("pools", ["E+PD"], indirect=True)
@pytest.mark.parametrize("path", PATHS)
async def test_an_agents_turn_goes_on_from_its_reasoning(pools, path):
    body = asked(path, None) | after_a_tool(path)
    assert (await assert_resumed(pools, setting("EPD_PLAIN_URL"), path, body, 12))["reasoning"]


@only("resume-reasoning")
@pytest.mark.parametrize("pools", ["E+PD"], indirect=True)
@pytest.mark.parametrize("path", [CHAT, RESPONSES])
async def test_an_answer_goes_on_after_its_reasoning(pools, path):
    """Messages takes no budget that fits in the model's context."""
    budget = {"thinking_token_budget": 12}
    limit = {"max_output_tokens" if path == RESPONSES else "max_tokens": 48}
    body = asked(path, new_picture()) | budget | limit
    said = await assert_resumed(pools, setting("EPD_PLAIN_URL"), path, body, 26)
    assert said["reasoning"]
    assert said["text"]


async def through_sdks(root, url, tokens):
    """Starts a stream on each text API. Each yields its text, and its SDK checks how it ends."""
    openai, anthropic = client(root), AsyncAnthropic(base_url=root, api_key="-", max_retries=0)
    common = {"model": MODEL, "extra_body": {"temperature": 0, "min_tokens": tokens}}

    async def chat():
        messages = asked(CHAT, url)["messages"]
        asking = openai.chat.completions.create
        async for chunk in await asking(
            messages=messages, max_tokens=tokens, stream=True, **common
        ):
            yield chunk.choices[0].delta.content or ""

    async def completion():
        asking = openai.completions.create
        async for chunk in await asking(prompt=QUESTION, max_tokens=tokens, stream=True, **common):
            yield chunk.choices[0].text

    async def message():
        messages = asked(MESSAGES, url)["messages"]
        async with anthropic.messages.stream(
            messages=messages, max_tokens=tokens, **common
        ) as said:
            async for text in said.text_stream:
                yield text
            assert len((await said.get_final_message()).content) == 1

    async def response():
        items = asked(RESPONSES, url)["input"]
        async with openai.responses.stream(input=items, max_output_tokens=tokens, **common) as said:
            async for event in said:
                if event.type == "response.output_text.delta":
                    yield event.delta
            assert event.response.usage.output_tokens

    return [chat(), message(), response(), completion()]


async def read(stream, count=None):
    pieces = []
    async for piece in stream:
        pieces.append(piece)
        if len(pieces) == count:
            break
    return "".join(pieces)


async def begin(streams):
    """The last has no picture, and would be over before the others had begun."""
    starts = await asyncio.gather(*(read(stream, 4) for stream in streams[:-1]))
    return [*starts, await read(streams[-1], 4)]


@only("resume")
async def test_a_removed_decoder_hands_its_streams_on(pools):
    removed = setting("EPD_SPARE_DECODE_URL" if "prefill" in pools else "EPD_SPARE_CONSUMER_URL")
    url, settings = new_picture(), {"general": {"timeouts": {"drain": 0.01}}}
    right = await asyncio.gather(*map(read, await through_sdks(setting("EPD_PLAIN_URL"), url, 700)))
    async with through_proxy(
        pools | {"decode": [removed]}, resume_streams=True, **settings
    ) as proxy:
        streams = await through_sdks(proxy.proxy.url, url, 700)
        starts = await begin(streams)
        other = {"fleets": {"real": {"decode": {"workers": pools["decode"]}}}}
        await proxy.proxy.reload(configured(merged(proxy.settings, other)))
        rests = await asyncio.gather(*map(read, streams))
        assert [each[2][:3] for each in resumes(proxy)] == ["by_"] * 4
    assert [start + rest for start, rest in zip(starts, rests, strict=True)] == right


@only("resume", "resume-smolvlm")
@pytest.mark.timeout(900)
async def test_a_killed_decoder_through_the_official_sdks(pools):
    doomed = setting("EPD_SPARE_DECODE_URL" if "prefill" in pools else "EPD_SPARE_CONSUMER_URL")
    url, tokens, process = new_picture(), 200 if KIND == "resume" else 64, listener(doomed)
    right = await through_sdks(setting("EPD_PLAIN_URL"), url, tokens)
    right = await asyncio.gather(*map(read, right))
    async with through_proxy(pools | {"decode": [doomed]}, resume_streams=True) as proxy:
        streams = await through_sdks(proxy.proxy.url, url, tokens)
        starts = await begin(streams)
        both = {"fleets": {"real": {"decode": {"workers": [doomed, *pools["decode"]]}}}}
        await proxy.proxy.reload(configured(merged(proxy.settings, both)))
        kill(process)
        rests = await asyncio.gather(*map(read, streams))
        print("Pauses:", sorted(resumes(proxy)))
        assert [each[2][:3] for each in resumes(proxy)] == ["by_"] * 4
    assert [start + rest for start, rest in zip(starts, rests, strict=True)] == right
