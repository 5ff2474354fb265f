"""Reads the metrics of workers that are in use or watched, for what our own calls cannot show."""

import asyncio
import contextlib
import logging
import math
from functools import partial
from time import monotonic
from weakref import WeakKeyDictionary

from epd_proxy.fleet.fleets import Fleets
from epd_proxy.fleet.pool import Pool
from epd_proxy.fleet.transport.errors import TransportError
from epd_proxy.fleet.transport.http import Transport
from epd_proxy.fleet.work.readings import is_out_of_reach, let_time_pass, take_reading
from epd_proxy.fleet.worker import WorkerState
from epd_proxy.wire.gauges import read_gauges, read_load, read_start_time

log = logging.getLogger(__name__)

_WARN_SECONDS = 60
TICK_SECONDS = 0.125
_POLL_SECONDS = 1
_MOST_PER_TICK = 4  # A larger fleet is polled less often.
_IDLE_SECONDS = 10
_WATCHED_SECONDS, _IDLE_POLL_SECONDS = 90, 5
_NO_METRICS_SECONDS = 30
_TIMEOUT_SECONDS = 2
_MAX_BYTES = 4 * 2**20


class Poller:
    def __init__(self, fleets: Fleets, transport: Transport) -> None:
        self._fleets = fleets
        self._transport = transport
        self._due: dict[WorkerState, float] = {}
        self._polled_at: WeakKeyDictionary[WorkerState, float] = WeakKeyDictionary()
        self._running: dict[WorkerState, asyncio.Task[None]] = {}
        self._ticked_at = monotonic()
        self._warned_at = -math.inf
        self.watched_at = -math.inf  # When an operator or a scraper last asked for our figures.

    def tick(self, *, polls: bool) -> None:
        now, due = monotonic(), {}
        self._running = {worker: task for worker, task in self._running.items() if not task.done()}
        pools: dict[WorkerState, Pool] = {}
        for pool in self._fleets.pools():
            ranks = [worker.ranks[rank] for worker, rank in pool.engines]
            let_time_pass(ranks, pool.rates, now, now - self._ticked_at)
            if polls and (now - pool.rates.used_at < _IDLE_SECONDS or any(r.open for r in ranks)):
                for worker in pool.up:
                    pools[worker], due[worker] = pool, self._due.get(worker, now)
            if polls and now - self.watched_at < _WATCHED_SECONDS:
                for worker in filter(partial(_is_worth_showing, now), pool.workers.values()):
                    pools[worker], due[worker] = pool, self._due.get(worker, now)
            for worker in pool.up if polls else ():
                # Where a restart matters, its start time shows one that was too quick for probes.
                if worker.on_restart and now - self._polled_at.get(worker, 0) > _IDLE_POLL_SECONDS:
                    pools[worker], due[worker] = pool, self._due.get(worker, now)
        self._due, self._ticked_at = due, now
        ready = [worker for worker, at in due.items() if at <= now and worker not in self._running]
        for worker in sorted(ready, key=due.__getitem__)[:_MOST_PER_TICK]:
            due[worker], self._polled_at[worker] = now + _POLL_SECONDS - TICK_SECONDS / 2, now
            self._running[worker] = asyncio.create_task(self._poll(pools[worker], worker))

    async def close(self) -> None:
        for task in self._running.values():
            task.cancel()
        await asyncio.gather(*self._running.values(), return_exceptions=True)

    async def _poll(self, pool: Pool, worker: WorkerState) -> None:
        """A failure here says nothing of the worker's health, which is for the probes to judge."""
        ranks, text = worker.ranks, bytearray()
        opened = [rank.open for rank in ranks]
        endpoint = worker.endpoints["/metrics"]
        response = self._transport.start(endpoint, worker.authorization, None, True)
        try:
            with contextlib.closing(response):
                async with asyncio.timeout(_TIMEOUT_SECONDS):
                    while len(text) < _MAX_BYTES and (chunk := await response.chunk()):
                        text += chunk
        except (TimeoutError, TransportError):
            return
        if worker.on_restart is not None:
            worker.started_at(read_start_time(bytes(text)))
        readings, now = read_gauges(bytes(text), by_rank=len(ranks) > 1), monotonic()
        if load := read_load(bytes(text), readings.values()):
            worker.take_load(load, now)
        if not (readings or load):
            self._due[worker] = now + _NO_METRICS_SECONDS
        for number, (rank, before) in enumerate(zip(ranks, opened, strict=True)):
            if number in readings:
                ours = max(before, rank.open)
                take_reading(rank, pool.rates, readings[number], ours, now, pool.stage != "encode")
        if any(map(is_out_of_reach, ranks)) and now - self._warned_at > _WARN_SECONDS:
            self._warned_at = now
            log.warning(
                "%s barely meets objective.tpot even without prompts, so it is sent few", worker
            )


def _is_worth_showing(now: float, worker: WorkerState) -> bool:
    """Idle workers are polled seldom, which leaves most polls to those that scheduling needs."""
    if worker.reading is None or worker.load:
        return worker.health.is_up
    at, load, _ = worker.reading
    return worker.health.is_up and bool(load.running or now - at > _IDLE_POLL_SECONDS)
