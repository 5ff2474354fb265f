"""Requests that a benchmark cannot go on without."""

import aiohttp

from epd_proxy.loadgen.client import Reply, ask
from epd_proxy.wire.body import Json

from .processes import BenchError


async def answer(session: aiohttp.ClientSession, url: str, body: Json) -> Reply:
    reply = await ask(session, url, body)
    if reply.end != "done":
        raise BenchError(f"A request to {url} failed: {reply.end} {reply.detail[:500]}")
    return reply


async def get(session: aiohttp.ClientSession, url: str) -> Json:
    async with session.get(url) as response:
        return dict(await response.json())
