"""Reads the metrics of workers that are in use or watched, for what our own calls cannot show."""

import asyncio
import contextlib
import logging
import math
from time import monotonic
from weakref import WeakKeyDictionary

from epd_proxy.fleet.fleets import Fleets
from epd_proxy.fleet.pool import Pool
from epd_proxy.fleet.transport.errors import TransportError
from epd_proxy.fleet.transport.http import Transport
from epd_proxy.fleet.worker import WorkerState
from epd_proxy.scheduling.events import Measured
from epd_proxy.scheduling.readings import reading_interval
from epd_proxy.wire.gauges import read_gauges, read_load, read_start_time

log = logging.getLogger(__name__)

_WARN_SECONDS = 60
POLLS_PER_SECOND = 32  # A larger fleet is polled less often.
_WATCHED_SECONDS, _IDLE_POLL_SECONDS = 90, 5
_NO_METRICS_SECONDS = 30
_TIMEOUT_SECONDS = 2
_MAX_BYTES = 4 * 2**20


class Poller:
    def __init__(self, fleets: Fleets, transport: Transport) -> None:
        self.is_on = False
        self.watched_at = -math.inf  # When an operator or a scraper last asked for our figures.
        self._fleets = fleets
        self._transport = transport
        self._polled_at: WeakKeyDictionary[WorkerState, float] = WeakKeyDictionary()
        self._running: dict[WorkerState, asyncio.Task[None]] = {}
        self._warned_at = -math.inf

    def is_hurried(self) -> bool:
        """Whether held requests need the metrics of a small fleet as often as the limit allows."""
        has_queue = any(fleet.scheduler.queue.waiters for fleet in self._fleets)
        return has_queue and len(self._fleets.workers()) <= POLLS_PER_SECOND

    async def close(self) -> None:
        for task in self._running.values():
            task.cancel()
        await asyncio.gather(*self._running.values(), return_exceptions=True)

    def tick(self, now: float, seconds: float) -> None:
        """Starts the readings that are due, `seconds` after the last tick."""
        if not self.is_on:
            return
        self._running = {worker: task for worker, task in self._running.items() if not task.done()}
        due: list[tuple[float, Pool, WorkerState]] = []
        for pool in self._fleets.pools():
            for worker in pool.workers.values():
                if worker.health.is_up and worker not in self._running:
                    age = now - self._polled_at.get(worker, 0)
                    if age > 0.9 * self._interval(pool, worker, now):
                        due.append((age, pool, worker))
        most = round(seconds * POLLS_PER_SECOND)
        for _, pool, worker in sorted(due, key=lambda each: -each[0])[:most]:
            self._polled_at[worker] = now
            self._running[worker] = asyncio.create_task(self._poll(pool, worker))

    def _interval(self, pool: Pool, worker: WorkerState, now: float) -> float:
        seconds, has_queue = math.inf, bool(pool.dispatcher.scheduler.queue.waiters)
        if pool.needs_estimates and not worker.is_draining:
            seconds = min([reading_interval(each, has_queue, now) for each in worker.engines])
        if now - self.watched_at < _WATCHED_SECONDS:
            # Idle workers are seldom polled, which leaves most polls for scheduling.
            is_busy = worker.reading is None or worker.load or worker.reading[1].running
            seconds = min(seconds, 1 if is_busy else _IDLE_POLL_SECONDS)
        # The start time in the metrics shows a restart that was too quick for the probes.
        return min(seconds, _IDLE_POLL_SECONDS) if worker.on_restart else seconds

    async def _poll(self, pool: Pool, worker: WorkerState) -> None:
        """Reads one worker's metrics. A failure does not count against its health."""
        engines, asked_at, body = worker.engines, monotonic(), bytearray()
        opened = [engine.open for engine in engines]
        endpoint = worker.endpoints["/metrics"]
        response = self._transport.start(endpoint, worker.authorization, None, True)
        try:
            with contextlib.closing(response):
                async with asyncio.timeout(_TIMEOUT_SECONDS):
                    while len(body) < _MAX_BYTES and (chunk := await response.chunk()):
                        body += chunk
        except (TimeoutError, TransportError):
            body.clear()
        text, now = bytes(body), monotonic()
        if worker.on_restart is not None:
            worker.started_at(read_start_time(text))
        readings = read_gauges(text, by_rank=len(engines) > 1)
        if load := read_load(text, readings.values()):
            worker.take_load(load, now)
        elif not readings and 0 < response.status < 500 and response.has_ended:
            self._polled_at[worker] = now + _NO_METRICS_SECONDS
        for number, (engine, before) in enumerate(zip(engines, opened, strict=True)):
            is_only_traffic = worker.probed_at < engine.read_at
            pool.dispatcher.apply(
                Measured(engine, readings.get(number), asked_at, now, before, is_only_traffic)
            )
        costs, tpot = pool.scheduled.costs, pool.scheduled.tpot
        is_out_of_reach = tpot and costs.knows_pace and costs.step(1, 0) > 0.75 * tpot
        if is_out_of_reach and now - self._warned_at > _WARN_SECONDS:
            self._warned_at = now
            log.warning(
                "%s barely meets objective.tpot even without prompts, so it is sent few", worker
            )
