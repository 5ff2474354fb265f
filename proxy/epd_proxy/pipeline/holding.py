"""Requests that wait here for room on a worker, where they can still be put in a better order.

Tenants take turns, for the encoders and for the consumers apart. Among one tenant's requests, those
that can meet the objective go first, the cheapest of them first, since that serves the most in
time. The late ones take what room is left, oldest first, until `timeouts.queue` runs out.
"""

import asyncio
import math
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from time import monotonic

from epd_proxy.errors import at_capacity
from epd_proxy.fleet.policies.least_work import Demand
from epd_proxy.pipeline.admission import Admission
from epd_proxy.pipeline.exchange import Exchange
from epd_proxy.pipeline.plan import Plan
from epd_proxy.tenants.directory import Tenant, work_of
from epd_proxy.tenants.shares import PATIENCE_PART, Shares

PASS_SECONDS = 0.02
# A pass ends after this many requests have found no room, which bounds its cost.
TIMELY_MISSES, LATE_MISSES = 8, 2


@dataclass(slots=True, eq=False)
class _Waiter:
    exchange: Exchange
    demand: Demand
    tenant: Tenant
    priority: int  # The client's own.
    work: float  # What its tenant is charged for it.
    seconds: float  # Of its work.
    encodes: bool  # Whether it is the encoders that it needs next.
    late_at: float
    refused_at: float
    since: float = field(default_factory=monotonic)
    turn: asyncio.Future[None] | None = None


class _Line:
    def __init__(self, patience: float) -> None:
        self.timely: dict[_Waiter, None] = {}
        self.late: dict[_Waiter, None] = {}
        self.shares = {encodes: Shares(patience) for encodes in (False, True)}
        self.tenants: Counter[Tenant] = Counter()  # How many requests each has here.
        self.task: asyncio.Task[None] | None = None

    def __contains__(self, waiter: _Waiter) -> bool:
        return waiter in self.timely or waiter in self.late


class Holding:
    def __init__(self, admission: Admission) -> None:
        self._admission = admission
        self._lines: dict[str, _Line] = {}  # By fleet, while any request waits.

    def waiters(self) -> dict[Exchange, tuple[str, float]]:
        """Each with the pool that it waits for, and since when."""
        every = (w for line in self._lines.values() for w in (*line.timely, *line.late))
        return {w.exchange: (w.exchange.trace.held_for or "", w.since) for w in every}

    def by_tenant(self) -> Counter[Tenant]:
        return sum((line.tenants for line in self._lines.values()), Counter())

    def is_in_the_way(self, exchange: Exchange, made: Plan) -> bool:
        """Whether a request that has room must take its place behind others all the same."""
        if (line := self._lines.get(exchange.fleet.name)) is None:
            return False
        if not exchange.config.tenants:
            return bool(line.timely)
        tenant, shares = exchange.tenant, line.shares[made.encodes]
        if shares.has_waiting(tenant):
            return True
        # A tenant that asks for little should not even wait for the next pass.
        work, now = _work(exchange, made), monotonic()
        shares.join(tenant, work, now)
        if is_next := shares.is_owed(tenant, work):
            self._charge(exchange, shares, made.encodes, work)
        shares.leave(tenant)
        return not is_next

    async def wait(
        self, exchange: Exchange, made: Plan, replan: Callable[[], Plan], refused_at: float
    ) -> Plan:
        """Returns a plan that can start now, and must be begun with no `await` in between."""
        fleet, tenant, demand = exchange.fleet.name, exchange.tenant, exchange.demand
        assert demand is not None
        if (line := self._lines.get(fleet)) is None:
            line = self._lines[fleet] = _Line(exchange.config.timeouts.queue * PATIENCE_PART)
            line.task = asyncio.create_task(self._serve(fleet, line))
        late_at = demand.late_at(made.seconds)
        priority, work = exchange.account.priority if exchange.account else 0, _work(exchange, made)
        waiter = _Waiter(
            exchange,
            demand,
            tenant,
            priority,
            work,
            made.seconds,
            made.encodes,
            late_at,
            refused_at,
        )
        (line.late if demand.is_late else line.timely)[waiter] = None
        if line.tenants[tenant] and exchange.account is not None:
            demand.yields = exchange.account.has_company
        line.tenants[tenant] += 1
        (shares := line.shares[waiter.encodes]).join(tenant, work, monotonic())
        try:
            while True:
                exchange.trace.held_for = made.waits_for
                waiter.turn = asyncio.get_running_loop().create_future()
                await waiter.turn
                if not (made := replan()).wait:
                    self._charge(exchange, shares, waiter.encodes, work)
                    return made
                waiter.seconds = made.seconds
        finally:
            line.timely.pop(waiter, None)
            line.late.pop(waiter, None)
            line.tenants -= {tenant: 1}
            shares.leave(tenant)

    async def close(self) -> None:
        tasks = [line.task for line in self._lines.values() if line.task]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _charge(self, exchange: Exchange, shares: Shares, encodes: bool, work: float) -> None:
        turn = shares.charge(exchange.tenant, work, monotonic())
        if exchange.account is not None and not encodes:
            exchange.account.turns.append(turn)

    async def _serve(self, fleet: str, line: _Line) -> None:
        while line.timely or line.late:
            await asyncio.sleep(PASS_SECONDS)
            self._sort_out(line, monotonic())
            await _give_turns(line)
        del self._lines[fleet]

    def _sort_out(self, line: _Line, now: float) -> None:
        for waiter in [each for each in line.timely if now > min(each.late_at, each.refused_at)]:
            del line.timely[waiter]
            line.late[waiter], waiter.demand.is_late = None, True
        # Late requests must not fill the proxy, or no new one would get in while it is timely.
        if count := len(self._admission.waiting):
            tenant, is_for_another = self._admission.in_the_way()
            late = (w for w in line.late if w.tenant is tenant and w.refused_at < math.inf)
            shed = list(islice(late, count))
            if is_for_another and not shed:
                shed = [waiter for waiter in line.timely if waiter.tenant is tenant][-1:]
            for waiter in shed:
                _refuse(waiter, "limits.max_in_flight")
        for waiter in line.late:
            if now > waiter.refused_at:
                _refuse(waiter, "timeouts.queue")


