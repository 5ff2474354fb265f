"""The requests that wait in the proxy for room on an engine, where they can still be reordered.

Tenants take turns. Within a tenant the client's priority decides, and then those that can meet the
objective go first, the cheapest of them first, since that serves the most in time. Late requests
take the room that is left, oldest first, and now and then the oldest jumps the queue.
"""

import math
from bisect import insort
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from epd_proxy.config.schema import Stage
from epd_proxy.scheduling.jobs import Job, Plan
from epd_proxy.scheduling.shares import Shares
from epd_proxy.tenants.directory import Tenant

# Looking further down a lane seldom finds a request that fits, and this bounds a pass's cost.
_MISSES_PER_LANE, _MISSES = 8, 64
_SUM_SECONDS = 0.25
# The next three are multiples of `Shares.patience`. They limit jumps, which make others late.
_LIGHT_WORK = 0.25  # In a lane with at most this much other work, the oldest may jump.
_LAST_CALL = 3.6  # In a busier lane, it may jump only after waiting this long.
_OVERLOAD_WORK = 4  # In a lane with more work than this, no request may jump.
_AGED_PART = 0.5  # The most of a pool's time that requests may take by jumping the queue.


@dataclass(slots=True, eq=False)
class Waiter:
    job: Job
    plan: Plan  # The latest plan, which says what the request waits for.
    lane: "Lane"
    since: float
    late_at: float
    order: tuple[bool, float, bool, float] = (False, 0, False, 0)
    charged: float = 0  # The work that the tenant was charged for this request's turn.

    @property
    def stage(self) -> Stage:
        """The pool that the request waits for."""
        return self.plan.awaited[0].pool.stage if self.plan.awaited else "encode"

    def seconds(self, most: float) -> float:
        """The request's work in seconds of the whole pool.

        Its prompt counts for at most `most`, in case that estimate is wrong. The time for which
        an answer holds a scarce slot is measured, so it counts in full.
        """
        seconds, slot, engines = self.plan.seconds, 0.0, 1
        for engine in self.plan.awaited[:1]:
            engines = len(engine.pool.engines) or 1
            if engine.limit and engine.is_full():
                slot = engine.pool.costs.answer_seconds / engine.open
        return min(seconds / engines, most) + slot / engines


class LaneKey(NamedTuple):
    tenant: Tenant
    encodes: bool  # Whether the encoders come next.
    kind: Hashable


@dataclass(slots=True, eq=False)
class Lane:
    """Requests of one tenant that need the same engines, in their order."""

    key: LaneKey
    waiters: list[Waiter] = field(default_factory=list)
    next_jump_at: float = 0
    # Other processes are told `since` and `work`.
    since: float = math.inf  # When the oldest request began to wait.
    work: float = 0
    summed_at: float = -math.inf

    def sum_up(self, most: float, now: float) -> float:
        self.work, self.summed_at = sum([each.seconds(most) for each in self.waiters]), now
        return self.work

    def is_of(self, tenant: Tenant, encodes: bool) -> bool:
        return self.key.tenant is tenant and self.key.encodes == encodes


