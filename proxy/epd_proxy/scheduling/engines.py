"""The load of each engine, which is a worker or one of its data-parallel ranks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import Any

from epd_proxy.config.schema import STAGES, Stage
from epd_proxy.scheduling.costs import NOTHING, Amounts, Costs
from epd_proxy.scheduling.prefixes import PrefixBlocks, PrefixIndex
from epd_proxy.wire.gauges import Gauges
from epd_proxy.wire.prefix import Prefix, Sizes

USUAL_CACHE_TOKENS = 2**18
FIRST_LIMIT = 2
_PACE_MARGIN = 0.8  # Streams differ, so their mean pace must be better than the objective.
_USUAL_SHARE, _LEAST_SHARE = 0.5, 0.05  # The part of an engine's time that prompts may take.
ON_TIME_SECONDS = 0.1  # A first token that is at most this late has not waited for a slot.
# After an engine was full, its limit rests for 2 s, and then rises one call at a time for 8 s.
# Each try of a higher limit makes a request wait, so the rest doubles while the limit is the same.
_REST_SECONDS, _LONGEST_REST, _CAREFUL_SECONDS = 2, 8, 8
_LOST_SECONDS = 2  # A first token that is this late is stuck, and not merely behind other work.
_NOISE = 0.3  # An engine counts as slower or faster than its pool only beyond this log ratio.


class EnginePool:
    """What the engines of one stage have in common."""

    def __init__(self, stage: Stage) -> None:
        self.stage = stage
        self.policy = "least_work"
        self.engines: list[Engine] = []  # The engines that are in service.
        self.is_weighted = False
        self.costs = Costs()
        self.tpot: float | None = None
        self.reads_metrics = True
        self.turn = 0  # Counts choices, so that engines that tie take turns.
        self.limit = FIRST_LIMIT  # The limit of open calls for engines that have never been full.
        self.cache_tokens = float(USUAL_CACHE_TOKENS)  # For engines with no metrics yet.
        self.most_blocks = 0  # The most blocks in each engine's prefix index.
        self.fair_intake = math.inf  # An engine with a higher `intake` has more than its share.
        self.spare: Engine | None = None  # An engine whose `intake` is far below its share.
        self.used_at = -math.inf
        self.trust = 1.0  # Scales down the prompts' share of time while streams are too slow.
        # These two estimate the effect of unheard senders, such as replicas with no `state.url`.
        self.others = 0.0  # Their open requests for each of ours, up to 1.
        self.reuse = 0.5  # The part of recent prompts that was cached.


@dataclass(slots=True, eq=False, repr=False)
class Work:
    """One call on one engine. `choose` estimates it, and it is load from `Started` to `Ended`."""

    engine: "Engine"
    seconds: float = 0.0
    front_end: float = 0.0
    amounts: Amounts = NOTHING
    tokens: float = 0.0
    prompt: Prefix | PrefixBlocks | None = None
    cached_blocks: int = 0  # How many of the prompt's blocks the engine is known to have.
    part: float = 1.0  # The part of the uncached blocks that the engine is expected to compute.
    is_watched: bool = True  # Whether we will see the first token, which a whole reply hides.
    takes_turn: bool = True
    reason: str = ""
    score: float = 0.0
    backlog: float = 0.0
    wait: float = 0.0
    awaited: Sequence["Engine"] = ()  # The engines that would do, if the call must `wait`.
    answered_at: float = 0.0
    # The rest is set when the call starts.
    sent_at: float = field(init=False)
    due: float = field(init=False)  # When the first token should come.
    idle: float = field(init=False)  # How long the engine will first wait for its front end.
    ahead: float = field(init=False)  # The engine's backlog at the start.
    given: float = field(init=False)  # The engine's `given` at the start.
    open: int = field(init=False)  # The engine's open calls at the start, this one included.
    stall: float = field(init=False)

    def join(self, other: "Work") -> None:
        """Adds another item to an encoder's call that has not started."""
        (a, b, c, d), (e, f, g, h) = self.amounts, other.amounts
        self.amounts = (a + e, b + f, c + g, d + h)
        self.seconds += other.seconds
        self.front_end += other.front_end


