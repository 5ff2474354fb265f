#!/usr/bin/env python3
"""Proxy CPU per request and peak memory, beside vLLM's example proxy, vllm-router and nginx.

Workers answer at once and every request carries new media, so no cache helps. The proxies take
turns within each round, and ratios are taken round by round, so a noisy machine affects all.
vllm-router, nginx and a bare aiohttp server make one plain hop and do no EPD work.
Exits 1 if a reply is wrong or, with --check, if a target is missed.
"""

import argparse
import asyncio
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import uvloop
from harness import script
from harness.overhead import (
    KIB,
    MIB,
    Workload,
    canned_workers,
    cpu_per_request,
    drive,
    machine,
    pool,
)
from harness.peers import BARE, NGINX, OURS, VLLM_EXAMPLE, VLLM_ROUTER, Peer, earlier
from harness.processes import Server
from harness.tables import shown, spread, table

PEERS = {peer.name: peer for peer in (VLLM_EXAMPLE, VLLM_ROUTER, BARE, NGINX)}
#: Peak memory may exceed the idle size by this many times the bodies in flight.
MEMORY_FACTOR = 2.5

Start = Callable[[Peer], AbstractContextManager[Server]]

LARGE = Workload("1x8MiB", requests=30, concurrency=4, images=1, image_bytes=8 * MIB)
#: Each target is the lowest acceptable ratio of a peer's CPU time to ours.
TARGETS = {
    Workload("text", requests=2000): {VLLM_EXAMPLE: 5, VLLM_ROUTER: 1},
    Workload("4x4KiB", requests=800, images=4): {VLLM_EXAMPLE: 3.5},
    Workload("4x256KiB", requests=200, images=4, image_bytes=256 * KIB): {
        VLLM_EXAMPLE: 4,
        VLLM_ROUTER: 1,
    },
    LARGE: {VLLM_EXAMPLE: 3, VLLM_ROUTER: 1},
    Workload("stream", requests=32, tokens=128): {VLLM_EXAMPLE: 2, NGINX: 1 / 1.3},
    Workload("256 streams", requests=256, concurrency=256, tokens=128): {VLLM_ROUTER: 1},
}


def batch_size(workload: Workload, scale: float) -> int:
    return max(workload.concurrency, round(workload.requests * scale))


def measure_cpu(
    start: Start, peers: list[Peer], workload: Workload, rounds: int, requests: int
) -> dict[str, Any]:
    everyone = [OURS, *peers]
    samples: dict[str, list[float]] = {peer.name: [] for peer in everyone}
    for number in range(rounds):
        first = number % len(everyone)
        for peer in everyone[first:] + everyone[:first]:
            # A new process each time: two copies of one proxy can differ by 40% on large bodies
            # for as long as they live, and the spread should show that.
            with start(peer) as proxy:
                cost = uvloop.run(cpu_per_request(proxy, workload, requests, peer.disaggregates))
            samples[peer.name].append(cost)
    ratios = {}
    for peer in peers:
        ratio = spread([a / b for a, b in zip(samples[peer.name], samples[OURS.name], strict=True)])
        target = TARGETS[workload].get(peer)
        ratios[peer.name] = {**ratio, "target": target, "met": ratio["median"] >= (target or 0)}
    return {
        "workload": workload.name,
        "concurrency": workload.concurrency,
        "cpu_us": {name: {"median": median(us), "rounds": us} for name, us in samples.items()},
        "cost_over_ours": ratios,
    }


async def measure_memory(proxy: Server, requests: int) -> dict[str, Any]:
    """Needs a fresh proxy, because an allocator keeps the memory of earlier workloads."""
    await drive(proxy, Workload("warm-up", 0, images=1), 16)
    idle = peak = proxy.rss()
    load = asyncio.create_task(drive(proxy, LARGE, requests))
    while not load.done():
        peak = max(peak, proxy.rss())
        await asyncio.wait([load], timeout=0.01)
    await load
    peak = max(peak, proxy.peak_rss() or 0)
    in_flight = LARGE.concurrency * len(LARGE.body())
    limit = round(idle + MEMORY_FACTOR * in_flight)
    return {
        "proxy": proxy.name,
        "idle_bytes": idle,
        "in_flight_bytes": in_flight,
        "peak_bytes": peak,
        "limit_bytes": limit,
        "met": peak < limit,
    }


