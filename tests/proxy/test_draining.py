"""Taking a worker out of service without losing what it is doing."""

import pytest

from epd_proxy.front import drains
from epd_proxy.testing import Fault
from tests.support import (
    assert_right,
    calls,
    chat,
    configured,
    image,
    merged,
    plain_answer,
    rig,
    until,
)

ADMIN = {"X-API-Key": "admin"}
SETTINGS = {"auth": {"admin_key": "admin"}, "probes": {"interval": 0.05, "timeout": 30}}


async def drain(client, worker, method="POST", **query):
    return await client.request(
        method, "/drain", params={"url": worker.url, **query}, headers=ADMIN
    )


async def states(client):
    report = (await client.get("/status?data", headers=ADMIN)).json
    return {w["url"]: (w["state"], w["requests"]) for w in report["workers"] + report["removed"]}


async def running_at_one_of(client, workers, body):
    for worker in workers:
        worker.inject(Fault(hang=True))
    running = client.start(body)
    await until(lambda: any(worker.active for worker in workers))
    return running, next(worker for worker in workers if worker.active)


@pytest.mark.parametrize("pool", ["encoders", "prefills", "decoders"])
async def test_a_drained_worker_finishes_takes_no_more_and_comes_back(pool):
    async with rig(SETTINGS, encoders=2, prefills=2, decoders=2) as (client, fleet):
        running, busy = await running_at_one_of(client, getattr(fleet, pool), chat(image()))
        assert (await drain(client, busy)).json == {
            "url": busy.url,
            "draining": True,
            "requests": 1,
            "empty": False,
        }
        assert (await states(client))[busy.url] == ("draining", 1)
        for other in getattr(fleet, pool):
            other.heal()
        for n in range(1, 9):
            assert (await client.post(chat(image(n)))).status == 200
        assert len(calls([busy])) == 1
        running.cancel()
        assert (await drain(client, busy, wait=20)).json["empty"]
        await drain(client, busy, "DELETE")
        assert (await states(client))[busy.url][0] == "up"


async def test_a_prefill_worker_is_not_empty_until_its_cache_has_been_fetched():
    async with rig(SETTINGS, prefills=1) as (client, fleet):
        running, _ = await running_at_one_of(client, fleet.decoders, chat())
        reply = await drain(client, fleet.prefills[0], wait=1)
        assert (reply.status, reply.json["requests"]) == (504, 1)
        running.cancel()


async def test_a_drain_ends_with_its_worker_unless_the_file_says_so():
    async with rig(SETTINGS, decoders=3) as (client, fleet):
        by_route, by_file, _ = fleet.decoders
        workers = [{"url": each.url, "drain": each is by_file} for each in fleet.decoders]
        changed = {"fleets": {"sim": {"decode": {"workers": workers}}}}
        await drain(client, by_route)
        await client.proxy.reload(configured(merged(client.settings, changed)))
        assert (await drain(client, by_file, "DELETE")).status == 409
        for worker in (by_route, by_file):
            await worker.stop()
        await until(lambda: not client.proxy._control.membership.drained)
        for worker in (by_route, by_file):
            await worker.start()

        async def are_back():
            found = await states(client)
            return (
                found[by_route.url][0] in ("up", "reduced") and found[by_file.url][0] == "draining"
            )

        await until(are_back)


@pytest.mark.parametrize("name", ["sim", "its fleet is removed too"])
async def test_a_removed_worker_is_shown_until_it_is_empty(name, monkeypatch):
    expiry = drains.DrainExpiry()
    monkeypatch.setattr(drains, "DrainExpiry", lambda: expiry)
    async with rig(SETTINGS, decoders=2) as (client, fleet):
        running, busy = await running_at_one_of(client, fleet.decoders, chat())
        rest = [worker.url for worker in fleet.decoders if worker is not busy]
        changed = {"fleets": {name: {"decode": {"workers": rest}}}}
        await client.proxy.reload(configured(client.settings | changed))
        assert (await states(client))[busy.url] == ("draining", 1)
        running.cancel()
        assert (await drain(client, busy, wait=20)).status == 200
        assert (await states(client))[busy.url] == ("removed", 0)
        await until(lambda: busy.url in expiry._were_out)
        await client.proxy.reload(configured(client.settings))
        await until(lambda: not client.proxy._control.membership.drained)


async def test_mistakes_are_explained():
    async with rig(SETTINGS, {"dynamic_registration": True}) as (client, fleet):
        query = {"url": fleet.decoders[0].url}
        assert (await client.request("POST", "/drain", params=query)).status == 403
        assert (await drain(client, fleet.plain)).status == 404
        assert (await drain(client, fleet.decoders[0], wait="-1")).error["param"] == "wait"
        kept = (await client.request("DELETE", "/instances", params=query, headers=ADMIN)).json
        assert (kept["removed"], "POST /drain" in kept["reason"]) == (False, True)


@pytest.mark.parametrize("how", ["dies", "is removed"])
async def test_with_a_bypass_the_last_prefill_worker_may_go_while_a_request_is_encoded(how):
    settings = {"prefill": {"bypass": "auto"}}
    async with rig(None, settings, prefills=1, decoders_load_embeddings=True) as (client, fleet):
        fleet.encoders[0].inject(Fault(delay=0.5))
        running = client.start(chat(image()))
        await until(lambda: fleet.encoders[0].requests)
        if how == "is removed":
            changes = {"fleets": {"sim": {"prefill": None}}}
            await client.proxy.reload(configured(merged(client.settings, changes)))
        await fleet.prefills[0].stop()
        assert (await running).text == await plain_answer(client, fleet, chat(image()))
        await assert_right(client, fleet, chat(image(1)))
        assert (await client.get("/health")).status == 200


async def test_an_address_that_is_in_service_again_is_not_called_empty():
    async with rig(decoders=2) as (client, fleet):
        without = {"fleets": {"sim": {"decode": {"workers": [fleet.decoders[1].url]}}}}
        for changes in (without, {}):
            await client.proxy.reload(configured(merged(client.settings, changes)))
        report = (await client.get(f"/drain?url={fleet.decoders[0].url}")).json
        assert (report["draining"], report["empty"]) == (False, False)