def _work(exchange: Exchange, made: Plan) -> float:
    assert exchange.demand is not None
    if made.encodes or made.consumer is None:
        return sum(tokens for _, _, tokens in exchange.demand.prefix.media)
    output = exchange.account.output if exchange.account else 0
    return work_of(made.consumer.tokens + made.consumer.media, output)


def _refuse(waiter: _Waiter, limit: str) -> None:
    if waiter.turn is not None and not waiter.turn.done():
        waiter.turn.set_exception(at_capacity(limit))


async def _give_turns(line: _Line) -> None:
    order = [*sorted(line.timely, key=lambda waiter: waiter.seconds), *line.late]
    order.sort(key=lambda waiter: waiter.priority)
    # Requests that wait for the encoders must not keep the others waiting.
    misses: Counter[tuple[bool, bool]] = Counter()
    for waiter in _by_share(line, order) if len(line.tenants) > 1 else order:
        kind = (waiter.encodes, is_late := waiter in line.late)
        has_tries = misses[kind] < (LATE_MISSES if is_late else TIMELY_MISSES)
        if has_tries and waiter.turn and not waiter.turn.done():
            waiter.turn.set_result(None)
            await asyncio.sleep(0)  # It plans and takes its worker before the next one looks.
            misses[kind] += waiter in line


def _by_share(line: _Line, order: list[_Waiter]) -> Iterator[_Waiter]:
    """Once a tenant finds no room, no other may pass it, or small requests would starve large."""
    for encodes, shares in line.shares.items():
        queues: dict[Tenant, deque[_Waiter]] = defaultdict(deque)
        for waiter in order:
            if waiter.encodes == encodes:
                queues[waiter.tenant].append(waiter)
        while works := _next_works(line, queues):
            queue = queues[shares.first(works, monotonic())]
            yield (waiter := queue.popleft())
            if waiter in line and waiter.turn and not waiter.turn.done():
                # One of its other requests may fit. If so, the turn may pass to another tenant.
                while queue and waiter in line:
                    yield (waiter := queue.popleft())
                if waiter in line:
                    break


def _next_works(line: _Line, queues: dict[Tenant, deque[_Waiter]]) -> dict[Tenant, float]:
    for queue in queues.values():
        while queue and queue[0] not in line:  # Its client has hung up meanwhile.
            queue.popleft()
    return {tenant: queue[0].work for tenant, queue in queues.items() if queue}
