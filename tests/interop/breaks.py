"""Breaks the streams of a real worker, which lives on."""

import itertools
import os
import re
from contextlib import asynccontextmanager

import aiohttp
from aiohttp import web

from epd_proxy.telemetry.status.requests import Query
from tests.interop.rig import KIND, serving, through_proxy
from tests.streams import told
from tests.support import client_of

LAST_TOKEN = re.compile(rb'"(finish|stop)_reason": ?["{]|"response\.(completed|incomplete)"')


@asynccontextmanager
async def cutting(url, *cuts):
    """The worker, but its next streams break after that many events. Also yields a list of the
    events by which an answer was whole before its cut."""
    cuts, early = list(cuts), []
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
                if is_cut and LAST_TOKEN.search(event):
                    early.append(event)
                await response.write(event)
            request.transport.close()
            return response

    async with serving(relay) as address:
        yield address, early


async def broken_and_right(pools, plain_url, path, body, *cuts, **settings):
    """The reply whose stream was resumed at each cut, and the plain server's."""
    (entry,) = [{"url": each} if isinstance(each, str) else each for each in pools["decode"]]
    settings |= {"general": {"probes": {"timeout": 10}}, "resume_streams": True}
    # A busy worker puts several tokens in an event, so its answer may be whole before a cut.
    for _ in range(5):
        async with cutting(entry["url"], *cuts) as (address, early), client_of(plain_url) as plain:
            cut_pools = pools | {"decode": [entry | {"url": address}]}
            async with through_proxy(cut_pools, **settings) as proxy:
                ours = await plain.post(body, proxy.proxy.url + path)
                ways = [each[2][:3] for each in resumes(proxy)]
            if len(ways) == len(cuts) or not early:
                assert ways == ["by_"] * len(cuts), ours.raw[-500:]
                return ours, await plain.post(body, path)
    raise AssertionError(f"the answer always ends before a cut: {ours.raw[-500:]}")


async def assert_resumed(*arguments, **settings):
    """Returns what the client was told."""
    ours, right = map(told, await broken_and_right(*arguments, **settings))
    assert ours == right, {key: (ours[key], right[key]) for key in ours if ours[key] != right[key]}
    return ours


def resumes(proxy):
    recent = proxy.proxy._server.runtime.observer.requests(Query())
    return [tuple(each.values()) for request in recent for each in request["resumes"]]
