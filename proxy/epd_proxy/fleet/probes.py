"""Asks every worker for /health, on connections that requests do not use."""

import asyncio
import time

from epd_proxy.config.schema import Probes
from epd_proxy.fleet.calls import Calls
from epd_proxy.fleet.fleets import Fleets
from epd_proxy.fleet.health import Strike
from epd_proxy.fleet.pool import Pool
from epd_proxy.fleet.transport.errors import TransportError
from epd_proxy.fleet.worker import WorkerState

# An ejected worker is asked at least this often, so that it is back soon after it is ready.
_EJECTED_INTERVAL = 1


class Prober:
    def __init__(self, fleets: Fleets, calls: Calls) -> None:
        self._fleets = fleets
        self._calls = calls
        self._last_asked: dict[WorkerState, float] = {}
        # Each probe is a task of its own, so that a frozen worker delays no other's probe.
        self._running: dict[WorkerState, asyncio.Task[None]] = {}

    @staticmethod
    def tick_seconds(probes: Probes) -> float:
        return min(probes.interval or _EJECTED_INTERVAL, _EJECTED_INTERVAL)

    def probe_due(self, probes: Probes) -> None:
        if not probes.interval:
            return
        # A worker that froze as it was removed would otherwise keep its requests waiting.
        pools = {
            worker: pool
            for pool in self._fleets.pools()
            for worker in (*pool.workers.values(), *pool.leaving())
        }
        now, last = time.monotonic(), self._last_asked
        self._last_asked = {worker: last.get(worker, now) for worker in pools}
        self._running = {worker: task for worker, task in self._running.items() if not task.done()}
        for worker, pool in pools.items():
            is_first = worker not in last
            is_due = is_first or not worker.health.is_up or now - last[worker] >= probes.interval
            if is_due and worker not in self._running:
                self._last_asked[worker] = now
                self._running[worker] = asyncio.create_task(
                    self._probe(pool, worker, probes, is_first=is_first)
                )

    async def finish(self, *, cancel: bool = False) -> None:
        for task in self._running.values() if cancel else ():
            task.cancel()
        await asyncio.gather(*self._running.values(), return_exceptions=True)

    async def _probe(
        self, pool: Pool, worker: WorkerState, probes: Probes, *, is_first: bool
    ) -> None:
        try:
            async with asyncio.timeout(probes.timeout):
                url, headers = worker.endpoints["/health"], worker.authorization
                response = await self._calls.transport.send(url, headers, None, fresh=True)
            response.close()
            # When clients' keys are passed on we have none, and a refusal shows a live server.
            is_well = response.status == 200 or (response.status in (401, 403) and not headers)
        except (TransportError, TimeoutError):
            is_well = False
        if is_well:
            pool.probe_passed(worker)
            return
        # A worker that fails its very first probe is still starting, so it is ejected at once.
        pool.strike(worker, Strike.PROBE, decisive=is_first and not worker.load)
        # A frozen worker keeps its connections open, so its calls must be moved by us.
        if pool.up and not worker.health.is_up:
            self._calls.abandon(worker)
