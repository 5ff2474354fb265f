"""The APIs besides chat: the same answers, hops, retries and guards, each in its own shape."""

import aiohttp
import anthropic
import openai
import pytest

from epd_proxy.testing import Fault, picture
from tests.support import assert_right, calls, chat, image, parts_of, rig

RESPONSES, MESSAGES, COMPLETIONS = "/v1/responses", "/v1/messages", "/v1/completions"
GENERATE = "/inference/v1/generate"
EMBEDS = {"image_embeds": {"image_grid_thw": [1.0, 4.0, 4.0]}, "uuid": "mine"}


def input_image(seed, **extra):
    return {"type": "input_image", "image_url": picture(seed), "detail": "auto", **extra}


def block(seed, **extra):
    source = {"type": "base64", "media_type": "image/png", "data": picture(seed).split(",")[1]}
    return {"type": "image", "source": source, **extra}


def responses(*output):
    items = [
        {"role": "user", "content": [input_image(1), {"type": "input_text", "text": "And?"}]},
        {"type": "function_call", "call_id": "c", "name": "look", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c", "output": list(output)},
    ]
    return {"model": "m", "input": items, "max_output_tokens": 12}


def messages(*output):
    result = {"type": "tool_result", "tool_use_id": "c", "content": list(output)}
    use = {"type": "tool_use", "id": "c", "name": "look", "input": {}}
    turns = [
        {"role": "user", "content": [block(1), {"type": "text", "text": "And?"}]},
        {"role": "assistant", "content": [use]},
        {"role": "user", "content": [result]},
    ]
    return {"model": "m", "messages": turns, "max_tokens": 12}


def generate(sampling=None, **extra):
    return {
        "model": "m",
        "token_ids": [0, 0, 72, 105],
        "sampling_params": {"max_tokens": 12, "min_tokens": 4, **(sampling or {})},
        "content_parts": [{"type": "image_url", "url": picture(n), **extra} for n in (1, 2)],
    }


BODIES = {
    RESPONSES: responses(input_image(2)),
    MESSAGES: messages(block(2)),
    COMPLETIONS: {"model": "m", "prompt": "Once", "max_tokens": 12, "min_tokens": 4},
    GENERATE: generate(),
}
# OpenAI's client calls Completions deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")
every_api = pytest.mark.parametrize("path", BODIES)
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "stream"])
both_layouts = pytest.mark.parametrize("prefills", [0, 1], ids=["E+PD", "E+P+D"])


def texts(reply):
    """The text of each choice, from any API."""
    assert reply.status == 200, reply.raw
    found = {}
    for data in reply.events if reply.is_stream else [reply.json]:
        assert not data.get("error"), data
        delta = data.get("delta", {})
        blocks = data["output"][0]["content"] if "output" in data else data.get("content", [])
        deltas = [{"text": delta} if isinstance(delta, str) else delta]
        for piece in [*data.get("choices", []), *blocks, *deltas]:
            text = piece.get("text") or bytes(piece.get("token_ids") or []).decode()
            index = piece.get("index", 0)
            found[index] = found.get(index, "") + text
    assert all(found.values())
    return found


async def assert_same(client, fleet, path, body, reference=None):
    reply = await client.post(body, path)
    assert reply.is_stream == bool(body.get("stream")), reply.raw
    assert texts(reply) == texts(await client.post(reference or body, fleet.plain.url + path))
    return reply


async def official(url, path, stream):
    """Everything that the API's own client reads."""
    options = {"api_key": "unused", "max_retries": 0}
    body = {key: value for key, value in BODIES[path].items() if key != "min_tokens"}
    if path == MESSAGES:
        sdk = anthropic.AsyncAnthropic(base_url=url, **options)
    else:
        sdk = openai.AsyncOpenAI(base_url=f"{url}/v1", **options)
    async with sdk:
        reply = await getattr(sdk, path.removeprefix("/v1/")).create(**body, stream=stream)
        return [event async for event in reply] if stream else reply


@every_api
@both_ways
@both_layouts
async def test_the_answer_is_the_plain_servers_and_only_encoders_encode(path, stream, prefills):
    async with rig(prefills=prefills) as (client, fleet):
        reply = await assert_same(client, fleet, path, BODIES[path] | {"stream": stream})
        assert b"remote_" not in reply.raw
        assert fleet.encoders[0].stats.encodes == (0 if path == COMPLETIONS else 2)
        consumers = fleet.prefills + fleet.decoders
        assert [worker.stats.encodes for worker in consumers] == [0] * len(consumers)
        assert [record.status for record in calls(consumers)] == [200] * len(consumers)
        assert not fleet.stranded()


@pytest.mark.parametrize("path", [RESPONSES, MESSAGES, GENERATE])
@pytest.mark.parametrize("connector", ["pull", "mooncake"])
async def test_handles_reach_the_consumer(path, connector):
    async with rig(connector=connector) as (client, fleet):
        await assert_same(client, fleet, path, BODIES[path])
        assert fleet.decoders[0].stats.encodes == 0


