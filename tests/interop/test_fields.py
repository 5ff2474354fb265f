"""Each request field, with a picture, gives what it gives on the plain server."""

import json
import math
import re

import aiohttp
import pytest

from tests.interop.parts import b64, image, picture
from tests.interop.rig import MODEL, only, setting, user
from tests.interop.test_apis import root

pytestmark = only("qwen3")

# These differ between any two calls, or with what a worker's cache happens to hold.
VARYING = {
    *("id", "item_id", "request_id", "call_id", "created", "created_at", "system_fingerprint"),
    *("prompt_tokens_details", "input_tokens_details", "cache_read_input_tokens", "metrics"),
    *("cache_creation_input_tokens", "kv_transfer_params", "ec_transfer_params", "completed_at"),
}
SCHEMA = {"type": "object", "properties": {"a": {"enum": ["x", "y"]}}, "required": ["a"]}
FUNCTION = {"name": "f", "description": "Finds.", "parameters": SCHEMA}
STOPS = list("hpxo")  # Letters that the test model often says.
SAMPLED = {"temperature": 1, "seed": 5}
SAMPLING = {
    "seed": SAMPLED,
    "top_p": SAMPLED | {"top_p": 0.5},
    "top_k": SAMPLED | {"top_k": 3},
    "min_p": SAMPLED | {"min_p": 0.5},
    "frequency_penalty": 2,
    "presence_penalty": 2,
    "repetition_penalty": 1.8,
    "logit_bias": {"logit_bias": {"70": 20}},
    "stop": {"stop": STOPS},
    "include_stop_str_in_output": {"stop": STOPS, "include_stop_str_in_output": True},
    "stop_token_ids": list(range(60, 90)),
    "ignore_eos": True,
    "skip_special_tokens": False,
    "spaces_between_special_tokens": False,
    "thinking_token_budget": 2,
    "watermarking": False,
}
TOKENS = SAMPLING | {
    "n": SAMPLED | {"n": 2},
    "max_tokens": 1,
    "min_tokens": 5,
    "prompt_logprobs": 1,
    "allowed_token_ids": [70, 71, 72],
    "bad_words": ["a", "b"],
    "repetition_detection": {"repetition_detection": {"max_pattern_size": 2, "min_count": 2}},
    "routed_experts_prompt_start": 1,
}
SERVING = {"priority": 0, "cache_salt": "salt", "session_id": "s", "user": "u", "request_id": "r7"}
OPENAI = (
    TOKENS
    | SERVING
    | {
        "stream": True,
        "stream_options": {"stream": True, "stream_options": {"include_usage": True}},
        "stream_interval": {"stream": True, "stream_interval": 3},
        "echo": True,
        "use_beam_search": {"use_beam_search": True, "n": 2, "max_tokens": 2},
        "length_penalty": 2,
        "truncate_prompt_tokens": -1,
        "truncation_side": {"truncate_prompt_tokens": 500, "truncation_side": "left"},
        "logprob_token_ids": [70, 71],
        "add_special_tokens": True,
        "response_format": {"response_format": {"type": "json_object"}},
        "structured_outputs": {"structured_outputs": {"choice": ["yes", "no"]}},
        "return_tokens_as_token_ids": True,
        "return_token_ids": True,
        "return_weight_versions": True,
        "return_token_offsets": True,
        "vllm_xargs": {"vllm_xargs": {"a": 1}},
    }
)
OPTIONS = {
    "mm_processor_kwargs": {"mm_processor_kwargs": {"max_pixels": 4096}},
    "media_io_kwargs": {"media_io_kwargs": {"image": {"rgba_background_color": [0, 0, 0]}}},
    "chat_template_kwargs": {"chat_template_kwargs": {"enable_thinking": False}},
}
FIELDS = {
    "/v1/chat/completions": OPENAI
    | OPTIONS
    | {
        "max_completion_tokens": 3,
        "top_logprobs": 3,
        "tools": {"tools": [{"type": "function", "function": FUNCTION}], "tool_choice": "none"},
        "tool_choice": "none",
        "parallel_tool_calls": False,
        "reasoning_effort": "low",
        "include_reasoning": False,
        "add_generation_prompt": False,
        "continue_final_message": {"continue_final_message": True, "add_generation_prompt": False},
        "documents": [{"title": "t", "text": "x"}],
        "chat_template": "{{ messages }}",
        "return_prompt_text": True,
    },
    "/v1/completions": OPENAI | {"suffix": "x", "logprobs": {"echo": True, "logprobs": 2}},
    "/v1/responses": SAMPLING
    | SERVING
    | OPTIONS
    | {
        "stream": True,
        "store": False,
        "instructions": "Be brief.",
        "max_output_tokens": 1,
        "include": ["message.output_text.logprobs"],
        "top_logprobs": {"include": ["message.output_text.logprobs"], "top_logprobs": 2},
        "tools": [{"type": "function", **FUNCTION}],
        "tool_choice": "none",
        "parallel_tool_calls": False,
        "max_tool_calls": 1,
        "metadata": {"metadata": {"a": "b"}},
        "reasoning": {"reasoning": {"effort": "low"}},
        "include_reasoning": False,
        "service_tier": "flex",
        "text": {"text": {"format": {"type": "json_object"}}},
        "structured_outputs": {"structured_outputs": {"choice": ["yes", "no"]}},
        "truncation": "auto",
        "min_tokens": 3,
        "prompt": {"prompt": {"id": "p"}},
        "prompt_cache_key": "k",
        "prompt_cache_retention": "24h",
        "prompt_cache_options": {"prompt_cache_options": {}},
        "safety_identifier": "s",
        "enable_response_messages": True,
        "previous_input_messages": [{"role": "user", "content": "Before."}],
        "vllm_xargs": {"vllm_xargs": {"a": 1}},
    },
    "/v1/messages": {
        "stream": True,
        "system": "Be brief.",
        "max_tokens": 1,
        "min_tokens": 5,
        "stop_sequences": STOPS,
        "top_k": {"temperature": 1, "top_k": 1},
        "top_p": 0.5,
        "metadata": {"metadata": {"user_id": "u"}},
        "thinking": {"thinking": {"type": "disabled"}},
        "output_config": {"output_config": {"effort": "low"}},
        "tools": {
            "tools": [{"name": "f", "input_schema": SCHEMA}],
            "tool_choice": {"type": "none"},
        },
        "tool_choice": {"tool_choice": {"type": "none"}},
        "cache_salt": "salt",
        "watermarking": False,
        "vllm_xargs": {"vllm_xargs": {"a": 1}},
        "chat_template_kwargs": OPTIONS["chat_template_kwargs"],
    },
    "/inference/v1/generate": TOKENS
    | {
        "skip_reading_prefix_cache": True,
        "prompt_logprob_token_ids": [[70, 71]],
        "prompt_logprob_start": {"prompt_logprobs": 1, "prompt_logprob_start": 2},
        "logprob_token_ids": [70],
        "detokenize": False,
    },
}
# The test servers are not set up for these, so only the refusals are compared.
REFUSED = {"chat_template", "prompt", "suffix", "thinking_token_budget"}
# In every request, the proxy's own, tried elsewhere, or read only by the render routes.
LEFT_OUT = {
    *("model", "messages", "prompt", "input", "temperature", "logprobs", "prompt_embeds"),
    *("kv_transfer_params", "ec_transfer_params", "background", "previous_response_id"),
    *("mm_payload", "return_mm_kwargs"),
}


