"""What a tenant is charged where the worker's reply is cut short, or has no count."""

import asyncio
import json
import logging
from contextlib import asynccontextmanager

import aiohttp
import pytest
from aiohttp import web

from epd_proxy.testing import Fault
from epd_proxy.wire.media_files import wav
from tests.support import CHAT, DONE, chat, fleet_of, open_stream, proxy_for, rig, scripted, until
from tests.tenants.teams import key, teams
from tests.tenants.test_accounts import logged
from tests.wire.test_usage import compact as event

RESPONSES, MESSAGES, SPEECH = "/v1/responses", "/v1/messages", "/v1/audio/transcriptions"
WORDS = " word" * 16


@pytest.fixture
def billing(caplog):
    caplog.set_level(logging.INFO, "epd_proxy.requests")

    @asynccontextmanager
    async def before(worker, **tenants):
        settings = teams(**tenants) | {"log_requests": True}
        async with scripted(worker) as url, proxy_for(fleet_of(decode=url) | settings) as client:

            async def bill():
                await client.settle()
                return logged(caplog)[-1]["tokens"]

            client.bill = bill
            yield client

    return before


async def hang_up_after(client, events, body, path, name):
    async with client.session.post(client.url + path, json=body, headers=key(name)) as response:
        assert response.status == 200
        return [await response.content.readuntil(b"\n\n") for _ in range(events)]


@pytest.mark.parametrize(
    ("path", "counts"), [(CHAT, True), (CHAT, False), (MESSAGES, False), (RESPONSES, False)]
)
async def test_a_hang_up_costs_every_token_however_they_are_grouped(billing, path, counts):
    async def worker(request):
        options, stream = (await request.json()).get("stream_options"), await open_stream(request)
        for number in range(1, 21):
            choice = {"index": 0, "delta": {"content": WORDS}, "finish_reason": None}
            usage = {"usage": {"prompt_tokens": 1000, "completion_tokens": 16 * number}}
            shapes = {
                CHAT: {"choices": [choice]}
                | (usage if counts and options["continuous_usage_stats"] else {}),
                MESSAGES: {"type": "content_block_delta", "delta": {"text": WORDS}},
                RESPONSES: {"type": "response.output_text.delta", "delta": WORDS},
            }
            await stream.write(event(shapes[path]))
        await asyncio.Event().wait()

    async with billing(worker) as client:
        body = chat(text="x" * 4000, input="x" * 4000, stream=True)
        assert b"usage" not in b"".join(await hang_up_after(client, 20, body, path, "a"))
        bill = await client.bill()
        assert (bill["output"], bill["estimated"]) == (320, not counts)
        assert bill["prompt"] == pytest.approx(1000, abs=0 if counts else 30)


@pytest.mark.parametrize("name", ["a", "b"])
@pytest.mark.parametrize("is_continued", [True, False])
async def test_no_other_tenant_and_no_hidden_history_moves_an_estimate(billing, name, is_continued):
    async def worker(request):
        body = await request.json()
        if not body.get("stream"):
            usage = {"input_tokens": 20_000, "output_tokens": 1}
            return web.json_response({"id": body["request_id"], "usage": usage})
        stream = await open_stream(request)
        await stream.write(event({"type": "response.output_text.delta", "delta": "Hi"}))
        return await asyncio.Event().wait()

    async with billing(worker) as client:
        turn = {"input": "And?"}
        for _ in range(40):
            reply = await client.post(turn, RESPONSES, key("a"))
            turn |= {"previous_response_id": reply.json["id"]} if is_continued else {}
        await hang_up_after(client, 1, {"input": "x" * 4000, "stream": True}, RESPONSES, name)
        prompt = (await client.bill())["prompt"]
        if name == "b":
            assert prompt == pytest.approx(1000, abs=30)
        else:  # Only the turns whose prompts it could see have taught the proxy.
            assert (prompt < 3000) == is_continued


async def test_a_hang_up_without_a_stream_costs_the_prefills_count_and_the_time(caplog):
    caplog.set_level(logging.INFO, "epd_proxy.requests")
    async with rig(teams() | {"log_requests": True}, prefills=1) as (client, fleet):
        await client.post(body := chat(max_tokens=16), headers=key("a"))
        fleet.decoders[0].inject(Fault(hang=True))
        waiting = client.start(body, headers=key("a"))
        await until(lambda: fleet.decoders[0].active)
        await asyncio.sleep(2 * logged(caplog)[0]["stages_ms"]["decode"] / 1000 + 0.01)
        waiting.cancel()
        await client.settle()
        whole, cut = (line["tokens"] for line in logged(caplog))
        assert cut == whole | {"cached": 0, "estimated": True}


def transcribe(client, **fields):
    form = aiohttp.FormData(fields)
    form.add_field("file", wav(bytes(32_000 * 4)), filename="a.wav")
    return client.request("POST", SPEECH, data=form, headers=key("a"))


