"""`least_work`: scores each engine for a request, in seconds, and says whether it has room."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from operator import attrgetter

from epd_proxy.scheduling.costs import Amounts, amounts_of
from epd_proxy.scheduling.engines import Engine, Work
from epd_proxy.scheduling.jobs import Job
from epd_proxy.scheduling.policies import pick, rendezvous
from epd_proxy.wire.media import Media
from epd_proxy.wire.prefix import Prefix

# These are ratios, so that they suit any card. `bench/ablate.py` takes out each in turn. Work
# weighs most, since it delays this request, later requests and the running streams.
_WORK_WEIGHT = 10
_MOST_DELAYED = 30  # Each held request per engine adds 1 to that weight, up to this much.
_STALL_WEIGHT = 0.5  # The weight of the time that streams need to catch up after recent prompts.
# A cached prefix stops attracting requests once its engine has 8 more than twice the emptiest
# engine's. It attracts fewer while the engine's intake is unfair, since that evicts other prefixes.
_CROWD, _INTAKE_WEIGHT = 8, 0.5
_CACHED_BY_OTHERS = 0.75  # The part of a prompt that unheard senders may have cached at its home.

# The rest applies to requests that may wait in the queue.
_BACKLOG_PART = 0.1  # An engine's own queue may have this part of the TTFT objective in work.
_BURST_PART = 0.5  # Prompts may delay streams by this part of an answer's time: the burst.
_LEAST_BURST = 0.2  # While this little of the burst is in use, even the largest prompt may go.
# A tenant with a queue gets this part of the backlog and the burst, to leave room for other
# tenants. A late request gets the same part of the burst.
_SECOND_PART = 0.25
_LATE_BACKLOG = 0.5  # A late request gets this part of the backlog, to leave room for timely ones.
_BYPASS_PART = 0.6  # A bypass gets this part of the burst, since other requests have no other way.

_MIX = 0x9E3779B97F4A7C15
_SHORTLIST = 16
_SCORE = attrgetter("score")


@dataclass(slots=True)
class Task:
    """What an engine is asked to do for a request."""

    raw: Collection[Media] = ()  # The items that the engine must encode.
    prefills: bool = True
    decodes: bool = True
    stands_in: bool = False  # Whether this is a bypass, which does an earlier stage's work.


class Scorer:
    """Scores engines for one request at one moment."""

    __slots__ = ("delayed", "is_second", "job", "most_backlog", "now", "reserved", "ttft")

    def __init__(
        self,
        job: Job,
        now: float,
        ttft: float | None,
        reserved: Collection[Engine],
        delayed: float = 0,
    ):
        """`reserved` are the engines that requests ahead of this one are waiting for.

        `delayed` is the number of held requests for each engine.
        """
        self.delayed = delayed and min(delayed, _MOST_DELAYED)
        self.job, self.now, self.ttft, self.reserved = job, now, ttft, reserved
        # If an engine has more backlog than this, the request should be held.
        self.most_backlog = (ttft or math.inf) * _BACKLOG_PART
        self.is_second = (job.yields or job.is_late) and not job.is_aged
        if self.is_second:
            self.most_backlog *= _SECOND_PART if job.yields else _LATE_BACKLOG

    def best(self, engines: Sequence[Engine], task: Task) -> Work:
        job, policy = self.job, engines[0].pool.policy
        if job.prompt is not None and (policy == "least_work" or len(engines) == 1):
            return self._least_work(engines, job.prompt, task)
        engine = pick(engines, job.conversation if task.prefills else None)
        if job.prompt is None:
            work = Work(engine)
            work.is_watched = job.is_stream or not task.decodes
            return work
        work = self._least_work([engine], job.prompt, task)
        work.reason = policy
        # Whatever the policy, no request is held for one engine while another has room.
        return self._least_work(engines, job.prompt, task) if work.wait and self.ttft else work

    def _least_work(self, engines: Sequence[Engine], prompt: Prefix, task: Task) -> Work:
        job, pool, usable = self.job, engines[0].pool, engines
        if len(engines) > _SHORTLIST:
            engines = _shortlist(engines, prompt, job.session)
        cached, costs = {}, pool.costs
        # The amounts and the seconds that are left, by the number of cached blocks.
        left: dict[int, tuple[Amounts, float]] = {}
        for engine in engines:
            cached[engine] = blocks = engine.index.cached(prompt.hashes)
            if blocks not in left:
                amounts = amounts_of(prompt, blocks, task.raw)
                left[blocks] = (amounts, costs.seconds(amounts))
        depths = sorted(cached.values())
        deepest, is_common = depths[-1], len(depths) > 1 and depths[-2] == depths[-1]
        home, spare, crowded = _home(engines, depths, prompt, job.session), pool.spare, math.inf
        # A cache that goes to waste gets a copy of a prefix that others share.
        if spare and is_common and _could_copy(spare, cached, prompt, deepest):
            home = spare
        else:
            spare = None
        candidates, best = [], None
        for engine, blocks in cached.items():
            (amounts, seconds), open_ = left[blocks], engine.all_calls()
            cost, part, lost = seconds, 1.0, 0.0
            if blocks and open_ > _CROWD and crowded == math.inf:
                crowded = _crowd(engines)
            if blocks and (open_ > crowded or engine.intake > pool.fair_intake):
                excess = (engine.intake - pool.fair_intake) * engine.cache_tokens * _INTAKE_WEIGHT
                lost = 1 if open_ > crowded else min(excess / (prompt.ends[blocks] or 1), 1)
                cost += (costs.seconds(amounts_of(prompt, 0, task.raw)) - cost) * lost
            elif engine is spare:
                cost = left[deepest][1]
            if engine is home and pool.others and lost < 1:
                guess = _CACHED_BY_OTHERS * min(2 * pool.others, 1) * min(4 * pool.reuse, 1)
                # If our own index points to one engine, that outweighs the guess.
                known = prompt.ends[blocks] / (amounts[0] or 1)
                cost *= 1 - guess * (1 if is_common else min(known, 1))
                part = 1 - guess
            work = self._estimate(engine, task, seconds * part, amounts[2] * part)
            load = (open_ + (lost == 1)) * costs.per_call / engine.weight
            work.score += (load + _WORK_WEIGHT * cost + costs.call) * engine.slowness
            work.score += self.delayed * cost  # Not by `slowness`, whose noise would then decide.
            if engine is home and (blocks == deepest or spare or job.session is not None):
                work.score -= costs.per_call / 2  # The home engine wins ties.
            work.cached_blocks, work.part = blocks, part * task.prefills
            candidates.append(work)
            if best is None or work.score < best.score:
                best = work
        assert best is not None
        if best.wait and (roomy := [each for each in candidates if not each.wait]):
            best = self._rather_than_wait(best, roomy)
            best.awaited = [best.engine]
        else:
            best.awaited = usable
        (a, b, c, d), part = left[best.cached_blocks][0], best.part
        best.amounts, best.prompt = (a * part, b * part, c * part, d * part), prompt
        best.tokens, best.is_watched = prompt.tokens, job.is_stream or not task.decodes
        if best.engine is spare:
            best.reason = "copy"
        elif best.cached_blocks > depths[0]:
            best.reason = "cached"
        else:
            best.reason = "hash" if best.engine is home else "load"
        return best

    def _estimate(self, engine: Engine, task: Task, seconds: float, media: float) -> Work:
        """Estimates the work on one engine. The score so far counts only the engine's backlog."""
        work, now, costs = Work(engine), self.now, engine.pool.costs
        if task.prefills:
            work.seconds, work.front_end = seconds * engine.slowness, media * costs.front_end
        if engine.open:
            backlog, stall = engine.backlog(now), 0.0
            if work.front_end:  # Media is preprocessed while the engine computes other prompts.
                backlog = max(backlog - work.front_end, engine.front_end_until - now, 0)
            if task.prefills and task.decodes and engine.stalled_until > now:
                stall = engine.stalled_until - now
            work.backlog, work.score = backlog, (backlog + stall * _STALL_WEIGHT) / engine.weight
            if self.ttft or task.stands_in:
                work.wait = self._wait(work, task, stall)
        if self.ttft and not work.wait and engine in self.reserved:
            work.wait = costs.call
        return work

    def _wait(self, work: Work, task: Task, stall: float) -> float:
        """How long until the engine has room for the work."""
        engine = work.engine
        costs, tpot = engine.pool.costs, engine.pool.tpot
        wait = work.backlog - self.most_backlog
        if stall and (tpot or task.stands_in):
            part = _SECOND_PART if self.is_second else _BYPASS_PART if task.stands_in else 1
            burst = costs.answer_seconds * _BURST_PART * part
            wait = max(
                wait,
                stall - max(burst - work.seconds / engine.prefill_share(), burst * _LEAST_BURST),
            )
        is_slow = task.decodes and tpot and costs.knows_pace and engine.step() > tpot
        if is_slow or engine.is_full():
            wait = max(wait, costs.call + costs.answer_seconds * task.decodes / engine.open)
        return max(wait, 0)

    def _rather_than_wait(self, best: Work, roomy: list[Work]) -> Work:
        """Takes an engine with room, once waiting for the cache costs more than it saves."""
        job, left = self.job, max(best.wait, best.backlog)
        waited = self.now - job.arrived_at + left
        # A late request gains nothing by haste, so its wait counts only from when it jumped.
        patient = max(self.now - job.aged_at, 0) + left if job.is_late else waited
        for other in sorted(roomy, key=_SCORE):
            # Compare the work without the discount for what unheard senders may have cached.
            there, here = (work.seconds / (work.part or 1) for work in (other, best))
            saved = there + other.backlog - here if best.cached_blocks > other.cached_blocks else 0
            # Recomputing on a busy engine delays others too, so there the saving is weighted.
            weight = _WORK_WEIGHT + self.delayed
            if patient > saved * weight if other.engine.open else waited > saved:
                return other
        return best


