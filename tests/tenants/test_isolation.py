"""No tenant can find out what another has sent."""

import logging

import pytest
from aiohttp import web

from epd_proxy.testing import picture
from tests.revisions.test_changes import body_for
from tests.streams import BODIES
from tests.support import CHAT, chat, fleet_of, image, parts_of, proxy_for, rig, scripted
from tests.tenants.teams import key, teams
from tests.tenants.test_accounts import logged

SHARING = {"isolate_caches": False}


@pytest.mark.parametrize("path", list(BODIES))
@pytest.mark.parametrize(
    ("settings", "names", "is_apart"),
    [
        (teams(), "ab", True),
        (teams(a=SHARING), "ab", True),
        (teams(a=SHARING, b=SHARING), "ab", False),
        ({"auth": {"api_keys": "secret-b"}, "tenants": {"a": {"keys": "secret-a"}}}, "ab", True),
        ({"auth": {"api_keys": ["secret-a", "secret-b"]}}, "ab", False),
        (teams(), "aa", False),
    ],
)
async def test_only_tenants_that_opt_out_share_a_cache(caplog, path, settings, names, is_apart):
    caplog.set_level(logging.INFO, "epd_proxy.requests")
    async with rig(settings | {"log_requests": True}) as (client, fleet):
        for name in names:
            assert (await client.post(BODIES[path](picture()), path, key(name))).status == 200
        await client.settle()
        salts = {record.body.get("cache_salt") for record in fleet.decoders[0].requests}
        hashes = [{mark for mark, _ in line["prefix"]} for line in logged(caplog)]
        assert (len(salts) == 2, hashes[0].isdisjoint(hashes[1])) == (is_apart, is_apart)
        assert fleet.encoders[0].stats.encodes in (0, 1 + is_apart)


async def test_a_tenant_that_knows_anothers_salt_cannot_use_it():
    async with rig(teams(b=SHARING)) as (client, fleet):
        await client.post(chat(image()), headers=key("a"))
        salt = fleet.decoders[0].requests[0].body["cache_salt"]
        await client.post(chat(image(), cache_salt=salt), headers=key("b"))
        await client.post(chat(image(), cache_salt="own"), headers=key("a"))
        sent = [(r.body["cache_salt"], parts_of(r)[0]["uuid"]) for r in fleet.decoders[0].requests]
        assert [len(set(column)) for column in zip(*sent, strict=True)] == [3, 3]


@pytest.mark.parametrize("encoders", [0, 1])
@pytest.mark.parametrize("path", ["/v1/messages", "/v1/embeddings"])
async def test_a_picture_that_workers_name_by_its_file_is_another_file_for_each(encoders, path):
    body = body_for("/v1/messages" if path == "/v1/messages" else CHAT)
    async with rig(teams(), encoders=encoders) as (client, fleet):
        for name in "aab":
            await client.post(body, path, key(name))
        first, again, other = (record.body["messages"] for record in fleet.decoders[0].requests)
        assert first == again != other


async def test_a_route_that_takes_no_salt_shows_no_cached_tokens():
    async def worker(request):
        return web.json_response({"usage": {"tokens": {"input_tokens": 99}, "cached_tokens": 96}})

    async with scripted(worker) as url, proxy_for(fleet_of(decode=url) | teams()) as client:
        reply = await client.post(chat(), "/cohere/v2/chat", key("a"))
        assert reply.json["usage"] == {"tokens": {"input_tokens": 99}, "cached_tokens": 0}


async def test_no_tenant_chooses_the_id_by_which_sglang_aborts_requests():
    async with rig(teams(), engine="sglang", encoders=0) as (client, fleet):
        assert (await client.post(chat(rid="a"), headers=key("a"))).status == 200
        assert "rid" not in fleet.decoders[0].requests[0].body
