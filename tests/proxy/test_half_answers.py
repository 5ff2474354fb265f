"""An answer that its worker did not finish is retried, resumed or ended with an error."""

import json

import pytest
from aiohttp import web

from epd_proxy.testing import Fault
from tests.support import (
    CHAT,
    DONE,
    chat,
    fleet_of,
    open_stream,
    proxy_for,
    rig,
    scripted,
    token,
)

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
BODIES = {
    CHAT: chat(),
    "/v1/completions": {"model": "m", "prompt": "Hello"},
    MESSAGES: chat(max_tokens=16),
    RESPONSES: {"model": "m", "input": "Hello"},
    "/inference/v1/generate": {"token_ids": [1, 2], "sampling_params": {}},
}
ENDS = (b"message_stop", b"response.completed", b"response.incomplete", b'"finish_reason":"')


def is_only_an_error(reply):
    return "error" in reply.events[-1] and not any(end in reply.raw for end in ENDS)


@pytest.mark.parametrize("path", BODIES)
@pytest.mark.parametrize("piece", [1, 7, 10_000])
async def test_a_stream_that_ends_cleanly_too_soon_ends_in_an_error(path, piece):
    async with rig(encoders=0) as (direct, workers):
        body = BODIES[path] | {"stream": True}
        events = (await direct.post(body, workers.plain.url + path)).raw.split(b"\n\n")[:-1]

    async def worker(request):
        response = await open_stream(request)
        for at in range(0, len(sent), piece):
            await response.write(sent[at : at + piece])
        return response

    async with scripted(worker) as url, proxy_for(fleet_of(decode=url)) as client:
        start = b"\n\n".join(events[:8]) + b"\n\n"
        for half_an_event in (b"", events[8][:40]):
            sent = start + half_an_event
            reply = await client.post(body, path)
            assert reply.raw.startswith(start)
            assert is_only_an_error(reply), reply.raw
        sent = b"\n\n".join(events) + b"\n\n"
        assert (await client.post(body, path)).raw == sent


@pytest.mark.parametrize("path", BODIES)
@pytest.mark.parametrize("resumes", [False, True])
async def test_an_aborted_stream_is_resumed_or_ends_in_an_error(path, resumes):
    settings = {"resume_streams": resumes, "decode": {"policy": "round_robin"}}
    async with rig(fleet=settings, encoders=0, decoders=2) as (client, workers):
        workers.decoders[0].inject(Fault(abort=True, after_tokens=3))
        workers.decoders[0].is_paused = True
        reply = await client.post(BODIES[path] | {"stream": True}, path)
        assert is_only_an_error(reply) != resumes, reply.raw
        assert bool(workers.decoders[1].requests) == resumes


@pytest.mark.parametrize("is_paused", [True, False])
async def test_a_completed_response_counts_unless_its_engine_has_stopped(is_paused):
    async with rig(fleet={"decode": {"policy": "round_robin"}}, decoders=2) as (client, workers):
        workers.decoders[0].inject(Fault(abort=True, after_tokens=2))
        workers.decoders[0].is_paused = is_paused
        reply = await client.post(BODIES[RESPONSES], RESPONSES)
        assert reply.json["usage"]["output_tokens"] == (16 if is_paused else 2)


@pytest.mark.parametrize(
    ("kind", "first"),
    [
        ("application/json", b""),
        ("text/plain", b""),
        ("application/json", b"null"),
        ("application/json", b'{"choices":[{"message":{"content":"Hel'),
        ("text/event-stream", b""),
        ("text/event-stream", DONE),
    ],
)
async def test_an_empty_200_is_retried(kind, first):
    replies = iter([(kind, first), ("text/event-stream", token("a") + DONE)])

    async def worker(request):
        kind, body = next(replies)
        return web.Response(body=body, content_type=kind)

    async with scripted(worker) as url, proxy_for(fleet_of(decode=url)) as client:
        assert (await client.post(chat(stream=True))).text == "a"


async def test_a_last_event_of_any_size_ends_a_stream():
    end = {"type": "response.incomplete", "response": {"instructions": "x" * 3 * 2**20}}
    sent = b'data: {"type":"response.output_text.delta"}\n\ndata: %b\n\n' % json.dumps(end).encode()

    async def worker(request):
        return web.Response(body=sent, content_type="text/event-stream")

    async with scripted(worker) as url, proxy_for(fleet_of(decode=url)) as client:
        assert (await client.post(BODIES[RESPONSES] | {"stream": True}, RESPONSES)).raw == sent
