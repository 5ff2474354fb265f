"""`least_work`: scores each engine for a request, in seconds, and says whether it has room."""

import math
from collections.abc import Collection, Sequence
from operator import attrgetter, itemgetter
from typing import NamedTuple

from epd_proxy.scheduling.costs import amounts_of
from epd_proxy.scheduling.engines import Engine, Work
from epd_proxy.scheduling.jobs import Job
from epd_proxy.scheduling.policies import pick, rendezvous
from epd_proxy.wire.media import Media
from epd_proxy.wire.prefix import Prefix

_WORK_WEIGHT = 10
_LOADING_WEIGHT = 0.25
_STALL_WEIGHT = 0.5
_OPEN_TOKENS = 64
_CROWD = 8
_INTAKE_WEIGHT = 0.25
_CACHED_BY_OTHERS = 0.75
_WAIT_WEIGHT = 0.3
_LATE_PENALTY = 0.2

_BACKLOG_PART = 0.2
_BURST_PART = 0.7
_LATE_BACKLOG, _YIELDING_BACKLOG = 0.5, 0.25
_SECOND_BURST, _BYPASS_BURST, _LEAST_BURST = 0.25, 0.6, 0.2

_MIX = 0x9E3779B97F4A7C15
_SHORTLIST = 16
_SCORE = itemgetter(0)


class Task(NamedTuple):
    """What an engine is asked to do for a request."""

    raw: Collection[Media] = ()  # The items that it must encode.
    prefills: bool = True
    decodes: bool = True
    stands_in: bool = False  # Whether this is the work of an earlier stage.


