"""Looks at what one process is doing just now, for the metrics and the status page."""

import math
from collections import Counter, defaultdict
from dataclasses import replace
from heapq import nsmallest
from statistics import fmean
from time import monotonic
from typing import Any

from epd_proxy.config.schema import STAGES
from epd_proxy.fleet.calls import Call, Calls
from epd_proxy.fleet.fleets import Fleets
from epd_proxy.fleet.worker import WorkerState
from epd_proxy.pipeline.accounts import Accounts
from epd_proxy.pipeline.admission import Admission
from epd_proxy.pipeline.driver import Driver
from epd_proxy.pipeline.exchange import Exchange
from epd_proxy.revisions.surveyor import Surveyor
from epd_proxy.scheduling.engines import Engine
from epd_proxy.scheduling.use import Use
from epd_proxy.telemetry.log_writer import dropped_lines
from epd_proxy.telemetry.metrics import Labels, Series
from epd_proxy.telemetry.snapshots import SILENT_SECONDS, Held, Snapshot, WorkerFacts
from epd_proxy.telemetry.status.requests import SHOWN, Query
from epd_proxy.telemetry.summary import so_far, summary

_USE_SECONDS = 5


class Observer:
    def __init__(
        self,
        fleets: Fleets,
        calls: Calls,
        driver: Driver,
        accounts: Accounts,
        admission: Admission,
        surveyor: Surveyor,
    ) -> None:
        self._surveyor = surveyor
        self._fleets = fleets
        self._calls = calls
        self._driver = driver
        self._accounts = accounts
        self._admission = admission
        self._ticked_at = monotonic()
        self._uses: dict[Engine, Use] = {}  # Only for the engines whose work is estimated.

    def tick(self, now: float) -> None:
        """Note how much work each worker has."""
        seconds, self._ticked_at = max(now - self._ticked_at, 1e-3), now
        kept = math.exp(-seconds / _USE_SECONDS)
        pools = (p for p in self._fleets.pools() if p.needs_estimates or p.stage == "encode")
        self._uses = {e: self._uses.get(e) or Use(e) for pool in pools for e in pool.engines}
        for engine, use in self._uses.items():
            use.follow(engine, seconds)
        busy = {call.worker for call in self._calls.due if call.is_reading}
        for worker in self._fleets.workers():
            reading = worker.stage != "decode" and worker.fresh_reading(now)
            is_busy = worker in busy or bool(reading and reading.running > worker.load)
            worker.use = worker.use * kept + is_busy * (1 - kept)

    def draining(self) -> dict[str, int]:
        """For each worker that is draining, the requests here that still depend on it."""
        workers = self._fleets.draining()
        loads = dict.fromkeys(workers, 0)
        for exchange in self._driver.running if workers else ():
            for worker in exchange.depends_on() & workers:
                loads[worker] += 1
        by_url: dict[str, int] = defaultdict(int)
        for worker, load in loads.items():  # An encoder's call belongs to no request.
            by_url[worker.url] += max(load, worker.load)
        return by_url

    def snapshot(self, gauges: Series) -> Snapshot:
        admission, now = self._admission, monotonic()
        own: Series = {
            ("epd_in_flight", ()): admission.in_flight,
            ("epd_queued", ()): len(admission.waiting),
            ("epd_held_bytes", ()): admission.buffered_bytes,
            ("epd_log_lines_dropped_total", ()): dropped_lines(),
        }
        gauges = gauges | own
        held: dict[Labels, Held] = defaultdict(Held)
        open_requests = Counter(exchange.trace.fleet for exchange in self._driver.running)
        for fleet in self._fleets:
            gauges["epd_fleet_in_flight", (fleet.name,)] = open_requests[fleet.name]
            gauges["epd_held_requests", (fleet.name,)] = len(fleet.scheduler.queue.waiters)
            for waiter in fleet.scheduler.queue.waiters.values():
                before = held[pool := (fleet.name, waiter.stage)]
                held[pool] = Held(before.requests + 1, max(before.oldest, now - waiter.since))
        calls: dict[WorkerState, list[Call]] = defaultdict(list)
        for call in self._calls.due:
            if not call.is_probe:
                calls[call.worker].append(call)
        silences: dict[WorkerState, list[bool]] = defaultdict(list)
        for call, stream in self._calls.streams.items():
            silences[call.worker].append(now - stream.awaited_since > SILENT_SECONDS)
        workers: dict[tuple[str, str, str], WorkerFacts] = {}
        draining, listed = self.draining(), set(self._fleets.workers())
        for worker in self._fleets.with_departed(now):
            left = draining.get(worker.url, 0)
            facts = _facts(worker, calls[worker], left, now, is_removed=worker not in listed)
            if streams := silences.get(worker):
                facts = replace(facts, streams=len(streams), silent_streams=sum(streams))
            if uses := [self._uses[each] for each in worker.engines if each in self._uses]:
                # Data-parallel ranks share one front end.
                front_end = min(sum(each.front_end for each in uses), 1)
                card = min(fmean(each.card for each in uses), 1)
                # Encoders and prefill workers do nothing else, so their busy time is a floor.
                least = facts.use * (worker.stage != "decode")
                facts = replace(facts, use=max(card, front_end, least), front_end_use=front_end)
            if not facts.is_removed and (surveys := self._surveyor.surveys.get(worker.fleet)):
                # An adapter's survey matters only where it has found a difference.
                survey = next(
                    (s for s in surveys.values() if worker in s.differences), surveys[None]
                )
                state, difference = survey.state_of(worker), survey.differences.get(worker)
                facts = replace(facts, revision=state, difference=difference)
            workers[worker.labels] = facts
            if facts.requests or not facts.is_removed:
                gauges |= _worker_gauges(worker, facts, now)
        series = self._calls.telemetry.series(gauges | self._tenant_gauges(now))
        failures = {name: list(each) for name, each in self._calls.telemetry.failures.items()}
        return Snapshot(series, workers, dict(held), failures)

    def requests(self, query: Query) -> list[dict[str, Any]]:
        found = [summary(trace) for trace in self._calls.telemetry.ended(query)]
        if query.search or query.kind == "running":
            running = (e for e in self._driver.running if query.matches(e.trace, is_running=True))
            for exchange in nsmallest(SHOWN, running, lambda each: each.trace.began_at):
                found.append(self._running(exchange))
        return query.best(found)

    def _running(self, exchange: Exchange) -> dict[str, Any]:
        calls = [call for call in self._calls.due if call.trace is exchange.trace]
        if exchange.slot is None or exchange.reply is not None:
            place = "stream" if exchange.reply else "queue"
        elif calls:
            place = min((call.worker.stage for call in calls), key=STAGES.index)
        else:  # With no call of its own, it may be waiting for another request's encoder call.
            is_held = exchange.job and exchange.job in exchange.fleet.scheduler.queue.waiters
            place = "hold" if is_held else "encode" if exchange.encode_job else "upload"
        return so_far(exchange.trace, place, [(c.worker.labels, c.began_at) for c in calls])

    def _tenant_gauges(self, now: float) -> Series:
        gauges: Series = {}
        held = Counter(job.tenant for f in self._fleets for job in f.scheduler.queue.waiters)
        tokens: dict[str, float] = defaultdict(float)
        for account in filter(None, (exchange.account for exchange in self._driver.running)):
            tokens[account.tenant.name] += account.tokens_so_far()
        for tenant in self._accounts.tenants if self._accounts.tenants.has_keys else ():
            labels, queued = (tenant.name,), len(self._admission.queues.get(tenant, ()))
            gauges["epd_tenant_in_flight", labels] = tenant.quotas.in_flight.reserved
            gauges["epd_tenant_waiting", labels] = queued + held[tenant]
            gauges["epd_tenant_open_tokens", labels] = round(tokens[tenant.name])
            for quota in tenant.quotas.limited:
                used = quota.used(now) / (quota.limit or 1)
                gauges["epd_quota_used_ratio", (tenant.name, quota.name)] = round(used, 3)
        return gauges


