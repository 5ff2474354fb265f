"""One fleet's scheduler: the only owner of its load, cached prefixes, learned costs and queue."""

import math
from collections.abc import Collection, Iterator, Sequence

from epd_proxy.config.schema import STAGES, Objective
from epd_proxy.errors import at_capacity
from epd_proxy.scheduling import events, stages
from epd_proxy.scheduling.engines import Engine, EnginePool, Work
from epd_proxy.scheduling.jobs import Job, Plan
from epd_proxy.scheduling.memory import recall
from epd_proxy.scheduling.news import Charge, Journal, Jump
from epd_proxy.scheduling.peers import Peers
from epd_proxy.scheduling.policies import pick_encoder
from epd_proxy.scheduling.queue import Queue, Waiter
from epd_proxy.scheduling.readings import let_time_pass, take_reading
from epd_proxy.scheduling.score import Scorer
from epd_proxy.scheduling.shares import PATIENCE_PART
from epd_proxy.tenants.directory import Tenant, work_of

TICK_SECONDS = 0.02  # While requests are held, call `tick` this often and after each event.
_USUAL_TTFT = 1  # Replaces a missing objective, for tenants' turns and for bypasses.
_UPKEEP_SECONDS = 0.1
_COMPANY_SECONDS = 30
_HANDOVER_SECONDS = 0.1  # By then, the process whose turn is next has heard so.
_UNCLAIMED_SECONDS = 0.05  # An engine that has idled this long is not kept for another process.
# These bound the prefix index of one engine and of a whole pool, at about 150 bytes a block.
_MOST_BLOCKS, _MOST_BLOCKS_IN_ALL = 50_000, 400_000


