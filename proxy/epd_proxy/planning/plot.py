"""Plots the capacity of the best layouts. This needs the `bench` extra."""

from pathlib import Path

from matplotlib.figure import Figure

from epd_proxy.planning.text import layout_of, shortlist
from epd_proxy.wire.body import Json

_BARS = 12
_COLOURS = {None: "0.6", "encode": "C0", "prefill": "C1", "decode": "C2", "preprocessing": "C3"}


def draw(report: Json, file: Path) -> None:
    entries, settings = shortlist(report, _BARS), report["settings"]
    figure = Figure(figsize=(8, 1.4 + 0.26 * len(entries)), layout="constrained")
    axes = figure.subplots()
    for place, each in enumerate(entries):
        kind = "preprocessing" if each["limited_by_preprocessing"] else each["busiest"]
        label = f"{kind} is busiest" if kind else "plain workers"
        bars = axes.barh(place, each["capacity_per_s"], color=_COLOURS[kind], label=label)
        axes.bar_label(bars, fmt="{:,.1f}" if each["simulated"] else "~{:,.1f}", padding=3)
    if settings["rate_per_s"]:
        axes.axvline(settings["rate_per_s"], color="black", linestyle=":", label="the rate wanted")
    axes.set_yticks(range(len(entries)), [str(layout_of(each)) for each in entries])
    axes.invert_yaxis()
    axes.set_xlabel(
        f"Predicted requests a second, with {settings['in_time']:.0%} within "
        f"{settings['ttft']:g} s and then {settings['tpot']:g} s a token"
    )
    axes.spines[["top", "right"]].set_visible(False)
    handles, labels = axes.get_legend_handles_labels()
    legend = dict(zip(labels, handles, strict=True))
    figure.legend(legend.values(), legend, loc="outside upper center", ncols=5, frameon=False)
    figure.savefig(file, dpi=110)
