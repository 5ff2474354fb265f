"""Keeps one fleet's workers sorted into revisions: which worker is probed when, and what follows.

A worker is probed when it joins, when it may have restarted, and about once a minute while the
fleet has traffic. In the first two cases it belongs to no revision until that probe has ended.
"""

import asyncio
import contextlib
import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from time import monotonic
from typing import Literal

from epd_proxy.errors import ProxyError
from epd_proxy.fleet.broadcast import probe_id
from epd_proxy.fleet.fleets import Fleet
from epd_proxy.fleet.worker import WorkerState
from epd_proxy.revisions import samples
from epd_proxy.revisions.answers import MOST_SAMPLES
from epd_proxy.revisions.groups import Finding, Group, Groups
from epd_proxy.revisions.matching import Matcher, judges
from epd_proxy.revisions.probe import Probe, ProbeResult, Subject
from epd_proxy.revisions.revision import Revision
from epd_proxy.store.manager import StoreManager

log = logging.getLogger(__name__)

RENEW_SECONDS = 50
ADAPTER_RENEW_SECONDS = 15  # An adapter can be loaded again with no sign of it.
WAIT_SECONDS = 8  # Requests wait this long for a worker's probe, rather than do without the worker.
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.5, 30
_START_SECONDS = 3
_AT_ONCE = 32


@dataclass
class _Schedule:
    doubted_at: float
    doubts: int = 0  # If this goes up during a probe, the probe's result is discarded.
    # Why the worker is due for another probe, during which it keeps its revision.
    due: Literal["age", "peer"] | None = None
    was_in: set[Group] = field(default_factory=set)  # The groups at the last probe.
    task: asyncio.Task[None] | None = None
    ping: asyncio.Task[None] | None = None
    failures: int = 0  # Failed probes in a row. The first may be chance, and costs no pause.
    ended_at: float = -math.inf
    takes: set[Subject] = field(default_factory=set)
    alone: Revision | None = None
    is_announced: bool = False  # Whether another process has already announced the change.


