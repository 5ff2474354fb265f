#!/usr/bin/env python3
"""How many requests a second do the same modelled cards serve in time, behind each router?"""

import argparse
import asyncio
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import uvloop
from harness import script
from harness.chat import send_at_rate
from harness.peers import OURS, SMG, VLLM_ROUTER, router_flags, serve_ours
from harness.processes import BenchError, Server
from harness.tables import table
from simulation.mixes import MIXES

from epd_proxy.loadgen.capacity import IN_TIME_SHARE, bounds, next_rate
from epd_proxy.loadgen.client import ask, client
from epd_proxy.loadgen.summary import Objective
from epd_proxy.testing import SimulatedFleet, Timing

TTFT, TPOT = 2.0, 0.1
CARD = Timing(
    encode_item=0.008,
    encode_megapixel=0.09,
    prefill_token=110e-6,
    decode_token=0.025,
    decode_sequence=400e-6,
    batch_tokens=2048,
    consumer_slots=96,
    encoder_cache_items=16,
    prefix_cache_tokens=120_000,
)
POLICIES = {
    OURS.name: ["least_work"],
    VLLM_ROUTER.name: ["cache_aware", "power_of_two", "round_robin"],
    SMG.name: ["cache_aware", "least_load", "prefix_hash"],
}
PEERS = {peer.name: peer for peer in (OURS, VLLM_ROUTER, SMG)}
FIRST_RATE = 3  # In requests a second for each worker.
WARM_UP_FRACTION = 0.25
MOST_LOST_SECONDS = 0.5


def serve_router(router: str, policy: str, urls: list[str]) -> AbstractContextManager[Server]:
    if router == OURS.name:
        fleet = {"objective": {"ttft": TTFT, "tpot": TPOT}, "decode": {"workers": urls}}
        return serve_ours({"fleets": {"main": fleet}})
    return replace(PEERS[router], flags=partial(router_flags, policy=policy)).serve([], urls)


async def share_in_time(url: str, workload: str, rate: float, seconds: float, seed: int) -> float:
    mix, objective = MIXES[workload], Objective(1000 * TTFT, 1000 * TPOT)
    # An answer that takes longer than this is late in any case.
    longest = TTFT + mix.output[1] * TPOT
    replies = await send_at_rate([url], mix, rate, seconds, seed, longest + 1, total=longest)
    counted = [each for each in replies if WARM_UP_FRACTION * seconds < each.began_at < seconds]
    return statistics.mean([*map(objective.is_met, counted)] or [False])


async def trial(args: argparse.Namespace, case: dict[str, Any], rate: float) -> float:
    """Returns the share in time. Each trial gets new workers, so that the caches are cold."""
    for _ in range(3):
        async with SimulatedFleet(encoders=0, decoders=args.workers, timing=CARD) as fleet:
            with ExitStack() as stack:
                urls = [worker.url for worker in fleet.decoders]
                starting = serve_router(case["router"], case["policy"], urls)
                server = await asyncio.to_thread(stack.enter_context, starting)
                await until_serving(server.url)
                share = await share_in_time(
                    server.url, case["workload"], rate, args.seconds, case["seed"]
                )
            if max(worker.lost_seconds for worker in fleet.decoders) < MOST_LOST_SECONDS:
                return share
    raise BenchError("This machine is too busy to keep the model's time; lower --jobs")


