"""What one process's scheduler tells the others, so that together they act as one.

A batch may be lost, late or repeated. Times are on the sender's own clock.
"""

import math
from typing import Annotated

from msgspec import Meta, Struct

from epd_proxy.scheduling.engines import Work
from epd_proxy.scheduling.prefixes import Amount, PrefixBlocks
from epd_proxy.scheduling.queue import Waiter
from epd_proxy.tenants.directory import Tenant

SUMMARY_SECONDS, CLAIM_SECONDS = 0.5, 0.1
_MOST_CLAIMS = 16

Number = Annotated[float, Meta(ge=-1e15, le=1e15)]


class _Record(Struct, array_like=True, gc=False):
    pass


class CallBegan(_Record, tag=0):
    call: int
    at: Number
    engine: int
    tokens: Amount
    is_watched: bool
    amounts: tuple[Amount, Amount, Amount, Amount]  # Each process applies its own costs to these.
    prompt: PrefixBlocks | None
    cached_blocks: Annotated[int, Meta(ge=0)]

    def __post_init__(self) -> None:
        if (
            self.prompt
            and not self.cached_blocks <= len(self.prompt.hashes) == len(self.prompt.ends) - 1
        ):
            raise ValueError("the blocks do not add up")


class CallAnswered(_Record, tag=1):
    call: int
    at: Number
    tokens: tuple[Annotated[int, Meta(ge=0)], Annotated[int, Meta(ge=0)]]


class CallEnded(_Record, tag=2):
    call: int
    at: Number
    is_whole: bool


class Charge(_Record, tag=3):
    tenant: str
    encodes: bool
    tokens: Number
    is_turn: bool


class Jump(_Record, tag=6):
    """A request has jumped the queue, so its tenant's next jump must wait this long."""

    tenant: str
    encodes: bool
    seconds: Annotated[float, Meta(ge=0, le=1e6)]


class Claim(_Record):
    """A request at the head of the sender's queue."""

    tenant: str
    encodes: bool
    is_aged: bool
    priority: Number
    is_late: bool
    arrived_at: Number
    seconds: Amount
    awaited: list[int]
    gives_way: bool
    since: Number  # When the oldest request of its lane began to wait.
    work: Amount  # The seconds of work in that lane.


class Claims(_Record, tag=4):
    """These claims replace the sender's earlier ones."""

    claims: Annotated[list[Claim], Meta(max_length=_MOST_CLAIMS)]


class Summary(_Record, tag=5):
    """Repairs the effect of lost batches, and shows that the sender is alive."""

    # Each open call, with its engine, its prompt's tokens and whether it has been answered.
    calls: dict[int, tuple[int, Amount, bool]]
    tenants: list[str]  # The tenants that have sent a request since the last summary.


Record = CallBegan | CallAnswered | CallEnded | Charge | Jump | Claims | Summary


class News(_Record):
    number: int
    at: Number
    records: list[Record]


class Journal:
    """Collects the next batch of news. A process with no peers has no journal."""

    def __init__(self) -> None:
        self.has_news = False
        self.tenants: set[Tenant] = set()
        self._records: list[Record] = []
        self._calls: dict[Work, int] = {}
        self._claims: list[Claim] = []
        self._last_call = self._number = 0
        self._summed_at = self._claimed_at = self._busy_at = -math.inf

    def began(self, work: Work, now: float) -> None:
        call = self._calls[work] = self._last_call = self._last_call + 1
        prompt, engine = work.prompt, work.engine.name
        blocks = (
            PrefixBlocks(prompt.hashes, prompt.ends, prompt.tokens, prompt.sizes)
            if prompt
            else None
        )
        self.add(
            CallBegan(
                call,
                now,
                engine,
                work.tokens,
                work.is_watched,
                work.amounts,
                blocks,
                work.cached_blocks,
            )
        )

    def answered(self, work: Work, now: float, tokens: tuple[int, int]) -> None:
        if call := self._calls.get(work):
            self.add(CallAnswered(call, now, tokens))

    def ended(self, work: Work, now: float, is_whole: bool, is_awaited: bool) -> None:
        """Records a call's end. That is urgent only if the call failed or a request is held."""
        if call := self._calls.pop(work, 0):
            self._records.append(CallEnded(call, now, is_whole))
            self.has_news |= is_awaited or not work.answered_at

    def add(self, record: Record) -> None:
        self._records.append(record)
        self.has_news = True

    def claim(self, waiters: list[Waiter]) -> None:
        """Tells peers of the `waiters` that have had their turn, in order, and are still held."""
        firsts: dict[object, Waiter] = {}  # A second claim on the same engines would add nothing.
        for each in waiters:
            firsts.setdefault((each.lane, *each.plan.awaited), each)
        claims = [_claim(each) for each in [*firsts.values()][:_MOST_CLAIMS]]
        if claims != self._claims:
            self._claims, self._claimed_at, self.has_news = claims, -math.inf, True

    def sum_up_soon(self) -> None:
        self._summed_at, self.has_news = -math.inf, True

    def take(self, now: float) -> News | None:
        """The next batch. Call it at once if `has_news`, and otherwise every `CLAIM_SECONDS`."""
        records, self._records, self.has_news = self._records, [], False
        if now - self._claimed_at > CLAIM_SECONDS / 2:
            records.append(Claims(self._claims))
            self._claimed_at = now if self._claims else math.inf
        if records or self._calls:
            self._busy_at = now
        is_idle = now - self._busy_at > 2 * SUMMARY_SECONDS  # Peers then forget us, as they should.
        if now - self._summed_at >= SUMMARY_SECONDS and not is_idle:
            calls = {
                n: (w.engine.name, w.tokens, w.answered_at > 0) for w, n in self._calls.items()
            }
            records.append(Summary(calls, [tenant.name for tenant in self.tenants]))
            self._summed_at, self.tenants = now, set()
        self._number += bool(records)
        return News(self._number, now, records) if records else None


def _claim(waiter: Waiter) -> Claim:
    job = waiter.job
    return Claim(
        job.tenant.name,
        waiter.lane.key.encodes,
        job.is_aged,
        max(-1e15, min(job.priority, 1e15)),
        job.is_late,
        job.arrived_at,
        0 if job.is_late else waiter.order[3],
        [engine.name for engine in waiter.plan.awaited],
        job.gives_way,
        min(waiter.lane.since, waiter.since),
        waiter.lane.work,
    )