def _facts(
    worker: WorkerState, calls: list[Call], left: int, now: float, *, is_removed: bool
) -> WorkerFacts:
    """`calls` must be in the order in which they began."""
    (state, reason, since), reading = worker.state(now), worker.fresh_reading(now)
    unanswered = [call for call in calls if call.is_reading]
    # A whole reply hides its first token, but the worker says how many requests wait.
    queued = calls[-int(reading.waiting) :] if reading and reading.waiting >= 1 else []
    return WorkerFacts(
        state,
        reason.value if reason else None,
        reason.name.lower() if reason else None,
        now - since,
        worker.config.dp_size,
        is_removed,
        max(worker.load, left),
        sum(call.items for call in calls),
        len(unanswered),
        max((now - call.began_at for call in unanswered[:1] + queued[:1]), default=0),
        worker.use,
        reading,
        tuple(worker.failures),
    )


def _worker_gauges(worker: WorkerState, facts: WorkerFacts, now: float) -> Series:
    labels = (*worker.labels, facts.state, facts.cause or "")
    gauges: Series = {
        ("epd_worker_state_seconds", labels): round(facts.state_seconds, 1),
        ("epd_worker_up", worker.labels): worker.health.is_up,
    }
    backlog = max(engine.backlog(now) for engine in worker.engines)
    gauges["epd_worker_backlog_seconds", worker.labels] = round(backlog, 3)
    return gauges
