"""least_work, bypass and holding, over sockets."""

import asyncio
import json
import logging
import random

import pytest

from bench.harness.pictures import stand_in
from epd_proxy.scheduling.engines import Engine
from epd_proxy.testing import Fault, Timing
from tests.support import (
    assert_right,
    back_up,
    calls,
    chat,
    configured,
    image,
    merged,
    plain_answer,
    proxy_for,
    rig,
    until,
)

AUTO = {"bypass": "auto"}
PAGE = "word " * 2000


async def metrics(client):
    return (await client.get("/metrics")).raw.decode()


async def block(client, worker, body):
    """A large request that the worker never answers, so that its stage is backed up."""
    worker.inject(Fault(hang=True))
    task, before = client.start(body), worker.active
    await until(lambda: worker.active > before)
    return task


def huge_text():
    return chat(text="x" * 900_000)


def huge_pictures():
    urls = [stand_in(random.Random(seed), 4096, 4096, 1000) for seed in range(8)]
    return chat(*({"type": "image_url", "image_url": {"url": url}} for url in urls))


@pytest.mark.parametrize("stream", [False, True])
async def test_questions_about_one_document_go_where_it_is_cached(stream, caplog):
    caplog.set_level(logging.INFO)
    async with rig({"log_requests": True}, decoders=4) as (client, workers):
        for question in range(4):
            for page in range(6):
                body = chat(image(page, 256), text=f"{PAGE} {question}", stream=stream)
                await assert_right(client, workers, body)
        hits = sum(worker.stats.prefix_hit_tokens for worker in workers.decoders)
        assert hits / sum(worker.stats.prompt_tokens for worker in workers.decoders) > 0.7
        text = await metrics(client)
        assert 'epd_choices_total{fleet="sim",stage="decode",why="cached"} 18' in text
    line = json.loads([each for each in caplog.messages if each.startswith("{")][-1])
    assert line["choices"]["decode"]["why"] == "cached"
    assert line["choices"]["decode"]["cached_tokens"] > 0.9 * line["estimated_tokens"]


async def test_the_consumer_is_chosen_only_after_encoding():
    async with rig(decoders=2) as (client, workers):
        waiting = await block(client, workers.encoders[0], chat(image()))
        rows = (await client.get("/status?data")).json["workers"]
        assert [row["requests"] for row in rows] == [1, 0, 0]
        waiting.cancel()


@pytest.mark.parametrize("stream", [False, True])
async def test_a_consumer_encodes_while_the_encoders_are_backed_up(stream):
    async with rig(fleet={"encode": AUTO}) as (client, workers):
        blocker = await block(client, workers.encoders[0], huge_pictures())
        reply = await client.post(body := chat(image(), stream=stream))
        assert reply.text == await plain_answer(client, workers, body)
        assert "bypass-encode" in reply.headers["Server-Timing"]
        assert (len(calls(workers.encoders)), workers.decoders[0].stats.encodes) == (1, 1)
        assert 'epd_bypasses_total{fleet="sim",stage="encode",why="backlog"} 1' in await metrics(
            client
        )
        blocker.cancel()


@pytest.mark.parametrize("parts", [(), (image(),)], ids=["text", "picture"])
async def test_a_decoder_prefills_while_the_prefill_workers_are_backed_up(parts):
    options = {"prefills": 1, "decoders_load_embeddings": True}
    async with rig(fleet={"prefill": AUTO}, **options) as (client, workers):
        blocker = await block(client, workers.prefills[0], huge_text())
        await assert_right(client, workers, chat(*parts))
        assert len(calls(workers.prefills)) == 1
        assert workers.decoders[0].stats.embeddings_loaded == len(parts)
        blocker.cancel()


async def test_a_decoder_that_has_the_prompt_takes_the_next_turn_alone():
    async with rig(fleet={"prefill": AUTO}, prefills=1, decoders=3) as (client, workers):
        for question in ("Why?", "How?"):
            await assert_right(client, workers, chat(text=PAGE + question))
        assert len(calls(workers.prefills)) == 1
        assert sorted(len(worker.requests) for worker in workers.decoders) == [0, 0, 2]


@pytest.mark.parametrize("stream", [False, True])
async def test_a_worker_that_is_unable_costs_no_request_and_is_remembered(stream):
    settings = {"retries": {"per_request": 0}}
    async with rig(settings, {"prefill": AUTO}, prefills=1) as (client, workers):
        back_up(client.proxy, "prefill")
        for seed in range(5):
            await assert_right(client, workers, chat(image(seed), stream=stream))
        assert len(calls(workers.decoders)) == 6
        await assert_right(client, workers, chat())
        assert len(calls(workers.prefills)) == 5, "text still bypasses"


async def test_a_request_that_is_refused_everywhere_stops_no_bypass():
    async with rig(fleet={"prefill": AUTO}, prefills=1) as (client, _):
        back_up(client.proxy, "prefill")
        assert (await client.post(chat(max_tokens=10**9))).status == 400
        assert "bypass-prefill" in (await client.post(chat())).headers["Server-Timing"]


