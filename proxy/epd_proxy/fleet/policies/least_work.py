"""`least_work`: where a request adds the least work, and starts soonest. Times are in seconds."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from epd_proxy.fleet.policies.affinity import rendezvous
from epd_proxy.fleet.policies.base import Job
from epd_proxy.fleet.pool import Pool
from epd_proxy.fleet.worker import WorkerState
from epd_proxy.wire.media import Media
from epd_proxy.wire.prefix import Prefix
from epd_proxy.wire.request import Request

USES_KEY = True

# These are ratios, so that they hold for any card. Speeds and sizes are learned.
# Work delays the request itself, the requests that follow it and the streams that it stalls.
_WORK_WEIGHT = 10
_LOADING_WEIGHT = 0.25  # A decoder that loads a prompt's KV cache does far less than prefill it.
_STALL_WEIGHT = 0.5  # Of the time that an engine's streams need to make up for recent prompts.
_OPEN_TOKENS = 64  # An open request weighs as much as this many tokens that wait for prefill.
_SLACK_REQUESTS = 8  # An engine is crowded with this many more than twice the emptiest one's.
_SENT_BY_OTHERS = 0.75  # At most this much of a prompt is taken to be cached by other senders.

# The rest applies with an objective.
_BACKLOG_PART = 0.2  # Of the time to the first token, what may be spent in one worker's queue.
_BURST_PART = 0.7  # Of an answer's time, how far ahead of its streams' pace an engine may be sent.
# Late requests and bypasses get only these parts of that burst, and a large prompt always this one.
_LATE_BURST, _BYPASS_BURST, _LEAST_BURST = 0.25, 0.6, 0.2
_WAIT_WEIGHT = 0.3  # Waiting in the proxy delays nobody else.
_LATE_PENALTY = 0.2  # Of the objective, for an engine that would miss it.
_IMPATIENCE = 0.5  # For each second that a request is held, an idle engine looks this much better.

_MIX = 0x9E3779B97F4A7C15
_SHORTLIST = 16

Engines = Sequence[tuple[WorkerState, int]]


@dataclass(slots=True)
class Demand:
    """One request, as the scheduler sees it."""

    request: Request
    prefix: Prefix
    session: int | None = None  # A hash of the client's own name for the conversation.
    ttft: float | None = None  # The objective, if the request may be held for it.
    due: float = 0  # When it should have its first token.
    is_late: bool = False  # If so, it takes only the room that others leave.
    yields: bool = False  # Whether its tenant has a queue, while others may come at any moment.

    def late_at(self, seconds: float) -> float:
        """`seconds` is its work. One too large ever to be in time must not always go last."""
        return self.due - min(seconds, (self.ttft or 0) / 2)

    @property
    def most_backlog(self) -> float:
        """Behind more work than this, it is better held."""
        return (self.ttft or math.inf) * _BACKLOG_PART / (4 if self.yields else 1 + self.is_late)


class Task(NamedTuple):
    """What a worker is asked to do with a request."""

    encodes: Collection[Media] = ()
    prefills: bool = True
    decodes: bool = True
    stands_in: bool = False  # Whether it would do the work of an earlier stage.


@dataclass(slots=True)
class Offer:
    worker: WorkerState
    rank: int | None = None
    reason: str = ""
    score: float = 0
    held: int = 0  # The pieces of the prompt that it has cached.
    tokens: float = 0  # Those that it would prefill,
    media: float = 0  # and those that it would encode.
    backlog: float = 0
    seconds: float = 0  # From the start of its work to the first token.
    wait: float = 0  # How long until it can take the work and keep its streams' pace.


def pick(workers: Sequence[WorkerState], job: Job) -> WorkerState:
    """An encoder. An item stays with its own, whose cache may have it, unless that is busier."""

    def finish(worker: WorkerState) -> float:
        rank = worker.ranks[0]  # Its ranks get like shares, so one stands for all.
        waiting = worker.load / len(worker.ranks) + rank.foreign * job.cost
        return (waiting / worker.weight + job.cost) * rank.slowness

    home = rendezvous(workers, job.key or job.turn * _MIX, job.is_weighted)
    if finish(home) <= job.cost:
        return home
    best = min(workers, key=finish)
    return home if finish(home) <= finish(best) + job.cost / 2 else best


def best_offer(pool: Pool, engines: Engines, demand: Demand, task: Task, now: float) -> Offer:
    """The engine with the lowest score: its load, and many times the work that this would add."""
    if len(engines) > _SHORTLIST:
        engines = _shortlist(pool, engines, demand)
    prefix, rates, ttft = demand.prefix, pool.rates, demand.ttft
    ends, own_media = prefix.ends, [each for each in prefix.media if each[1] in task.encodes]
    per_call, per_token, per_media, _ = rates.seconds.rates
    states = [worker.ranks[rank] for worker, rank in engines]
    helds = [state.index.held(prefix.marks) for state in states]
    # Other senders have probably added as much since the last poll as we have.
    opens = [s.open + s.foreign + max(s.open - s.open_at_poll, 0) * rates.others for s in states]
    home, deepest = _home(engines, helds, demand, pool.is_weighted), max(helds)
    crowded, per_open = 2 * min(opens) + _SLACK_REQUESTS, _OPEN_TOKENS * per_token
    weight = _WORK_WEIGHT if task.prefills else _LOADING_WEIGHT
    is_paced, most_backlog = task.prefills and task.decodes, demand.most_backlog
    is_second = demand.is_late or demand.yields
    part = _LATE_BURST if is_second else _BYPASS_BURST if task.stands_in else 1
    keeps_pace = rates.tpot is not None or task.stands_in
    burst = rates.stream_seconds * _BURST_PART * part if keeps_pace else math.inf
    best, least = None, math.inf
    for place, state in enumerate(states):
        held, slowness = helds[place], state.slowness
        tokens = prefix.tokens - ends[held]
        media = sum([size for at, _, size in own_media if at >= held]) if own_media else 0
        work = (tokens * per_token + media * per_media) * slowness
        backlog = state.backlog(now) if state.open else 0
        ahead = max(state.paced_until - now, 0) if is_paced else 0
        load = backlog + ahead * _STALL_WEIGHT + opens[place] * per_open * slowness
        score = load / engines[place][0].weight + weight * work + per_call * slowness
        if place == home:
            # Others send such prompts here too, which matters as far as prompts repeat at all.
            cached = _SENT_BY_OTHERS * min(2 * rates.others, 1) * min(4 * rates.reuse, 1)
            # If it alone holds a system prompt, it is the home of everything and must not attract.
            pull = 1 if helds.count(deepest) > 1 else min(ends[held] / (tokens or 1), 1)
            score -= weight * work * cached * pull
            score -= per_open / 2 if held == deepest or demand.session is not None else 0
            tokens, media, work = tokens * (1 - cached), media * (1 - cached), work * (1 - cached)
        if opens[place] > crowded:
            # A prefix that everyone uses is worth copying, or one engine would get all the streams.
            score += weight * ends[held] * per_token + per_open
        wait = 0.0
        if state.open:
            room = max(burst - work / state.duty, burst * _LEAST_BURST)
            wait = max(
                ahead - room, backlog - most_backlog, per_call * (state.open >= state.most_open)
            )
        if ttft is not None:
            score += wait * _WAIT_WEIGHT
            if not opens[place]:
                score -= _IMPATIENCE * (now - demand.due + ttft)
            if not demand.is_late and now + max(wait, backlog) + work + per_call > demand.due:
                score += _LATE_PENALTY * ttft
        if score < least:
            least, best = score, (place, tokens, media, backlog, work + per_call * slowness, wait)
    assert best is not None
    place, tokens, media, backlog, seconds, wait = best
    (worker, rank), held = engines[place], helds[place]
    reason = "cached" if held > min(helds) else "hash" if place == home else "load"
    number = rank if len(worker.ranks) > 1 else None
    return Offer(worker, number, reason, least, held, tokens, media, backlog, seconds, wait)


def _home(engines: Engines, helds: list[int], demand: Demand, is_weighted: bool) -> int:
    """The engine that every process would choose for this prompt, if all were equally busy.

    It goes by the first piece that is not yet common, such as the page after a system prompt.
    """
    if len(engines) == 1:
        return 0
    marks, key = demand.prefix.marks, demand.session
    if key is None:
        key = marks[min(sorted(helds)[-2], len(marks) - 1)] * _MIX
    workers = [worker for worker, _ in engines]
    worker = rendezvous(workers, key, is_weighted)
    return workers.index(worker) + (key >> 32) % workers.count(worker)


def _shortlist(pool: Pool, engines: Engines, demand: Demand) -> Engines:
    """In a large pool: a few that hold most of the prompt, and a few others that take turns."""
    marks, holders = demand.prefix.marks, engines
    low, high = 0, len(marks)
    while low < high:
        mark = marks[middle := (low + high) >> 1]
        if having := [each for each in holders if mark in each[0].ranks[each[1]].index.pieces]:
            holders, low = having, middle + 1
        else:
            high = middle
    key = demand.session or marks[min(low, len(marks) - 1)] * _MIX
    home = rendezvous([worker for worker, _ in engines], key, pool.is_weighted)
    few, turn = _SHORTLIST // 4, pool.turn * _MIX
    listed = {(home, (key >> 32) % len(home.ranks))}
    listed.update(holders[(turn + step) % len(holders)] for step in range(few))
    listed.update(engines[(turn + step) % len(engines)] for step in range(2 * few))
    return sorted(listed, key=lambda engine: (engine[0].url, engine[1]))
