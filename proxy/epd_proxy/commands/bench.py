"""epd-proxy bench"""

import argparse
import json
import os
import secrets
import sys
from collections import Counter
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import asdict
from datetime import UTC, datetime, timedelta
from importlib.metadata import version
from importlib.util import find_spec
from itertools import cycle, groupby
from operator import itemgetter
from pathlib import Path

import uvloop

from epd_proxy.commands.bench_flags import LAYOUT, TRACE_REQUESTS, add_bench_flags, layout
from epd_proxy.commands.traffic_flags import (
    TRAFFIC_FLAGS,
    WORKLOAD_FLAGS,
    check_flags,
    given,
    traffic_of,
)
from epd_proxy.errors import ConfigError
from epd_proxy.front.lifecycle.process import prepare_process
from epd_proxy.loadgen.capacity import bounds
from epd_proxy.loadgen.experiment import Experiment
from epd_proxy.loadgen.replay import Replay
from epd_proxy.loadgen.simulated import LATENCY_MODEL, simulated_url
from epd_proxy.loadgen.summary import Objective, distribution
from epd_proxy.loadgen.text import render
from epd_proxy.loadgen.workload import Traffic, Workload
from epd_proxy.wire.body import Json

FORMAT_VERSION = 1
_NEEDS = {
    "plot": ("rate", "speed", "find_capacity"),
    "speed": ("trace",),
    "cards": ("find_capacity",),
}
_EXCLUDES = {"url": ("layout",), "find_capacity": ("rounds",)}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_bench_flags(parser)


def run(args: argparse.Namespace) -> int:
    urls = list(dict.fromkeys(args.url or ()))
    _check(args, urls)
    if args.seed is None:
        args.seed = secrets.randbits(31)  # A fixed seed would hit caches from an earlier run.
    if not urls:
        args.layout = args.layout or layout(LAYOUT)
        args.cards = args.cards or [sum(args.layout.values())]
    notes: list[str] = []
    most = args.requests or (
        TRACE_REQUESTS if args.trace or args.find_capacity else Workload.requests
    )
    experiment = _experiment(args, traffic_of(args, most, notes), urls)
    prepare_process()
    started = datetime.now(UTC)
    results = uvloop.run(_measure(args, experiment, urls))
    report = _report(args, experiment, started, results, notes)
    print(render(report), file=sys.stderr if args.json else sys.stdout)
    if args.json:
        print(json.dumps(report, indent=2))
    if args.plot:
        _plot(report, args.plot)
    if args.find_capacity:  # A search overloads the server on purpose, so failures are expected.
        return 0 if all(found["rate_per_s"] for found in report["capacity"]) else 1
    return 1 if report["failed"] else 0


def _check(args: argparse.Namespace, urls: list[str]) -> None:
    check_flags(args, _NEEDS, _EXCLUDES)
    if args.find_capacity and args.requests and not args.trace:
        raise ConfigError("--requests has no effect: --find-capacity SECONDS sets a trial's length")
    if args.cards and len(args.cards) not in (1, len(urls)):
        raise ConfigError("--cards takes one number, or one for each URL")
    if args.plot and not find_spec("matplotlib"):
        raise ConfigError("--plot needs matplotlib: install the bench extra, epd-proxy[bench]")


def _experiment(args: argparse.Namespace, traffic: Traffic, urls: list[str]) -> Experiment:
    rates = args.rate or []
    sets_pace = rates or args.find_capacity or set(args.speed or ()) - {1}
    if sets_pace and isinstance(traffic, Replay) and traffic.is_paced_by_delays:
        raise ConfigError(
            f"the sessions of {args.trace} begin almost together, so their delays set the rate, "
            "and --rate, --speed and --find-capacity cannot: give --concurrency, or none of them"
        )
    if isinstance(traffic, Replay) and not (rates or args.concurrency or args.find_capacity):
        if recorded := traffic.recorded_rate:
            rates = [speed * recorded for speed in args.speed or [1]]
            seconds = sum(traffic.arrivals(rate, 0)[-1] for rate in rates)
            print(f"One replay takes {timedelta(seconds=round(seconds))}.", file=sys.stderr)
        elif args.speed:
            raise ConfigError(f"{args.trace} has no timestamps: give --rate instead of --speed")
    return Experiment(
        traffic,
        rates=list(dict.fromkeys(rates)),
        concurrency=args.concurrency or Experiment.concurrency,
        rounds=args.rounds or (3 if len(urls) > 1 else 1),
        warmup=args.warmup,
        objective=Objective(args.slo_ttft, args.slo_tpot),
        model=args.model,
        api_key=_api_key(args) if urls else None,
        timeout=args.timeout,
    )


