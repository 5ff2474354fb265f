"""Probes every worker's health, on connections that requests do not use."""

import asyncio
import contextlib
from enum import Enum, auto
from time import monotonic

from epd_proxy.config.schema import Probes
from epd_proxy.fleet.calls import Calls
from epd_proxy.fleet.fleets import Fleet, Fleets
from epd_proxy.fleet.health import EVERYTHING, Reason
from epd_proxy.fleet.pool import Pool
from epd_proxy.fleet.transport.errors import LocalError, ResolverError, TransportError
from epd_proxy.fleet.transport.http import Response
from epd_proxy.fleet.worker import WorkerState
from epd_proxy.wire.replies import loads_object

# A worker that is ejected or paused is asked at least this often, so that it is soon back.
_TICK_SECONDS = 1
_AT_ONCE = 256
_LACKS_CHEAP_PROBE = "lacks_cheap_probe"


class _Answer(Enum):
    WELL = auto()
    FAILS = auto()
    UNREACHABLE = auto()
    LATE = auto()
    UNKNOWN = auto()  # A fault of the proxy's own prevented the probe.


_GONE = {_Answer.FAILS: Reason.PROBE_FAILS, _Answer.UNREACHABLE: Reason.UNREACHABLE}


class Prober:
    def __init__(self, fleets: Fleets, calls: Calls, settings: Probes) -> None:
        self.settings = settings
        self._fleets = fleets
        self._calls = calls
        self._last_asked: dict[WorkerState, float] = {}
        # Each probe is a task of its own, so that a frozen worker delays no other's probe.
        self._running: dict[WorkerState, asyncio.Task[None]] = {}
        self._checks: dict[WorkerState, tuple[float, asyncio.Task[bool]]] = {}
        self._limiter = asyncio.Semaphore(_AT_ONCE)

    @property
    def tick_seconds(self) -> float:
        return min(self.settings.interval or _TICK_SECONDS, _TICK_SECONDS)

    def tick(self) -> None:
        """Let time pass for every pool, and start the probes that are due."""
        now, interval, last = monotonic(), self.settings.interval, self._last_asked
        self._calls.note_deliveries()
        self._running = {worker: task for worker, task in self._running.items() if not task.done()}
        self._checks = {w: check for w, check in self._checks.items() if not check[1].done()}
        self._last_asked = {}
        for fleet in self._fleets:
            for pool in fleet.pools.values():
                pool.tick(now)
                # A worker that froze as it was removed would otherwise keep its requests waiting.
                for worker in (*pool.workers.values(), *pool.leaving()) if interval else ():
                    asked_at = self._last_asked[worker] = last.get(worker, now)
                    is_first, is_out = worker not in last, not worker.health.is_up
                    is_paused = worker.health.is_passed_over(Reason.PAUSED)
                    is_due = is_first or is_out or is_paused or now - asked_at >= interval
                    if is_due and worker not in self._running:
                        self._last_asked[worker] = now
                        probe = self._probe(fleet, pool, worker, is_first=is_first)
                        self._running[worker] = asyncio.create_task(probe)

    async def is_gone(self, pool: Pool, worker: WorkerState) -> bool:
        """Probe a worker that has just failed a call, and eject it at once if it is gone.

        A dying engine answers the same 500 as a live one, and only this tells them apart.
        """
        failed_at = monotonic()
        while worker.health.is_up:
            began_at, check = self._checks.get(worker, (0, None))
            if check is None or (check.done() and began_at < failed_at):
                began_at, check = monotonic(), asyncio.create_task(self._check(pool, worker))
                self._checks[worker] = (began_at, check)
            # Calls that failed together share a probe, if it began after their failure.
            if (found := await asyncio.shield(check)) or began_at >= failed_at:
                return found
        return worker.health.failed_probes > 0

    async def finish(self, *, cancel: bool = False) -> None:
        tasks = [*self._running.values(), *(check for _, check in self._checks.values())]
        for task in tasks if cancel else ():
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _check(self, pool: Pool, worker: WorkerState) -> bool:
        if reason := _GONE.get(await self._ask(pool, worker)):
            pool.probe_failed(worker, reason, monotonic(), is_sure=True)
        return reason is not None

    async def _probe(self, fleet: Fleet, pool: Pool, worker: WorkerState, is_first: bool) -> None:
        async with self._limiter:
            began_at, answer = monotonic(), await self._ask(pool, worker)
        # A worker that fails its very first probe is still starting, so it is ejected at once.
        is_starting = is_first and not worker.load and not worker.health.delivered_at
        if answer is _Answer.WELL:
            pool.probe_passed(worker, monotonic())
            if fleet.engine.engine_probe and pool.stage != "encode":
                await self._probe_engine(pool, worker, fleet.engine.engine_probe)
        elif answer in _GONE or (answer is _Answer.LATE and is_starting):
            reason = _GONE.get(answer, Reason.PROBE_FAILS)
            pool.probe_failed(worker, reason, monotonic(), is_sure=is_starting)
        elif answer is _Answer.LATE:
            self._calls.note_deliveries()
            pool.probe_late(worker, began_at, monotonic())
        health = worker.health
        # A frozen or vanished worker keeps its connections open, so we must end its calls.
        is_out = not health.is_up and (health.failed_probes or health.reason is Reason.STUCK)
        if is_out or health.is_passed_over(Reason.FROZEN):
            self._calls.abandon(worker, self.settings.timeout, has_stand_in=bool(pool.up))

    async def _ask(self, pool: Pool, worker: WorkerState) -> _Answer:
        response = self._get(worker, path := self._path(pool, worker))
        try:
            async with asyncio.timeout(self.settings.timeout):
                await response.changed()
            if not response.status:
                response.body()
        except TimeoutError:
            if response.is_resolving:
                return _Answer.UNKNOWN
            # Even a frozen process has its connections accepted, by its kernel.
            is_silent = monotonic() - worker.health.delivered_at > self.settings.timeout
            return _Answer.UNREACHABLE if response.is_connecting and is_silent else _Answer.LATE
        except (LocalError, ResolverError):
            return _Answer.UNKNOWN
        except TransportError:
            return _Answer.UNREACHABLE
        finally:
            response.close()
        if response.status == 404 and path != self.settings.path:
            worker.notes[_LACKS_CHEAP_PROBE] = True
            return await self._ask(pool, worker)
        # When clients' keys are passed on we have none, and a refusal shows a live server.
        lacks_key = response.status in (401, 403) and not worker.authorization
        return _Answer.WELL if response.status == 200 or lacks_key else _Answer.FAILS

    def _path(self, pool: Pool, worker: WorkerState) -> str:
        """The path to probe. A cheap probe misses a hung engine, so suspects get the full one."""
        path, cheap = self.settings.path, pool.engine.cheap_probe
        if cheap is None or path != "/health" or _LACKS_CHEAP_PROBE in worker.notes:
            return path
        health = worker.health
        return path if health.failed_probes or not health.is_up or self._is_quiet(worker) else cheap

    def _is_quiet(self, worker: WorkerState) -> bool:
        silence = monotonic() - worker.health.delivered_at
        return bool(worker.load) and silence > self.settings.interval

    async def _probe_engine(self, pool: Pool, worker: WorkerState, path: str) -> None:
        """Asks a quiet or refusing worker whether it is paused, which /health does not show."""
        health, seconds = worker.health, self.settings.timeout
        if not (self._is_quiet(worker) or EVERYTHING in health.backoffs):
            return
        response, reply = self._get(worker, path), b""
        with contextlib.closing(response), contextlib.suppress(TimeoutError, TransportError):
            async with asyncio.timeout(seconds):
                await response.changed()
                reply = await response.read()
        now = monotonic()
        if loads_object(reply).get("reason") == "sleeping":
            pool.refused(worker, EVERYTHING, Reason.PAUSED, now, 2 * _TICK_SECONDS)
            if any(not peer.health.is_backed_off([EVERYTHING], now) for peer in pool.up):
                self._calls.withdraw(worker)
        elif response.status == 200:
            health.delivered_at = now  # The engine is taking steps, however slowly.
            if health.is_passed_over(Reason.PAUSED):
                del health.backoffs[EVERYTHING]

    def _get(self, worker: WorkerState, path: str) -> Response:
        return self._calls.transport.start(worker.endpoints[path], worker.authorization, None, True)
