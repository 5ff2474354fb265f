"""The HTTP side of an inference request: admit it, read it, and write what comes back."""

from aiohttp import web

from epd_proxy.config import Config
from epd_proxy.front.auth import authenticate
from epd_proxy.front.headers import passed_on, request_id_from
from epd_proxy.front.responder import Responder
from epd_proxy.front.upload import announced_size, read_body
from epd_proxy.pipeline.admission import Ticket
from epd_proxy.pipeline.context import Caller
from epd_proxy.pipeline.http_link import HttpLink
from epd_proxy.pipeline.path import serve
from epd_proxy.pipeline.shared import Shared
from epd_proxy.wire.apis import Api
from epd_proxy.wire.form_request import FormRequest
from epd_proxy.wire.json_request import JsonRequest
from epd_proxy.wire.request import Request


async def handle_inference(
    shared: Shared, api: Api, request: web.BaseRequest
) -> web.StreamResponse:
    config, headers = shared.config, request.headers
    request_id, passed = request_id_from(headers.get("X-Request-Id")), passed_on(headers)
    trace = shared.telemetry.begin(api.path, request_id, passed)
    responder, ticket = Responder(request, api, trace, shared), None
    try:
        authorization = authenticate(config.auth, headers)
        with trace.timing("queue"):
            ticket = await shared.admission.admit(
                announced_size(request, config.limits.max_body_bytes)
            )
        link = HttpLink(api, config.timeouts.stream_idle, responder.accepted)
        caller = Caller(trace, authorization, passed, link, ticket.grow_to)
        reply = await serve(shared, await _parse(api, request, config, ticket), caller)
        ticket.free_body()
        try:
            response = await responder.send(reply)
            reply.delivered()
        finally:
            reply.close()
        trace.status = reply.status
        return response
    except Exception as error:
        return await responder.fail(error)
    finally:
        responder.stop_heartbeat()
        if ticket is not None:
            ticket.release()
        trace.end()


async def _parse(api: Api, request: web.BaseRequest, config: Config, ticket: Ticket) -> Request:
    raw = await read_body(request, config, config.limits.max_body_bytes, ticket.grow_to)
    if api.is_form:
        return FormRequest(api, raw, request.headers.get("Content-Type", ""))
    return JsonRequest(api, raw, config)
