"""Formats a report as tables for a terminal."""

from collections.abc import Iterator, Sequence

from epd_proxy.wire.body import Json

_RATES = {"requests_per_s": "req/s", "output_tokens_per_s": "tok/s", "goodput_per_s": "good/s"}
_TIMES = {
    "ttft_ms": "first token",
    "itl_ms": "between tokens",
    "tpot_ms": "per output token",
    "latency_ms": "whole request",
}
_COLUMNS = ("mean", "p50", "p90", "p99")
_LAG_WARNING_MS = 50


def render(report: Json) -> str:
    results = report["results"]
    blocks = [*_preamble(report), *map(_result, results)]
    if len(results) > 1 or len(results[0]["rounds"]) > 1:
        blocks.append(_comparison(results))
    return "\n\n".join(blocks)


def _preamble(report: Json) -> Iterator[str]:
    if simulation := report["simulation"]:
        pools, model = (
            ", ".join(f"{key} {value:g}" for key, value in simulation[name].items())
            for name in ("pools", "latency_model")
        )
        yield (
            f"The workers are simulated ({pools}): no model runs.\n"
            f"Assumed latency model (costs in seconds): {model}"
        )
    work, objective = report["workload"], report["objective"]
    source = work["image_dir"] or "{}x{}".format(*work["image_size"])
    yield (
        f"Requests: {work['requests']} a run; turns: {work['turns']}; "
        f"pictures a turn: {work['images']} ({source}, {work['repeat_share']:.0%} repeated); "
        f"seed: {work['seed']}\n"
        f"Good: first token within {objective['ttft_ms']:g} ms, "
        f"then {objective['tpot_ms']:g} ms a token"
    )


def _load(result: Json) -> str:
    rate = result["rate_per_s"]
    return f"rate {rate:g}/s" if rate else f"concurrency {result['concurrency']}"


def _result(result: Json) -> str:
    lines = [
        f"{result['url']}, model {result['model']}, {_load(result)}",
        f"{result['completed']} completed, {result['failed']} failed in "
        f"{result['duration_s']:,.1f} s: "
        + ", ".join(f"{result[key]:,.2f} {unit}" for key, unit in _RATES.items()),
    ]
    times = {label: result[key] for key, label in _TIMES.items() if result[key]}
    times |= {f"stage: {name}": spread for name, spread in result["stages_ms"].items()}
    if times:
        rows = [[name, *(f"{ms[c]:,.1f}" for c in _COLUMNS)] for name, ms in times.items()]
        lines.append(_table([["ms", *_COLUMNS], *rows]))
    for failure in result["failures"]:
        example = "".join(c if c.isprintable() else " " for c in failure["example"])
        lines.append(f"{failure['count']} failed, {failure['kind']}: {example}".rstrip(": "))
    if (lag := result["max_send_lag_ms"]) > _LAG_WARNING_MS:
        lines.append(f"The load generator ran up to {lag:,.0f} ms late; the times include that.")
    return "\n".join(lines)


def _comparison(results: list[Json]) -> str:
    rows = [["", "failed", "req/s", "good/s", "first token p50, ms", "first token p99, ms"]]
    for result in results:
        figures = zip(*map(_headline, [result, *result["rounds"]]), strict=True)
        cells = [_with_range(pooled, rounds) for pooled, *rounds in figures]
        rows.append([f"{result['url']}, {_load(result)}", str(result["failed"]), *cells])
    count = len(results[0]["rounds"])
    note = f"\nIn brackets: the lowest and highest of {count} rounds." if count > 1 else ""
    return _table(rows) + note


def _headline(summary: Json) -> list[float | None]:
    ttft = summary["ttft_ms"] or {}
    return [summary["requests_per_s"], summary["goodput_per_s"], ttft.get("p50"), ttft.get("p99")]


def _with_range(pooled: float | None, rounds: Sequence[float | None]) -> str:
    if pooled is None:
        return "-"
    known = [value for value in rounds if value is not None]
    digits = 2 if pooled < 10 else 1
    middle, low, high = (f"{value:,.{digits}f}" for value in (pooled, min(known), max(known)))
    return f"{middle} ({low}-{high})" if len(rounds) > 1 else middle


def _table(rows: list[list[str]]) -> str:
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join(
        "  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in rows
    )
