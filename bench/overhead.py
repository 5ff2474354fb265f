#!/usr/bin/env python3
"""Proxy CPU per request and peak memory, beside vLLM's example proxy.

Workers answer at once and every request carries new media, so no cache helps. The proxies take
turns within each round, and ratios are taken round by round, so a noisy machine affects both.
Exits 1 if a reply is wrong or, with --check, if a target is missed.
"""

import argparse
import asyncio
import json
import os
import platform
import signal
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from statistics import median
from typing import Any

import aiohttp
import uvloop
from harness import workers
from harness.peers import OURS, VLLM_EXAMPLE, Peer
from harness.pictures import Pictures
from harness.processes import BenchError, Server, serve
from harness.tables import table

FORMAT_VERSION = 1
KIB, MIB = 1 << 10, 1 << 20
BASELINE = VLLM_EXAMPLE
PEERS = [OURS, BASELINE]
#: Peak memory may exceed the idle size by this many times the bodies in flight.
MEMORY_FACTOR = 2.5
#: CPU time advances in ticks of 10 ms, so a shorter sample than this is mostly rounding.
MIN_SAMPLE_S = 0.1

Start = Callable[[Peer], AbstractContextManager[Server]]


@dataclass(frozen=True)
class Workload:
    name: str
    target: float  # the baseline's cost over ours
    requests: int  # per proxy and round
    concurrency: int = 8
    images: int = 0
    image_bytes: int = 4 * KIB
    tokens: int = 0  # streamed, if any

    @cached_property
    def pictures(self) -> Pictures:
        return Pictures(self.image_bytes)

    def body(self) -> bytes:
        options = {"model": "m", "stream": bool(self.tokens), "max_tokens": self.tokens or 8}
        pieces = [json.dumps(options)[:-1].encode(), b',"messages":[{"role":"user","content":[']
        for _ in range(self.images):
            pieces += [b'{"type":"image_url","image_url":{"url":"', *self.pictures.new(), b'"}},']
        return b"".join([*pieces, b'{"type":"text","text":"Describe what you see."}]}]}'])

    def accepts(self, reply: bytes) -> bool:
        if self.tokens:
            return reply == b"".join(workers.events(self.tokens))
        try:
            text: str = json.loads(reply)["choices"][0]["message"]["content"]
        except (ValueError, LookupError, TypeError):
            return False
        return text == workers.answer(self.images)


LARGE = Workload("1x8MiB", 2, requests=40, concurrency=4, images=1, image_bytes=8 * MIB)
WORKLOADS = [
    Workload("text", 2.5, requests=2000),
    Workload("4x4KiB", 2, requests=1000, images=4),
    Workload("4x256KiB", 2.5, requests=300, images=4, image_bytes=256 * KIB),
    LARGE,
    Workload("stream", 1, requests=64, tokens=128),
]


async def drive(proxy: Server, workload: Workload, requests: int) -> None:
    """Send requests over kept-alive connections, checking every reply."""
    remaining = iter(range(requests))

    async def user(session: aiohttp.ClientSession) -> None:
        for _ in remaining:
            body = aiohttp.BytesPayload(workload.body(), content_type="application/json")
            async with session.post("/v1/chat/completions", data=body) as response:
                reply = await response.read()
            if response.status != 200 or not workload.accepts(reply):
                raise BenchError(f"status {response.status}, wrong reply {reply[:500]!r}")

    try:
        async with (
            aiohttp.ClientSession(proxy.url, timeout=aiohttp.ClientTimeout(total=60)) as session,
            asyncio.TaskGroup() as users,
        ):
            for _ in range(workload.concurrency):
                users.create_task(user(session))
    except ExceptionGroup as group:
        raise BenchError(f"{proxy.name} failed {workload.name}: {group.exceptions[0]!r}") from None


def batch_size(workload: Workload, scale: float) -> int:
    return max(workload.concurrency, round(workload.requests * scale))


