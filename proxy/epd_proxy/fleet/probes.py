"""Asks every worker for /health, on connections that requests do not use."""

import asyncio
import time

from epd_proxy.config.schema import Probes
from epd_proxy.fleet.fleets import Fleets
from epd_proxy.fleet.health import Strike
from epd_proxy.fleet.transport import Transport, TransportError
from epd_proxy.fleet.worker import Worker

# A worker that is out is asked at least this often, so that it is back soon after it is ready.
_EJECTED_INTERVAL = 1


class Prober:
    def __init__(self, fleets: Fleets, transport: Transport) -> None:
        self._fleets = fleets
        self._transport = transport
        self._last_asked: dict[Worker, float] = {}
        # Each on its own, so that a frozen worker delays no other's probe.
        self._running: dict[Worker, asyncio.Task[None]] = {}

    @staticmethod
    def tick_seconds(probes: Probes) -> float:
        return min(probes.interval or _EJECTED_INTERVAL, _EJECTED_INTERVAL)

    def probe_due(self, probes: Probes) -> None:
        """A worker that fails the first probe it ever gets is out at once: it is still starting."""
        if not probes.interval:
            return
        # A worker that froze as it was removed would otherwise keep its requests waiting.
        leaving = [worker for pool in self._fleets.pools() for worker in pool.leaving()]
        now, workers, last = time.monotonic(), self._fleets.workers() + leaving, self._last_asked
        self._last_asked = {worker: last.get(worker, now) for worker in workers}
        self._running = {worker: task for worker, task in self._running.items() if not task.done()}
        for worker in workers:
            is_first = worker not in last
            is_due = is_first or not worker.health.is_up or now - last[worker] >= probes.interval
            if is_due and worker not in self._running:
                self._last_asked[worker] = now
                self._running[worker] = asyncio.create_task(
                    self._probe(worker, probes, is_first=is_first)
                )

    async def finish(self, *, cancel: bool = False) -> None:
        for task in self._running.values() if cancel else ():
            task.cancel()
        await asyncio.gather(*self._running.values(), return_exceptions=True)

    async def _probe(self, worker: Worker, probes: Probes, *, is_first: bool) -> None:
        try:
            async with asyncio.timeout(probes.timeout):
                url, headers = worker.endpoint("/health"), worker.with_key({})
                response = await self._transport.send(url, headers, None, fresh=True)
            response.close()
            # With clients' keys passed on we have none, and a refusal still shows a live server.
            is_well = response.status == 200 or (response.status in (401, 403) and not headers)
        except (TransportError, TimeoutError):
            is_well = False
        if is_well:
            worker.pool.probe_passed(worker)
        else:
            worker.pool.strike(worker, Strike.PROBE, decisive=is_first and not worker.load)
            worker.pool.stop_waiting_on(worker)
