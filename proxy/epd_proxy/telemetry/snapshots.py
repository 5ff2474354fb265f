"""A process's telemetry at one moment, as plain values that can be summed over processes."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from epd_proxy.telemetry.metrics import METRICS, Series, of_workers

RECENT_REQUESTS = 30
_MERGED_BY: dict[str, Any] = {
    **dict.fromkeys(("epd_worker_up", "epd_state_up"), min),
    "epd_quota_used_ratio": max,
    **dict.fromkeys(("epd_worker_state_seconds", "epd_store_bytes", "epd_store_entries"), max),
}


class Snapshot(NamedTuple):
    series: Series
    recent: list[dict[str, Any]]  # The newest request comes first.

    def workers_up(self) -> set[str]:
        return {
            key[1][2] for key, is_up in self.series.items() if key[0] == "epd_worker_up" and is_up
        }


def merge(snapshots: Sequence[Snapshot]) -> Snapshot:
    total: Series = {}
    for snapshot in snapshots:
        for key, value in snapshot.series.items():
            if key not in total:
                total[key] = value
            elif isinstance(value, list):
                total[key] = list(map(operator.add, total[key], value))
            else:
                total[key] = _MERGED_BY.get(key[0], operator.add)(total[key], value)
    recent = [summary for snapshot in snapshots for summary in snapshot.recent]
    recent.sort(key=lambda summary: -summary["time"])
    return Snapshot(total, recent[:RECENT_REQUESTS])


def within(snapshot: Snapshot, current: Snapshot) -> Snapshot:
    """Without the series of workers that `current` no longer has."""
    workers = {labels for name, labels in current.series if name == "epd_worker_up"}
    return Snapshot(of_workers(snapshot.series, workers), snapshot.recent)


def counted_only(snapshot: Snapshot) -> Snapshot:
    series = {key: v for key, v in snapshot.series.items() if METRICS[key[0]].kind != "gauge"}
    return Snapshot(series, snapshot.recent)
