"""Formats a plan for a terminal."""

import textwrap

from epd_proxy.loadgen.text import TIME_LABELS, table
from epd_proxy.planning.card import Costs
from epd_proxy.planning.layouts import Layout
from epd_proxy.planning.recording import Item
from epd_proxy.planning.report import LISTED
from epd_proxy.planning.roofline import ALLOWANCE
from epd_proxy.wire.body import Json

_WIDTH = 100


def render(report: Json) -> str:
    warnings = [_wrapped(f"- {warning}", "  ") for warning in report["warnings"]]
    basis = _fit(report) if "fit" in report else _estimate(report)
    layouts = _layouts(report) if report["has_advice"] else ""
    blocks = [basis, layouts, _wrapped(report["advice"]), "\n".join(warnings)]
    return "\n\n".join(filter(None, blocks))


def layout_of(entry: Json) -> Layout:
    return Layout(entry["encode"], entry["prefill"], entry["decode"])


def shortlist(report: Json, count: int) -> list[Json]:
    """The best layouts, and plain workers whatever their rank."""
    entries = enumerate(report["layouts"])
    return [each for place, each in entries if place < count or not layout_of(each).is_split]


def _wrapped(text: str, indent: str = "") -> str:
    return textwrap.fill(text, _WIDTH, subsequent_indent=indent, break_on_hyphens=False)


def _estimate(report: Json) -> str:
    about, costs = report["estimate"], report["costs"]
    worker = f"workers of {about['tp']} x {about['card']}" if about["tp"] > 1 else about["card"]
    step, prompt = costs["decode_ms"]["1x1024"], costs["prefill_ms"]["2048"]
    picture = costs["encode_ms"].get("400")
    encoding = f" A picture of 400 tokens takes {picture:,.0f} ms." if picture else ""
    return _wrapped(
        f"An estimate for {about['model']} on {worker}. A worker holds {costs['kv_tokens']:,} "
        f"tokens of KV cache. Its kernels take {step:.3g} ms for one answer's token, and "
        f"{prompt:,.0f} ms for a prompt of 2,048.{encoding} The plan allows "
        f"{ALLOWANCE - 1:.0%} more."
    )


def _fit(report: Json) -> str:
    log, fit = report["log"], report["fit"]
    ms = {name: 1000 * seconds for name, seconds in fit["costs_s"].items()}
    costs, megapixel = Costs(**fit["costs_s"]), Item(0, 10**6, 0)
    part = f"the busiest {log['requests_used']:,} of " * (log["requests_used"] < log["requests"])
    heading = (
        f"Fitted to {part}{log['requests']:,} requests, at {log['rate_per_s']:.3g} a second on "
        f"{layout_of(log)}, with a median error of {fit['median_error']:.1%}. A step takes "
        f"{ms['step']:.3g} ms and {ms['decode_sequence']:.2g} ms for each answer, 1,000 prompt "
        f"tokens take {1000 * costs.prefill(1000):,.0f} ms, and encoding a megapixel "
        f"{1000 * costs.encoding([megapixel]):,.0f} ms, after "
        f"{ms['front_end_token'] * megapixel.tokens:,.0f} ms of preprocessing."
    )
    rows = [["ms, p50 / p90", "in the log", "replayed on the model"]]
    for name in fit["logged"]:
        rows.append(
            [TIME_LABELS[name], _pair(fit["logged"][name]), _pair(fit["replayed"].get(name))]
        )
    return f"{_wrapped(heading)}\n\n{table(rows)}"


def _layouts(report: Json) -> str:
    settings, entries = report["settings"], shortlist(report, LISTED)
    heading = (
        f"Capacity is the rate at which {settings['in_time']:.0%} of requests get their first "
        f"token within {settings['ttft']:g} s and the others at {settings['tpot']:g} s each. "
        f"It assumes bypass: {'auto' if settings['bypass'] else 'never'}, and "
        f"{'that' if settings['hold'] else 'no'} objective in the proxy's configuration."
    )
    rows = [["layout", "requests a second", "range", "per worker", "busiest"]]
    if rate := settings["rate_per_s"]:
        rows[0] += [f"in time at {rate:g}/s", "first token, ms", "per token, ms"]
    for each in entries:
        capacity, layout = each["capacity_per_s"], layout_of(each)
        row = [str(layout), f"{'' if each['simulated'] else '~'}{_rate(capacity)}"]
        row += [
            " to ".join(map(_rate, each["capacity_range_per_s"])),
            f"{capacity / each['cost']:,.2f}",
        ]
        row.append("preprocessing" if each["limited_by_preprocessing"] else each["busiest"] or "")
        if times := each.get("at_rate"):
            row += [
                f"{times['in_time']:.0%}",
                *(_pair(times.get(n)) for n in ("ttft_ms", "tpot_ms")),
            ]
        rows.append(row)
    lines = [_wrapped(heading), "", table(rows)]
    if rate:
        lines.append("Times are p50 / p90.")
    if not all(each["simulated"] for each in entries):
        lines.append("A figure with ~ is estimated from a similar layout.")
    if more := len(report["layouts"]) - len(entries):
        lines.append(f"--json has the other {more}.")
    return "\n".join(lines)


def _rate(rate: float) -> str:
    return f"{rate:,.1f}" if rate >= 1 else f"{rate:.2g}"


def _pair(times: Json | None) -> str:
    if times is None:
        return "-"
    return " / ".join(f"{times[p]:,.{int(times[p] < 100)}f}" for p in ("p50", "p90"))
