"""Tenants' requests that wait, at admission and for a pool."""

import asyncio

import pytest

from epd_proxy.testing import Fault
from tests.support import CHAT, back_up, calls, chat, data_url, image, rig, until
from tests.tenants.teams import key, teams


def order(workers):
    return [record.body["messages"][0]["content"][-1]["text"] for record in calls(workers)]


async def queue_up(client, names, waiting, **fields):
    """Queues requests one by one, so their order is known. A name begins with its tenant's."""
    tasks = []
    for name in names:
        count = await waiting()
        body = chat(*fields.get("parts", lambda _: ())(name), text=name, **fields.get(name, {}))
        tasks.append(client.start(body, headers=key(name[0])))

        async def has_joined(count=count):
            return tasks[-1].done() or await waiting() > count or any(t.done() for t in tasks)

        await until(has_joined)
    return tasks


async def blocked(client, fleet):
    fleet.decoders[0].inject(Fault(hang=True))
    running = client.start(chat(text="first"), headers=key("a"))
    await until(lambda: fleet.decoders[0].active)

    async def waiting():
        return (await client.load())["queued"]

    return running, waiting


@pytest.mark.parametrize(
    ("settings", "fields", "expected"),
    [
        ({}, {}, "b1 a1 b2 a2 a3 a4"),
        ({"b": {"priority": 1}}, {"b1": {"priority": -9}}, "a1 a2 a3 a4 b1 b2"),
        (
            {"b": {"priority": -1}},
            {"a3": {"priority": -1}, "b1": {"priority": 1}},
            "b2 b1 a3 a1 a2 a4",
        ),
    ],
)
async def test_turns_at_admission(settings, fields, expected):
    async with rig(teams(**settings) | {"limits": {"max_in_flight": 1}}) as (client, fleet):
        for name in "ab":  # So that the work of each is known.
            await client.post(chat(text=f"{name}0"), headers=key(name))
        running, waiting = await blocked(client, fleet)
        tasks = await queue_up(client, ["a1", "a2", "a3", "a4", "b1", "b2"], waiting, **fields)
        running.cancel()
        assert {reply.status for reply in await asyncio.gather(*tasks)} == {200}
        served = order(fleet.decoders)[3:]
        if settings:
            assert served == expected.split()
        else:  # The second and third are a tie.
            assert (served[0], sorted(served[:4])) == ("b1", sorted(expected.split()[:4]))
        assert not any("priority" in record.body for record in fleet.decoders[0].requests)


async def test_a_full_queue_sheds_from_the_tenant_that_is_most_over_its_share():
    limits = {"limits": {"max_in_flight": 1, "max_queue": 3}}
    async with rig(teams() | limits) as (client, fleet):
        running, waiting = await blocked(client, fleet)
        *kept, shed, light = await queue_up(client, ["a1", "a2", "a3", "b1"], waiting)
        assert "limits.max_queue" in (await shed).error["message"]
        assert (await client.post(chat(), headers=key("a"))).status == 429
        running.cancel()
        assert [(await task).status for task in (*kept, light)] == [200] * 3


def gated(client, stage):
    async def waiting():
        return sum(
            len(each.scheduler.queue.waiters) for each in client.proxy._server.runtime.fleets
        )

    return back_up(client.proxy, stage), waiting


@pytest.mark.parametrize("stage", ["encode", "decode"])
async def test_a_pool_is_shared_by_work_so_large_pictures_take_fewer_turns(stage):
    async with rig(teams() | {"probes": {"interval": 0}}) as (client, fleet):
        gate, waiting = gated(client, stage)
        names = [f"{tenant}{n}" for tenant in "ab" for n in range(6)]
        tasks = await queue_up(
            client, names, waiting, parts=lambda n: [image(int(n, 16), 1400 if "a" in n else 64)]
        )
        gate.allowed = 7
        await until(lambda: sum(task.done() for task in tasks) == 7)
        assert sorted(name[0] for name in order(fleet.decoders)) == [*"abbbbbb"]
        gate.allowed = 99
        assert {reply.status for reply in await asyncio.gather(*tasks)} == {200}


async def test_a_tenant_that_fills_the_proxy_with_held_requests_makes_way():
    settings = teams() | {"limits": {"max_in_flight": 3}, "probes": {"interval": 0}}
    async with rig(settings) as (client, _):
        gate, waiting = gated(client, "decode")
        flood = await queue_up(client, ["a1", "a2", "a3"], waiting)
        light = client.start(chat(), headers=key("b"))
        (shed,), rest = await asyncio.wait(flood, return_when=asyncio.FIRST_COMPLETED)
        assert shed.result().status == 429
        gate.allowed = 99
        assert [(await task).status for task in (light, *rest)] == [200] * 3


async def test_a_body_of_unknown_size_finds_room_in_a_budget_that_another_has_filled():
    async def chunked():
        yield b'{"model":"m","messages":[{"role":"user","content":"%b"}]}' % (b"x" * 500)

    filler = {"type": "video_url", "video_url": {"url": data_url("video/mp4", bytes(7200))}}
    limits = {"limits": {"max_body_bytes": 10_000, "max_held_bytes": 10_000}}
    async with rig(teams() | limits) as (client, fleet):
        fleet.decoders[0].inject(Fault(hang=True))
        running = client.start(chat(filler), headers=key("a"))
        await until(lambda: fleet.decoders[0].active)
        assert [(await client.post(chunked(), headers=key(n))).status for n in "ab"] == [429, 200]
        running.cancel()


@pytest.mark.parametrize("path", [CHAT, "/v1/messages"])
async def test_a_stream_that_is_held_and_then_refused_gets_a_real_429(path):
    timeouts = {"timeouts": {"queue": 0.4, "stream_heartbeat": 0.02}}
    async with rig(teams() | timeouts) as (client, _):
        back_up(client.proxy, "decode")
        reply = await client.post(chat(stream=True, max_tokens=4), path, key("a"))
        assert (reply.status, reply.headers["Retry-After"]) == (429, "1")