async def until_serving(url: str) -> None:
    """A router can be healthy before it has met all its workers."""
    body = {"model": "m", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
    async with client() as http, asyncio.timeout(60):
        while (await ask(http, url, body)).end != "done":
            await asyncio.sleep(0.2)
    await asyncio.sleep(1)


def search(args: argparse.Namespace, case: dict[str, Any]) -> dict[str, Any]:
    """The capacity is the highest rate that passed, or 0 if none did."""
    trials, tried = {}, {}
    while len(trials) < args.steps and (rate := next_rate(FIRST_RATE * args.workers, trials, 1.5)):
        tried[rate] = round(uvloop.run(trial(args, case, rate)), 3)
        trials[rate] = tried[rate] >= IN_TIME_SHARE
    capacity, _ = bounds(trials)
    print(*case.values(), capacity, file=sys.stderr)
    return {**case, "capacity": capacity, "in_time": tried}


def measure(args: argparse.Namespace) -> dict[str, Any]:
    """Searches once for every policy, and again with each further seed for each router's best."""
    routers = [OURS.name] if args.ours_only else list(POLICIES)
    for router in routers:
        PEERS[router].install()
    cases = [
        {"workload": workload, "router": router, "policy": policy, "seed": 0}
        for workload in args.workloads
        for router in routers
        for policy in POLICIES[router]
    ]
    with ProcessPoolExecutor(args.jobs) as pool:
        runs = list(pool.map(partial(search, args), cases))
        ranked = sorted(runs, key=lambda run: (run["capacity"], sum(run["in_time"].values())))
        best = {(run["workload"], run["router"]): run["policy"] for run in ranked}
        cases = [each for each in cases if best[each["workload"], each["router"]] == each["policy"]]
        again = [{**case, "seed": seed} for seed in range(1, args.rounds) for case in cases]
        runs += pool.map(partial(search, args), again)
    results: dict[str, dict[str, Any]] = {workload: {} for workload in args.workloads}
    for workload, router, policy, _ in (case.values() for case in cases):
        own = [run for run in runs if [*run.values()][:3] == [workload, router, policy]]
        results[workload][router] = {"policy": policy, "rounds": [run["capacity"] for run in own]}
    return {"workers": args.workers, "results": results, "runs": runs}


def render(report: dict[str, Any]) -> str:
    def spread(values: list[float]) -> str:
        return f"{statistics.median(values):.3g} ({min(values):.3g}-{max(values):.3g})"

    rows = []
    for workload, routers in report["results"].items():
        ours, *peers = [each["rounds"] for each in routers.values()]
        ratios = (
            [own / max(*others, 0.1) for own, *others in zip(ours, *peers, strict=True)]
            if peers
            else []
        )
        cells = [f"{spread(each['rounds'])} {each['policy']}" for each in routers.values()]
        rows.append([workload, *cells, spread(ratios) if ratios else ""])
    heading = f"Requests a second in time on {report['workers']} modelled workers: median (min-max)"
    return heading + "\n\n" + table(["workload", *routers, "ours over the best peer"], rows)


def plot(report: dict[str, Any], file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 2.1), layout="constrained")
    panels = figure.subplots(1, len(report["results"]), sharex=True, squeeze=False)[0]
    for panel, (workload, routers) in zip(panels, report["results"].items(), strict=True):
        for router, each in reversed(routers.items()):
            rounds, colour = each["rounds"], "#3d6fe0" if router == OURS.name else "#aab1bf"
            middle = statistics.median(rounds)
            whiskers = [[middle - min(rounds)], [max(rounds) - middle]]
            panel.barh(f"{router}\n{each['policy']}", middle, xerr=whiskers, color=colour)
        panel.set(title=workload)
        panel.spines[["top", "right"]].set_visible(False)
    label = f"Requests a second, {IN_TIME_SHARE:.0%} in time, {report['workers']} modelled workers"
    figure.supxlabel(label, fontsize="medium")
    figure.savefig(file, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=MIXES, default=list(MIXES)[:3])
    parser.add_argument("--workers", type=int, default=4, help="default: 4")
    parser.add_argument("--seconds", type=float, default=32, help="of each trial; default: 32")
    parser.add_argument("--steps", type=int, default=6, help="the most in a search; default: 6")
    parser.add_argument("--rounds", type=int, default=3, help="seeds; default: 3")
    parser.add_argument("--jobs", type=int, default=2, help="searches at once; default: 2")
    parser.add_argument("--ours-only", action="store_true", help="install and run no peer")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw a chart (needs matplotlib)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    args = parser.parse_args()
    if min(args.workers, args.seconds, args.steps, args.rounds, args.jobs) <= 0:
        parser.error("every number must be positive")
    report = measure(args)
    print(render(report))
    script.save(report, args.json)
    if args.plot:
        plot(report, args.plot)


if __name__ == "__main__":
    script.run(main)