def usual(path):
    data, question = picture(), "What do you see?"
    url, limits = f"data:image/png;base64,{b64(data)}", {"temperature": 0, "max_tokens": 6}
    source = {"type": "base64", "media_type": "image/png", "data": b64(data)}
    shown = {"type": "input_image", "detail": "auto", "image_url": url}
    return {
        "/v1/chat/completions": {"messages": user(image(url)), "logprobs": True, **limits},
        "/v1/completions": {"prompt": f"{b64(data)[-40:]} {question}", "logprobs": 1, **limits},
        "/v1/responses": {
            "input": [
                {"role": "user", "content": [shown, {"type": "input_text", "text": question}]}
            ],
            "temperature": 0,
            "max_output_tokens": 6,
        },
        "/v1/messages": {"messages": user({"type": "image", "source": source}), **limits},
        "/inference/v1/generate": {
            "content_parts": [{"type": "image_url", "url": url}],
            "sampling_params": {"logprobs": 1, **limits},
        },
    }[path] | {"model": MODEL}


def comparable(value):
    if isinstance(value, dict):
        return {key: comparable(each) for key, each in value.items() if key not in VARYING}
    return list(map(comparable, value)) if isinstance(value, list) else value


def assert_alike(ours, theirs, where=""):
    if isinstance(ours, dict) and isinstance(theirs, dict):
        assert ours.keys() == theirs.keys(), where
        for key in ours:
            assert_alike(ours[key], theirs[key], f"{where}.{key}")
    elif isinstance(ours, list) and isinstance(theirs, list):
        assert len(ours) == len(theirs), where
        for place, pair in enumerate(zip(ours, theirs, strict=True)):
            assert_alike(*pair, f"{where}[{place}]")
    elif isinstance(ours, float) and isinstance(theirs, float):
        assert math.isclose(ours, theirs, abs_tol=2e-3), where
    else:
        assert ours == theirs, where


