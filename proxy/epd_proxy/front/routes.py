"""Every HTTP route. Nothing else on a worker can be reached through the proxy."""

import functools
from collections.abc import Awaitable, Callable

from aiohttp import web

from epd_proxy.config.schema import STAGES
from epd_proxy.errors import ProxyError
from epd_proxy.fleet.roster import Roster
from epd_proxy.front import auth, instances
from epd_proxy.front.control import Owner
from epd_proxy.front.inference import handle_inference
from epd_proxy.front.replies import OPENAI, as_proxy_error, error_reply, json_reply
from epd_proxy.front.upload import announced_size, read_body
from epd_proxy.pipeline import broadcast
from epd_proxy.pipeline.shared import Shared
from epd_proxy.telemetry import status
from epd_proxy.telemetry.metrics import EXPOSITION_TYPE, exposition
from epd_proxy.wire.apis import APIS
from epd_proxy.wire.apis.responses import NOT_STORED
from epd_proxy.wire.body import Json

Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]

_MAX_ADMIN_BODY_BYTES = 64 * 1024


class Routes:
    def __init__(self, shared: Shared, roster: Roster, owner: Owner) -> None:
        self.roster = roster
        self.is_draining = False
        self._shared = shared
        self._owner = owner
        self._table: dict[str, dict[str, Handler]] = {
            **{
                path: {"POST": functools.partial(handle_inference, shared, api)}
                for path, api in APIS.items()
            },
            "/v1/models": {"GET": self._models},
            "/version": {"GET": self._version},
            "/health": {"GET": self._health},
            "/livez": {"GET": self._livez},
            "/metrics": {"GET": self._metrics},
            "/status": {"GET": self._status},
            "/instances": {"GET": self._list, "POST": self._register, "DELETE": self._remove},
            "/start_profile": {"POST": self._profile},
            "/stop_profile": {"POST": self._profile},
        }

    async def dispatch(self, request: web.BaseRequest) -> web.StreamResponse:
        methods = self._table.get(request.path)
        if methods is None and request.path.startswith("/v1/responses/"):
            return error_reply(ProxyError(404, NOT_STORED.capitalize()))
        if methods is None:
            return error_reply(ProxyError(404, "No such route; chat is at /v1/chat/completions"))
        if request.method == "OPTIONS":  # a browser's preflight, which carries no key
            return web.Response(status=204, headers={"Allow": ", ".join(methods)})
        handler = methods.get("GET" if request.method == "HEAD" else request.method)
        if handler is None:
            response = error_reply(ProxyError(405, f"This route takes {' or '.join(methods)}"))
            response.headers["Allow"] = ", ".join(methods)
            return response
        try:
            return await handler(request)
        except Exception as fault:
            error = as_proxy_error(fault)
            if request.path.startswith("/v1/"):
                return error_reply(error)
            # Scripts written for vLLM's example proxy read `detail`.
            return json_reply({**OPENAI.error_body(error), "detail": error.message}, error.status)

    async def _models(self, request: web.BaseRequest) -> web.Response:
        models = await broadcast.list_models(self._shared, self._key_for_workers(request))
        return json_reply({"object": "list", "data": models})

    async def _version(self, request: web.BaseRequest) -> web.Response:
        answers = await broadcast.ask_fleets(
            self._shared, "/version", self._key_for_workers(request)
        )
        return json_reply(next(iter(answers.values())))

    def _key_for_workers(self, request: web.BaseRequest) -> str | None:
        settings = self._shared.config.auth
        authorization = auth.authenticate(settings, request.headers)
        return None if settings.api_keys else authorization

    async def _livez(self, request: web.BaseRequest) -> web.Response:
        return json_reply({"proxy": "healthy"})

    async def _health(self, request: web.BaseRequest) -> web.Response:
        fleets = self._shared.fleets
        report: Json = {"proxy": "draining" if self.is_draining else "healthy"}
        for stage in STAGES:
            pools = [fleet.pools[stage] for fleet in fleets if stage in fleet.pools]
            state = "healthy" if all(pool.up for pool in pools) else "unhealthy"
            report[f"{stage}_cluster"] = state if any(pool.workers for pool in pools) else "empty"
        if self._is_dynamic() and self._may_list(request):
            report["instances"] = instances.list_instances(fleets)
        report["load"] = self._shared.load()
        return json_reply(report, 200 if self.is_ready() else 503)

    def is_ready(self) -> bool:
        # Workers cannot register with a proxy that is held back until it has workers.
        can_serve = self._is_dynamic() or any(fleet.can_serve for fleet in self._shared.fleets)
        return can_serve and not self.is_draining

    async def _metrics(self, request: web.BaseRequest) -> web.Response:
        _require(self._may_observe(request))
        text = exposition((await self._owner.snapshot()).series)
        return web.Response(body=text, headers={"Content-Type": EXPOSITION_TYPE})

    async def _status(self, request: web.BaseRequest) -> web.Response:
        if not self._may_observe(request) and self._shared.config.auth.admin_key:
            # A browser then asks for it; any user name will do.
            response = error_reply(ProxyError(401, "Give the admin key as the password"))
            response.headers["WWW-Authenticate"] = 'Basic realm="epd-proxy admin key"'
            return response
        _require(self._may_observe(request))
        if "data" in request.query:
            return json_reply(status.page_data(await self._owner.snapshot()))
        return web.Response(body=status.page(), headers=status.PAGE_HEADERS)

    async def _list(self, request: web.BaseRequest) -> web.Response:
        _require(self._may_list(request))
        return json_reply(instances.list_instances(self._shared.fleets))

    async def _register(self, request: web.BaseRequest) -> web.Response:
        self._check_may_change(request)
        registration = instances.read_registration(await self._small_body(request), self.roster)
        return json_reply({"registered": await self._owner.change(registration)})

    async def _remove(self, request: web.BaseRequest) -> web.Response:
        self._check_may_change(request)
        removal = instances.read_removal(request.query.get("url"))
        return json_reply({"removed": await self._owner.change(removal)})

    async def _profile(self, request: web.BaseRequest) -> web.Response:
        _require(self._may_observe(request))
        body = await self._small_body(request) or b"{}"
        return json_reply(await broadcast.profile(self._shared, request.path, body))

    def _is_dynamic(self) -> bool:
        return any(fleet.config.dynamic_registration for fleet in self._shared.fleets)

    def _may_observe(self, request: web.BaseRequest) -> bool:
        headers = (
            auth.with_password_as_key(request.headers)
            if request.method == "GET"
            else request.headers
        )
        return auth.may_observe(self._shared.config.auth, headers, request.remote)

    def _may_list(self, request: web.BaseRequest) -> bool:
        # The example proxy lists its registrations to anyone, and launch scripts count on that.
        is_open = self._is_dynamic() and not self._shared.config.auth.api_keys
        return is_open or self._may_observe(request)

    def _check_may_change(self, request: web.BaseRequest) -> None:
        if not self._is_dynamic():
            raise ProxyError(404, "Workers can register only with --dynamic-registration")
        _require(auth.has_admin_key(self._shared.config.auth, request.headers))

    async def _small_body(self, request: web.BaseRequest) -> bytes:
        announced_size(request, _MAX_ADMIN_BODY_BYTES)
        return await read_body(request, self._shared.config, _MAX_ADMIN_BODY_BYTES, lambda _: None)


def _require(is_allowed: bool) -> None:
    if not is_allowed:
        raise ProxyError(403, "This route needs the admin key (auth.admin_key), in X-API-Key")
