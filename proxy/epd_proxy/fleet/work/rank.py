"""The work on one engine: a worker, or one of its data-parallel ranks. Times are in seconds."""

import math
from operator import add

from epd_proxy.fit import Fit
from epd_proxy.fleet.work.prefixes import PrefixIndex
from epd_proxy.wire.gauges import Gauges
from epd_proxy.wire.prefix import USUAL_TOKENS, Prefix

# First guesses of the time for a call, a prompt token, encoding a media token, and an output token.
_USUAL_SECONDS = (0.05, 1e-4, 1e-4, 0.03)
_USUAL_CACHE_TOKENS = 2**18
# A first token that is later than this is stuck for a reason of its own, not behind other work.
_WRITE_OFF_SECONDS = 2
_SETTLED_SAMPLES = 16
_NOISE = 0.3  # An engine counts as slower or faster than its pool only beyond this logarithm.


class PoolRates:
    """What the engines of a pool have in common."""

    def __init__(self) -> None:
        self.seconds = Fit(_USUAL_SECONDS, floor=0.005)
        self.tokens = Fit(USUAL_TOKENS, floor=16)
        self.tpot: float | None = None  # The time per token that streams should keep.
        self.stream_seconds = 1.0  # How long an answer usually takes after its first token.
        self.others = 0.0  # The requests that other senders have open, for each of ours, up to 1.
        self.reuse = 0.5  # The part of recent prompts that their engine had from us already.
        self.most_pieces = 0  # In each engine's index.
        self.learned_at = self.used_at = -math.inf


class RankState:
    __slots__ = (
        *("busy_until", "cache_tokens", "duty", "foreign", "gauges", "index", "lag", "most_open"),
        *("open", "open_at_poll", "paced_until", "pending", "polled", "sent", "slowness"),
    )

    def __init__(self) -> None:
        self.index = PrefixIndex()
        self.cache_tokens: float = _USUAL_CACHE_TOKENS
        self.open = self.sent = 0
        self.pending: dict[Work, None] = {}  # Those with no first token yet, the oldest first.
        self.busy_until = 0.0  # When all of that should be done.
        # Reading prompts stalls running streams, so it may take only `duty` of the engine's time.
        # At that rate, the prompts sent so far are paid for at `paced_until`.
        self.duty = 0.5
        self.paced_until = 0.0
        self.lag = 0.0  # The mean logarithm of its times over those expected of its pool.
        self.slowness = 1.0
        # The rest comes from its metrics.
        self.gauges: Gauges | None = None
        self.polled = Polled()
        self.foreign = 0.0  # Requests that others have open here.
        self.open_at_poll = 0
        self.most_open = math.inf  # More requests of ours would only wait there.

    def backlog(self, now: float) -> float:
        """How long new work would wait behind what has been sent."""
        left = max(self.busy_until - now, 0)
        while self.pending:
            oldest = next(iter(self.pending))
            if (overdue := now - oldest.due) <= 0:
                break
            if oldest.is_watched and overdue < _WRITE_OFF_SECONDS:
                return left + overdue
            del self.pending[oldest]
        return left

    def set_lag(self, lag: float) -> None:
        self.lag = lag
        self.slowness = math.exp(math.copysign(max(abs(lag) - _NOISE, 0), lag))


class Polled:
    """What is summed between two readings of an engine's metrics, and over many of them."""

    __slots__ = ("at", "blocked", "decode_seconds", "output", "prompts", "seconds", "sizes")

    def __init__(self) -> None:
        self.at = -math.inf
        self.seconds = 0.0  # Of the work that was sent.
        self.prompts = 0
        self.sizes: list[float] = [0, 0, 0, 0]
        self.blocked = 0.0
        self.decode_seconds = self.output = 0.0


