"""`kv_connector: mooncake`, where prefill and decode start together."""

import asyncio

import pytest
from aiohttp import web
from yarl import URL

from epd_proxy.testing import Fault, SimulatedFleet
from tests.support import (
    assert_right,
    calls,
    chat,
    fleet_of,
    image,
    merged,
    plain_answer,
    proxy_for,
    scripted,
    until,
)
from tests.support import rig as any_rig


def rig(*settings, prefills=1, **options):
    return any_rig(*settings, prefills=prefills, kv_connector="mooncake", **options)


def queries(worker):
    return [record for record in worker.probes if record.path == "/query"]


@pytest.mark.parametrize("connector", ["shared_storage", "pull", "mooncake"])
async def test_each_request_has_its_own_transfer_from_the_pinned_rank(connector):
    async with rig(connector=connector, dp_size=2) as (client, workers):
        for seed in range(4):
            body = chat(image(seed), stream=seed % 2 == 1, max_tokens=5, min_tokens=3)
            await assert_right(client, workers, body)
        sent, received = (
            [record.body["kv_transfer_params"]["transfer_id"] for record in calls(pool)]
            for pool in (workers.prefills, workers.decoders)
        )
        assert sent == received
        assert len(set(sent)) == 4
        assert len(queries(workers.prefills[0])) == 1
        assert workers.decoders[0].stats.encodes == workers.stranded() == 0


async def test_only_the_length_limit_can_end_a_prefill():
    async with rig() as (client, workers):
        first = (await plain_answer(client, workers, chat()))[0]
        stops = {"stop": [first], "stop_token_ids": [ord(first)]}
        await assert_right(client, workers, chat(**stops))
        prefill, decode = (record.body for record in calls([*workers.prefills, *workers.decoders]))
        assert (prefill["ignore_eos"], prefill["max_tokens"]) == (True, 1)
        assert stops.items() <= decode.items()
        assert "ignore_eos" not in decode


async def test_both_halves_start_together_and_end_with_a_hang_up():
    async with rig() as (client, workers):
        halves = [*workers.prefills, *workers.decoders]
        workers.prefills[0].inject(Fault(hang=True))
        running = client.start(chat())
        await until(lambda: all(worker.active for worker in halves))
        running.cancel()
        await until(lambda: all(record.disconnected for record in calls(halves)))


@pytest.mark.parametrize("stage", ["prefills", "decoders"])
async def test_a_failed_half_is_retried_with_a_new_transfer(stage):
    async with rig() as (client, workers):
        getattr(workers, stage)[0].inject(Fault(status=500, delay=0.05))
        await assert_right(client, workers, chat())
        ids = [r.body["kv_transfer_params"]["transfer_id"] for r in calls(getattr(workers, stage))]
        assert len(ids) == len(set(ids)) == 2
        await until(lambda: not workers.decoders[0].active)


async def test_a_prefill_worker_that_restarts_unnoticed_is_asked_for_its_new_engine():
    async with rig({"probes": {"interval": 0}}) as (client, workers):
        await assert_right(client, workers, chat())
        await workers.prefills[0].start()
        await assert_right(client, workers, chat())
        assert len(queries(workers.prefills[0])) == 2


async def test_a_wrong_bootstrap_port_is_not_the_clients_fault():
    async with SimulatedFleet(prefills=1, kv_connector="mooncake") as workers:
        config = workers.config()
        config["fleets"]["sim"]["prefill"]["workers"][0]["bootstrap_port"] = workers.plain.port
        async with proxy_for(config) as client:
            reply = await client.post(chat())
        assert reply.status == 502
        assert "bootstrap_port" in reply.error["message"]


async def test_a_query_that_hangs_after_a_failed_pair_is_a_time_out_and_is_retried():
    asked = []

    async def prefiller(request):
        if request.path != "/query":
            return web.json_response({}, status=500 if len(asked) == 1 else 200)
        asked.append(request)
        if len(asked) == 2:
            await asyncio.Event().wait()
        return web.json_response({"0": {"engine_id": "e"}})

    async def decoder(request):
        await until(lambda: len(asked) == 3)
        return web.json_response({})

    async with scripted(prefiller) as p, scripted(decoder) as d:
        worker = {"url": p, "bootstrap_port": URL(p).port}
        fleet = {"kv_connector": "mooncake", "prefill": {"workers": [worker]}}
        settings = merged(fleet_of(decode=d), {"fleets": {"f": fleet}, "timeouts": {"prefill": 2}})
        async with proxy_for(settings) as client:
            assert (await client.post(chat())).status == 200
