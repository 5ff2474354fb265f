"""Responses that run on after their request has ended, because it said `background: true`.

Each counts as its worker's load until it ends, so that a drain waits for it, and is then charged
what it really used.
"""

import asyncio
from collections import Counter
from time import monotonic
from urllib.parse import quote

from epd_proxy.errors import ProxyError, at_capacity
from epd_proxy.fleet.broadcast import probe_id
from epd_proxy.fleet.calls import Call, Calls
from epd_proxy.fleet.leases import Lease, side_lease
from epd_proxy.fleet.transport.http import Endpoint
from epd_proxy.pipeline.exchange import Exchange
from epd_proxy.tenants.directory import Tenant
from epd_proxy.wire.apis.responses import RETRIEVE
from epd_proxy.wire.replies import loads_object

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.1, 2
_ANSWER_SECONDS = 10
_MOST_SECONDS = 6 * 3600
_RUNNING = ("queued", "in_progress")


class BackgroundResponses:
    def __init__(self, calls: Calls) -> None:
        self._calls = calls
        self.running: dict[Exchange, asyncio.Task[None]] = {}
        self._counts: Counter[Tenant] = Counter()

    def check_room(self, exchange: Exchange) -> None:
        """Raises 429 at the limit. It is a separate count, so polls and cancels still get in."""
        own = exchange.tenant.config.max_in_flight
        if self._counts[exchange.tenant] >= (own or exchange.config.limits.max_in_flight):
            raise at_capacity("max_in_flight, for background responses")

    def follow(self, exchange: Exchange, name: str) -> bool:
        """Take over a request that has ended, if its response may be running."""
        reply, lease, trace = exchange.reply, exchange.decoder, exchange.trace
        if lease is None or not (trace.status < 400 or trace.has_hung_up):
            return False
        if reply is not None and reply.stream is None:
            response = loads_object(reply.body)
            if response.get("id") != name or response.get("status") not in _RUNNING:
                return False
        if exchange.account is not None:
            exchange.account.run_on()
        lease = side_lease(lease.pool, [lease.work.engine])
        self._counts[exchange.tenant] += 1

        def ended(task: asyncio.Task[None]) -> None:
            del self.running[exchange]
            self._counts -= {exchange.tenant: 1}
            lease.release()
            exchange.close()
            self._calls.telemetry.request_ended(trace)

        self.running[exchange] = asyncio.create_task(self._watch(exchange, lease, name))
        self.running[exchange].add_done_callback(ended)
        return True

    async def close(self) -> None:
        for task in self.running.values():
            task.cancel()
        await asyncio.gather(*self.running.values(), return_exceptions=True)

    async def _watch(self, exchange: Exchange, lease: Lease, name: str) -> None:
        path = RETRIEVE.path.format(id=quote(name, safe="", errors="replace"))
        endpoint, pause = Endpoint(lease.worker.url + path), _FIRST_PAUSE_SECONDS
        give_up_at, reply, status = monotonic() + _MOST_SECONDS, b"", None
        while lease.worker.health.is_up and monotonic() < give_up_at:
            await asyncio.sleep(pause)
            is_awaited = lease.worker.is_draining
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS / (8 if is_awaited else 1))
            try:
                with Call(self._calls, lease, _ANSWER_SECONDS, None) as call:
                    call.is_probe = True
                    headers = {**exchange.headers, "X-Request-Id": probe_id()}
                    reply = await (await call.send(endpoint, headers, None)).read()
            except ProxyError as error:
                if error.status != 404:
                    continue
                reply = b""
            if (status := loads_object(reply).get("status")) not in _RUNNING:
                break
        if exchange.account is not None:
            exchange.account.meter.read(reply)
            exchange.account.has_failed = (
                status in (None, "failed") or not lease.worker.health.is_up
            )
