"""The routes that operators use."""

import asyncio
import os
import re

from aiohttp import web

from epd_proxy.cluster.bus import Answer, Body, Bus, Reach, Topic
from epd_proxy.cluster.reports import Reports
from epd_proxy.errors import ProxyError, bad_request, well_formed
from epd_proxy.fleet import broadcast
from epd_proxy.fleet.failures import NoWorkerError
from epd_proxy.fleet.membership import Change, Drain, Membership, Registration, Removal
from epd_proxy.front import auth, control, drains, instances
from epd_proxy.front.replies import OPENAI, error_reply, json_reply
from epd_proxy.front.upload import announced_size, read_body
from epd_proxy.pipeline.runtime import Runtime
from epd_proxy.telemetry.metrics import EXPOSITION_TYPE, exposition
from epd_proxy.telemetry.status import page
from epd_proxy.telemetry.status.reporter import FORMAT_VERSION
from epd_proxy.telemetry.status.requests import KINDS, Query

_MAX_BODY_BYTES = 64 * 1024
_CONTROL_SECONDS, _PEERS_SECONDS = 60, 1

# An id for one load or unload of an adapter, and how long that may still take.
_ADAPTERS = Topic[tuple[str, float], None]("adapters", Reach.CLUSTER, tuple[str, float])


