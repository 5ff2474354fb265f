"""Keys, TLS and CORS."""

import contextlib
import re

import aiohttp
import pytest
from aiohttp import web

from epd_proxy import ConfigError, Proxy
from epd_proxy.cli import main
from epd_proxy.testing import SimulatedFleet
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


ALL_KEYS = {"api_keys": "k", "admin_key": "a", "read_key": "r"}
READS = ("/status", "/status?data", "/status?requests=recent", "/metrics", "/instances")


@pytest.mark.parametrize(
    ("auth", "key", "may_read", "may_profile", "may_drain"),
    [
        ({}, "", True, True, False),
        ({"api_keys": []}, "", True, True, False),
        ({"api_keys": "k"}, "", False, False, False),
        ({"api_keys": "k"}, "k", False, False, False),
        ({"admin_key": "a"}, "", False, False, False),
        ({"read_key": "r"}, "", False, False, False),
        ({"api_keys": "k", "read_key": "r"}, "r", True, False, False),
        (ALL_KEYS, "k", False, False, False),
        (ALL_KEYS, "r", True, False, False),
        (ALL_KEYS, "a", True, True, True),
    ],
)
async def test_who_reaches_admin_routes_from_loopback(auth, key, may_read, may_profile, may_drain):
    async with rig({"auth": auth}) as (client, fleet):
        headers = {"X-API-Key": key}
        statuses = {(await client.get(path, headers=headers)).status for path in READS}
        assert statuses == {200} if may_read else statuses <= {401, 403}
        posts = ("/start_profile", f"/drain?url={fleet.encoders[0].url}")
        assert [(await client.post({}, path, headers)).status for path in posts] == [
            200 if may else 403 for may in (may_profile, may_drain)
        ]
        shows_load = "load" in (await client.get("/health", headers=headers)).json
        assert shows_load == (may_read or not auth.get("api_keys"))
        if key == "r":
            assert (await client.post(chat(), headers=headers)).status == 401


@pytest.mark.parametrize("auth", [{}, {"admin_key": "a"}])
async def test_another_sites_page_can_change_nothing_and_read_nothing(auth):
    async with rig({"auth": auth, "cors_origins": "https://app.example"}) as (client, fleet):
        for origin in ("https://other.example", "https://app.example", "null"):
            page = {"Origin": origin, "Content-Type": "text/plain", "X-API-Key": "a"}
            for path in ("/start_profile", "/stop_profile/", f"/drain?url={fleet.decoders[0].url}"):
                assert (await client.post({}, path, page)).status == 403
            status = await client.get("/status?data", headers=page)
            assert "Access-Control-Allow-Origin" not in status.headers
        form = {"Origin": "https://other.example", "Content-Type": "text/plain"}
        assert (await client.post(chat(), headers=form)).status == 403
        assert not calls(fleet.encoders + fleet.decoders)
        assert (
            await client.post(chat(), headers={"Origin": "https://other.example"})
        ).status == 200


@pytest.mark.parametrize(
    ("text", "variable", "words"),
    [
        ("auth:\n  api_keys:\n", None, "line 2: auth.api_keys: is blank"),
        ("auth: {api_keys: null}\n", None, "auth.api_keys: is blank"),
        ("auth: {api_keys: ''}\n", None, "auth.api_keys.0.: a key must"),
        ("auth:\n  admin_key:\n", None, "line 2: admin_key: is blank"),
        ("auth:\n  read_key: ''\n", None, "line 2: read_key: is blank"),
        ("tenants:\n", None, "tenants: is blank"),
        ("auth: {admin_key: a, read_key: a}\n", None, "read_key must differ"),
        ("", "", "ADMIN_API_KEY is empty"),
        ("", " ", "ADMIN_API_KEY is empty"),
    ],
)
def test_a_blank_key_stops_the_start(tmp_path, monkeypatch, capsys, text, variable, words):
    (file := tmp_path / "epd.yaml").write_text(
        text + "fleets: {f: {decode: {workers: 'http://d'}}}"
    )
    if variable is not None:
        monkeypatch.setenv("ADMIN_API_KEY", variable)
    assert main(["check", "--config", str(file)]) == 2
    assert re.search(words, capsys.readouterr().err)


TEAM = {"tenants": {"a": {"keys": "t"}}}


@pytest.mark.parametrize(
    ("before", "after", "lost"),
    [
        ({"auth": {"api_keys": "k", "admin_key": "a"}}, {"auth": {"api_keys": "k"}}, "admin_key"),
        ({"auth": {"api_keys": [], "admin_key": "a"}}, {"auth": {"api_keys": []}}, "admin_key"),
        ({"auth": {"read_key": "r"}}, {}, "read_key"),
        ({"auth": {"api_keys": "k"}}, {}, "api_keys"),
        ({"auth": {"api_keys": []}, **TEAM}, {"auth": {"api_keys": []}}, "tenants"),
        ({"auth": ALL_KEYS}, {"auth": {"api_keys": []}}, None),
        ({"auth": {"api_keys": "k"}}, TEAM, None),
    ],
)
async def test_a_reload_that_loses_a_key_is_refused(before, after, lost):
    async with SimulatedFleet() as fleet, proxy_for(fleet.config() | before) as client:
        with pytest.raises(ConfigError, match=lost) if lost else contextlib.nullcontext():
            await client.proxy.reload(configured(fleet.config() | after))
        is_open = (await client.get("/metrics")).status == 200
        assert is_open == (lost is None and after is not TEAM)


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
