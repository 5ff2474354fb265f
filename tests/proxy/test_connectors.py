"""Pull handles, data-parallel ranks and Mooncake pushes. Nothing may be left stranded."""

import asyncio

import pytest

from epd_proxy.testing import Fault
from tests.support import assert_right, calls, chat, image, parts_of, rig, until, video

TRACK = {"mm_processor_kwargs": {"load_audio_from_video": True}}


@pytest.mark.parametrize("connector", ["pull", "mooncake"])
@pytest.mark.parametrize("prefills", [0, 2])
@pytest.mark.parametrize("forms", [("json",), ()])
async def test_every_replica_gets_its_own_embeddings(connector, prefills, forms):
    options = {"connector": connector, "prefills": prefills, "forms": forms}
    async with rig(encoders=2, decoders=2, dp_size=2, **options) as (client, fleet):
        for seed in range(30):
            body = chat(image(seed), image(99), image(seed), video(), **TRACK)
            await assert_right(client, fleet, body)
        for worker in fleet.prefills or fleet.decoders:
            assert worker.stats.encodes == 0
        ranks = {r.headers["X-data-parallel-rank"] for r in calls(fleet.prefills or fleet.decoders)}
        assert ranks == {"0", "1"}
        await until(lambda: fleet.stranded() == 0)


async def test_pushes_are_never_cached_or_merged():
    async with rig(connector="mooncake") as (client, fleet):
        body = chat(image(), image())
        await asyncio.gather(*(assert_right(client, fleet, body) for _ in range(3)))
        await assert_right(client, fleet, body)
        items = [i for r in calls(fleet.decoders) for i in r.body["ec_transfer_params"]["ec_items"]]
        assert len({item["transfer_id"] for item in items}) == 8
        assert [len(parts_of(record)) for record in calls(fleet.encoders)] == [2] * 4


@pytest.mark.parametrize("prefills", [0, 1])
@pytest.mark.parametrize(
    "fault", [Fault(status=404), Fault(status=500), Fault(status=503), Fault(drop=True)]
)
async def test_pushes_that_no_consumer_claims_are_cancelled(fault, prefills):
    async with rig(connector="mooncake", prefills=prefills) as (client, fleet):
        (fleet.prefills or fleet.decoders)[0].inject(fault, times=None)
        assert (await client.post(chat(image(), video(), **TRACK))).status != 200
        await client.settle()
        assert fleet.stranded() == 0


@pytest.mark.parametrize("stage", ["encoders", "decoders"])
async def test_a_hang_up_cancels_its_pushes(stage):
    async with rig(connector="mooncake") as (client, fleet):
        getattr(fleet, stage)[0].inject(Fault(hang=True))
        request = client.start(chat(video(1), video(2)))
        await until(fleet.stranded)
        request.cancel()
        await client.settle()
        assert fleet.stranded() == 0


async def test_a_restarted_encoders_handles_are_not_used_again():
    async with rig({"cache": {"peer_ttl": 100}}, connector="pull") as (client, fleet):
        for seed in (1, 1):
            await assert_right(client, fleet, chat(image(seed)))
        assert len(calls(fleet.encoders)) == 1
        await fleet.encoders[0].stop()
        await fleet.encoders[0].start()
        for seed in (2, 1):
            await assert_right(client, fleet, chat(image(seed)))
        assert {record.status for record in calls(fleet.decoders)} == {200}


@pytest.mark.parametrize("stream", [False, True])
async def test_nixl_push_starts_both_halves_together_once_it_knows_the_engine(stream):
    async with rig(prefills=1, kv_connector="nixl_push") as (client, workers):
        await assert_right(client, workers, chat(image(1), stream=stream))
        workers.prefills[0].inject(Fault(hang=True))
        waiting = client.start(chat(image(2), stream=stream))
        await until(lambda: workers.prefills[0].active and workers.decoders[0].active)
        waiting.cancel()
        await assert_right(client, workers, chat(image(3), stream=stream))
        assert workers.stranded() == 0


async def test_nixl_push_notices_another_engine_at_the_same_address():
    settings = {"probes": {"interval": 0}, "timeouts": {"worker_keep_alive": 0}}
    async with rig(settings, prefills=1, kv_connector="nixl_push") as (client, workers):
        for _ in range(3):
            await assert_right(client, workers, chat())
            await workers.prefills[0].start()
        assert len(workers.prefills[0].requests) == 4


async def test_nixl_push_goes_in_turn_while_a_decoder_keeps_calls_waiting(monkeypatch):
    monkeypatch.setattr("epd_proxy.fleet.calls._WAITING_SECONDS", 0)
    async with rig(prefills=1, kv_connector="nixl_push") as (client, workers):
        await client.post(chat())
        workers.decoders[0].inject(Fault(hang=True))
        waiting = client.start(chat())
        await until(lambda: workers.decoders[0].active)
        await assert_right(client, workers, chat())
        waiting.cancel()
        told = [record.body["kv_transfer_params"] for record in workers.decoders[0].requests]
        assert ["remote_block_ids" in params for params in told] == [True, False, True]
