"""Frames between members: questions, bounds, and whatever else may arrive."""

import asyncio
import random
import socket

import pytest
from msgspec import msgpack

from epd_proxy.cluster import hub as hubs
from epd_proxy.cluster.bus import MAX_FRAME_BYTES, Bus, Reach, Topic
from epd_proxy.cluster.hub import Hub, Pair
from epd_proxy.testing import SimulatedFleet
from tests.cluster.servers import ADMIN, replicas, until_metric
from tests.support import assert_right, chat, image, until
from tests.tenants.teams import key

DOUBLE, NEAR = Topic("double", Reach.CLUSTER, int, int), Topic("near", Reach.REPLICA, int)


async def test_a_question_gets_the_answers_that_come_in_time():
    hub = Hub()
    asker, quick, slow = (hub.attach(hub.new_name()) for _ in range(3))
    quick.on(DOUBLE, lambda _, number: 2 * number)
    slow.on(DOUBLE, lambda *_: asyncio.Event().wait())
    assert await asker.ask(DOUBLE, 2, [quick.name], 20) == {quick.name: 4}
    assert slow.name not in await asker.ask(DOUBLE, 2, [quick.name, slow.name], 0.05)
    await slow.close()


def test_another_replica_cannot_ask_what_is_for_this_one_alone():
    heard, ours = [], Bus("a.1", None)
    ours.on(NEAR, lambda *message: heard.append(message))
    for sender in ("a.2", "b.1"):
        Bus(sender, ours.receive).publish(NEAR, 1)
    assert (heard, ours.dropped) == ([("a.2", 1)], {"malformed": 1})


def test_a_frame_too_large_for_the_server_is_dropped():
    bus = Bus("a.1", (sent := []).append)
    bus.publish(DOUBLE, bytes(MAX_FRAME_BYTES))
    assert (sent, bus.dropped) == ([], {"overflow": 1})


async def test_a_process_that_does_not_read_is_sent_only_so_much(monkeypatch):
    monkeypatch.setattr(hubs, "MAX_QUEUED_BYTES", 2**20)
    ours, theirs = socket.socketpair()
    pair = await Pair.open(ours)
    for _ in range(100):
        pair.send(bytes(2**17))
    assert pair.dropped["overflow"] > 80
    theirs.close()
    pair.close()


ODD = [None, True, 0, -1, 2**64 - 1, 1e300, -1e300, float("nan"), 0.5, "", "x", b"x", [], [[]], {}]


def damaged(value, rng):
    """A copy of `value` with one part changed or missing."""
    if not (isinstance(value, list | tuple | dict) and value) or rng.random() < 0.1:
        return rng.choice(ODD)
    parts = dict(value) if isinstance(value, dict) else dict(enumerate(value))
    place = rng.choice(list(parts))
    if rng.random() < 0.05:
        del parts[place]
    else:
        parts[place] = damaged(parts[place], rng)
    return parts if isinstance(value, dict) else list(parts.values())


@pytest.mark.parametrize("seed", range(3))
async def test_damaged_messages_harm_nothing(state, caplog, seed):
    rng, frames = random.Random(seed), []
    async with SimulatedFleet(decoders=2) as fleet:
        tenants = {name: {"keys": f"secret-{name}"} for name in "ab"}
        settings = fleet.config() | state.settings | {"auth": {"admin_key": "admin"}}
        async with replicas(settings | {"tenants": tenants}, 2) as (first, second):
            first.proxy._control.hub.members["listener"] = frames.append
            await until_metric(second, "epd_replicas", 2)
            await asyncio.gather(*(first.post(chat(image(n)), headers=key("a")) for n in range(9)))
            await second.get("/status?data", headers=ADMIN)
            await until(lambda: any(b"batch" in frame for frame in frames))
            hub, messages = second.proxy._control.hub, [msgpack.decode(f[2:]) for f in frames]
            messages = [each for each in messages if each[1]]
            for number in range(1500):
                _, topic, _, _, body = rng.choice(messages)
                frame = b"\1\1" + msgpack.encode(
                    [f"x.{number}", topic, None, 0, damaged(body, rng)]
                )
                hub.from_replica(
                    "x", frame[: rng.randrange(len(frame))] if number % 9 == 0 else frame
                )
                await asyncio.sleep(0)
            for path in ("/status?data", "/metrics"):
                assert (await second.get(path, headers=ADMIN)).status == 200
            second.session.headers.update(key("a"))
            await assert_right(second, fleet, chat(image(99)))
            engines = [e for w in second.proxy._server.runtime.fleets.workers() for e in w.engines]
            await until(lambda: not any(each.open or each.heard for each in engines))
    assert "Traceback" not in caplog.text
