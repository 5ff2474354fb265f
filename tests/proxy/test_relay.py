"""Streams, slow clients and hang-ups."""

import asyncio
import json
import tracemalloc

import pytest
from aiohttp import web

from epd_proxy.testing import Fault
from tests.support import (
    CHAT,
    DONE,
    chat,
    fleet_of,
    image,
    open_stream,
    proxy_for,
    rig,
    scripted,
    token,
    until,
)

ROLE = b'data: {"choices":[{"delta":{"role":"assistant","content":""}}]}\n\n'


async def test_events_arrive_byte_for_byte_and_one_by_one():
    events = [b": hi\r\n\r\n" + ROLE + token("a"), token("é" * 2**20), b"data:  [DONE]\r\n\r\n"]
    received = asyncio.Queue()

    async def decoder(request):
        response = await open_stream(request)
        for event in events:
            await response.write(event)
            await received.get()
        return response

    async with (
        scripted(decoder) as url,
        proxy_for(fleet_of(decode=url)) as client,
        client.session.post(client.url + CHAT, json=chat(stream=True)) as response,
    ):
        assert response.content_type == "text/event-stream"
        for event in events:
            assert await response.content.readexactly(len(event)) == event
            received.put_nowait(None)
        assert await response.read() == b""


async def test_three_hundred_streams_run_at_once():
    everyone = asyncio.Barrier(301)

    async def decoder(request):
        response = await open_stream(request)
        await everyone.wait()
        await response.write(token("a"))
        return response

    async with scripted(decoder) as url, proxy_for(fleet_of(decode=url)) as client:
        requests = [client.start(chat(stream=True)) for _ in range(300)]
        await until(lambda: everyone.n_waiting == 300)
        assert (await client.get("/health")).status == 200
        await everyone.wait()
        assert [reply.text for reply in await asyncio.gather(*requests)] == ["a"] * 300


async def test_a_slow_client_holds_the_worker_back():
    event, count, written = token("x" * 2**16), 2000, []

    async def decoder(request):
        response = await open_stream(request)
        for _ in range(count):
            await response.write(event)
            written.append(1)
        await response.write(DONE)
        return response

    async with (
        scripted(decoder) as url,
        proxy_for(fleet_of(decode=url)) as client,
        client.session.post(client.url + CHAT, json=chat(stream=True)) as response,
    ):
        before = -1
        while before != (before := len(written)):
            await asyncio.sleep(0.2)
        assert len(written) < count / 2
        received = sum([len(chunk) async for chunk in response.content.iter_any()])
        assert received == count * len(event) + len(DONE)


async def test_a_client_that_never_reads_is_cut_off():
    ended = asyncio.Event()

    async def decoder(request):
        response = await open_stream(request)
        try:
            while True:
                await response.write(token("x" * 2**16))
        finally:
            ended.set()

    async with (
        scripted(decoder) as url,
        proxy_for({**fleet_of(decode=url), "timeouts": {"stream_idle": 0.3}}) as client,
        client.session.post(client.url + CHAT, json=chat(stream=True)),
    ):
        await ended.wait()
        assert (await client.get("/health")).json["decode_cluster"] == "healthy"


@pytest.mark.parametrize(
    ("stage", "stream", "after_tokens"),
    [
        ("encoders", True, None),
        ("prefills", True, None),
        ("decoders", False, None),
        ("decoders", True, None),
        ("decoders", True, 0),
        ("decoders", True, 2),
    ],
)
async def test_a_hang_up_cancels_the_stage_that_is_running(stage, stream, after_tokens):
    async with rig(prefills=1) as (client, fleet):
        (worker,) = getattr(fleet, stage)
        worker.inject(Fault(hang=True, after_tokens=after_tokens))
        request = client.start(chat(image(), stream=stream))
        await until(lambda: len(worker.requests))
        if after_tokens:
            await until(lambda: buffers_nothing(client))
        request.cancel()
        await until(lambda: worker.requests[0].disconnected)


async def buffers_nothing(client):
    return (await client.load())["held_bytes"] == 0


@pytest.mark.parametrize(("ending", "expected"), [(token("a") + DONE, "a"), (b"", None)])
async def test_a_slow_start_commits_to_200_and_sends_comments(ending, expected):
    go_on = asyncio.Event()

    async def decoder(request):
        response = await open_stream(request)
        await response.write(ROLE)
        await go_on.wait()
        await response.write(ending)
        return response

    async with (
        scripted(decoder) as url,
        proxy_for({**fleet_of(decode=url), "timeouts": {"stream_heartbeat": 0.05}}) as client,
        client.session.post(client.url + CHAT, json=chat(stream=True)) as response,
    ):
        assert await response.content.readexactly(28) == b": keep-alive\n\n" * 2
        go_on.set()
        rest = (await response.read()).replace(b": keep-alive\n\n", b"")
        if expected:
            assert rest == ROLE + ending
        else:
            assert json.loads(rest.split(b"\n")[0][6:])["error"]["code"] == 502


async def test_the_body_is_freed_at_the_first_token():
    async def encoder(request):
        while await request.content.readany():
            pass
        return web.json_response({"ec_transfer_params": None})

    async def decoder(request):
        await encoder(request)
        response = await open_stream(request)
        await response.write(token("a"))
        await asyncio.Event().wait()

    raw = json.dumps(chat(image(0, 1000), stream=True)).encode()
    async with (
        scripted(encoder) as e,
        scripted(decoder) as d,
        proxy_for(fleet_of(encode=e, decode=d)) as client,
    ):
        reader, writer = await client.connect()
        tracemalloc.start()
        writer.write(
            b"POST %b HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n" % (CHAT.encode(), len(raw))
        )
        writer.write(raw)
        await reader.readuntil(b"content")
        in_memory, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        writer.close()
        assert in_memory < len(raw) / 2


async def test_a_large_reply_counts_as_running_until_it_is_written():
    async def decoder(request):
        return web.json_response({"text": "x" * 2**26})

    async with (
        scripted(decoder) as url,
        proxy_for(fleet_of(decode=url)) as client,
        client.session.post(client.url + CHAT, json=chat()) as response,
    ):
        assert (await client.load())["in_flight"] == 1
        assert len(await response.read()) > 2**26
