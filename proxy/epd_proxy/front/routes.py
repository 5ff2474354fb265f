"""Every HTTP route. Nothing else on a worker can be reached through the proxy."""

import functools
from collections.abc import Awaitable, Callable

from aiohttp import web
from yarl import URL

from epd_proxy.config.schema import STAGES
from epd_proxy.errors import ProxyError
from epd_proxy.fleet import broadcast
from epd_proxy.front import auth, instances, stored_responses
from epd_proxy.front.admin import Admin
from epd_proxy.front.connections import Connections
from epd_proxy.front.cors import cors_headers
from epd_proxy.front.inference import handle_inference
from epd_proxy.front.realtime import Realtime
from epd_proxy.front.replies import OPENAI, as_proxy_error, error_reply, json_reply
from epd_proxy.pipeline.exchange import identify
from epd_proxy.pipeline.links.http import HttpLink
from epd_proxy.pipeline.runtime import Runtime
from epd_proxy.tenants.directory import Tenant
from epd_proxy.wire import realtime
from epd_proxy.wire.apis import APIS
from epd_proxy.wire.body import Json

Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]
_ONE_MODEL = "/v1/models/"


class Routes:
    def __init__(self, runtime: Runtime, admin: Admin, connections: Connections) -> None:
        self._connections = connections
        self.active = 0  # How many requests are running, on any route.
        self.sessions: set[Realtime] = set()
        self._runtime = runtime
        self._admin = admin
        self._root_path = runtime.config.listen.root_path
        self._prefixes = (f"{self._root_path}/", f"{self._root_path}?")
        self._table: dict[str, dict[str, Handler]] = {
            **{
                path: {"POST": functools.partial(handle_inference, runtime, HttpLink(api))}
                for path, api in APIS.items()
            },
            "/v1/models": {"GET": self._models},
            **{
                path: {"GET": functools.partial(self._ask_a_decoder, path)}
                for path in ("/version", "/tokenizer_info", "/inference/v1/render_fingerprint")
            },
            realtime.PATH: {
                "GET": lambda request: Realtime(runtime, request, self.sessions).serve()
            },
            "/ping": {"GET": self._ping, "POST": self._ping},
            "/health": {"GET": self._health},
            "/livez": {"GET": self._livez},
            "/": {"GET": self._home},
        }
        self._admin_table: dict[str, dict[str, Handler]] = {
            "/v1/load_lora_adapter": {"POST": admin.change_adapter},
            "/v1/unload_lora_adapter": {"POST": admin.change_adapter},
            "/metrics": {"GET": admin.metrics},
            "/status": {"GET": admin.status},
            "/instances": {"GET": admin.list, "POST": admin.register, "DELETE": admin.remove},
            "/drain": {"GET": admin.await_drain, "POST": admin.drain, "DELETE": admin.undrain},
            "/start_profile": {"POST": admin.profile},
            "/stop_profile": {"POST": admin.profile},
        }
        self._table |= self._admin_table

    async def dispatch(self, request: web.BaseRequest) -> web.StreamResponse:
        self.active += 1
        transport, connections = request.transport, self._connections
        connections.idle.pop(transport, None)
        try:
            if self._root_path and (request.raw_path + "/").startswith(self._prefixes):
                request = self._without_root_path(request)
            if "Origin" in request.headers and request.method in ("POST", "DELETE"):
                is_admin = self._is_admin_route(request)
                auth.check_origin(self._runtime.config, request.headers, is_admin_route=is_admin)
            methods = self._table.get(request.path, {})
            response = await methods.get(request.method, self._unrouted)(request)
        except Exception as fault:
            response = _refusal(request, as_proxy_error(fault))
        finally:
            self.active -= 1
            if transport in connections.open:
                connections.idle[transport] = True
        if not response.prepared:
            if not self._is_admin_route(request):
                response.headers.update(cors_headers(self._runtime.config.cors_origins, request))
            # After a body that was not read, nothing tells where the next request would begin.
            content = request.content
            if self._runtime.is_draining or not content.is_eof() or content.exception():
                response.force_close()
        return response

    def _without_root_path(self, request: web.BaseRequest) -> web.BaseRequest:
        """Strips `listen.root_path`. As in vLLM, a path without the prefix is served too."""
        rest = request.raw_path.removeprefix(self._root_path)
        return request.clone(rel_url=URL(f"/{rest.lstrip('/')}", encoded=True))

    async def _home(self, request: web.BaseRequest) -> web.Response:
        """Redirects to /status, relatively if a balancer may have stripped an unknown prefix."""
        location = f"{self._root_path}/status" if self._root_path else "status"
        return web.Response(status=302, headers={"Location": location})

    def _is_admin_route(self, request: web.BaseRequest) -> bool:
        return request.path.rstrip("/") in self._admin_table

    async def _unrouted(self, request: web.BaseRequest) -> web.StreamResponse:
        path = request.path.rstrip("/") or "/"  # vLLM also serves a path with a trailing slash.
        methods = self._table.get(path)
        if methods is None and (method := stored_responses.method_of(path)):
            methods = {method: functools.partial(stored_responses.handle_stored, self._runtime)}
        if methods is None and path.startswith(_ONE_MODEL):
            methods = {"GET": self._models}
        if methods is None:
            return error_reply(ProxyError(404, "No such route; chat is at /v1/chat/completions"))
        if request.method in methods:
            return await methods[request.method](request)
        if request.method == "HEAD" and "GET" in methods and path in self._table:
            return await methods["GET"](request)
        if request.method == "OPTIONS":  # A browser's preflight carries no key.
            response = web.Response(status=204)
        else:
            response = error_reply(ProxyError(405, f"This route takes {' or '.join(methods)}"))
        response.headers["Allow"] = ", ".join(methods)
        return response

    async def _models(self, request: web.BaseRequest) -> web.Response:
        tenant, key = self._identify(request)
        listed = await self._runtime.catalog.listing(key)
        models = [card for card in listed if tenant.may_use(card.get("id"))]
        if not (path := request.path.rstrip("/")).startswith(_ONE_MODEL):
            return json_reply({"object": "list", "data": models})
        for card in models:
            if card.get("id") == path.removeprefix(_ONE_MODEL):
                return json_reply(card)
        raise ProxyError(404, "model: there is no such model; see /v1/models", "model")

    async def _ask_a_decoder(self, path: str, request: web.BaseRequest) -> web.Response:
        runtime, (_, key) = self._runtime, self._identify(request)
        answers = await broadcast.ask_fleets(runtime.calls, runtime.fleets, path, key)
        return json_reply(next(iter(answers.values())))

    async def _ping(self, request: web.BaseRequest) -> web.Response:
        return web.Response(status=200 if self.is_ready() else 503)

    def _identify(self, request: web.BaseRequest) -> tuple[Tenant, str | None]:
        """The client's tenant, and the key that workers get."""
        config = self._runtime.config
        tenant, key = identify(self._runtime.accounts.tenants, request.headers)
        return tenant, None if config.has_keys else key

    async def _livez(self, request: web.BaseRequest) -> web.Response:
        return json_reply({"proxy": "healthy"})

    async def _health(self, request: web.BaseRequest) -> web.Response:
        fleets = self._runtime.fleets
        report: Json = {"proxy": "draining" if self._runtime.is_draining else "healthy"}
        for stage in STAGES:
            pools = [fleet.pools[stage] for fleet in fleets if stage in fleet.pools]
            state = "healthy" if all(pool.up for pool in pools) else "unhealthy"
            report[f"{stage}_cluster"] = state if any(pool.workers for pool in pools) else "empty"
        if self._runtime.fleets.is_dynamic and self._admin.may_list(request):
            report["instances"] = instances.list_instances(fleets)
        config = self._runtime.config
        if not config.has_keys or auth.may_read(config, request.headers):
            report["load"] = self._runtime.load()  # It reveals the size of others' requests.
        return json_reply(report, 200 if self.is_ready() else 503)

    def is_ready(self) -> bool:
        # With dynamic registration, be ready without workers, or none could reach us to register.
        can_serve = self._runtime.fleets.is_dynamic or any(
            fleet.can_serve for fleet in self._runtime.fleets
        )
        return can_serve and not self._runtime.is_draining


def _refusal(request: web.BaseRequest, error: ProxyError) -> web.Response:
    if request.path.startswith("/v1/"):
        return error_reply(error)
    # Scripts written for vLLM's example proxy read `detail`.
    return json_reply({**OPENAI.error_body(error), "detail": error.message}, error.status)
