"""epd-proxy bench"""

import argparse
import json
import os
import secrets
import sys
from dataclasses import asdict
from datetime import UTC, datetime
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import uvloop

from epd_proxy.commands.bench_flags import add_bench_flags
from epd_proxy.errors import ConfigError
from epd_proxy.front.lifecycle.process import prepare_process
from epd_proxy.loadgen.experiment import Experiment
from epd_proxy.loadgen.pictures import read_folder
from epd_proxy.loadgen.simulated import LATENCY_MODEL, POOLS, simulated_url
from epd_proxy.loadgen.summary import Objective
from epd_proxy.loadgen.text import render
from epd_proxy.loadgen.workload import Workload
from epd_proxy.wire.body import Json

FORMAT_VERSION = 1
_WORKLOAD_FLAGS = (
    *("seed", "requests", "images", "image_size"),
    *("repeat_share", "turns", "max_tokens", "extra_body"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_bench_flags(parser)


def run(args: argparse.Namespace) -> int:
    if args.plot and not args.rate:
        raise ConfigError("--plot draws a sweep, so it needs --rate, such as --rate 2 4 8")
    if args.plot and not find_spec("matplotlib"):
        raise ConfigError("--plot needs matplotlib: install the bench extra, epd-proxy[bench]")
    if args.seed is None:
        args.seed = secrets.randbits(31)  # A fixed seed would hit caches from an earlier run.
    urls = list(dict.fromkeys(args.url or ()))
    experiment = _experiment(args, urls)
    prepare_process()
    started = datetime.now(UTC)
    results = uvloop.run(experiment.measure(urls) if urls else _simulate(experiment))
    report = _report(args, experiment, started, results)
    print(render(report), file=sys.stderr if args.json else sys.stdout)
    if args.json:
        print(json.dumps(report, indent=2))
    if args.plot:
        _plot(report, args.plot)
    return 1 if report["failed"] else 0


def _experiment(args: argparse.Namespace, urls: list[str]) -> Experiment:
    own = read_folder(args.image_dir, args.requests * args.images) if args.image_dir else ()
    return Experiment(
        Workload(**{name: getattr(args, name) for name in _WORKLOAD_FLAGS}, own_pictures=own),
        rates=list(dict.fromkeys(args.rate or ())),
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


async def _simulate(experiment: Experiment) -> list[Json]:
    async with simulated_url() as url:
        return await experiment.measure([url])


def _report(
    args: argparse.Namespace, experiment: Experiment, started: datetime, results: list[Json]
) -> Json:
    workload = {name: getattr(args, name) for name in (*_WORKLOAD_FLAGS, "warmup")}
    workload["image_dir"] = None
    if args.image_dir:
        workload |= {"image_dir": str(args.image_dir), "image_size": None}
    return {
        "format_version": FORMAT_VERSION,
        "epd_proxy_version": version("epd-proxy"),
        "started_at": started.isoformat(timespec="seconds"),
        "completed": sum(result["completed"] for result in results),
        "failed": sum(result["failed"] for result in results),
        "simulation": None if args.url else {"pools": POOLS, "latency_model": LATENCY_MODEL},
        "workload": workload,
        "objective": asdict(experiment.objective),
        "results": results,
    }


def _plot(report: Json, file: Path) -> None:
    from epd_proxy.loadgen.plot import draw  # matplotlib is optional, and slow to load

    try:
        draw(report, file)
    except OSError as error:
        raise ConfigError(f"--plot {file}: {error.strerror}") from None