async def call(api, path, body):
    """A stream gives its text and its last event, since tokens may be grouped differently."""
    async with aiohttp.request("POST", root(api) + path, json=body) as reply:
        text = await reply.text()
    if reply.status != 200:
        return reply.status
    if not body.get("stream"):
        return comparable(json.loads(text))
    pieces = re.findall(r'"(?:content|text|delta)":"((?:[^"\\]|\\.)*)"', text)
    last = json.loads(re.findall(r"^data: (\{.*)$", text, re.MULTILINE)[-1])
    return ["".join(pieces), comparable({**last, "choices": None, "sequence_number": None})]


def cases():
    for path, fields in FIELDS.items():
        for name in fields:
            yield pytest.param(
                path, name, id=f"{path.split('/')[-1 if 'chat' not in path else 2]}-{name}"
            )


@pytest.mark.parametrize(("path", "name"), list(cases()))
async def test_a_field(proxy, plain, path, name):
    body, value = usual(path), FIELDS[path][name]
    fields = value if isinstance(value, dict) else {name: value}
    if "sampling_params" in body:
        chat = {"model": MODEL, "messages": user(image(body["content_parts"][0]["url"]))}
        tokens = (await call(plain, "/tokenize", chat))["tokens"]
        if name == "prompt_logprob_token_ids":  # It takes a row for each token that is scored.
            fields["prompt_logprob_start"] = len(tokens) - 2
        # The worker expands one placeholder for each picture.
        repeated = max(tokens, key=tokens.count)
        ids = [
            t
            for t, before in zip(tokens, [None, *tokens], strict=False)
            if not t == before == repeated
        ]
        body |= {"token_ids": ids, "sampling_params": body["sampling_params"] | fields}
    else:
        body |= fields
    ours, theirs = await call(proxy, path, body), await call(plain, path, body)
    assert not isinstance(theirs, int) or name in REFUSED
    assert_alike([ours], [theirs])


@pytest.fixture
async def schema():
    async with aiohttp.request("GET", setting("EPD_PLAIN_URL") + "/openapi.json") as reply:
        return await reply.json()


@pytest.mark.parametrize("path", [path for path in FIELDS if "generate" not in path])
async def test_every_field_of_vllm_is_in_the_table(schema, path):
    body = schema["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]
    fields = schema["components"]["schemas"][body["$ref"].rpartition("/")[2]]["properties"]
    assert not fields.keys() - FIELDS[path].keys() - LEFT_OUT
