"""Memory is bounded whatever clients send."""

import asyncio
import gzip
import json
import random

import pytest

from epd_proxy.testing import Fault
from tests.support import CHAT, chat, configured, image, merged, rig, until


def head(size, extra=""):
    return f"POST {CHAT} HTTP/1.1\r\nHost: x\r\n{extra}Content-Length: {size}\r\n\r\n".encode()


async def until_load(client, **expected):
    async def holds():
        return expected.items() <= (await client.load()).items()

    await until(holds)


async def test_some_run_some_wait_and_the_rest_are_refused_unread():
    async with rig({"limits": {"max_in_flight": 1, "max_queue": 2}}) as (client, fleet):
        fleet.decoders[0].inject(Fault(hang=True))
        running = client.start(chat())
        await until(lambda: fleet.decoders[0].active)
        leaving, waiting = client.start(chat()), client.start(chat())
        await until_load(client, in_flight=1, queued=2)
        reader, writer = await client.connect()
        writer.write(head(10**6, "Expect: 100-continue\r\n"))
        answer = await reader.readuntil(b"\r\n\r\n")
        writer.close()
        assert answer.startswith(b"HTTP/1.1 429")
        assert b"Retry-After: 1" in answer
        leaving.cancel()
        await until_load(client, queued=1)
        running.cancel()
        assert (await waiting).status == 200


async def test_waiting_is_limited_and_a_reload_can_make_room():
    async with rig({"limits": {"max_in_flight": 1}, "timeouts": {"queue": 0.1}}) as (client, fleet):
        fleet.decoders[0].inject(Fault(hang=True))
        running = client.start(chat())
        await until(lambda: fleet.decoders[0].active)
        assert "timeouts.queue" in (await client.post(chat())).error["message"]
        await client.proxy.reload(
            configured(merged(client.settings, {"limits": {"max_in_flight": 2}}))
        )
        assert (await client.post(chat())).status == 200
        running.cancel()


async def test_bodies_share_a_budget_of_bytes():
    body = chat(text="x" * 6000)
    limits = {"max_body_bytes": 10_000, "max_held_bytes": 10_000}
    async with rig({"limits": limits}) as (client, fleet):
        fleet.decoders[0].inject(Fault(hang=True))
        running = client.start(body)
        await until(lambda: fleet.decoders[0].active)
        zipped = gzip.compress(json.dumps(body).encode())
        reply = await client.post(zipped, headers={"Content-Encoding": "gzip"})
        assert (reply.status, "limits.max_held_bytes" in reply.error["message"]) == (429, True)
        waiting = client.start(body)
        await until_load(client, queued=1, held_bytes=len(json.dumps(body)))
        running.cancel()
        assert (await waiting).status == 200


@pytest.mark.parametrize("setting", ["upload", "upload_idle"])
async def test_slow_and_stalled_uploads_time_out(setting):
    async with rig({"timeouts": {setting: 0.2}}) as (client, _):
        reader, writer = await client.connect()
        writer.write(head(1000) + b"{")
        answer = await reader.readuntil(b"}}")
        writer.close()
        assert answer.startswith(b"HTTP/1.1 408")
        assert f"(timeouts.{setting})".encode() in answer


async def test_every_counter_returns_to_zero_after_mixed_outcomes():
    rng = random.Random(0)
    faults = [Fault(), Fault(status=400), Fault(status=500), Fault(hang=True), Fault(drop=True)]
    settings = {
        "timeouts": {"encode": 0.3, "prefill": 0.3, "decode": 0.3},
        "limits": {"max_in_flight": 60},
        "probes": {"interval": 0},
    }
    async with rig(settings, encoders=2, prefills=2, decoders=2) as (client, fleet):
        workers = fleet.encoders + fleet.prefills + fleet.decoders
        for worker in workers:
            for fault in rng.choices(faults, [12, 1, 1, 1, 1], k=300):
                worker.inject(fault)
        bodies = [chat(image(rng.randrange(200)), stream=rng.random() < 0.5) for _ in range(500)]
        requests = [client.start(body) for body in bodies]
        for request in rng.sample(requests, 150):
            await asyncio.sleep(0.005)
            request.cancel()
        await asyncio.wait(requests)
        assert 500 not in {task.result().status for task in requests if not task.cancelled()}
        await until(lambda: not any(worker.active for worker in workers))
