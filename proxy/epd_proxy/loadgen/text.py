"""Formats a report as tables for a terminal."""

from collections.abc import Iterator, Sequence

from epd_proxy.wire.body import Json

_RATES = {"requests_per_s": "req/s", "output_tokens_per_s": "tok/s", "goodput_per_s": "good/s"}
TIME_LABELS = {
    "ttft_ms": "first token",
    "itl_ms": "between tokens",
    "tpot_ms": "per output token",
    "latency_ms": "whole request",
}
_OBJECTIVE_TIMES = ("ttft_ms", "tpot_ms")
_COLUMNS = ("mean", "p50", "p90", "p99")
_LAG_WARNING_MS = 50


def render(report: Json) -> str:
    results = report["results"]
    if report["capacity"]:
        searches = (_search(found, results) for found in report["capacity"])
        return "\n\n".join([*_preamble(report), *searches])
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
    traffic = _trace(report["trace"]) if report["trace"] else _workload(work)
    count = "" if report["capacity"] else f"; requests in a run: {work['requests']}"
    yield (
        f"{traffic}\nSeed: {work['seed']}{count}\n"
        f"Good: first token within {objective['ttft_ms']:g} ms, "
        f"then {objective['tpot_ms']:g} ms a token"
    )


def _workload(work: Json) -> str:
    source = work["image_dir"] or "{}x{}".format(*work["image_size"])
    facts = [f"Turns: {work['turns']}", f"pictures a turn: {work['images']} ({source})"]
    if work["videos"]:
        facts.append(f"videos a turn: {work['videos']} ({work['video_frames']} frames)")
    facts.append(f"repeated: {work['repeat_share']:.0%}")
    if any(lengths := work["prompt_tokens"]):
        facts.append(f"tokens a turn: {'-'.join(map(str, dict.fromkeys(lengths)))}")
    if work["prefix_tokens"]:
        facts.append(f"shared prefixes: {work['prefixes']} of {work['prefix_tokens']} tokens")
    return "; ".join(facts)


def _trace(trace: Json) -> str:
    facts = [f"Trace: {trace['file']}", f"{trace['requests']:,} requests"]
    if rate := trace["rate_per_s"]:
        facts.append(f"recorded at {rate:.3g}/s")
    return "\n".join(["; ".join(facts + _tokens(trace)), *trace["notes"]])


def _tokens(figures: Json) -> list[str]:
    means = {kind: figures[f"{kind}_tokens"] for kind in ("prompt", "output")}
    return [f"{each['mean']:,.1f} {kind} tokens a request" for kind, each in means.items() if each]


def _search(found: Json, results: list[Json]) -> str:
    idle, *trials = (result for result in results if result["url"] == found["url"])
    trials.sort(key=lambda trial: trial["rate_per_s"])
    rows = [["", "sent", "failed", "in time", "first token p90, ms", "a token p90, ms", "holds"]]
    for result in (idle, *trials):
        sent = result["completed"] + result["failed"]
        times = (f"{ms['p90']:,.1f}" if (ms := result[key]) else "-" for key in _OBJECTIVE_TIMES)
        holds = {None: "", True: "yes", False: "no"}[result.get("holds")]
        share = f"{result['met_objective'] / sent:.0%}"
        rows.append([_load(result), str(sent), str(result["failed"]), share, *times, holds])
    # The gentlest load that did not hold shows what limits the server.
    limit = next((trial for trial in trials if not trial["holds"]), idle)
    heading = f"{idle['url']}, model {idle['model']}"
    return "\n".join([heading, table(rows), *_warnings(limit), _capacity(found)])


def _capacity(found: Json) -> str:
    if not (rate := found["rate_per_s"]):
        return "Capacity: none. Even the lightest load fails or misses the objective."
    text = f"Capacity: {'' if found['too_much_per_s'] else 'at least '}{rate:g} requests a second"
    if not found["cards"]:
        return f"{text}. Give --cards for the figure per card."
    return f"{text}, or {found['rate_per_card_per_s']:.3g} per card on {found['cards']}."


def _load(result: Json) -> str:
    rate = result["rate_per_s"]
    return f"rate {rate:.4g}/s" if rate else f"concurrency {result['concurrency']}"


def _result(result: Json) -> str:
    lines = [
        f"{result['url']}, model {result['model']}, {_load(result)}",
        f"{result['completed']} completed, {result['failed']} failed in "
        f"{result['duration_s']:,.1f} s: "
        + ", ".join(f"{result[key]:,.2f} {unit}" for key, unit in _RATES.items()),
    ]
    if tokens := _tokens(result):
        lines.append("; ".join(tokens))
    times = {label: result[key] for key, label in TIME_LABELS.items() if result[key]}
    times |= {f"stage: {name}": spread for name, spread in result["stages_ms"].items()}
    if times:
        rows = [[name, *(f"{ms[c]:,.1f}" for c in _COLUMNS)] for name, ms in times.items()]
        lines.append(table([["ms", *_COLUMNS], *rows]))
    return "\n".join([*lines, *_warnings(result)])


def _warnings(result: Json) -> Iterator[str]:
    for failure in result["failures"]:
        example = "".join(c if c.isprintable() else " " for c in failure["example"])
        yield f"{failure['count']} failed, {failure['kind']}: {example}".rstrip(": ")
    if (lag := result["max_send_lag_ms"]) > _LAG_WARNING_MS:
        yield f"The load generator ran up to {lag:,.0f} ms late; the times include that."


def _comparison(results: list[Json]) -> str:
    rows = [["", "failed", "req/s", "good/s", "first token p50, ms", "first token p99, ms"]]
    for result in results:
        figures = zip(*map(_headline, [result, *result["rounds"]]), strict=True)
        cells = [_with_range(pooled, rounds) for pooled, *rounds in figures]
        rows.append([f"{result['url']}, {_load(result)}", str(result["failed"]), *cells])
    count = len(results[0]["rounds"])
    note = f"\nIn brackets: the lowest and highest of {count} rounds." if count > 1 else ""
    return table(rows) + note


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


def table(rows: list[list[str]]) -> str:
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join(
        "  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in rows
    )