class Scorer:
    """For one request at one moment."""

    __slots__ = ("job", "most_backlog", "now", "reserved", "saw_room", "ttft")

    def __init__(self, job: Job, now: float, ttft: float | None, reserved: Collection[Engine]):
        """`reserved` are the engines that requests ahead of this one are waiting for."""
        self.job, self.now, self.ttft, self.reserved = job, now, ttft, reserved
        self.saw_room = False  # Whether it would rather wait than take an engine that has room.
        part = _YIELDING_BACKLOG if job.yields else _LATE_BACKLOG if job.is_late else 1
        # Behind more work than this, the request is better kept in the queue.
        self.most_backlog = (ttft or math.inf) * _BACKLOG_PART * (1 if job.is_aged else part)

    def best(self, engines: Sequence[Engine], task: Task) -> Work:
        job, policy = self.job, engines[0].pool.policy
        if job.prompt is not None and (policy == "least_work" or len(engines) == 1):
            return self._least_work(engines, job.prompt, task)
        engine = (
            pick(engines, job.conversation if task.prefills else None)
            if engines[1:]
            else engines[0]
        )
        if job.prompt is None:
            work = Work(engine)
            work.is_watched = job.is_stream or not task.decodes
            return work
        work = self._least_work([engine], job.prompt, task)
        work.reason = policy
        # Whatever the policy, no request waits here for one engine while another has room.
        return self._least_work(engines, job.prompt, task) if work.wait and self.ttft else work

    def _least_work(self, engines: Sequence[Engine], prompt: Prefix, task: Task) -> Work:
        job, now, ttft, pool = self.job, self.now, self.ttft, engines[0].pool
        if len(engines) > _SHORTLIST:
            engines = _shortlist(engines, prompt, job.session)
        cached = [engine.index.cached(prompt.hashes) for engine in engines]
        home, deepest = _home(engines, cached, prompt, job.session), max(cached)
        costs, others = pool.costs, pool.others
        amounts = {each: amounts_of(prompt, each, task.raw) for each in {0, *cached}}
        seconds = {each: costs.seconds(own) for each, own in amounts.items()}
        per_open, per_media = costs.seconds((_OPEN_TOKENS, 0, 0, 0)), costs.front_end
        # Other senders have probably added as much since the last reading as we have.
        opens = (
            [e.open + e.foreign + max(e.open - e.open_at_reading, 0) * others for e in engines]
            if others
            else [e.open + e.foreign for e in engines]
        )
        crowded = 2 * min(opens) + _CROWD
        weight = _WORK_WEIGHT if task.prefills else _LOADING_WEIGHT
        is_paced, needs_room = task.prefills and task.decodes, ttft or task.stands_in
        rows = []
        for engine, pieces, open_ in zip(engines, cached, opens, strict=True):
            slowness, part = engine.slowness, 1.0
            own = cost = seconds[pieces] * slowness
            if pieces and (open_ > crowded or engine.intake > pool.fair_intake):
                excess = (engine.intake - pool.fair_intake) * engine.cache_tokens * _INTAKE_WEIGHT
                lost = 1 if open_ > crowded else min(excess / (prompt.ends[pieces] or 1), 1)
                cost += (seconds[0] * slowness - own) * lost
            if engine is home and others:
                guess = _CACHED_BY_OTHERS * min(2 * others, 1) * min(4 * pool.reuse, 1)
                pull = (
                    1
                    if cached.count(deepest) > 1
                    else prompt.ends[pieces] / (amounts[pieces][0] or 1)
                )
                cost, part = cost * (1 - guess * min(pull, 1)), 1 - guess
            part *= task.prefills
            own, front_end = own * part, amounts[pieces][2] * per_media * part
            backlog = stall = wait = 0.0
            if engine.open:
                backlog = engine.backlog(now)
                if front_end:  # Its media is preprocessed while the engine reads other prompts.
                    backlog = max(backlog - front_end, engine.front_end_until - now, 0)
                if is_paced and engine.stalled_until > now:
                    stall = engine.stalled_until - now
                if needs_room:
                    wait = self._wait(engine, task, own, backlog, stall)
            if not wait and engine in self.reserved:
                wait = costs.call
            load = (
                backlog + stall * _STALL_WEIGHT + (open_ + (open_ > crowded)) * per_open * slowness
            )
            score = load / engine.weight + weight * cost + costs.call * slowness
            if engine is home and (pieces == deepest or job.session is not None):
                score -= per_open / 2
            if ttft is not None:
                score += wait * _WAIT_WEIGHT
                if (
                    now + max(wait, backlog) + front_end + own + costs.call > job.due
                    and not job.is_late
                ):
                    score += _LATE_PENALTY * ttft
            rows.append((score, wait, backlog, own, front_end, pieces, part, engine))
        best = min(rows, key=_SCORE)
        if best[1] and (roomy := [row for row in rows if not row[1]]):
            self.saw_room = True
            if idle := [row for row in roomy if not row[-1].open]:
                other = min(idle, key=_SCORE)
                waited = now - job.arrived_at + max(best[1], best[2])
                if best[5] <= other[5] or waited + best[3] > other[3]:
                    best = other
        work = Work(best[-1])
        work.score, work.wait, work.backlog, work.seconds, work.front_end, work.cached, part, _ = (
            best
        )
        a, b, c, d = amounts[work.cached]
        work.amounts = (a * part, b * part, c * part, d * part)
        work.reason = (
            "cached" if work.cached > min(cached) else "hash" if best[-1] is home else "load"
        )
        work.prompt, work.tokens = prompt, prompt.tokens
        work.is_watched = job.is_stream or not task.decodes
        return work

    def _wait(
        self, engine: Engine, task: Task, seconds: float, backlog: float, stall: float
    ) -> float:
        """How long until the engine has room for that much work."""
        job, costs, tpot = self.job, engine.pool.costs, engine.pool.tpot
        wait = backlog - self.most_backlog
        if stall and (tpot or task.stands_in):
            is_second = (job.is_late or job.yields) and not job.is_aged
            part = _SECOND_BURST if is_second else _BYPASS_BURST if task.stands_in else 1
            burst = costs.answer_seconds * _BURST_PART * part
            if stall > burst * _LEAST_BURST:
                room = max(burst - seconds / engine.prefill_share(), burst * _LEAST_BURST)
                wait = max(wait, stall - room)
        is_slow = task.decodes and tpot and costs.knows_pace and engine.step() > tpot
        if is_slow or engine.is_full():
            wait = max(wait, costs.call + costs.answer_seconds * task.decodes / engine.open)
        return wait if wait > 0 else 0


def _home(
    engines: Sequence[Engine], cached: list[int], prompt: Prefix, session: int | None
) -> Engine:
    """The engine that every process would choose for this prompt, if all were equally busy.

    It goes by the first piece that is not yet common, such as the page after a system prompt.
    """
    if len(engines) == 1:
        return engines[0]
    if session is None:
        hashes = prompt.hashes
        session = hashes[min(sorted(cached)[-2], len(hashes) - 1)] * _MIX
    return rendezvous(engines, session)


def _shortlist(engines: Sequence[Engine], prompt: Prefix, session: int | None) -> list[Engine]:
    """In a large pool: the least busy of all, and of those that hold most of the prompt."""
    hashes, start = prompt.hashes, engines[0].pool.turn * _MIX % len(engines)
    holders = by_load = sorted([*engines[start:], *engines[:start]], key=attrgetter("open"))
    low, high = 0, len(hashes)
    while low < high:
        piece = hashes[middle := (low + high) >> 1]
        if having := [engine for engine in holders if piece in engine.index.pieces]:
            holders, low = having, middle + 1
        else:
            high = middle
    home = rendezvous(engines, session or hashes[min(low, len(hashes) - 1)] * _MIX)
    few = _SHORTLIST // 4
    least_stalled = min(by_load, key=attrgetter("stalled_until"))
    return list(dict.fromkeys([home, least_stalled, *holders[:few], *by_load[:few]]))