class Scheduler:
    def __init__(self) -> None:
        self.pools = {stage: EnginePool(stage) for stage in STAGES}
        self.queue = Queue()
        self.journal: Journal | None = None  # Set by `Member`, if there are peers.
        self._peers = Peers(self.queue)
        self._tended_at = self._aged_at = -math.inf
        self._led_at = -math.inf  # When we, or a claim that yields to nobody, were last first.
        self._configure(events.Configured(Objective(), math.inf, False, True))

    def choose(self, job: Job, now: float) -> Plan | None:
        """A request's next step. None means that it is held in the queue, until `tick`."""
        if self.ttft is None or not job.may_wait:
            return self._plan(job, now, None, ())
        other_at = self.queue.note_sender(job.tenant, now)
        if self.journal is not None:
            self.journal.tenants.add(job.tenant)
        plan = self._plan(job, now, self.ttft, ())
        is_behind = self.queue.waiters or self.queue.claims
        if not (plan.wait or (is_behind and (plan.work or plan.seconds))):
            return plan
        # A tenant with a queue leaves room for any other tenant that has sent lately.
        has_queue = job.tenant in self.queue.shares[plan.may_encode].waiting
        job.yields = has_queue and now - other_at < _COMPANY_SECONDS
        self.queue.add(job, plan, self.ttft, now)
        return None

    def choose_encoder(
        self,
        engines: Sequence[Engine],
        uuid: str,
        tokens: float,
        is_picture: bool,
        planned: dict[Engine, float],
    ) -> Work:
        """Chooses the encoder for one media item.

        `planned` collects the seconds of one request's items, whose calls have not yet started.
        """
        pool, amounts = self.pools["encode"], (0, 0, tokens, tokens * tokens * is_picture)
        engine, seconds = engines[0], pool.costs.seconds(amounts)
        if len(engines) > 1:
            engine = pick_encoder(engines, int(uuid[:16], 16), seconds, planned)
        work = Work(engine, seconds * engine.slowness, tokens * pool.costs.front_end, amounts)
        planned[engine] = planned.get(engine, 0.0) + work.seconds
        # Round robin advances with each item, since several items may then share a call.
        pool.turn, work.takes_turn = pool.turn + 1, False
        return work

    def apply(self, event: events.Event) -> None:
        journal = self.journal
        # Every call has these three events, and a `match` would cost as much as applying them.
        if type(event) is events.Started:
            work = event.work
            if journal and (work.tokens or work.seconds or len(work.engine.pool.engines) > 1):
                journal.began(work, event.at)  # No choice depends on other calls.
            work.engine.start(work, event.at)
        elif type(event) is events.Answered:
            event.work.engine.answer(event.work, event.at, event.tokens)
            if journal:
                journal.answered(event.work, event.at, event.tokens)
        elif type(event) is events.Ended:
            event.work.engine.end(event.work, event.at, event.is_whole)
            if journal:
                is_awaited = bool(self.queue.claims or self.queue.waiters)
                journal.ended(event.work, event.at, event.is_whole, is_awaited)
        else:
            self._apply_other(event)

    def _apply_other(self, event: events.Event) -> None:
        match event:
            case events.Heard():
                self._peers.hear(event)
            case events.Recalled():
                recall(self.pools, event.memory)
            case events.Measured():
                take_reading(event)
            case events.Charged():
                self._charge(event.tenant, False, event.tokens, None)
            case events.Left():
                self.queue.remove(event.job)
            case events.Restarted():
                event.engine.restart()
            case events.PoolChanged():
                _change_pool(event)
                self._peers.engines = {e.name: e for p in self.pools.values() for e in p.engines}
            case events.Configured():
                self._configure(event)

    def tick(self, now: float) -> Iterator[tuple[Job, Plan | Exception]]:
        """Yields the requests that leave the queue. Begin each plan before taking the next."""
        if (seconds := now - self._tended_at) >= _UPKEEP_SECONDS:
            self._tended_at = now
            self._peers.forget_silent(now)
            for pool in self.pools.values():
                let_time_pass(pool, now, seconds)
        queue = self.queue
        if queue.waiters and now - self._aged_at >= TICK_SECONDS:
            self._aged_at = now
            for lane, pause in queue.age(now):
                if self.journal is not None:
                    self.journal.add(Jump(lane.key.tenant.name, lane.key.encodes, pause))
            for job in [job for job in queue.waiters if now > job.refused_at]:
                queue.remove(job)
                yield (
                    job,
                    self._try(job, now, None, ())
                    if job.must_start
                    else at_capacity("timeouts.queue"),
                )
        staying: list[Waiter] = []
        if queue.waiters:
            yield from self._take_turns(now, staying)
        if self.journal is not None:
            self.journal.claim(staying)

    def _take_turns(
        self, now: float, staying: list[Waiter]
    ) -> Iterator[tuple[Job, Plan | Exception]]:
        reserved, claimed, claims = set[Engine](), set[Engine](), list[Waiter]()
        since = now - _UNCLAIMED_SECONDS
        for waiter in self.queue.in_turn(now, len(self._peers.engines)):
            if (job := waiter.job).is_claim:
                claims.append(waiter)
                continue
            if any(not each.job.gives_way for each in claims) or not (claims or staying):
                self._led_at = now
            # Two processes may each put the other first. We then yield only to a higher priority.
            is_stuck, priority = now - self._led_at > _HANDOVER_SECONDS, job.tenant.config.priority
            for claim in claims[:]:
                if not is_stuck or claim.job.tenant.config.priority < priority:
                    claims.remove(claim)
                    claimed.update([e for e in claim.plan.awaited if e.open or e.idle_at > since])
                    reserved |= claimed
            plan = self._try(job, now, self.ttft, reserved)
            if isinstance(plan, Plan):
                if plan.wait and self.ttft:
                    # A jump reserves just one engine, unless other tenants would take the rest.
                    is_jump = job.is_aged and len(self.queue.shares[False].waiting) == 1
                    if is_jump and plan.work and plan.work.engine in plan.awaited:
                        plan.awaited = [plan.work.engine]
                    # Reserve the awaited engines, so that smaller requests cannot starve this one.
                    reserved.update(plan.awaited)
                    waiter.plan, job.gives_way = plan, not claimed.isdisjoint(plan.awaited)
                    staying.append(waiter)
                    continue
                self._charge_turn(waiter, plan, now)
            self.queue.remove(job)
            yield job, plan

    def _charge_turn(self, waiter: Waiter, plan: Plan, now: float) -> None:
        job, work = waiter.job, plan.work
        if plan.may_encode:
            tokens = sum([size for _, _, size in job.prompt.media]) if job.prompt else 0
            self._charge(job.tenant, True, tokens, now)
        if not plan.encodes:
            waiter.charged = work_of(work.amounts[0] + work.amounts[2] if work else 0, job.output)
            self._charge(job.tenant, False, waiter.charged, now)

    def _charge(self, tenant: Tenant, encodes: bool, tokens: float, now: float | None) -> None:
        self.queue.shares[encodes].charge(tenant, tokens, now)
        if self.journal is not None:
            self.journal.add(Charge(tenant.name, encodes, tokens, now is not None))

    def _plan(self, job: Job, now: float, ttft: float | None, reserved: Collection[Engine]) -> Plan:
        waiters = self.queue.waiters
        delayed = len(waiters) / (len(self._peers.engines) or 1) if waiters else 0
        scorer = Scorer(job, now, ttft, reserved, delayed)
        return stages.plan(scorer, job.options(now), self._ttft_for_bypass)

    def _try(
        self, job: Job, now: float, ttft: float | None, reserved: Collection[Engine]
    ) -> Plan | Exception:
        try:
            return self._plan(job, now, ttft, reserved)
        except Exception as error:  # Only this request fails, as when it has no worker left.
            return error

    def _configure(self, event: events.Configured) -> None:
        objective = event.objective
        self._ttft_for_bypass = objective.ttft or _USUAL_TTFT
        # Tenants can take turns only in the proxy, since workers serve whatever came first.
        usual = _USUAL_TTFT if event.has_rivals else event.queue_seconds if objective.tpot else None
        self.ttft: float | None = objective.ttft or usual  # None if requests are never held.
        for pool in self.pools.values():
            pool.tpot, pool.reads_metrics = objective.tpot, event.reads_metrics
        for shares in self.queue.shares.values():
            shares.patience = event.queue_seconds * PATIENCE_PART


def _change_pool(event: events.PoolChanged) -> None:
    pool = event.pool
    pool.policy, pool.engines = event.policy, list(event.weights)
    for engine, weight in event.weights.items():
        engine.weight = weight
    pool.is_weighted = len(set(event.weights.values())) > 1
    pool.most_blocks = min(_MOST_BLOCKS, _MOST_BLOCKS_IN_ALL // (len(pool.engines) or 1))