async def held(client):
    return float((await metrics(client)).split('epd_held_requests{fleet="sim"} ')[1].split()[0])


async def until_held(client, count):
    async def is_so():
        return await held(client) == count

    await until(is_so)


async def test_held_requests_go_cheapest_first_and_may_hang_up(monkeypatch):
    async with rig(fleet={"objective": {"ttft": 20}}) as (client, workers):
        blocker = await block(client, workers.decoders[0], huge_text())
        sizes = [3000, 1000, 500, 2000]
        tasks = [client.start(chat(text=str(size) * size, user=str(size))) for size in sizes]
        await until_held(client, 4)
        assert len(calls(workers.decoders)) == 1
        tasks.pop(2).cancel()
        await until_held(client, 3)
        # Calls that begin together may pass each other on the wire, so this notes their starts.
        sent, start = [], Engine.start
        monkeypatch.setattr(Engine, "start", lambda *a: (sent.append(a[1].tokens), start(*a)))
        blocker.cancel()
        for reply in await asyncio.gather(*tasks):
            assert (reply.status, "hold;dur" in reply.headers["Server-Timing"]) == (200, True)
        assert (sent == sorted(sent), len(sent), await held(client)) == (True, 3, 0)


async def test_a_request_that_finds_no_room_gets_a_429():
    async with rig({"timeouts": {"queue": 0.2}}, {"objective": {"ttft": 0.1}}) as (client, workers):
        blocker = await block(client, workers.decoders[0], huge_text())
        reply = await client.post(chat())
        assert (reply.status, "Retry-After" in reply.headers) == (429, True)
        assert "timeouts.queue" in reply.error["message"]
        assert len(calls(workers.decoders)) == 1
        blocker.cancel()


async def test_without_an_objective_nothing_is_held():
    async with rig({"timeouts": {"queue": 0.01}}, decoders=2) as (client, workers):
        for worker in workers.decoders:
            worker.inject(Fault(hang=True), times=None)
        tasks = [client.start(chat(text=f"{number} {PAGE}")) for number in range(200)]
        await until(lambda: len(calls(workers.decoders)) == 200)
        for task in tasks:
            task.cancel()


async def test_replicas_see_each_others_load_in_the_workers_metrics():
    async with (
        rig(encoders=0, decoders=2, timing=Timing(decode_token=30)) as (client, workers),
        proxy_for(client.settings) as replica,
    ):
        busy, idle = workers.decoders
        tasks = [client.start(chat(), path=f"{busy.url}/v1/chat/completions") for _ in range(30)]
        await until(lambda: busy.active == 30)
        tasks.append(replica.start(chat(text="This starts the polls.")))
        await until(lambda: sum(probe.path == "/metrics" for probe in busy.probes) > 1)
        before = len(idle.requests)
        tasks += [replica.start(chat(text=str(number))) for number in range(10)]
        await until(lambda: len(calls(workers.decoders)) == 41)
        assert len(idle.requests) == before + 10
        for task in tasks:
            task.cancel()


async def test_a_pool_of_one_is_not_polled():
    async with rig(encoders=0) as (client, workers):
        await client.post(chat(image()))
        await until(lambda: len([p for p in workers.decoders[0].probes if p.path == "/health"]))
        await asyncio.sleep(0.3)
        assert not [probe for probe in workers.decoders[0].probes if probe.path == "/metrics"]


async def test_a_bare_uuid_beside_a_new_picture_takes_no_bypass():
    async with rig({"media": {"client_uuids": "trust"}}, {"encode": AUTO}) as (client, workers):
        await client.post(chat(image(1, uuid="known")))
        back_up(client.proxy, "encode")
        bare = {"type": "image_url", "image_url": None, "uuid": "known"}
        assert (await client.post(chat(bare, image(2)))).status == 200
        assert [record.status for record in calls(workers.decoders)] == [200, 200]


async def test_requests_that_wait_for_the_encoders_do_not_block_text():
    async with rig(fleet={"objective": {"ttft": 0.01}}) as (client, workers):
        back_up(client.proxy, "encode")
        blocker = await block(client, workers.decoders[0], huge_text())
        pictures = [client.start(chat(image(seed))) for seed in range(4)]
        await until_held(client, 4)
        text = client.start(chat())
        await until_held(client, 5)
        blocker.cancel()
        assert ((await text).status, await held(client)) == (200, 4)
        for task in pictures:
            task.cancel()


async def test_a_held_request_follows_a_reload_that_removes_its_pool():
    async with rig(fleet={"objective": {"ttft": 1}}, prefills=1) as (client, workers):
        back_up(client.proxy, "prefill")
        request = client.start(chat())
        await until_held(client, 1)
        await client.proxy.reload(
            configured(merged(client.settings, {"fleets": {"sim": {"prefill": None}}}))
        )
        assert ((await request).status, calls(workers.prefills)) == (200, [])
