"""Sums, rates and percentiles of the metrics, as Prometheus would give them."""

from bisect import bisect_left
from collections import defaultdict
from itertools import accumulate
from typing import Any, Self

from epd_proxy.telemetry.metrics import METRICS, Labels, Series
from epd_proxy.telemetry.snapshots import risen

_OPEN = ("epd_fleet_in_flight", "epd_tenant_in_flight", "epd_tenant_open_tokens")


class Figures:
    """A label that is given as None matches any value."""

    def __init__(self, series: Series, seconds: float = 0) -> None:
        self.series = series
        self.seconds = seconds  # The time that the counters cover, if `since` made them.
        # By name and first labels, so that asking about each of many workers is not quadratic.
        self._index: dict[tuple[str, Labels], list[tuple[Labels, Any]]] = defaultdict(list)
        for (name, labels), value in series.items():
            for start in {(), labels[:1], labels[:3]}:
                self._index[name, start].append((labels, value))

    def since(self, earlier: Series, seconds: float) -> Self:
        """The rise of the counters since `earlier`, and of the gauges of open requests."""
        begun = {k: v - earlier.get(k, 0) for k, v in self.series.items() if k[0] in _OPEN}
        return type(self)(risen(self.series, earlier) | begun, seconds)

    def total(self, name: str, *labels: str | None) -> float:
        """The sum of the matching series. A histogram gives its number of samples."""
        values = (value for _, value in self._matching(name, labels))
        return float(sum(sum(each[:-1]) if isinstance(each, list) else each for each in values))

    def by(self, name: str, place: int, *labels: str | None) -> dict[str, float]:
        """The totals for each value of the label in that place."""
        totals: dict[str, float] = defaultdict(int)
        for own, value in self._matching(name, labels):
            totals[own[place]] += value
        return dict(totals)

    def rate(self, amount: float) -> float:
        return max(amount, 0) / self.seconds if self.seconds else 0

    def mean(self, name: str, *labels: str | None) -> float | None:
        count = self.total(name, *labels)
        return sum(v[-1] for _, v in self._matching(name, labels)) / count if count > 0 else None

    def over(self, bound: float, name: str, *labels: str | None) -> float:
        """Counts the samples that are surely above `bound`, because their whole bucket is."""
        first = bisect_left(METRICS[name].buckets, bound) + 1
        return float(sum(sum(counts[first:-1]) for _, counts in self._matching(name, labels)))

    def quantile(self, part: float, name: str, *labels: str | None) -> float | None:
        counts = [
            sum(each)
            for each in zip(*(v[:-1] for _, v in self._matching(name, labels)), strict=True)
        ]
        bounds, wanted = (0, *METRICS[name].buckets), part * sum(counts)
        for place, below in enumerate(accumulate(counts) if wanted > 0 else ()):
            if below >= wanted:
                low, high = bounds[place], bounds[min(place + 1, len(bounds) - 1)]
                return float(high - (high - low) * (below - wanted) / counts[place])
        return None

    def _matching(self, name: str, labels: tuple[str | None, ...]) -> list[tuple[Labels, Any]]:
        given = labels[: labels.index(None)] if None in labels else labels
        start: Any = given[:3] if len(given) >= 3 else given[:1]
        return [
            (own, value)
            for own, value in self._index.get((name, start), ())
            if all(wanted in (None, each) for wanted, each in zip(labels, own, strict=False))
        ]


def outcomes(statuses: dict[str, float]) -> tuple[float, float, float]:
    """From counts by status: all requests, those that we failed, and those that got a 429."""
    failed = sum(count for status, count in statuses.items() if status.startswith("5"))
    return sum(statuses.values()), failed, statuses.get("429", 0)
