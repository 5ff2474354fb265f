"""Streams are read less often while the process is short of CPU."""

import asyncio
import time

from epd_proxy.fleet.transport import pacing
from epd_proxy.testing import Timing
from tests.support import CHAT, assert_right, chat, rig, until


def pacer_of(client):
    return client.proxy._server.runtime.calls.transport.pacer


async def test_a_busy_process_paces_and_its_streams_stay_whole(monkeypatch):
    async with rig(encoders=0, timing=Timing(decode_token=0.002)) as (client, fleet):

        def stay_busy():
            began_at = time.thread_time()
            while time.thread_time() - began_at < 0.1:
                pass
            return pacer_of(client).is_on

        monkeypatch.setattr(pacing, "_KEPT_SECONDS", 1000)
        await until(stay_busy)
        bodies = [chat(text=str(n), stream=True, max_tokens=100) for n in range(20)]
        await asyncio.gather(*(assert_right(client, fleet, body) for body in bodies))
        monkeypatch.setattr(pacing, "_KEPT_SECONDS", 0)
        await until(lambda: not pacer_of(client).is_on)


async def test_a_rest_holds_back_later_tokens_but_never_the_first(monkeypatch):
    monkeypatch.setattr(pacing, "_REST_SECONDS", 1000)
    monkeypatch.setattr(pacing, "_QUICK_SECONDS", 1000)
    monkeypatch.setattr(pacing.Pacer, "look", lambda *_: None)
    async with rig(encoders=0, timing=Timing(decode_token=0.005)) as (client, _):
        pacer_of(client).is_on = True
        body = chat(stream=True, max_tokens=10_000)
        async with client.session.post(client.url + CHAT, json=body) as response:
            assert await response.content.readany()
            await until(lambda: pacer_of(client)._resting)