class Work:
    """One call's work. It counts on its engine from now until `end`."""

    __slots__ = (
        *("ahead", "answered_at", "due", "held", "is_watched", "media", "prefix", "rank", "rates"),
        *("duty", "number", "seconds", "sent_at", "tokens"),
    )

    def __init__(
        self, rank: RankState, rates: PoolRates, tokens: float, media: float, now: float
    ) -> None:
        """`tokens` are to be prefilled, and `media` tokens to be encoded."""
        per_call, per_token, per_media, _ = rates.seconds.rates
        self.rank, self.rates, self.tokens, self.media = rank, rates, tokens, media
        self.is_watched = True  # Whether we will see its first token.
        self.prefix: Prefix | None = None
        self.held = 0
        self.sent_at = rates.used_at = now
        self.answered_at = 0.0
        seconds = self.seconds = (tokens * per_token + media * per_media) * rank.slowness
        self.ahead = max(rank.busy_until - now, 0)
        rank.busy_until = now + self.ahead + seconds
        self.duty, self.number = rank.duty, rank.sent + 1
        rank.sent = self.number
        rank.paced_until = max(rank.paced_until, now) + seconds / rank.duty
        self.due = rank.busy_until + per_call * rank.slowness
        rank.polled.seconds += seconds
        rank.pending[self] = None
        rank.open += 1

    def reads(self, prefix: Prefix, held: int) -> None:
        """It is indexed at once, so that prompts like it follow it while it is being read."""
        self.prefix, self.held = prefix, held
        self.rates.reuse += (prefix.ends[held] / (prefix.tokens or 1) - self.rates.reuse) / 64
        if prefix.tokens <= self.rank.cache_tokens:  # A longer one would only wipe the index.
            self.rank.index.add(prefix)

    def answered(self, now: float, prompt_tokens: int = 0, output_tokens: int = 0) -> None:
        """The first token has come, or the whole reply with its token counts."""
        rank, rates, self.answered_at = self.rank, self.rates, now
        # It cannot have stalled the streams for longer than it took, whatever we expected.
        rank.paced_until -= max(self.seconds - (now - self.sent_at), 0) / self.duty
        if self in rank.pending:
            # An engine works in order, so whatever was sent before this is no longer in the way.
            for work in list(rank.pending):
                del rank.pending[work]
                if work is self:
                    break
            rank.busy_until = now + sum([work.seconds for work in rank.pending])
        if (prefix := self.prefix) is not None:
            rank.index.trim(rank.cache_tokens / (1 + rates.others), rates.most_pieces)
            rank.polled.prompts += 1
            rank.polled.sizes = list(map(add, rank.polled.sizes, prefix.sizes))
        # Twenty samples a second are plenty, and more would only cost time.
        if now - rates.learned_at > 0.05 or rates.seconds.samples < _SETTLED_SAMPLES:
            rates.learned_at = now
            if prefix is not None and prompt_tokens:
                rates.tokens.learn(prefix.sizes, prompt_tokens)
            if self.is_watched or output_tokens:
                self._learn(now - self.sent_at, 0 if self.is_watched else output_tokens - 1)
        self.prefix = None

    def finished(self, now: float) -> None:
        """Its stream has ended well."""
        if now > self.answered_at + 0.01:
            ratio = (now - self.answered_at) / self.rates.stream_seconds
            self.rates.stream_seconds *= ratio**0.02

    def end(self) -> None:
        rank = self.rank
        rank.open -= 1
        if not self.answered_at:
            # It failed or was given up, so it must leave no trace that would turn others away.
            if rank.pending.pop(self, self) is None:
                rank.busy_until -= self.seconds
            rank.paced_until -= self.seconds / self.duty
            if self.prefix is not None and self.number == rank.sent:  # Later ones may share it.
                rank.index.remove(self.prefix.marks[self.held :])
        if not rank.open:
            rank.busy_until = rank.paced_until = 0

    def _learn(self, took: float, output: int) -> None:
        rank, fit = self.rank, self.rates.seconds
        ahead = self.ahead / rank.slowness
        share = ahead / (self.seconds / rank.slowness) if self.media and not self.tokens else 0
        tokens = self.tokens + (0 if share else ahead / fit.rates[1])
        error = fit.learn((1, tokens, self.media * (1 + share), output), took)
        if fit.samples > _SETTLED_SAMPLES:
            rank.set_lag(rank.lag + (error - rank.lag) / 8)