@every_api
async def test_prefill_makes_one_token_and_decode_gets_the_clients_limit(path):
    def limits(body):
        fields = body.get("sampling_params", body)
        return {key: value for key, value in fields.items() if key.endswith("_tokens")}

    async with rig(prefills=1) as (client, fleet):
        await client.post(BODIES[path] | {"stream": True}, path)
        [prefill], [decode] = calls(fleet.prefills), calls(fleet.decoders)
        name = "max_output_tokens" if path == RESPONSES else "max_tokens"
        assert (prefill.path, limits(prefill.body)) == (path, {name: 1})
        assert not prefill.body["stream"]
        assert limits(decode.body) == limits(BODIES[path])
        assert decode.body["kv_transfer_params"]["do_remote_prefill"]


async def test_messages_encoder_calls_carry_no_uuid_or_options():
    options = {"mm_processor_kwargs": {"max_pixels": 3136}, "media_io_kwargs": {"image": {"a": 1}}}
    async with rig({"media": {"client_uuids": "trust"}}) as (client, fleet):
        await assert_same(client, fleet, MESSAGES, messages(block(2, uuid="mine")) | options)
        assert fleet.decoders[0].stats.encodes == 0
        for record in calls(fleet.encoders):
            assert not options.keys() & record.body.keys()
            assert not any("uuid" in part for part in parts_of(record))


@pytest.mark.parametrize("chat_first", [False, True])
async def test_messages_and_chat_share_no_cache_entries(chat_first):
    async with rig() as (client, fleet):
        for is_chat in [chat_first, not chat_first] * 2:
            if is_chat:
                await assert_right(client, fleet, chat(image(1)))
            else:
                await assert_same(client, fleet, MESSAGES, messages())
        assert len(calls(fleet.encoders)) == len(fleet.store) == 2
        assert fleet.decoders[0].stats.encodes == 0
        assert {record.status for record in calls(fleet.decoders)} == {200}


@every_api
@both_layouts
@pytest.mark.parametrize(
    "fault",
    [Fault(status=500), Fault(stream_error=True), Fault(drop=True, after_tokens=0)],
    ids=["500", "in-stream", "cut"],
)
async def test_a_failure_before_the_first_token_is_retried(path, prefills, fault):
    async with rig(prefills=prefills) as (client, fleet):
        fleet.decoders[0].inject(fault)
        reply = await assert_same(client, fleet, path, BODIES[path] | {"stream": True})
        assert len(calls(fleet.decoders)) == 2
        kinds = [event.get("type") for event in reply.events]
        assert kinds.count("message_start") + kinds.count("response.created") <= 1


@pytest.mark.parametrize("path", [RESPONSES, MESSAGES, COMPLETIONS])
@pytest.mark.parametrize("fault", ["drop", "stream_error"])
async def test_official_clients_raise_on_a_broken_stream(path, fault):
    async with rig() as (client, fleet):
        assert await official(client.url, path, stream=True)
        fleet.decoders[0].inject(Fault(after_tokens=2, **{fault: True}))
        with pytest.raises((anthropic.APIError, openai.APIError)) as caught:
            await official(client.url, path, stream=True)
        assert caught.value.body, "an error event, not a cut connection"
        assert len(calls(fleet.decoders)) == 2


@every_api
@both_ways
@both_layouts
async def test_errors_have_the_shape_of_their_api(path, stream, prefills):
    async with rig(prefills=prefills) as (client, fleet):
        (fleet.prefills or fleet.decoders)[0].inject(Fault(status=400, message="Not so."), None)
        theirs = await client.post(BODIES[path] | {"stream": stream}, path)
        assert "Not so." in theirs.error["message"]
        for reply in (theirs, await client.post(b"[", path)):
            assert reply.status == 400
            if path == MESSAGES:
                assert (reply.json["type"], reply.error["type"]) == (
                    "error",
                    "invalid_request_error",
                )
            else:
                assert reply.error["code"] == 400


@pytest.mark.parametrize("path", [RESPONSES, MESSAGES, COMPLETIONS])
async def test_official_clients_raise_on_a_refusal(path):
    async with rig() as (client, fleet):
        fleet.decoders[0].inject(Fault(status=400, message="Not so."))
        with pytest.raises((anthropic.BadRequestError, openai.BadRequestError), match="Not so"):
            await official(client.url, path, stream=False)