def measure(
    peers: list[Peer], workloads: list[Workload], rounds: int, scale: float, workers: int
) -> dict[str, Any]:
    cpu, memory = [], []
    with canned_workers() as (encoder, decoder):
        start = partial(
            Peer.serve, encoders=pool(encoder, workers), decoders=pool(decoder, workers)
        )
        for workload in workloads:
            print(f"Measuring {workload.name}", file=sys.stderr)
            cpu.append(measure_cpu(start, peers, workload, rounds, batch_size(workload, scale)))
        for peer in (OURS, *peers) if LARGE in workloads else ():
            if peer.disaggregates:
                with start(peer) as proxy:
                    memory.append(uvloop.run(measure_memory(proxy, batch_size(LARGE, scale))))
    verdicts = [ratio for row in cpu for ratio in row["cost_over_ours"].values()] + memory[:1]
    return {
        "machine": machine(),
        "rounds": rounds,
        "scale": scale,
        "workers": workers,
        "cpu": cpu,
        "memory": memory,
        "met": all(verdict["met"] for verdict in verdicts),
    }


def render(report: dict[str, Any]) -> str:
    verdict = {True: "met", False: "MISSED"}

    def compared(ratio: dict[str, Any]) -> str:
        return shown(ratio) + (
            f"; {ratio['target']:.2g} {verdict[ratio['met']]}" if ratio["target"] else ""
        )

    rows, names = report["cpu"], list(report["cpu"][0]["cpu_us"])
    costs = [[r["workload"], *(f"{c['median']:,.0f}" for c in r["cpu_us"].values())] for r in rows]
    ratios = [[r["workload"], *map(compared, r["cost_over_ours"].values())] for r in rows]
    sections = [
        f"Proxy CPU per request in microseconds, median of {report['rounds']} rounds",
        table(["workload", *names], costs),
        "Each peer's cost over ours: median (min-max); target",
        table(["workload", *names[1:]], ratios),
    ]
    memory = [
        [
            row["proxy"],
            *(f"{row[f'{key}_bytes'] / MIB:.0f}" for key in ("idle", "in_flight", "peak", "limit")),
            verdict[row["met"]] if row["proxy"] == OURS.name else "",
        ]
        for row in report["memory"]
    ]
    if memory:
        sections += [
            f"Memory in MiB under {LARGE.name}; the limit is idle + {MEMORY_FACTOR} x in flight",
            table(["proxy", "idle", "in flight", "peak", "limit", "target"], memory),
        ]
    return "\n\n".join(sections)


def plot(report: dict[str, Any], file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 2.2), layout="constrained")
    panels = figure.subplots(1, len(report["cpu"]), sharey=True, squeeze=False)[0]
    for panel, row in zip(panels, report["cpu"], strict=True):
        costs = {
            name: spread([us / 1000 for us in cost["rounds"]])
            for name, cost in row["cpu_us"].items()
        }
        whiskers = [
            [abs(cost[end] - cost["median"]) for cost in costs.values()] for end in ("min", "max")
        ]
        colours = ["#3d6fe0" if name == OURS.name else "#aab1bf" for name in costs]
        panel.barh(list(costs), [c["median"] for c in costs.values()], xerr=whiskers, color=colours)
        panel.set(title=row["workload"], xlabel="CPU ms per request")
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.savefig(file, dpi=100)


def main() -> int:
    names = [workload.name for workload in TARGETS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="default: 5")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the requests per round")
    parser.add_argument("--workloads", nargs="+", choices=names, default=names)
    parser.add_argument("--peers", nargs="*", choices=list(PEERS), default=list(PEERS))
    parser.add_argument("--against", metavar="COMMIT", help="also run this project at that commit")
    parser.add_argument("--workers", type=int, default=1, help="in each pool; default: 1")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw a chart (needs matplotlib)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    parser.add_argument("--check", action="store_true", help="exit 1 if a target is missed")
    args = parser.parse_args()
    if min(args.rounds, args.scale, args.workers) <= 0:
        parser.error("--rounds, --scale and --workers must be positive")
    peers = [PEERS[name] for name in args.peers] + ([earlier(args.against)] if args.against else [])
    if args.workers > 1 and not all(peer.disaggregates for peer in peers):
        parser.error("--workers needs peers that call encoders: give --peers vllm-example, or none")
    workloads = [workload for workload in TARGETS if workload.name in args.workloads]
    report = measure(peers, workloads, args.rounds, args.scale, args.workers)
    print(render(report))
    script.save(report, args.json)
    if args.plot:
        plot(report, args.plot)
    return int(args.check and not report["met"])


if __name__ == "__main__":
    script.run(main)