def _api_key(args: argparse.Namespace) -> str | None:
    key: str | None = args.api_key or os.environ.get("OPENAI_API_KEY")
    if key and not (key.isascii() and key.isprintable()):
        raise ConfigError("the API key holds a character that a header cannot carry")
    return key


async def _measure(args: argparse.Namespace, experiment: Experiment, urls: list[str]) -> list[Json]:
    async with AsyncExitStack() as stack:
        urls = urls or [await stack.enter_async_context(simulated_url(args.layout))]
        if args.find_capacity:
            return await experiment.find_capacity(urls, args.find_capacity)
        return await experiment.measure(urls)


def _report(
    args: argparse.Namespace,
    experiment: Experiment,
    started: datetime,
    results: list[Json],
    notes: list[str],
) -> Json:
    traffic = experiment.workload
    workload = {name: getattr(traffic, name, None) for name in (*TRAFFIC_FLAGS, *WORKLOAD_FLAGS)}
    if not args.trace:
        workload |= WORKLOAD_FLAGS | given(args, *WORKLOAD_FLAGS)
    workload |= {"warmup": args.warmup, "image_dir": None}
    if args.image_dir:
        workload |= {"image_dir": str(args.image_dir), "image_size": None}
    return {
        "format_version": FORMAT_VERSION,
        "epd_proxy_version": version("epd-proxy"),
        "started_at": started.isoformat(timespec="seconds"),
        "completed": sum(result["completed"] for result in results),
        "failed": sum(result["failed"] for result in results),
        "simulation": None if args.url else {"pools": args.layout, "latency_model": LATENCY_MODEL},
        "workload": workload,
        "trace": _trace(args.trace, traffic, notes) if isinstance(traffic, Replay) else None,
        "objective": asdict(experiment.objective),
        "capacity": _capacities(results, args.cards or [None]) if args.find_capacity else None,
        "results": results,
    }


def _trace(file: Path, replay: Replay, notes: list[str]) -> Json:
    # A turn's recorded length omits its history, so it cannot be compared with the server's count.
    sessions = Counter(each.session for each in replay.trace if each.has_history)
    prompts = replay.trace if max(sessions.values(), default=1) == 1 else ()
    return {
        "file": str(file),
        "requests": len(replay.trace),
        "rate_per_s": replay.recorded_rate,
        "prompt_tokens": distribution(filter(None, (each.prompt_tokens for each in prompts))),
        "output_tokens": distribution(filter(None, (each.output_tokens for each in replay.trace))),
        "notes": notes,
    }


def _capacities(results: list[Json], cards_by_url: Sequence[int | None]) -> list[Json]:
    found = []
    for (url, own), cards in zip(groupby(results, itemgetter("url")), cycle(cards_by_url)):
        rate, too_much = bounds({r["rate_per_s"]: r["holds"] for r in own if r["rate_per_s"]})
        per_card = {"cards": cards, "rate_per_card_per_s": cards and round(rate / cards, 6)}
        found.append({"url": url, "rate_per_s": rate, "too_much_per_s": too_much, **per_card})
    return found


def _plot(report: Json, file: Path) -> None:
    from epd_proxy.loadgen.plot import draw  # matplotlib is optional, and slow to load

    try:
        draw(report, file)
    except OSError as error:
        raise ConfigError(f"--plot {file}: {error.strerror}") from None
