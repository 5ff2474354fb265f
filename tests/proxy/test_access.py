"""Keys, TLS and CORS."""

import aiohttp
import pytest
from aiohttp import web

from epd_proxy import ConfigError, Proxy
from epd_proxy.front.auth import may_observe
from epd_proxy.wire.apis import APIS
from tests.support import (
    CHAT,
    authority,
    calls,
    chat,
    client_of,
    configured,
    fleet_of,
    image,
    plain_answer,
    proxy_for,
    rig,
    scripted,
)

KEYS = {"auth": {"api_keys": ["one", "two"]}}


@pytest.mark.parametrize("headers", [{"Authorization": "bearer two"}, {"x-api-key": "one"}])
async def test_a_clients_key_opens_the_door_and_goes_no_further(headers):
    async with rig(KEYS, prefills=1) as (client, fleet):
        assert (await client.post(chat(image()), headers=headers)).status == 200
        assert (await client.get("/v1/models", headers=headers)).status == 200
        workers = fleet.encoders + fleet.prefills + fleet.decoders
        for record in calls(workers) + list(fleet.decoders[0].probes):
            assert "Authorization" not in record.headers
            assert "x-api-key" not in record.headers


@pytest.mark.parametrize(
    "headers", [{}, {"Authorization": "Bearer on"}, {"Authorization": "one"}, {"x-api-key": "öne"}]
)
async def test_every_route_but_health_needs_a_key(headers):
    async with rig(KEYS) as (client, fleet):
        assert {(await client.post(chat(), path, headers)).status for path in APIS} == {401}
        for path, status in {
            "/v1/models": 401,
            "/version": 401,
            "/health": 200,
            "/livez": 200,
        }.items():
            assert (await client.get(path, headers=headers)).status == status
        assert not calls(fleet.decoders)


async def test_the_key_is_checked_before_the_body_is_read():
    async with rig(KEYS) as (client, _):
        reader, writer = await client.connect()
        writer.write(f"POST {CHAT} HTTP/1.1\r\nHost: x\r\nContent-Length: 999\r\n\r\n".encode())
        assert b"401" in await reader.readline()
        writer.close()


@pytest.mark.parametrize(
    ("auth", "key", "peer", "expected"),
    [
        ({}, "", "203.0.113.1", True),
        ({"api_keys": "k"}, "k", "203.0.113.1", False),
        ({"api_keys": "k"}, "", "::ffff:127.0.0.1", True),
        ({"admin_key": "a"}, "", "127.0.0.1", False),
        ({"admin_key": "a", "api_keys": "k"}, "k", "127.0.0.1", False),
        ({"admin_key": "a", "api_keys": "k"}, "a", "203.0.113.1", True),
    ],
)
def test_who_reaches_admin_routes(auth, key, peer, expected):
    config = configured({"auth": auth, **fleet_of(decode="http://127.0.0.1:1")})
    assert may_observe(config, {"x-api-key": key}, peer) is expected


@pytest.mark.parametrize("stream", [False, True])
async def test_cors(stream):
    app = {"Origin": "https://app.example"}
    async with rig(KEYS | {"cors_origins": "https://App.example/"}) as (client, _):
        asking = {**app, "Access-Control-Request-Headers": "authorization"}
        preflight = await client.request("OPTIONS", CHAT, headers=asking)
        assert preflight.headers["Access-Control-Allow-Headers"] == "authorization"
        served = await client.post(chat(stream=stream), headers={**app, "x-api-key": "one"})
        for reply in (preflight, served, await client.post(chat(), headers=app)):
            assert reply.headers["Access-Control-Allow-Origin"] == "https://app.example"
        other = await client.request("OPTIONS", CHAT, headers={"Origin": "https://other.example"})
        assert "Access-Control-Allow-Origin" not in other.headers


@pytest.mark.parametrize(
    ("name", "is_trusted", "status"),
    [("127.0.0.1", True, 200), ("127.0.0.1", False, 503), ("other", True, 503)],
)
async def test_tls_to_workers(tmp_path, name, is_trusted, status):
    authority(tmp_path, name)
    body = chat(image(1, 1200), stream=True)
    async with rig() as (client, fleet):
        # A proxy of ours stands in for a worker that speaks TLS.
        secured = fleet_of(decode=fleet.plain.url) | {
            "tls": {"cert_file": f"{tmp_path}/server.pem"}
        }
        trust = {"tls": {"worker_ca_file": f"{tmp_path}/ca.pem"}} if is_trusted else {}
        async with (
            Proxy(configured(secured)) as worker,
            proxy_for(fleet_of(decode=worker.url) | trust) as outer,
        ):
            for _ in range(2):
                reply = await outer.post(body)
                assert reply.status == status
            assert status != 200 or reply.text == await plain_answer(client, fleet, body)


async def test_a_reload_renews_the_listeners_certificate(tmp_path):
    async def decoder(request):
        return web.json_response({})

    old = authority(tmp_path)
    async with scripted(decoder) as url:
        settings = fleet_of(decode=url) | {"tls": {"cert_file": f"{tmp_path}/server.pem"}}
        async with Proxy(configured(settings)) as proxy, client_of(proxy.url) as client:
            close = {"Connection": "close"}
            assert (await client.get("/health", ssl=old, headers=close)).status == 200
            new = authority(tmp_path)
            await proxy.reload(configured(settings))
            assert (await client.get("/health", ssl=new)).status == 200
            with pytest.raises(aiohttp.ClientSSLError):
                await client.get("/health", ssl=old)
        (tmp_path / "server.pem").write_text("junk")
        with pytest.raises(ConfigError, match="cert_file"):
            configured(settings)


async def test_a_large_reply_over_tls_counts_as_running_until_it_is_written(tmp_path):
    async def decoder(request):
        return web.json_response({"text": "x" * 2**26})

    context, tls = authority(tmp_path), {"tls": {"cert_file": f"{tmp_path}/server.pem"}}
    async with (
        scripted(decoder) as url,
        Proxy(configured(fleet_of(decode=url) | tls)) as proxy,
        client_of(proxy.url) as client,
        client.session.post(proxy.url + CHAT, json=chat(), ssl=context) as response,
    ):
        assert (await client.get("/health", ssl=context)).json["load"]["in_flight"] == 1
        assert len(await response.read()) > 2**26
