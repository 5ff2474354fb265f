"""Plots a sweep over request rates. This needs the `bench` extra."""

import math
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from epd_proxy.wire.body import Json

#: Each panel's title, unit, and the keys of its solid and its dashed line.
_PANELS = (
    ("Goodput (dashed: throughput)", "requests a second", "goodput_per_s", "requests_per_s"),
    ("First token, p50 (dashed: p99)", "ms", "ttft_ms.p50", "ttft_ms.p99"),
    ("Between tokens, p50 (dashed: p99)", "ms", "itl_ms.p50", "itl_ms.p99"),
)


def draw(report: Json, file: Path) -> None:
    figure = Figure(figsize=(13, 4.4), layout="constrained")
    by_url: dict[str, list[Json]] = {}
    swept = (result for result in report["results"] if result["rate_per_s"])
    for result in sorted(swept, key=lambda result: result["rate_per_s"]):
        by_url.setdefault(result["url"], []).append(result)
    for axes, (title, unit, solid, dashed) in zip(figure.subplots(1, 3), _PANELS, strict=True):
        for number, (url, results) in enumerate(by_url.items()):
            failed = sum(result["failed"] for result in results)
            label = "simulated workers" if report["simulation"] else url
            _line(axes, results, solid, f"C{number}", "o-", f"{label} ({failed} failed)")
            _line(axes, results, dashed, f"C{number}", ".--", None)
        axes.set(title=title, xlabel="offered requests a second", ylabel=unit)
        axes.set_xlim(left=0)
        axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
        axes.grid(alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
    entries = figure.axes[0].get_legend_handles_labels()
    figure.legend(*entries, loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(file, dpi=130)


def _line(
    axes: Axes, results: list[Json], key: str, colour: str, style: str, label: str | None
) -> None:
    rates = [result["rate_per_s"] for result in results]
    axes.plot(rates, [_value(result, key) for result in results], style, color=colour, label=label)
    rounds = [[_value(summary, key) for summary in result["rounds"]] for result in results]
    low, high = list(map(min, rounds)), list(map(max, rounds))
    axes.fill_between(rates, low, high, color=colour, alpha=0.12, linewidth=0)


def _value(summary: Json, key: str) -> float:
    name, _, rank = key.partition(".")
    value = summary[name]
    return math.nan if value is None else float(value[rank] if rank else value)
