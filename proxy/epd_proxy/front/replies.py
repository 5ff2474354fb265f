"""The proxy's own JSON replies and errors."""

import logging
import traceback

import orjson
from aiohttp import web

from epd_proxy.errors import ProxyError, at_capacity
from epd_proxy.wire.apis import Api

log = logging.getLogger(__name__)

OPENAI = Api()  # Routes that belong to no API report errors in OpenAI's shape.


def json_reply(value: object, status: int = 200) -> web.Response:
    return web.Response(body=orjson.dumps(value), status=status, content_type="application/json")


def error_reply(error: ProxyError, api: Api = OPENAI) -> web.Response:
    response = json_reply(api.error_body(error), error.status)
    if error.retry_after:
        response.headers["Retry-After"] = error.retry_after
    if error.is_final:
        response.headers["X-Should-Retry"] = "false"  # The OpenAI and Anthropic SDKs obey this.
    if error.status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response


def as_proxy_error(error: Exception) -> ProxyError:
    if isinstance(error, ProxyError):
        error.drop_frames()
        return error
    if isinstance(error, MemoryError):
        log.error("out of memory; lower limits.max_held_bytes to half of what the process may use")
        error.__traceback__ = None
        return at_capacity("memory")
    # The exception's text is not logged, since it may quote the request.
    frames = "".join(traceback.format_tb(error.__traceback__))
    log.error("internal error: %s\n%s", type(error).__name__, frames)
    return ProxyError(500, "Internal error in the proxy")
