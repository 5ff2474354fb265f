"""Breaks the streams of a real worker, which lives on."""

import itertools
import os
from contextlib import asynccontextmanager

import aiohttp
from aiohttp import web

from epd_proxy.telemetry.status.requests import Query
from tests.interop.rig import KIND, serving, through_proxy
from tests.streams import told
from tests.support import client_of


@asynccontextmanager
async def cutting(url, *cuts):
    """The worker, but its next streams break after that many events."""
    cuts = list(cuts)
    # Where a chat's token ids are ignored, the proxy drops that stream itself.
    async with aiohttp.request("GET", url + "/version") as about:
        lacks_connector = url == os.environ.get("EPD_PREFILL_DECODE_URL")
        ignores_ids = KIND == "rust" or (lacks_connector and '"0.35' not in await about.text())

    async def relay(request):
        kept = ("Content-Type", "X-Request-Id", "X-data-parallel-rank")
        headers = {name: request.headers[name] for name in kept if name in request.headers}
        call = {"data": await request.read(), "headers": headers}
        async with aiohttp.request(request.method, url + request.path, **call) as reply:
            response = web.StreamResponse(status=reply.status)
            response.content_type = reply.content_type
            await response.prepare(request)
            is_dropped = ignores_ids and b'"prompt_token_ids"' in call["data"]
            is_cut = cuts and reply.content_type == "text/event-stream" and not is_dropped
            for _ in range(cuts.pop(0)) if is_cut else itertools.count():
                if not (event := await reply.content.readuntil(b"\n\n")):
                    return response
                await response.write(event)
            request.transport.close()
            return response

    async with serving(relay) as address:
        yield address


async def broken_and_right(pools, plain_url, path, body, *cuts, **settings):
    """The reply whose stream was resumed at each cut, and the plain server's."""
    (entry,) = [{"url": each} if isinstance(each, str) else each for each in pools["decode"]]
    async with cutting(entry["url"], *cuts) as address, client_of(plain_url) as plain:
        pools, general = pools | {"decode": [entry | {"url": address}]}, {"probes": {"timeout": 10}}
        async with through_proxy(pools, general=general, resume_streams=True, **settings) as proxy:
            ours = await plain.post(body, proxy.proxy.url + path)
            assert [each[2][:3] for each in resumes(proxy)] == ["by_"] * len(cuts), ours.raw[-500:]
        return ours, await plain.post(body, path)


async def assert_resumed(*arguments, **settings):
    """Returns what the client was told."""
    ours, right = map(told, await broken_and_right(*arguments, **settings))
    assert ours == right, {key: (ours[key], right[key]) for key in ours if ours[key] != right[key]}
    return ours


def resumes(proxy):
    recent = proxy.proxy._server.runtime.observer.requests(Query())
    return [tuple(each.values()) for request in recent for each in request["resumes"]]