class Queue:
    def __init__(self) -> None:
        self.waiters: dict[Job, Waiter] = {}  # The oldest first.
        self.claims: dict[Job, Waiter] = {}  # The heads of other processes' queues.
        # Encoders and consumers have separate shares, or text would wait for a tenant's pictures.
        self.shares = {encodes: Shares() for encodes in (False, True)}
        self._lanes: dict[LaneKey, Lane] = {}
        # The latest request's tenant and time, and the time of any other tenant's latest request.
        self._latest: tuple[Tenant | None, float, float] = (None, -math.inf, -math.inf)

    def note_sender(self, tenant: Tenant, now: float) -> float:
        """Returns when any other tenant last sent a request."""
        latest, at, other_at = self._latest
        self._latest = (tenant, now, other_at if tenant is latest else at)
        return self._latest[2]

    def add(self, job: Job, plan: Plan, ttft: float, now: float) -> Waiter:
        key = LaneKey(job.tenant, plan.may_encode, job.kind())
        lane = self._lanes.get(key) or self._lanes.setdefault(key, Lane(key))
        waiter = Waiter(job, plan, lane, now, job.arrived_at + ttft - plan.seconds)
        (self.claims if job.is_claim else self.waiters)[job] = waiter
        self._place(waiter)
        self.shares[plan.may_encode].join(job.tenant, now)
        return waiter

    def remove(self, job: Job) -> None:
        if (waiter := (self.claims if job.is_claim else self.waiters).pop(job, None)) is not None:
            lane = waiter.lane
            lane.waiters.remove(waiter)
            if not lane.waiters:
                del self._lanes[lane.key]
            self.shares[lane.key.encodes].leave(job.tenant)

    def age(self, now: float) -> Iterator[tuple[Lane, float]]:
        """Marks late requests and lets the oldest jump. Yields such lanes, with their pauses."""
        most = (patience := self.shares[False].patience) * _LIGHT_WORK
        for lane in self._lanes.values():
            if lane.waiters[0].job.is_claim:
                continue
            for waiter in [w for w in lane.waiters if now > w.late_at and not w.job.is_late]:
                waiter.job.is_late = True
                self._move(waiter)
            oldest = min(lane.waiters, key=lambda waiter: waiter.since)
            lane.since = oldest.since
            if self.claims and now - lane.summed_at > _SUM_SECONDS:
                lane.sum_up(most, now)
            if now < lane.next_jump_at or now - oldest.since < patience or oldest.job.is_aged:
                continue
            # A tenant's lanes in all processes count as one, and only the oldest may jump.
            parts = {
                c.lane
                for c in self.claims.values()
                if c.lane.is_of(lane.key.tenant, lane.key.encodes)
            }
            # A peer's request that has jumped may need other engines, so it delays ours briefly.
            is_brief = now < lane.next_jump_at + most
            if any(
                p.since < lane.since and (is_brief or not p.waiters[0].job.is_aged) for p in parts
            ):
                continue
            work = lane.sum_up(most, now) + sum([p.work for p in parts]) - oldest.seconds(most)
            is_last_call = now - oldest.since > _LAST_CALL * patience
            if work > (_OVERLOAD_WORK * patience if is_last_call else most):
                lane.next_jump_at = now + most
                continue
            pause = oldest.seconds(most) / _AGED_PART
            oldest.job.is_aged, oldest.job.aged_at = True, now
            lane.next_jump_at = now + pause
            self._move(oldest)
            yield lane, pause

    def put_off_jumps(self, tenant: Tenant, encodes: bool, until: float) -> None:
        for lane in self._lanes.values():
            if lane.is_of(tenant, encodes):
                lane.next_jump_at = max(lane.next_jump_at, until)

    def in_turn(self, now: float, engines: int) -> Iterator[Waiter]:
        """Yields each waiter at most once, in an order that follows the charges made meanwhile."""
        scale = 1 + engines // _MISSES  # Large fleets have more engines to wait for.
        window = _MISSES_PER_LANE * scale
        for encodes, shares in self.shares.items():
            misses = {lane: 0 for lane in self._lanes.values() if lane.key.encodes == encodes}
            left = _MISSES * scale
            while misses and left:
                lane = min(
                    misses,
                    key=lambda e: (shares.rank(e.key.tenant, now), e.waiters[misses[e]].order),
                )
                yield (waiter := lane.waiters[misses[lane]])
                if waiter.job in self.waiters or waiter.job.is_claim:
                    # If a request that takes any engine stays, none is free for those behind it.
                    awaited = waiter.plan.awaited
                    takes_any = awaited and len(awaited) == len(awaited[0].pool.engines)
                    misses[lane] += window if takes_any else 1
                    left -= not waiter.job.is_claim
                if misses[lane] >= min(len(lane.waiters), window):
                    del misses[lane]

    def _move(self, waiter: Waiter) -> None:
        waiter.lane.waiters.remove(waiter)
        self._place(waiter)

    def _place(self, waiter: Waiter) -> None:
        job = waiter.job
        last = job.arrived_at if job.is_late else waiter.plan.seconds
        waiter.order = (not job.is_aged, job.priority, job.is_late, last)
        insort(waiter.lane.waiters, waiter, key=lambda each: each.order)