def _home(
    engines: Sequence[Engine], depths: list[int], prompt: Prefix, session: int | None
) -> Engine:
    """The engine that every process would choose for this prompt, if all were equally busy.

    It hashes the first block that at most one engine has, such as a page after a system prompt.
    `depths` are the engines' numbers of cached blocks, in rising order.
    """
    if len(engines) == 1:
        return engines[0]
    if session is None:
        hashes, shared = prompt.hashes, depths[-2]
        session = hashes[shared if shared < len(hashes) else -1] * _MIX
    return rendezvous(engines, session)


def _crowd(engines: Sequence[Engine]) -> float:
    """The open requests beyond which an engine's cached prefix stops counting."""
    # A full engine can take no share of a crowd, however few requests it has.
    free = [engine for engine in engines if not engine.is_full()]
    return 2 * min(map(Engine.all_calls, free or engines)) + _CROWD


def _could_copy(engine: Engine, cached: dict[Engine, int], prompt: Prefix, blocks: int) -> bool:
    return cached.get(engine, blocks) < blocks and prompt.tokens <= engine.cache_tokens


def _shortlist(engines: Sequence[Engine], prompt: Prefix, session: int | None) -> list[Engine]:
    """Narrows a large pool to the least busy engines, and those that cache most of the prompt."""
    hashes, start = prompt.hashes, engines[0].pool.turn * _MIX % len(engines)
    caching = by_load = sorted([*engines[start:], *engines[:start]], key=attrgetter("open"))
    low, high = 0, len(hashes)
    while low < high:
        block = hashes[middle := (low + high) >> 1]
        if having := [engine for engine in caching if block in engine.index.blocks]:
            caching, low = having, middle + 1
        else:
            high = middle
    home = rendezvous(engines, session or hashes[min(low, len(hashes) - 1)] * _MIX)
    few = _SHORTLIST // 4
    least_stalled = min(by_load, key=attrgetter("stalled_until"))
    return list(dict.fromkeys([home, least_stalled, *caching[:few], *by_load[:few]]))
