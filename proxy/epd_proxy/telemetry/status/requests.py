"""The requests that the page can show. The failed and the slow outlast the rest."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from heapq import nlargest
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

from epd_proxy.telemetry.trace import Trace

KINDS = ("recent", "running", "failed", "slow")
SHOWN = 30
_RECENT = 128  # Keeping 1,000 made a small request 5% more costly.
_TENANTS = 128
# The rest of these limits are for each tenant.
_OWN_RECENT, _TROUBLED = 16, 100
_SLOWEST, _PERIOD_SECONDS, _PERIODS = 5, 300, 12
_LONG_ID = 8  # A shorter id would be found within other ids by chance.

Summary = dict[str, Any]


class Query(NamedTuple):
    kind: str = "recent"
    search: str = ""  # A part of an id. A search covers every kind.
    tenant: str | None = None
    status: str = ""  # Such as 502, or 5 for all server errors.

    def matches(self, trace: Trace, *, is_running: bool = False) -> bool:
        if self.tenant is not None and trace.tenant != self.tenant:
            return False
        if self.status and (is_running or not str(trace.status).startswith(self.status)):
            return False
        # Workers put our id within their own, in replies and in their logs.
        is_within = len(trace.request_id) >= _LONG_ID and trace.request_id in self.search
        return is_within or self.search in trace.request_id or self.search in (trace.reply_id or "")

    def best(self, summaries: Iterable[Summary]) -> list[Summary]:
        """The requests to show: the longest for `running` and `slow`, and otherwise the newest."""
        if self.search:
            return nlargest(SHOWN, summaries, lambda s: (s["request_id"] == self.search, s["time"]))
        if self.kind in ("running", "slow"):
            return nlargest(SHOWN, summaries, itemgetter("ms"))
        newest = sorted(summaries, key=itemgetter("time"), reverse=True)
        if self.kind != "failed":
            return newest[:SHOWN]
        # Server errors keep half of the places, however many refusals have come since.
        errors = [id(each) for each in newest if each["status"] >= 500][: SHOWN // 2]
        shown = sorted(newest, key=lambda each: id(each) not in errors)[:SHOWN]
        return sorted(shown, key=itemgetter("time"), reverse=True)


class _OfTenant:
    def __init__(self) -> None:
        self.recent: deque[Trace] = deque(maxlen=_OWN_RECENT)
        # Separate queues, so that a flood of refusals cannot push out a server error.
        self.failed, self.refused, self.retried = (deque[Trace]([], _TROUBLED) for _ in range(3))
        self.slow: dict[float, set[Trace]] = {}  # By the period in which they ended.

    def add(self, ended: list[Trace], period: float) -> None:
        self.recent.extend(ended)
        for trace in ended:
            if trace.status >= 500:
                self.failed.append(trace)
            elif trace.status >= 400 and not trace.has_hung_up:
                self.refused.append(trace)
            elif trace.retries or trace.resumes:
                self.retried.append(trace)
        rivals = [*self.slow.get(period, ()), *ended]
        # The longest requests are mostly long answers, so the slowest first tokens are kept too.
        self.slow[period] = {
            *sorted(rivals, key=attrgetter("took"))[-_SLOWEST:],
            *sorted(filter(attrgetter("ttft"), rivals), key=attrgetter("ttft"))[-_SLOWEST:],
        }


class RecentRequests:
    def __init__(self) -> None:
        self._recent: deque[Trace] = deque(maxlen=_RECENT)
        self._tenants: dict[str | None, _OfTenant] = {}  # The longest idle tenant is first.
        self._period = 0.0

    def add(self, ended: list[Trace], now: float) -> None:
        self._recent.extend(ended)
        by_tenant, period = defaultdict(list), now // _PERIOD_SECONDS
        for trace in ended:
            by_tenant[trace.tenant].append(trace)
        for tenant, traces in by_tenant.items():
            own = self._tenants.pop(tenant) if tenant in self._tenants else _OfTenant()
            self._tenants[tenant] = own
            own.add(traces, period)
            if len(self._tenants) > _TENANTS:
                del self._tenants[next(iter(self._tenants))]
        for own in self._tenants.values() if period != self._period else ():
            own.slow = {at: kept for at, kept in own.slow.items() if at > period - _PERIODS}
        self._period = period

    def find(self, query: Query) -> Iterator[Trace]:
        tenants = self._tenants.values()
        slow = {trace for own in tenants for kept in own.slow.values() for trace in kept}
        errors = {trace for own in tenants for trace in own.failed}
        others = {trace for own in tenants for trace in (*own.refused, *own.retried)}
        every = {
            *self._recent,
            *(t for own in tenants for t in own.recent),
            *slow,
            *errors,
            *others,
        }
        kinds = {"recent": [every], "failed": [errors, others], "slow": [slow], "running": []}

        def rank(trace: Trace) -> tuple[bool, float]:
            is_by_length = query.kind == "slow" and not query.search
            return trace.request_id == query.search, trace.took if is_by_length else trace.began_at

        for traces in [every] if query.search else kinds[query.kind]:
            yield from nlargest(SHOWN, filter(query.matches, traces), rank)
