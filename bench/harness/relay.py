"""A relay that times the calls to a worker, whichever proxy makes them."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

import aiohttp
from aiohttp import web

from .processes import HOST


@dataclass(frozen=True)
class Call:
    start: float
    end: float
    size: int


@asynccontextmanager
async def relay(
    session: aiohttp.ClientSession, target: str, calls: list[Call]
) -> AsyncIterator[str]:
    """Yields the relay's URL. Each POST is appended to `calls` before it is answered."""

    async def forward(request: web.Request) -> web.Response:
        start, body = time.monotonic(), await request.read()
        names = ("Authorization", "Content-Type", "X-Request-Id")
        headers = {name: request.headers[name] for name in names if name in request.headers}
        url, data = target + request.path_qs, aiohttp.BytesPayload(body) if body else None
        async with session.request(request.method, url, data=data, headers=headers) as response:
            reply = await response.read()
        if request.method == "POST":
            calls.append(Call(start, time.monotonic(), len(body)))
        return web.Response(body=reply, status=response.status, content_type=response.content_type)

    app = web.Application(client_max_size=1 << 30)
    app.router.add_route("*", "/{path:.*}", forward)
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    try:
        await web.TCPSite(runner, HOST, 0).start()
        yield f"http://{HOST}:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()
