#!/usr/bin/env python3
"""Questions about the scheduler, answered in its simulation. All workers are modelled.

terms  The share in time near capacity, with each constant of the score taken out in turn.
limit  Our capacity over that of a scheduler that is told the truth.
fixes  The first seed that breaks an invariant when a safeguard is taken out.
"""

import argparse
import math
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from statistics import fmean
from unittest.mock import patch

from harness import script
from harness.tables import table
from simulation.mixes import MIXES
from simulation.oracle import Oracle
from simulation.safeguards import SAFEGUARDS
from simulation.scenarios import CARDS, Client, Scenario
from simulation.world import Proxy, World, in_time

import epd_proxy
from epd_proxy.loadgen.capacity import IN_TIME_SHARE, bounds, next_rate
from epd_proxy.planning.layouts import Layout

# Each case is a mix of traffic, a card and a layout.
CASES = {
    "documents": ("documents", "slow", Layout(0, 0, 4)),
    "agents": ("agents", "linear", Layout(0, 0, 4)),
    "photos": ("photos", "slow", Layout(0, 0, 4)),
    "scans": ("scans", "fast", Layout(0, 0, 4)),
    "chat": ("chat", "linear", Layout(0, 0, 4)),
    "scans 1E3D": ("scans", "fast", Layout(1, 0, 3)),
    "photos 1E2P3D": ("photos", "linear", Layout(1, 2, 3)),
}
# Each constant has no effect at this value.
NEUTRAL = {
    "score._WORK_WEIGHT": 1,
    "score._MOST_DELAYED": 0,
    "score._STALL_WEIGHT": 0,
    "score._CROWD": math.inf,
    "score._INTAKE_WEIGHT": 0,
    "score._BACKLOG_PART": 1,
    "score._BURST_PART": 1e3,
    "score._LEAST_BURST": 0,
    "score._SECOND_PART": 1,
    "score._LATE_BACKLOG": 1,
    "score._BYPASS_PART": 1,
    "costs._OPEN_TOKENS": 0,
    "costs._OPEN_PART": 0,
    "engines._PACE_MARGIN": 1,
    "readings._LESS": 1,
    "stages._BACKED_UP_PART": 0,
}
OVERLOAD = 1.1  # Terms are compared a little above capacity, where they matter most.


def share(case: str, rate: float, seeds: int, proxy: type[Proxy] = Proxy) -> float:
    mix, card, layout = CASES[case]
    clients, objective = (Client(MIXES[mix], rate),), {"ttft": 2, "tpot": 0.1}
    base = Scenario(layout, CARDS[card], clients, objective=objective, bypass=True)
    runs = (replace(base, seed=seed) for seed in range(seeds))
    return fmean(in_time(each, World(each, proxy).run()) for each in runs)


def capacity(seeds: int, proxy: type[Proxy], case: str) -> float:
    """The rate at which 90% are in time, to within 5%."""
    mix, card, layout = CASES[case]
    usual = Scenario(layout, CARDS[card], ()).uncached_capacity(MIXES[mix])
    trials: dict[float, bool] = {}
    while rate := next_rate(usual, trials):
        trials[rate] = share(case, rate, seeds, proxy) >= IN_TIME_SHARE
    return bounds(trials)[0]


def shares_without(rates: dict[str, float], seeds: int, term: str | None) -> list[float]:
    module, name = (term or "score._WORK_WEIGHT").split(".")
    holder = import_module(f"epd_proxy.scheduling.{module}")
    with patch.object(holder, name, NEUTRAL[term] if term else getattr(holder, name)):
        return [share(case, rate * OVERLOAD, seeds) for case, rate in rates.items()]


def terms(pool: ProcessPoolExecutor, seeds: int) -> str:
    rates = dict(zip(CASES, pool.map(partial(capacity, 1, Proxy), CASES), strict=True))
    whole, *others = pool.map(partial(shares_without, rates, seeds), [None, *NEUTRAL])
    rows = [["nothing", *(f"{each:.2f}" for each in whole)]]
    for term, shares in zip(NEUTRAL, others, strict=True):
        rows.append([term, *(f"{a - b:+.2f}" for a, b in zip(shares, whole, strict=True))])
    return table(["Without", *CASES], rows)


def limit(pool: ProcessPoolExecutor, seeds: int) -> str:
    cases = [case for case, (*_, layout) in CASES.items() if not (layout.encode or layout.prefill)]
    ours, best = (pool.map(partial(capacity, seeds, each), cases) for each in (Proxy, Oracle))
    rows = [
        [case, f"{one:.1f}", f"{other:.1f}", f"{one / other:.2f}"]
        for case, one, other in zip(cases, ours, best, strict=True)
    ]
    return table(["Requests a second", "Ours", "Told the truth", "Ratio"], rows)


def first_failure(seeds: int, fault: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        package = shutil.copytree(Path(epd_proxy.__file__).parent, Path(folder, "epd_proxy"))
        for file, code, without in SAFEGUARDS[fault]:
            (package / file).write_text((package / file).read_text().replace(code, without))
        flags = ["--seeds", str(seeds), "--jobs", "1", "--stop"]
        command = [sys.executable, Path(__file__).with_name("simulate.py"), *flags]
        run = subprocess.run(
            command, env=os.environ | {"PYTHONPATH": folder}, capture_output=True, text=True
        )
    return (run.stdout or run.stderr).strip().splitlines()[-1]


def fixes(pool: ProcessPoolExecutor, seeds: int) -> str:
    found = pool.map(partial(first_failure, seeds), SAFEGUARDS)
    return table(["Fault", "Found"], list(zip(SAFEGUARDS, found, strict=True)))


def main() -> int:
    questions = {"terms": (terms, 3), "limit": (limit, 3), "fixes": (fixes, 500)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("question", choices=questions)
    parser.add_argument("--seeds", type=int, help="default: 3, or 500 for fixes")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="default: one per core")
    args = parser.parse_args()
    answer, seeds = questions[args.question]
    with ProcessPoolExecutor(args.jobs) as pool:
        print(answer(pool, args.seeds or seeds))
    return 0


if __name__ == "__main__":
    script.run(main)