class Admin:
    def __init__(
        self, runtime: Runtime, membership: Membership, bus: Bus, peers: Reports | None
    ) -> None:
        self.membership = membership
        self._runtime = runtime
        self._bus, self._peers = bus, peers
        bus.on(_ADAPTERS, lambda _, load: runtime.surveyor.adapters_change(*load))

    async def change(self, change: Change) -> bool:
        """Applies a change in every process of this replica. Returns whether anything changed."""
        asked = control.ChangeRequest(
            change if isinstance(change, Registration) else None,
            change if isinstance(change, Removal) else None,
            change if isinstance(change, Drain) else None,
        )
        is_news, refusal = await self._ask(control.CHANGE, asked)
        if refusal is not None:
            raise ProxyError(*refusal)
        return is_news

    async def metrics(self, request: web.BaseRequest) -> web.Response:
        auth.check_may_read(self._runtime.config, request.headers)
        text = await asyncio.to_thread(exposition, await self._ask(control.METRICS, None))
        return web.Response(body=text, headers={"Content-Type": EXPOSITION_TYPE})

    async def status(self, request: web.BaseRequest) -> web.Response:
        config = self._runtime.config
        has_password = config.auth.admin_key or config.auth.read_key
        if has_password and not auth.may_read(config, request.headers):
            # A browser then asks for a password; any user name will do.
            response = error_reply(
                ProxyError(401, "Give the read key or the admin key as the password")
            )
            response.headers["WWW-Authenticate"] = 'Basic realm="epd-proxy"'
            return response
        auth.check_may_read(config, request.headers)
        query = request.query
        if "requests" in query or "id" in query:
            if (kind := query.get("requests") or KINDS[0]) not in KINDS:
                raise bad_request("requests", f"expected one of {', '.join(KINDS)}")
            if not re.fullmatch(r"(\d{3}|\dxx)?", status := query.get("status", "")):
                raise bad_request("status", "expected one like 502 or 5xx")
            search, tenant = well_formed(query.get("id", "")), query.get("tenant")
            asked = Query(kind, search, tenant and well_formed(tenant), status.rstrip("x"))
            found = await self._ask(control.REQUESTS, asked)
            return json_reply({"format_version": FORMAT_VERSION, "requests": found})
        if "data" in query:
            return json_reply(await self._ask(control.STATUS, None))
        return web.Response(body=page.document(), headers=page.HEADERS)

    async def list(self, request: web.BaseRequest) -> web.Response:
        if not self.may_list(request):
            auth.check_may_read(self._runtime.config, request.headers)
        return json_reply(instances.list_instances(self._runtime.fleets))

    async def register(self, request: web.BaseRequest) -> web.Response:
        self._check_may_change(request)
        registration = instances.read_registration(await self._small_body(request), self.membership)
        return json_reply({"registered": await self.change(registration)})

    async def remove(self, request: web.BaseRequest) -> web.Response:
        self._check_may_change(request)
        url = instances.read_url(request.query.get("url"))
        if await self.change(Removal(url)):
            return json_reply({"removed": True})
        return json_reply(
            {"removed": False, "reason": instances.why_kept(self._runtime.fleets, url)}
        )

    async def drain(self, request: web.BaseRequest) -> web.Response:
        auth.check_is_admin(self._runtime.config, request.headers)
        return await self._until_drained(request, begins=True)

    async def await_drain(self, request: web.BaseRequest) -> web.Response:
        """Waits without starting a drain. A deleted pod drains by itself, so a read key will do."""
        auth.check_may_read(self._runtime.config, request.headers)
        return await self._until_drained(request, begins=False)

    async def undrain(self, request: web.BaseRequest) -> web.Response:
        auth.check_is_admin(self._runtime.config, request.headers)
        url, fleets = instances.read_url(request.query.get("url")), self._runtime.fleets
        if url not in self.membership.drained:
            drains.check_known(fleets, url)
        await self.change(Drain(url, is_on=False))
        if any(worker.url == url and worker.config.drain for worker in fleets.workers()):
            raise ProxyError(409, "url: the worker's entry says `drain: true`; change that", "url")
        return json_reply({"url": url, "draining": False})

    async def profile(self, request: web.BaseRequest) -> web.Response:
        if not auth.is_open(self._runtime.config):
            auth.check_is_admin(self._runtime.config, request.headers)
        body = await self._small_body(request) or b"{}"
        calls, fleets = self._runtime.calls, self._runtime.fleets
        return json_reply(await broadcast.profile(calls, fleets, request.path.rstrip("/"), body))

    async def change_adapter(self, request: web.BaseRequest) -> web.Response:
        auth.check_is_admin(self._runtime.config, request.headers)
        body, runtime, query = await self._small_body(request), self._runtime, request.query
        fleets = [fleet for fleet in runtime.fleets if query.get("fleet") in (None, fleet.name)]
        if len(fleets) != 1:
            raise bad_request("fleet", "name one of the fleets, as in ?fleet=NAME")
        # An encoder refuses an adapter for the language model, since it has none.
        skipped = None if query.get("encoders") == "true" else "encode"
        pools = [pool for stage, pool in fleets[0].pools.items() if stage != skipped]
        load = os.urandom(8).hex()
        try:
            await self._tell_of_adapters(load, broadcast.ADAPTER_SECONDS)
            results = await broadcast.change_adapter(
                runtime.calls, pools, request.path.rstrip("/"), body
            )
        finally:
            await self._tell_of_adapters(load, 0)
        await runtime.catalog.refresh(broadcast.key_from_environment())
        workers = [
            {"stage": worker.stage, "url": worker.url, "error": error and error.message}
            for worker, error in results
        ]
        if not results:
            raise NoWorkerError("decode")
        if failure := next((error for _, error in results if error), None):
            return json_reply({**OPENAI.error_body(failure), "workers": workers}, failure.status)
        return json_reply({"workers": workers})

    def may_list(self, request: web.BaseRequest) -> bool:
        # The example proxy lists its registrations to anyone, and launch scripts count on that.
        config = self._runtime.config
        is_open = self._runtime.fleets.is_dynamic and not config.has_keys
        return is_open or auth.may_read(config, request.headers)

    async def _until_drained(self, request: web.BaseRequest, *, begins: bool) -> web.Response:
        url = instances.read_url(request.query.get("url"))
        seconds = drains.read_wait(request.query.get("wait", "0"))
        drains.check_known(self._runtime.fleets, url)
        if begins:
            await self.change(Drain(url))
        report = await drains.until_empty(self._runtime, self._peers, url, seconds)
        if seconds and not report["empty"]:
            state = (
                "draining, but not yet known to be empty" if report["draining"] else "in service"
            )
            late = ProxyError(504, f"wait: the worker is {state}")
            return json_reply(OPENAI.error_body(late) | report, late.status)
        return json_reply(report)

    async def _ask(self, topic: Topic[Body, Answer], body: Body) -> Answer:
        owner = self._bus.replica
        if not (answers := await self._bus.ask(topic, body, [owner], _CONTROL_SECONDS)):
            raise ProxyError(503, "Another process of the proxy did not answer")
        return answers[owner]

    async def _tell_of_adapters(self, load: str, seconds: float) -> None:
        """Makes every process distrust what it knew of adapters, while one is being loaded."""
        self._runtime.surveyor.adapters_change(load, seconds)
        peers = self._peers.living() if self._peers else []
        await self._bus.ask(_ADAPTERS, (load, seconds), peers, _PEERS_SECONDS)

    def _check_may_change(self, request: web.BaseRequest) -> None:
        if not self._runtime.fleets.is_dynamic:
            raise ProxyError(404, "Workers can register only with --dynamic-registration")
        auth.check_is_admin(self._runtime.config, request.headers)

    async def _small_body(self, request: web.BaseRequest) -> bytes:
        announced_size(request, _MAX_BODY_BYTES)
        return await read_body(request, self._runtime.config.timeouts, _MAX_BODY_BYTES, None)