async def cpu_per_request(proxy: Server, workload: Workload, requests: int) -> float:
    """In microseconds, after a warm-up."""
    await drive(proxy, workload, max(2 * workload.concurrency, requests // 4))
    start, sent, used = proxy.cpu_seconds(), 0, 0.0
    while used < MIN_SAMPLE_S:
        await drive(proxy, workload, requests)
        sent, used = sent + requests, proxy.cpu_seconds() - start
    return used / sent * 1e6


def measure_cpu(start: Start, workload: Workload, rounds: int, requests: int) -> dict[str, Any]:
    samples: dict[str, list[float]] = {peer.name: [] for peer in PEERS}
    for number in range(rounds):
        first = number % len(PEERS)
        for peer in PEERS[first:] + PEERS[:first]:
            # A new process each time: two copies of one proxy can differ by 40% on large bodies
            # for as long as they live, and the spread should show that.
            with start(peer) as proxy:
                samples[peer.name].append(uvloop.run(cpu_per_request(proxy, workload, requests)))
    ratios = [a / b for a, b in zip(samples[BASELINE.name], samples[OURS.name], strict=True)]
    return {
        "workload": workload.name,
        "concurrency": workload.concurrency,
        "cpu_us": {name: {"median": median(us), "rounds": us} for name, us in samples.items()},
        "ratio": {"median": median(ratios), "min": min(ratios), "max": max(ratios)},
        "target": workload.target,
        "met": median(ratios) >= workload.target,
    }


async def measure_memory(proxy: Server, requests: int) -> dict[str, Any]:
    """Needs a fresh process: an allocator keeps what earlier workloads made it take."""
    await drive(proxy, Workload("warm-up", 0, 0, images=1), 16)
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


def measure(workloads: list[Workload], rounds: int, scale: float) -> dict[str, Any]:
    cpu, memory = [], []
    with ExitStack() as stack:
        encoders, decoders = (
            [stack.enter_context(serve(role, partial(workers.command, role))).url]
            for role in ("encode", "decode")
        )
        start = partial(Peer.serve, encoders=encoders, decoders=decoders)
        for workload in workloads:
            print(f"Measuring {workload.name}", file=sys.stderr)
            requests = batch_size(workload, scale)
            cpu.append(measure_cpu(start, workload, rounds, requests))
        for peer in PEERS if LARGE in workloads else []:
            with start(peer) as proxy:
                memory.append(uvloop.run(measure_memory(proxy, batch_size(LARGE, scale))))
    ours = [row for row in memory if row["proxy"] == OURS.name]
    return {
        "format_version": FORMAT_VERSION,
        "machine": {
            "platform": platform.platform(),
            "cores": os.cpu_count(),
            "python": platform.python_version(),
        },
        "rounds": rounds,
        "scale": scale,
        "baseline": BASELINE.name,
        "cpu": cpu,
        "memory": memory,
        "met": all(row["met"] for row in cpu + ours),
    }


def render(report: dict[str, Any]) -> str:
    verdict = {True: "met", False: "MISSED"}
    cpu = [
        [
            row["workload"],
            *(f"{cost['median']:,.0f}" for cost in row["cpu_us"].values()),
            "{median:.2f}x ({min:.2f}-{max:.2f})".format(**row["ratio"]),
            f"{row['target']:g}x {verdict[row['met']]}",
        ]
        for row in report["cpu"]
    ]
    sections = [
        f"Proxy CPU per request in microseconds, median of {report['rounds']} rounds",
        table(["workload", *(peer.name for peer in PEERS), "cheaper by (min-max)", "target"], cpu),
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


def main() -> int:
    names = [workload.name for workload in WORKLOADS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="default: 5")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the requests per round")
    parser.add_argument("--workloads", nargs="+", choices=names, default=names)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    parser.add_argument("--check", action="store_true", help="exit 1 if a target is missed")
    args = parser.parse_args()
    if args.rounds < 1 or args.scale <= 0:
        parser.error("--rounds and --scale must be positive")
    # The servers have their own process groups, so they are only stopped by unwinding.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        report = measure(
            [w for w in WORKLOADS if w.name in args.workloads], args.rounds, args.scale
        )
    except BenchError as error:
        print(error, file=sys.stderr)
        return 1
    print(render(report))
    if args.json:
        args.json.write_text(json.dumps(report, indent=2) + "\n")
    return int(args.check and not report["met"])


if __name__ == "__main__":
    sys.exit(main())
