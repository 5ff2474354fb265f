"""The benchmarks' requests, sent as `epd-proxy bench` sends them."""

import asyncio
import contextlib
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import aiohttp

from epd_proxy.loadgen.client import Reply, ask, client
from epd_proxy.loadgen.driver import Driver
from epd_proxy.loadgen.mix import Mix
from epd_proxy.loadgen.workload import Workload
from epd_proxy.wire.body import Json

from .processes import BenchError


def require_done(replies: Sequence[Reply], where: str) -> None:
    if failed := [reply for reply in replies if reply.end != "done"]:
        cause = f"{failed[0].end} {failed[0].detail[:500]}"
        raise BenchError(f"{len(failed)} of the requests {where} failed: {cause}")


async def answer(session: aiohttp.ClientSession, url: str, body: Json) -> Reply:
    reply = await ask(session, url, body)
    require_done([reply], f"to {url}")
    return reply


async def get(session: aiohttp.ClientSession, url: str) -> Json:
    async with session.get(url) as response:
        return dict(await response.json())


async def send_at_rate(
    urls: Sequence[str],
    mix: Mix,
    rate: float,
    seconds: float,
    seed: int = 0,
    grace: float = 5,
    **options: Any,
) -> list[Reply]:
    """Sends open-loop traffic for `seconds`. Each `began_at` counts from the start of the run.

    Replies that are unfinished `grace` seconds later are left out. `options` go to `client`.
    The API key also seeds the content, so that two tenants share no prompts.
    """
    workload, replies = Workload(mix=mix, seed=seed, requests=round(2 * rate * seconds) + 20), []
    arrivals = [at for at in workload.arrivals(rate or 1e-9, 0) if at < seconds]
    conversations = workload.conversations("m", f"{options.get('api_key')} {rate}")[: len(arrivals)]
    async with client(**options) as session:
        driver, began_at = Driver(session, urls, replies.append), time.monotonic()
        asyncio.get_running_loop().call_later(seconds, driver.stop)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(driver.on_schedule(conversations, arrivals), seconds + grace)
    return [replace(reply, began_at=reply.began_at - began_at) for reply in replies]
