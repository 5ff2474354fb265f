"""The WebSocket, in front of a worker that echoes what it is sent."""

import asyncio
import json
from contextlib import asynccontextmanager

import aiohttp
import pytest
from aiohttp import WSCloseCode, web

from epd_proxy import Proxy
from epd_proxy.config.schema import Limits
from epd_proxy.wire.realtime import client_event
from tests.support import configured, fleet_of, merged, proxy_for, scripted, until

PATH = "/v1/realtime"
SOUND = {"type": "input_audio_buffer.append", "audio": "AAAA" * 2000}
COMMIT = {"type": "input_audio_buffer.commit", "final": True}
DONE = {"type": "transcription.done", "usage": {"prompt_tokens": 30, "completion_tokens": 10}}


@asynccontextmanager
async def echoing(settings=None):
    """Yields a client, and the headers of the sessions that the worker has open."""
    sessions = []

    async def worker(request):
        if request.path != PATH:
            return web.Response(status=404)
        socket = web.WebSocketResponse()
        sessions.append(request.headers)
        try:
            await socket.prepare(request)
            async for message in socket:
                if message.json().get("model") == "die":
                    request.transport.abort()
                await socket.send_json(DONE if message.json() == COMMIT else message.json())
        finally:
            sessions.remove(request.headers)
        return socket

    async with (
        scripted(worker) as url,
        proxy_for(merged(fleet_of(decode=url), settings or {})) as client,
    ):
        client.settings = fleet_of(decode=url)
        client.open = lambda **options: client.session.ws_connect(client.url + PATH, **options)
        yield client, sessions
        await until(lambda: not sessions)


async def exchange(socket, event):
    await socket.send_json(event)
    return await socket.receive_json()


async def test_events_pass_both_ways_without_fields_that_they_do_not_take():
    async with echoing() as (client, _), client.open() as socket:
        assert await exchange(socket, SOUND | {"kv_transfer_params": {}}) == SOUND
        assert (await exchange(socket, {"type": "other"}))["type"] == "error"
        await socket.send_str("{")
        assert (await socket.receive_json())["type"] == "error"
        assert await exchange(socket, SOUND) == SOUND
        load = await client.load()
        assert (load["in_flight"], load["worker_load"]) == (1, 1)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 401),
        ({"Authorization": "Bearer wrong"}, 401),
        ({"Authorization": "Bearer k", "Origin": "https://other.example"}, 403),
    ],
)
async def test_a_session_needs_a_key_and_an_allowed_origin(headers, status):
    async with echoing({"auth": {"api_keys": ["k"]}}) as (client, sessions):
        with pytest.raises(aiohttp.WSServerHandshakeError) as refusal:
            await client.open(headers=headers)
        assert refusal.value.status == status
        async with client.open(headers={"Authorization": "Bearer k"}):
            assert ["Authorization" in each for each in sessions] == [False]


async def test_a_plain_request_is_told_what_the_route_takes():
    async with echoing() as (client, _):
        assert "WebSocket" in (await client.get(PATH)).error["message"]


async def test_sessions_count_as_running_requests():
    async with (
        echoing({"limits": {"max_in_flight": 1, "max_queue": 0}}) as (client, _),
        client.open(),
    ):
        with pytest.raises(aiohttp.WSServerHandshakeError) as refusal:
            await client.open()
        assert refusal.value.status == 429


async def test_a_worker_is_given_no_more_untranscribed_sound_than_a_body_may_hold():
    async with (
        echoing({"limits": {"max_body_bytes": 20_000}}) as (client, _),
        client.open() as socket,
    ):
        for event in (SOUND, SOUND, COMMIT, SOUND, SOUND):
            assert (await exchange(socket, event))["type"] != "error"
        await socket.send_json(SOUND)
        assert (await socket.receive()).data == WSCloseCode.MESSAGE_TOO_BIG


@pytest.mark.parametrize(
    ("settings", "act", "code"),
    [
        ({"timeouts": {"stream_idle": 0.1}}, lambda _: asyncio.sleep(0), WSCloseCode.GOING_AWAY),
        ({}, lambda socket: socket.send_bytes(b"?"), WSCloseCode.UNSUPPORTED_DATA),
        (
            {},
            lambda socket: socket.send_json({"type": "session.update", "model": "die"}),
            WSCloseCode.BAD_GATEWAY,
        ),
    ],
)
async def test_a_session_that_cannot_go_on_is_closed_with_the_cause(settings, act, code):
    async with echoing(settings) as (client, _), client.open() as socket:
        await act(socket)
        assert (await socket.receive()).data == code


async def test_a_session_is_told_when_the_proxy_goes_away():
    async with echoing() as (client, _):
        settings = {"timeouts": {"drain": 0.1}, **client.settings}
        async with Proxy(configured(settings)) as proxy:
            socket = await client.session.ws_connect(proxy.url + PATH)
            assert await exchange(socket, SOUND) == SOUND
            closing = asyncio.create_task(socket.receive())
        assert (await closing).data == WSCloseCode.GOING_AWAY


async def test_a_tenants_models_and_tokens_bound_a_session():
    tenant = {"keys": "k", "models": "m", "tokens_per_minute": 50}
    async with echoing({"tenants": {"a": tenant}}) as (client, _):
        with pytest.raises(aiohttp.WSServerHandshakeError, match="403"):
            await client.open(headers={"x-api-key": "k"})
        async with client.open(headers={"x-api-key": "k"}, params={"model": "m"}) as socket:
            other = {"type": "session.update", "model": "other"}
            assert (await exchange(socket, other))["type"] == "error"
            assert [await exchange(socket, COMMIT) for _ in range(2)] == [DONE, DONE]
            await socket.send_json(SOUND)
            assert (await socket.receive()).data == WSCloseCode.TRY_AGAIN_LATER


def test_a_session_update_keeps_its_language_and_prompt():
    known = {"type": "session.update", "model": "m", "language": "de", "prompt": "Names"}
    assert json.loads(client_event(json.dumps(known | {"url": "x"}), Limits(), print)) == known
