"""Statistics over rounds, and tables that read well in a terminal and paste into Markdown."""

from collections.abc import Sequence
from statistics import median, quantiles


def p99(values: Sequence[float]) -> float:
    return quantiles(values, n=100, method="inclusive")[-1]


def spread(values: Sequence[float]) -> dict[str, float]:
    return {"median": median(values), "min": min(values), "max": max(values)}


def shown(values: dict[str, float], digits: int = 2) -> str:
    return "{median:,.{0}f} ({min:,.{0}f}-{max:,.{0}f})".format(digits, **values)


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