class Survey:
    """An `adapter` that changes the vision model has a survey and revisions of its own."""

    def __init__(
        self,
        probe: Probe,
        stores: StoreManager,
        adapter: str | None,
        on_change: Callable[[WorkerState], object],
    ) -> None:
        self.whole: Revision | None = None  # The usual case: one revision has every worker.
        self.is_used = False  # Requests set this, and each tick clears it.
        self.used_at = self._began_at = monotonic()
        self.rests_until = 0.0  # No probe starts before then.
        self.differences: Mapping[WorkerState, str] = {}
        self.changes = 0  # How often a worker has been found to run something else.
        self.groups = Groups()
        self._probe = probe
        self._adapter, self._on_change = adapter, on_change
        self._matcher = Matcher(probe, self.groups, stores)
        self._schedules: dict[WorkerState, _Schedule] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._limiter = asyncio.Semaphore(_AT_ONCE)
        self._changed = asyncio.Event()

    def follow(self, fleet: Fleet) -> None:
        """Take in a new list of workers."""
        self._probe.fleet, before, now = fleet, self._schedules, monotonic()
        workers = [worker for pool in fleet.pools.values() for worker in pool.workers.values()]
        self._schedules = {each: before.get(each) or _Schedule(now) for each in workers}
        for worker in before.keys() - workers:
            self.groups.drop(worker)
            for task in filter(None, (before[worker].task, before[worker].ping)):
                task.cancel()
        self._sort()

    def doubt(self, worker: WorkerState, *, is_announced: bool = False) -> None:
        """Takes the worker out of its revision, since it may have restarted or changed weights."""
        if (schedule := self._schedules.get(worker)) is not None:
            if not worker.health.is_unreached:
                schedule.doubted_at, schedule.failures, schedule.alone = monotonic(), 0, None
            self.groups.drop(worker)
            self.whole, schedule.doubts = None, schedule.doubts + 1
            schedule.is_announced |= is_announced

    def tick(self, now: float) -> None:
        if self.is_used:
            self.is_used, self.used_at = False, now
        seconds = ADAPTER_RENEW_SECONDS if self._adapter else RENEW_SECONDS
        for worker, finding in self.groups.findings.items():
            if finding.at < self.used_at and now - finding.at > seconds:
                self._schedules[worker].due = "age"
        self.start_probes()

    def start_probes(self, *, is_urgent: bool = False) -> None:
        """With `is_urgent` a request lacks a worker, so unreachable ones are tried at once."""
        now = monotonic()
        for worker, schedule in self._schedules.items() if now >= self.rests_until else ():
            if not worker.health.is_up:
                schedule.doubted_at, schedule.failures = now, 0
            elif schedule.task is None and not worker.is_draining and self._needs_probe(worker):
                if is_urgent and worker.health.is_unreached:
                    schedule.doubted_at, schedule.failures = now, 1
                if now - schedule.ended_at >= _pause_after(schedule.failures):
                    schedule.task = asyncio.create_task(self._run(worker, schedule))
                    self._tasks.add(schedule.task)
                    schedule.task.add_done_callback(self._tasks.discard)

    def keep_connections(self) -> None:
        """Keeps a connection to each idle worker, since its closing shows a quick restart."""
        for worker, schedule in self._schedules.items():
            is_free = schedule.ping is None or schedule.ping.done()
            if is_free and worker in self.groups.findings and self._probe.loses_touch(worker):
                schedule.ping = asyncio.create_task(self._probe.ping(worker))

    def revisions_of(self, worker: WorkerState) -> list[Revision]:
        """The worker's revisions. With none, it works alone under a name that no store has."""
        if found := [each.revision for each in self.groups.all if worker in each.revision.workers]:
            return found
        schedule = self._schedules.get(worker) or _Schedule(0)
        schedule.alone = schedule.alone or Revision({worker})
        return [schedule.alone]

    def is_awaited(self, worker: WorkerState, now: float) -> bool:
        """Whether the worker's probe will end so soon that a request should wait for it."""
        schedule = self._schedules.get(worker)
        if schedule is None or schedule.task is None or schedule.failures > 1:
            return False
        is_placed = worker in self.groups.findings and not self._unmatched(worker)
        return not is_placed and now - schedule.doubted_at < WAIT_SECONDS

    def is_starting(self, now: float) -> bool:
        """Whether requests still wait for all probes, so the quickest worker is not swamped."""
        return now - self._began_at < _START_SECONDS

    def lacks_vision(self, worker: WorkerState) -> bool:
        return worker in self._schedules and self._schedules[worker].takes == {"text"}

    def state_of(self, worker: WorkerState) -> str:
        if (finding := self.groups.findings.get(worker)) is None or not finding.differences:
            return "unknown"
        if worker in self.differences:
            return "differs"
        is_blind = self._probe.fleet.encode and self.lacks_vision(worker)
        return "verified" if finding.is_verified and not is_blind else "unverified"

    async def changed(self, seconds: float) -> None:
        """Returns when a probe has ended, or after that long."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._changed.wait()

    async def finish(self) -> None:
        """Returns once every reachable worker has been probed."""
        self.start_probes()
        while self._tasks:
            await asyncio.wait(self._tasks)

    def stop(self) -> list[asyncio.Task[None]]:
        """Cancels the survey's tasks, and returns them."""
        self.rests_until = math.inf
        tasks = [*self._tasks, *(each.ping for each in self._schedules.values() if each.ping)]
        for task in tasks:
            task.cancel()
        return tasks

    def _needs_probe(self, worker: WorkerState) -> bool:
        is_known = worker in self.groups.findings and not self._schedules[worker].due
        return not is_known or bool(self._unmatched(worker))

    def _unmatched(self, worker: WorkerState) -> list[Group]:
        """The groups that an encoder has yet to be compared with."""
        if worker.stage != "encode":
            return []
        known, fleet = self.groups.findings[worker].differences, self._probe.fleet
        return [group for group in self.groups.all if group not in known and judges(group, fleet)]

    async def _run(self, worker: WorkerState, schedule: _Schedule) -> None:
        try:
            async with self._limiter:
                await self._examine(worker, schedule)
            schedule.failures = 0
        except Exception as error:
            if not isinstance(error, ProxyError):
                log.exception("the probe of %s failed", worker)
            elif schedule.failures == 2 and worker.health.is_up:
                log.warning("cannot tell what %s is running: %s", worker, error.for_operators())
            schedule.failures += 1
        schedule.task, schedule.ended_at = None, monotonic()
        self._sort()

    async def _examine(self, worker: WorkerState, schedule: _Schedule) -> None:
        groups = self.groups
        if worker in groups.findings and not schedule.due:
            await self._match(worker, self._unmatched(worker))
            return
        await self._probe.note_start_time(worker)
        doubts, result = schedule.doubts, await self._read(worker, schedule)
        if schedule.doubts != doubts:
            return
        before = groups.findings.get(worker)
        was_in = before.groups().intersection(groups.live()) if before else set()
        if worker.stage == "encode":
            # The encoder stays in its groups while it is compared again.
            judged = [group for group in groups.all if judges(group, self._probe.fleet)]
            kept = dict.fromkeys(was_in.intersection(judged))
            groups.findings[worker] = Finding(
                result, monotonic(), kept, bool(before and before.is_verified)
            )
            await self._match(worker, judged)
        else:
            groups.place(worker, result, monotonic())
            for other in groups.findings if before is None else ():
                if other.stage == "encode":  # Its probes may have failed for lack of this consumer.
                    self._schedules[other].failures = 0
                    self._schedules[other].doubted_at = monotonic()
        why, schedule.due = schedule.due, None
        if (finding := groups.findings.get(worker)) is None:
            return
        if schedule.was_in and schedule.was_in.isdisjoint(finding.groups()):
            self.changes += 1
            # Other processes notice a restart themselves, but must be told of a silent change.
            if why is not None and not schedule.is_announced:
                self._on_change(worker)
        schedule.was_in, schedule.is_announced = finding.groups() or schedule.was_in, False
        if why == "age" and any(map(finding.differences.get, was_in)):
            # Whatever silently changed one worker may have changed the others too.
            for other in groups.findings.keys() - {worker}:
                self._schedules[other].due = "peer"

    async def _match(self, encoder: WorkerState, groups: list[Group]) -> None:
        finding = self.groups.findings[encoder]
        for group in groups:
            finding.differences[group] = await self._matcher.match(encoder, finding, group)
            self._sort()

    def _sort(self) -> None:
        self.groups.sort(self._schedules)
        self.whole = next((g.revision for g in self.groups.all if g.revision.is_whole), None)
        before, self.differences = self.differences, self.groups.differences()
        for worker, text in self.differences.items():
            if worker not in before:
                log.warning("%s shares no request with the others, since %s", worker, text)
        if before and not self.differences and self.whole:
            log.info("the workers of fleet %s are alike again", self._probe.fleet.name)
        self.start_probes()
        self._changed.set()
        self._changed.clear()

    async def _read(self, worker: WorkerState, schedule: _Schedule) -> ProbeResult:
        if worker.stage == "encode" and self._probe.fleet.hands_off_encoding:
            return ProbeResult({}, None, {})  # SGLang's encoders have no routes to probe.
        result = await self._probe.read(worker, self._adapter, schedule.takes)
        while result.is_partial:  # Or the worker would be placed on too little evidence.
            await asyncio.sleep(_FIRST_PAUSE_SECONDS)
            result = await self._probe.read(worker, self._adapter, schedule.takes)
        schedule.takes |= result.answers.keys()
        for _ in range(MOST_SAMPLES - 1) if worker.stage != "encode" else ():
            if self.groups.is_settled(result):
                break
            for subject, taken in result.answers.items():
                media = None if subject == "text" else samples.fixed(subject)
                if taken:
                    taken.append(
                        await self._probe.own_answer(worker, result.model, media, probe_id())
                    )
        return result


def _pause_after(failures: int) -> float:
    if failures < 2:
        return 0
    return min(math.ldexp(_FIRST_PAUSE_SECONDS, min(failures - 2, 16)), _LONGEST_PAUSE_SECONDS)
