#!/usr/bin/env python3
"""Latency, memory per stream, and growth with size, beside vLLM's example proxy.

All on zero-latency workers, in interleaved rounds with a new proxy process for each figure.
"""

import argparse
import asyncio
import resource
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from dataclasses import replace
from pathlib import Path
from statistics import median

import aiohttp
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
from harness.peers import OURS, VLLM_EXAMPLE, Peer
from harness.processes import BenchError, Server, healthy
from harness.tables import p99, shown, spread, table

TEXT = Workload("text", 300, concurrency=1)
PICTURES = Workload("4x256KiB", 100, concurrency=1, images=4, image_bytes=256 * KIB)

Figures = dict[str, float]


class Trials:
    def __init__(self, peer: Peer, encoder: Server, decoder: Server, scale: float) -> None:
        self._peer, self._encoder, self._decoder, self._scale = peer, encoder, decoder, scale

    def run(self) -> Figures:
        figures = self._on(self._added_latency) | self._on(self._beside_uploads)
        figures |= self._on(self._health) | self._on(self._open_streams)
        for name, (usual, tenfold) in {
            "items (40 to 400)": ({"images": 40}, {"images": 400}),
            "bytes (2 to 20 MiB)": ({"image_bytes": 2 * MIB}, {"image_bytes": 20 * MIB}),
            "workers (4 to 40 a pool)": ({"workers": 4}, {"workers": 40}),
        }.items():
            before, after = self._cost(**usual), self._cost(**tenfold)
            figures[f"CPU at ten times the {name}, x"] = after["cpu"] / before["cpu"]
            if "bytes" in name:
                figures[f"memory at ten times the {name}, x"] = after["rss"] / before["rss"]
        return figures

    def _on(self, trial: Callable[[Server], Awaitable[Figures]], workers: int = 1) -> Figures:
        pools = [pool(server, workers) for server in (self._encoder, self._decoder)]
        with self._peer.serve(*pools) as proxy:
            return uvloop.run(trial(proxy))

    def _count(self, usual: int) -> int:
        return max(4, round(usual * self._scale))

    def _cost(self, images: int = 1, image_bytes: int = 4 * KIB, workers: int = 1) -> Figures:
        workload = Workload("growth", 0, concurrency=2, images=images, image_bytes=image_bytes)

        async def trial(proxy: Server) -> Figures:
            idle, cpu = proxy.rss(), await cpu_per_request(proxy, workload, 4)
            return {"cpu": cpu, "rss": max((proxy.peak_rss() or proxy.rss()) - idle, 1)}

        return self._on(trial, workers)

    async def _added_latency(self, proxy: Server) -> Figures:
        figures = {}
        for workload in (TEXT, PICTURES):
            count = self._count(workload.requests)
            await drive(proxy, workload, count // 4)
            through = await drive(proxy, workload, count)
            direct = await drive(self._decoder, workload, count, rewritten=False)
            for name, of in (("p50", median), ("p99", p99)):
                added = of(through) - of(direct)
                figures[f"added latency, {workload.name}, {name} ms"] = added * 1000
        return figures

    async def _beside_uploads(self, proxy: Server) -> Figures:
        large = Workload("8MiB", 0, concurrency=4, images=1, image_bytes=8 * MIB)
        uploads, seconds = asyncio.create_task(drive(proxy, large, self._count(32))), []
        while not uploads.done():
            seconds += await drive(proxy, TEXT, 5)
        await uploads
        return {"text beside four 8 MiB uploads, p99 ms": p99(seconds) * 1000}

    async def _health(self, proxy: Server) -> Figures:
        count = self._count(20)
        huge = Workload("20MiB", 0, concurrency=count, images=1, image_bytes=20 * MIB)
        await drive(proxy, replace(huge, concurrency=1), 1)
        uploads, slowest = asyncio.create_task(drive(proxy, huge, count)), 0.0

        def ask() -> float:  # This runs in a thread, because the loop is busy with uploads.
            start = time.perf_counter()
            if not healthy(proxy.port, timeout=30):
                raise BenchError(f"{proxy.name} failed a health check")
            return time.perf_counter() - start

        while not uploads.done():
            slowest = max(slowest, await asyncio.to_thread(ask))
            await asyncio.sleep(0.02)
        await uploads
        return {"slowest /health beside twenty 20 MiB uploads, ms": slowest * 1000}

    async def _open_streams(self, proxy: Server) -> Figures:
        workload = Workload("open", 0, images=1, image_bytes=256 * KIB, tokens=3)
        count, connector = self._count(2000), aiohttp.TCPConnector(limit=0)
        await drive(proxy, workload, 16)
        idle, remaining = proxy.rss(), iter(range(count))
        async with (
            aiohttp.ClientSession(proxy.url, connector=connector) as session,
            AsyncExitStack() as streams,
        ):

            async def opener() -> None:
                for _ in remaining:
                    body = workload.body()[:-1] + b',"stay_open":true}'
                    response = await streams.enter_async_context(
                        session.post("/v1/chat/completions", data=body)
                    )
                    if not await response.content.readuntil(b" token"):
                        raise BenchError(f"{proxy.name} gave a stream no token")

            await asyncio.gather(*(opener() for _ in range(8)))
            return {"memory per open stream, of 2,000, KiB": (proxy.rss() - idle) / count / KIB}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="default: 3")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the requests")
    parser.add_argument("--ours-only", action="store_true")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    args = parser.parse_args()
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    runs: dict[Peer, list[Figures]] = {p: [] for p in (OURS, VLLM_EXAMPLE)[: 2 - args.ours_only]}
    with canned_workers() as workers:
        for _ in range(args.rounds):
            for peer, rounds in runs.items():
                rounds.append(Trials(peer, *workers, args.scale).run())
    figures = {
        name: {peer.name: spread([run[name] for run in rounds]) for peer, rounds in runs.items()}
        for name in runs[OURS][0]
    }
    print(f"Median (min-max) of {args.rounds} rounds\n")
    rows = [[name, *(shown(each, 1) for each in peers.values())] for name, peers in figures.items()]
    print(table(["figure", *(peer.name for peer in runs)], rows))
    script.save({"machine": machine(), "figures": figures}, args.json)
    return 0


if __name__ == "__main__":
    script.run(main)
