"""Retrieving and cancelling a stored response, as requests on the usual path."""

import re
from urllib.parse import quote, urlencode

from aiohttp import web

from epd_proxy.front.inference import HttpExchange, serve_exchange
from epd_proxy.front.upload import read_body
from epd_proxy.pipeline.admission import Slot
from epd_proxy.pipeline.heavy_work import HeavyWork
from epd_proxy.pipeline.links.http import HttpLink
from epd_proxy.pipeline.runtime import Runtime
from epd_proxy.wire.apis.responses import CANCEL, RETRIEVE
from epd_proxy.wire.request import Request, StoredRequest

# An id of dots alone would lead to another of the worker's routes.
_PATH = re.compile(r"/v1/responses/(?!\.+(?:/|$))([^/]{1,512})(/cancel)?")
_MAX_BODY_BYTES = 1024


def method_of(path: str) -> str | None:
    """The HTTP method that the path takes, or None if it names no stored response."""
    return (found := _PATH.fullmatch(path)) and ("POST" if found[2] else "GET")


async def handle_stored(runtime: Runtime, request: web.BaseRequest) -> web.StreamResponse:
    found = _PATH.fullmatch(request.path.rstrip("/"))
    assert found is not None
    api, name = CANCEL if found[2] else RETRIEVE, found[1]
    query = {
        key: request.query[key] for key in ("stream", "starting_after") if key in request.query
    }
    target = api.path.format(id=quote(name, safe="", errors="replace"))
    link = HttpLink(api, f"{target}?{urlencode(query, errors='replace')}" if query else target)
    exchange = _StoredExchange(runtime, link, request)
    exchange.request = StoredRequest(api, name, is_post=api is CANCEL)
    return await serve_exchange(runtime, exchange)


class _StoredExchange(HttpExchange):
    __slots__ = ()

    async def read(self, slot: Slot, heavy: HeavyWork) -> Request:
        await read_body(self._http, self.config.timeouts, _MAX_BODY_BYTES, slot)
        return self.request
