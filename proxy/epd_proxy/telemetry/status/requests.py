"""The requests that the page can show. The failed and the slow outlast the rest."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator
from heapq import nlargest
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from epd_proxy.telemetry.recorder import Trace

KINDS = ("recent", "running", "failed", "slow")
_RECENT, _TROUBLED = 128, 200  # Keeping 1,000 recent ones made a small request 5% dearer.
_SLOWEST, _PERIOD_SECONDS, _PERIODS = 10, 300, 12
SHOWN = 30

Summary = dict[str, Any]


class Query(NamedTuple):
    kind: str = "recent"
    search: str = ""  # A part of a request's id. It searches every kind.

    def best(self, summaries: Iterable[Summary]) -> list[Summary]:
        """The newest, but the oldest of the running and the slowest of the slow."""
        if self.search:
            return nlargest(SHOWN, summaries, lambda s: (s["request_id"] == self.search, s["time"]))
        if self.kind in ("running", "slow"):
            return nlargest(SHOWN, summaries, lambda summary: summary["ms"])
        return nlargest(SHOWN, summaries, lambda summary: summary["time"])


class RequestBook:
    def __init__(self) -> None:
        self._recent: deque[Trace] = deque(maxlen=_RECENT)
        # These are apart, so that a flood of refusals cannot push out the one that crashed.
        self._failed: deque[Trace] = deque(maxlen=_TROUBLED)
        self._refused: deque[Trace] = deque(maxlen=_TROUBLED)
        self._retried: deque[Trace] = deque(maxlen=_TROUBLED)
        self._slow: dict[float, set[Trace]] = {}  # By the period in which they ended.

    def add(self, ended: list[Trace], now: float) -> None:
        self._recent.extend(ended)
        for trace in ended:
            if trace.status >= 500:
                self._failed.append(trace)
            elif trace.status >= 400 and not trace.has_hung_up:
                self._refused.append(trace)
            elif trace.retries or trace.resumes:
                self._retried.append(trace)
        period = now // _PERIOD_SECONDS
        rivals = [*self._slow.get(period, ()), *ended]
        # The longest are mostly long answers, so those that waited longest are kept too.
        self._slow[period] = {
            *sorted(rivals, key=attrgetter("took"))[-_SLOWEST:],
            *sorted(filter(attrgetter("ttft"), rivals), key=attrgetter("ttft"))[-_SLOWEST:],
        }
        self._slow = {at: kept for at, kept in self._slow.items() if at > period - _PERIODS}

    def find(self, query: Query) -> Iterator[Trace]:
        slow = [trace for kept in self._slow.values() for trace in kept]
        troubled = [*self._failed, *self._refused, *self._retried]
        if query.search:
            every = {*self._recent, *troubled, *slow}
            found = [trace for trace in every if query.search in trace.request_id]
            yield from nlargest(SHOWN, found, lambda t: (t.request_id == query.search, t.began_at))
        elif query.kind == "slow":
            yield from nlargest(SHOWN, slow, attrgetter("took"))
        elif query.kind == "failed":
            for kept in (self._failed, self._refused, self._retried):
                yield from list(kept)[-SHOWN:]
        elif query.kind == "recent":
            yield from list(self._recent)[-SHOWN:]
