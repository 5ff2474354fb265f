"""The status page, and the figures that it asks for every second."""

from collections import Counter
from collections.abc import Mapping
from importlib.resources import files
from typing import Any

from epd_proxy.telemetry.snapshots import Snapshot

_STATES = ("up", "reduced", "backed_off", "ejected")
PAGE_HEADERS = {
    "Content-Type": "text/html; charset=utf-8",
    "Content-Security-Policy": "default-src 'none'; connect-src 'self'; img-src data:; "
    "script-src 'unsafe-inline'; style-src 'unsafe-inline'; frame-ancestors 'none'",
}


def page() -> bytes:
    return files(__package__).joinpath("status.html").read_bytes()


def page_data(snapshot: Snapshot, reasons: Mapping[str, str]) -> dict[str, Any]:
    """`reasons` gives the words for each value of the `reason` label."""
    series = snapshot.series
    # Processes may disagree about a worker, and then the worst state is shown.
    states = {
        labels[:3]: {"state": labels[3], "reason": reasons.get(labels[4]), "state_seconds": seconds}
        for _, labels, seconds in sorted(
            (_STATES.index(labels[3]), labels, seconds)
            for (name, labels), seconds in series.items()
            if name == "epd_worker_state_seconds"
        )
    }

    def total_by(name: str, part: slice) -> Counter[str]:
        totals: Counter[str] = Counter()
        for (each, labels), value in series.items():
            if each == name:
                totals[" ".join(labels[part])] += value
        return totals

    failures, workers = total_by("epd_retries_total", slice(3)), []
    for (name, labels), is_up in series.items():
        if name == "epd_worker_up":
            *buckets, seconds = series.get(("epd_call_seconds", labels), [0])
            workers.append(
                dict(zip(("fleet", "stage", "url"), labels, strict=True))
                | states[labels]
                | {"up": bool(is_up), "load": series["epd_worker_load", labels]}
                | {"calls": sum(buckets), "seconds": seconds, "retries": failures[" ".join(labels)]}
            )
    return {
        "in_flight": series.get(("epd_in_flight", ()), 0),
        "queued": series.get(("epd_queued", ()), 0),
        "statuses": dict(total_by("epd_requests_total", slice(1, 2))),
        "items": dict(total_by("epd_media_items_total", slice(1, 2))),
        "spared_bytes": total_by("epd_spared_bytes_total", slice(0)).total(),
        "workers": workers,
        "recent": [
            {**summary, "items": dict(Counter(item["outcome"] for item in summary["items"]))}
            for summary in snapshot.recent
        ],
    }