@both_ways
@pytest.mark.parametrize(
    ("path", "body"),
    [
        (COMPLETIONS, {"model": "m", "prompt": "a", "n": 3}),
        (COMPLETIONS, {"model": "m", "prompt": ["a", "b", "c"]}),
        (COMPLETIONS, {"model": "m", "prompt": [[1], [2], [3]]}),
        (GENERATE, generate({"n": 3})),
    ],
    ids=["n", "texts", "token-lists", "generate"],
)
async def test_several_sequences_never_share_a_hand_off(path, body, stream):
    async with rig(prefills=1) as (client, fleet):
        assert len(texts(await assert_same(client, fleet, path, body | {"stream": stream}))) == 3
        assert not calls(fleet.prefills)
        assert not calls(fleet.decoders)[0].body.get("kv_transfer_params")


@pytest.mark.parametrize("prompt", [["a"], [1, 2, 3], [[1, 2, 3]]], ids=str)
async def test_a_list_that_is_one_prompt_is_handed_off(prompt):
    async with rig(prefills=1) as (client, fleet):
        await assert_same(client, fleet, COMPLETIONS, {"model": "m", "prompt": prompt})
        assert len(calls(fleet.prefills)) == 1


def passed_through(part):
    content = {"content": [part]}
    conversation = {"messages": [{"role": "user", **content}]}
    return [
        ("/tokenize", conversation),
        ("/v1/embeddings", conversation),
        ("/v1/rerank", {"query": content, "documents": ["a", "b"]}),
        ("/v1/rerank", {"query": "a", "documents": ["b", content]}),
        ("/v1/score", {"text_1": "a", "text_2": content}),
    ]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (RESPONSES, responses({"type": "image_embeds", **EMBEDS})),
        (RESPONSES, responses({"type": "input_text", "text": "a", **EMBEDS})),
        (MESSAGES, messages({"type": "text", "text": "a", **EMBEDS})),
        (GENERATE, generate() | {"features": {"mm_hashes": {"image": ["mine"]}}}),
        *passed_through({"type": "text", "text": "a", **EMBEDS}),
    ],
)
async def test_hidden_embeddings_are_refused(path, body):
    async with rig() as (client, fleet):
        reply = await client.post({"model": "m", **body}, path)
        assert reply.status == 400
        assert "media.client_embeds" in reply.error["message"]
        assert not calls(fleet.encoders + fleet.decoders)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (RESPONSES, responses(input_image(2, uuid="my-own"))),
        (MESSAGES, messages(block(2, uuid="my-own"))),
        (GENERATE, generate({"extra_args": {"kv_transfer_params": "my-own"}}, uuid="my-own")),
        *passed_through(image(2, uuid="my-own")),
    ],
)
async def test_a_clients_uuids_and_transfer_parameters_are_removed(path, body):
    transfer = {"kv_transfer_params": {"my-own": 1}, "ec_transfer_params": {"my-own": 1}}
    async with rig() as (client, fleet):
        assert (await client.post({"model": "m", **body, **transfer}, path)).status == 200
        assert not any(b"my-own" in record.raw for record in calls(fleet.encoders + fleet.decoders))


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/tokenize", {"prompt": "Once upon"}),
        ("/detokenize", {"tokens": [72, 105]}),
        ("/v1/embeddings", {"input": ["a", "b"]}),
        (f"{MESSAGES}/count_tokens", messages(block(2))),
        *passed_through(image(2)),
    ],
)
async def test_other_routes_go_to_a_decoder_alone(path, body):
    async with rig(prefills=1) as (client, fleet):
        reply = await client.post({"model": "m", **body}, path)
        assert reply.status == 200
        assert reply.json == (await client.post(body, fleet.plain.url + path)).json
        assert not calls(fleet.encoders + fleet.prefills)


async def test_audio_forms_pass_without_transfer_parameters():
    async def transcribe(url, sound, **fields):
        form = aiohttp.FormData({"model": "m", **fields})
        form.add_field("file", sound, filename="a.wav", content_type="audio/wav")
        reply = await client.request("POST", f"{url}/v1/audio/transcriptions", data=form)
        return reply.json["text"]

    sound = bytes(range(256)) * 40 + b"\r\n--\r\n"
    hidden = {"kv_transfer_params": "{}", "vllm_xargs": '{"ec_transfer_params": 1, "kept": 1}'}
    async with rig() as (client, fleet):
        text = await transcribe(client.url, sound, **hidden)
        assert text == await transcribe(fleet.plain.url, sound)
        assert text != await transcribe(fleet.plain.url, sound[:-1])
        [record] = calls(fleet.decoders)
        assert b"transfer_params" not in record.raw
        assert b"kept" in record.raw


async def test_version_passes_and_administrative_routes_do_not():
    paths = [
        *("/sleep", "/wake_up", "/pause", "/reset_prefix_cache", "/collective_rpc"),
        *("/server_info", "/abort_requests", "/sim/stats"),
    ]
    async with rig() as (client, fleet):
        assert (await client.get("/version")).json == {"version": "0.36.0"}
        for path in paths:
            assert (await client.get(path)).status == (await client.post({}, path)).status == 404
        for worker in fleet.encoders + fleet.decoders:
            assert not {record.path for record in worker.requests + worker.probes} & set(paths)
