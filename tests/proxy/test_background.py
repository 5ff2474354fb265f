"""Responses that run on after their request has ended."""

import logging
from contextlib import asynccontextmanager

import pytest
from aiohttp import web

from tests.proxy.test_telemetry import scrape
from tests.support import configured, fleet_of, merged, proxy_for, scripted
from tests.tenants.teams import key, teams
from tests.tenants.test_accounts import logged

RESPONSES, ADMIN = "/v1/responses", {"X-API-Key": "admin"}
BODY = {"input": "Hi", "background": True, "max_output_tokens": 900}


@asynccontextmanager
async def serving(**tenants):
    stored = {}

    async def worker(request):
        if request.path == RESPONSES:
            name = (await request.json())["request_id"]
            stored[name] = {"id": name, "status": "queued"}
        elif (name := [*request.path.split("/"), "", ""][3]) not in stored:
            return web.Response(status=404)
        elif request.path.endswith("/cancel"):
            stored[name]["status"] = "cancelled"
        return web.json_response(stored[name])

    async with scripted(worker, refuses_probes=False) as url:
        settings = fleet_of(decode=url) | teams(**tenants) | {"log_requests": True}
        settings["auth"]["admin_key"] = "admin"
        async with proxy_for(settings) as client:
            client.settings = settings
            yield client, url, stored


@pytest.mark.parametrize("is_cancelled", [False, True])
async def test_a_drain_waits_for_it_and_its_polls_get_through(caplog, is_cancelled):
    caplog.set_level(logging.INFO, "epd_proxy.requests")
    async with serving() as (client, url, stored):
        name = (await client.post(BODY, RESPONSES, key("a"))).json["id"]
        drain = await client.post({}, f"/drain?url={url}&wait=1", ADMIN)
        assert (drain.status, drain.json["requests"]) == (504, 1)
        polls = [await client.get(f"{RESPONSES}/{name}", headers=key(each)) for each in "ab"]
        assert [poll.status for poll in polls] == [200, 404]
        assert (await client.post(BODY, RESPONSES, key("a"))).status == 503
        if is_cancelled:
            assert (await client.post(b"", f"{RESPONSES}/{name}/cancel", key("a"))).status == 200
        else:
            stored[name] |= {
                "status": "completed",
                "usage": {"input_tokens": 9, "output_tokens": 40},
            }
        assert (await client.post({}, f"/drain?url={url}&wait=20", ADMIN)).json["empty"]
        (bill,) = [line["tokens"] for line in logged(caplog) if line["tokens"]]
        if is_cancelled:  # vLLM then reports no usage, and it has run for a second or more.
            assert (bill["estimated"], 10 <= bill["output"] < 900) == (True, True)
        else:
            assert bill == {"prompt": 9, "cached": 0, "output": 40, "estimated": False}


async def test_they_are_bounded_and_one_that_its_worker_has_lost_is_let_go():
    async with serving(a={"max_in_flight": 1}) as (client, _, stored):
        name = (await client.post(BODY, RESPONSES, key("a"))).json["id"]
        assert (await client.post(BODY, RESPONSES, key("a"))).status == 429
        assert (await client.get(f"{RESPONSES}/{name}", headers=key("a"))).status == 200
        stored.clear()
        await client.settle()
        assert (await scrape(client))("epd_tokens_total") == 0
        assert (await client.post(BODY, RESPONSES, key("a"))).status == 200
        stored.clear()


async def test_a_tenants_responses_outlive_a_change_of_its_key():
    async with serving() as (client, _, _):
        name = (await client.post({"input": "Hi"}, RESPONSES, key("a"))).json["id"]
        await client.proxy.reload(
            configured(merged(client.settings, teams(a={"keys": "secret-new"})))
        )
        assert (await client.get(f"{RESPONSES}/{name}", headers=key("new"))).status == 200