@pytest.mark.parametrize(
    ("reply", "prompt"),
    [
        ({"text": "word " * 1500, "usage": {"type": "duration", "seconds": 60}}, 1500),
        ({"text": "word " * 1500, "segments": [{"text": "word " * 1500}]}, 100),
        ({"text": "word " * 1500, "duration": "2.0"}, 50),
        ("word " * 1500, 100),
    ],
    ids=["json", "verbose", "duration", "text"],
)
async def test_transcriptions_count(billing, reply, prompt):
    async def worker(request):
        return web.Response(text=reply) if type(reply) is str else web.json_response(reply)

    async with billing(worker, a={"tokens_per_minute": 500}) as client:
        assert (await transcribe(client)).status == 200
        assert await client.bill() == {
            "prompt": prompt,
            "cached": 0,
            "output": 1500,
            "estimated": True,
        }
        assert (await transcribe(client)).status == 429


async def test_a_streamed_transcription_is_counted_exactly(billing):
    text = event({"choices": [{"delta": {"content": "Hi"}}]})

    async def worker(request):
        assert (await request.post())["stream_include_usage"] == "true"
        stream, usage = await open_stream(request), {"prompt_tokens": 400, "completion_tokens": 7}
        await stream.write(text + event({"choices": [], "usage": usage}) + DONE)
        return stream

    async with billing(worker) as client:
        assert (await transcribe(client, stream="true")).raw == text + DONE
        assert await client.bill() == {"prompt": 400, "cached": 0, "output": 7, "estimated": False}


async def test_embeddings_as_bytes_are_counted_from_their_header(billing):
    async def worker(request):
        metadata = json.dumps({"usage": {"prompt_tokens": 77}})
        return web.Response(body=bytes(64), headers={"metadata": metadata})

    async with billing(worker) as client:
        await client.post({"input": "x"}, "/v1/embeddings", key("a"))
        assert await client.bill() == {"prompt": 77, "cached": 0, "output": 0, "estimated": False}


BULK = "QUJD" * 75_000
PDF = {"type": "document", "source": {"type": "base64", "data": BULK}}


def said(*blocks):
    return {"max_tokens": 16, "messages": [{"role": "user", "content": list(blocks)}]}


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        (MESSAGES, said({"type": "tool_result", "content": [PDF]}), 200),
        (MESSAGES, said({"type": "redacted_thinking", "data": BULK}), 200),
        (MESSAGES, said({"type": "thinking", "thinking": "Hm", "signature": BULK}), 200),
        (RESPONSES, {"input": [{"type": "reasoning", "encrypted_content": BULK}]}, 200),
        (CHAT, chat(text=BULK, truncate_prompt_tokens=1000), 200),
        ("/v1/embeddings", {"input": ["a"], "user": BULK}, 200),
        ("/v1/embeddings", {"input": [BULK], "truncate_prompt_tokens": 512}, 200),
        ("/v1/embeddings", {"input": [BULK]}, 429),
        (RESPONSES, {"input": BULK, "truncate_prompt_tokens": 1}, 429),
        ("/rerank", {"query": "a", "documents": [{"text": BULK}]}, 429),
        (MESSAGES, said({"type": "tool_result", "content": [{"type": "text", "text": BULK}]}), 429),
        (MESSAGES, said({"type": "tool_result", "content": BULK}), 429),
    ],
)
async def test_bytes_that_the_model_never_reads_cost_nothing(billing, path, body, status):
    async def worker(request):
        return web.json_response({"usage": {"prompt_tokens": 100, "completion_tokens": 1}})

    async with billing(worker, a={"tokens_per_minute": 50_000}) as client:
        await client.post(chat(text="word " * 80), headers=key("a"))
        assert (await client.post(body, path, key("a"))).status == status


async def test_a_cut_turn_costs_its_history_and_hidden_tokens_teach_nothing(billing):
    async def worker(request):
        body, stream = await request.json(), await open_stream(request)
        words = WORDS if "previous_response_id" in body else "Yes"
        await stream.write(event({"type": "response.output_text.delta", "delta": words}))
        if words == WORDS:
            await asyncio.Event().wait()
        usage = {"input_tokens": 18_000, "output_tokens": 2000}
        response = {"id": body["request_id"], "usage": usage}
        await stream.write(event({"type": "response.completed", "response": response}))
        return stream

    async with billing(worker) as client:
        first = await client.post(turn := {"input": "And?", "stream": True}, RESPONSES, key("a"))
        await client.settle()
        turn["previous_response_id"] = first.events[-1]["response"]["id"]
        await hang_up_after(client, 1, turn, RESPONSES, "a")
        bill = await client.bill()
        assert (round(bill["prompt"], -3), bill["output"]) == (20_000, 16)