class Totals:
    """What an engine has been sent since its metrics were last read, to compare with them."""

    __slots__ = ("front_end", "given", "sizes")

    def __init__(self, given: float = 0) -> None:
        self.given = given
        self.front_end = 0.0
        self.sizes: Sizes = (0, 0, 0, 0)


@dataclass(slots=True, eq=False, repr=False)
class Engine:
    pool: EnginePool
    url: str
    rank: int | None
    worker: Any  # The caller's own record, which the scheduler never reads.
    seed: int = 0
    name: int = 0  # The same in every process.
    weight: float = 1.0
    open: int = 0  # All open calls.
    heard: int = 0  # Those of them that other processes have told us of.
    promptless: int = 0  # Those with no prompt. They are never held, so `is_full` omits them.
    work: float = 0.0  # The open calls' seconds of work.
    tokens: float = 0.0  # The open calls' prompt tokens.
    # The calls whose prompts may not be computed yet, oldest first, and their seconds of work.
    unread: dict[Work, None] = field(default_factory=dict)
    unread_seconds: float = 0.0
    busy_until: float = 0.0
    front_end_until: float = 0.0
    # Prompts stall the running streams, which will have caught up again at this time.
    stalled_until: float = 0.0
    given: float = 0.0  # All the seconds of work that the engine has ever been given.
    spent: float = 0.0  # All the seconds that its card has done.
    spent_front_end: float = 0.0
    answered_at: float = -math.inf
    on_time_at: float = -math.inf
    full_at: float = -math.inf
    read_at: float = -math.inf
    moved_at: float = -math.inf
    idle_at: float = -math.inf
    waited_at: float = -math.inf  # When calls last waited there for a slot or an adapter.
    is_metered: bool = True  # False while its metrics are missing or wrong.
    latest: Work | None = None
    totals: Totals = field(default_factory=Totals)
    # A restart resets the rest.
    index: PrefixIndex = field(init=False)
    cache_tokens: float = 0.0
    intake: float = 0.0  # The uncached tokens lately sent there, as a multiple of its cache.
    limit: int | None = None  # More open calls than this would wait there for a slot.
    slots: int = 0  # The calls that it ran when it was last full.
    rest: float = _REST_SECONDS
    lag: float = 0.0  # The log of its time over its pool's.
    slowness: float = 1.0  # The same as a factor, without the noise.
    gauges: Gauges | None = None
    foreign: float = 0.0  # The requests that unheard senders have open there.
    open_at_reading: int = 0
    step_part: float = 1.0  # Below 1 while its metrics show far quicker steps than we estimate.

    def __post_init__(self) -> None:
        name = self.url if self.rank is None else f"{self.url} {self.rank}"
        self.seed = int.from_bytes(blake2b(name.encode(), digest_size=8).digest()) | 1
        self.name = self.seed >> 2 << 2 | STAGES.index(self.pool.stage)
        self.restart()

    def restart(self) -> None:
        self.index, self.cache_tokens = PrefixIndex(), self.pool.cache_tokens
        self.intake, self.limit, self.slots, self.lag, self.slowness = 0.0, None, 0, 0.0, 1.0
        self.gauges, self.foreign, self.open_at_reading, self.step_part = None, 0.0, 0, 1.0

    def backlog(self, now: float) -> float:
        """How long a new prompt would wait behind the prompts already sent."""
        left = self.busy_until - now if self.busy_until > now else 0
        for oldest in self.unread:
            return left + now - oldest.due if oldest.is_watched and now > oldest.due else left
        return left

    def all_calls(self) -> float:
        """Our open calls plus unheard senders', assuming that theirs grow as ours do."""
        if others := self.pool.others:
            return self.open + self.foreign + max(self.open - self.open_at_reading, 0) * others
        return self.open + self.foreign

    def is_full(self) -> bool:
        """Whether the engine has as many calls as it is known to run at once."""
        has_many = self.open - self.promptless >= (self.limit or self.pool.limit)
        return has_many and self._shows_slots()

    def step(self) -> float:
        """The time per token with one more stream, if no prompt stalls the streams."""
        scale = 1 + self.foreign / (self.open or 1)
        return self.pool.costs.step(self.open * scale + 1, self.tokens * scale) * self.step_part

    def prefill_share(self) -> float:
        """The part of the engine's time that prompts may take without slowing its streams."""
        pool = self.pool
        if pool.tpot is None or not pool.costs.knows_pace:
            return _USUAL_SHARE
        return (
            max(1 - self.step() / (pool.tpot * _PACE_MARGIN), _LEAST_SHARE)
            * pool.trust
            / (1 + pool.others)
        )

    def start(self, work: Work, now: float) -> None:
        # Code that runs for every call avoids `min` and `max`, which cost six times a comparison.
        pool, seconds, unread = self.pool, work.seconds, self.unread_seconds
        pool.turn, pool.used_at = pool.turn + work.takes_turn, now
        work.open = self.open = self.open + 1
        self.promptless += not work.tokens
        work.sent_at, work.given = now, self.given
        delay = ahead = self.busy_until - now if self.busy_until > now else 0.0
        if work.front_end:
            free_at = self.front_end_until if self.front_end_until > now else now
            self.front_end_until = free_at + work.front_end
            self.totals.front_end += (preprocessing := self.front_end_until - now)
            delay = preprocessing if preprocessing > delay else delay
        work.due = now + delay + seconds + pool.costs.call * self.slowness
        work.ahead = ahead if ahead < unread else unread
        work.idle = delay - work.ahead
        self.unread[work], self.latest = None, work
        if seconds:
            self.work, self.given = self.work + seconds, self.given + seconds
            self.unread_seconds, self.busy_until = unread + seconds, now + delay + seconds
            work.stall = seconds / self.prefill_share()
            caught_up_at = self.stalled_until if self.stalled_until > now else now
            self.stalled_until = caught_up_at + work.stall
        self.tokens += work.tokens
        if (prompt := work.prompt) is not None:
            tokens, cached = prompt.tokens, prompt.ends[work.cached_blocks]
            pool.reuse += (cached / (tokens or 1) - pool.reuse) / 64
            # Index the prompt at once, so that similar prompts follow it during its prefill.
            if tokens <= self.cache_tokens:  # A longer prompt would wipe the index.
                self.index.add(prompt)
                self.intake += (tokens - cached) / (self.cache_tokens or 1)

    def answer(self, work: Work, now: float, tokens: tuple[int, int]) -> None:
        """Records a first token, or a whole reply with its prompt and output `tokens`."""
        pool, prompt = self.pool, work.prompt
        work.answered_at = self.answered_at = now
        self._spend(work, now)
        if prompt is not None:
            self.index.trim(self.cache_tokens / (1 + pool.others), pool.most_blocks)
            (a, b, c, d), (e, f, g, h) = self.totals.sizes, prompt.sizes
            self.totals.sizes = (a + e, b + f, c + g, d + h)
            work.prompt = None  # Frees the media.
        if work in self.unread:
            if now - work.sent_at < work.due - now and work is not next(iter(self.unread)):
                self._drop(work, now)  # So early a call may have overtaken the others.
                return
            self.pass_prompts(work, now)
            if work.is_watched:
                self.busy_until = self._done_at(now)
        if now < work.due + ON_TIME_SECONDS:
            self.on_time_at = work.sent_at
            self.has_run(work.open, now)
        else:
            self.has_run(self.open - len(self.unread), now)
        if work.seconds and pool.costs.wants_sample(now):
            self._learn(work, now, tokens[1])
            if prompt is not None and tokens[0] and any(prompt.sizes):
                pool.costs.tokens.learn(prompt.sizes, tokens[0])

    def assume_answered(self, work: Work, now: float) -> None:
        """Records an answer whose time is unknown, so nothing is learned from it."""
        work.answered_at, work.prompt, work.is_watched, work.due = now, None, False, math.inf
        if work in self.unread:
            self._drop(work, now)

    def end(self, work: Work, now: float, is_whole: bool) -> None:
        self.open, self.promptless = self.open - 1, self.promptless - (not work.tokens)
        self.work, self.tokens = self.work - work.seconds, self.tokens - work.tokens
        if not work.answered_at:
            self._spend(work, now)
            # The call failed or was cancelled, so its estimates must not turn other calls away.
            if work in self.unread:
                self._drop(work, now)
            if (prompt := work.prompt) is not None and work is self.latest:
                self.index.remove(
                    prompt.hashes[work.cached_blocks :]
                )  # No later call shares these.
            self.index.trim(self.cache_tokens, self.pool.most_blocks)
            work.prompt = None
        elif (
            is_whole and (took := now - (work.answered_at if work.is_watched else work.due)) > 0.01
        ):
            self.pool.costs.learn_answer(took)
        if not self.open:
            self.work = self.tokens = self.unread_seconds = 0
            self.idle_at = now
            self.busy_until = self.front_end_until = self.stalled_until = 0

    def pass_prompts(self, last: Work, now: float) -> None:
        """Marks `last` and all earlier prompts as computed, since an engine works in order."""
        while last in self.unread:
            self._drop(next(iter(self.unread)), now)

    def has_run(self, calls: int, now: float) -> None:
        """Raises the limit a little above `calls`, which have run at once with no real wait."""
        since = now - self.full_at - self.rest
        if since > 0 and calls >= (self.limit or self.pool.limit) * 3 // 4:
            limit = calls + (1 if since < _CAREFUL_SECONDS else max(calls // 3, 1))
            if self.limit is None:
                self.pool.limit = max(self.pool.limit, limit)
            else:
                self.limit = max(self.limit, limit)

    def was_full(self, running: int, now: float) -> None:
        """Records that a call has had to wait for a slot while `running` others ran."""
        if running != self.slots:
            self.rest = _REST_SECONDS
        elif now - self.full_at > self.rest:
            self.rest = min(2 * self.rest, _LONGEST_REST)
        self.limit = self.slots = running
        self.full_at = self.waited_at = now

    def give_up_on_lost(self, now: float) -> None:
        while self.unread and now > (oldest := next(iter(self.unread))).due + _LOST_SECONDS:
            is_read = self.is_metered and now - self.read_at < _LOST_SECONDS
            if is_read and self.pool.stage != "encode":
                return  # The metrics will show whether the call waits for a slot.
            self._drop(oldest, now)

    def set_lag(self, lag: float) -> None:
        self.lag, self.slowness = lag, math.exp(math.copysign(max(abs(lag) - _NOISE, 0), lag))

    def _spend(self, work: Work, now: float) -> None:
        """Counts the call's work as done, but never more than the time that it really took."""
        if seconds := work.seconds:
            took = now - work.sent_at
            self.spent += seconds if seconds < took else took
            self.spent_front_end += work.front_end if work.front_end < took else took

    def _shows_slots(self) -> bool:
        return self.is_metered and self.pool.reads_metrics

    def _done_at(self, now: float) -> float:
        """When the engine will have computed its prompts, if it begins now."""
        done_at = now + self.unread_seconds
        if not self.unread:
            return done_at
        last_at = self.front_end_until + next(reversed(self.unread)).seconds
        return last_at if last_at > done_at else done_at

    def _drop(self, work: Work, now: float) -> None:
        del self.unread[work]
        if not (seconds := work.seconds):
            return
        self.unread_seconds -= seconds
        if (done_at := self._done_at(now)) < self.busy_until:
            self.busy_until = done_at
        if (unspent := 1 - (now - work.sent_at) / seconds) > 0:
            self.stalled_until -= work.stall * unspent  # A stall is no longer than its call.
        # A stall also ends when the streams that suffered it end.
        last_end = self.busy_until if self.busy_until > now else now
        if (last_end := last_end + self.pool.costs.answer_seconds) < self.stalled_until:
            self.stalled_until = last_end

    def _learn(self, work: Work, now: float, output: int) -> None:
        if self.waited_at > work.sent_at or not (work.is_watched or output):
            return  # The call may have waited for a slot, or its answer's length is unknown.
        is_blind = not self._shows_slots()
        if is_blind and work.open > FIRST_LIMIT and now > work.due + output * self.step():
            return  # The call is late, and without metrics it may have waited for a slot.
        # A whole reply's time also includes its decode steps, and the prompts that stalled them.
        steps = 0 if work.is_watched else output - 1
        later = self.given - work.given - work.seconds if steps else 0
        error = self.pool.costs.learn_call(
            work.amounts,
            (work.ahead + later) / self.slowness,
            (steps, steps * self.open, steps * self.tokens),
            max(now - work.sent_at - work.idle, 0),
            now,
        )
        self.set_lag(self.lag + (error - self.lag) / 8)
