#!/usr/bin/env python3
"""What `resume_streams` costs while nothing breaks: CPU for a stream, and memory for open ones."""

import argparse
import asyncio
from contextlib import AbstractContextManager
from pathlib import Path

import aiohttp
import uvloop
from harness import script
from harness.overhead import KIB, Workload, canned_workers, cpu_per_request
from harness.peers import serve_ours
from harness.processes import Server
from harness.tables import shown, spread, table

STREAM = Workload("stream", 128, concurrency=16, tokens=128)
OPEN = Workload("open", 500, images=1, image_bytes=256 * KIB, tokens=2)


def proxy_for(encoder: Server, decoder: Server, resumes: bool) -> AbstractContextManager[Server]:
    pools = {"encode": {"workers": [encoder.url]}, "decode": {"workers": [decoder.url]}}
    return serve_ours({"fleets": {"f": {"resume_streams": resumes, **pools}}})


async def cpu_side_by_side(*proxies: Server) -> list[float]:
    """Measures the proxies at once, since a machine's speed drifts by more than they differ."""
    measures = (cpu_per_request(proxy, STREAM, STREAM.requests) for proxy in proxies)
    return await asyncio.gather(*measures)


async def kib_per_open_stream(proxy: Server, count: int) -> float:
    """The first streams only warm the process up."""
    connector, streams, sizes = aiohttp.TCPConnector(limit=0), [], []
    async with aiohttp.ClientSession(proxy.url, connector=connector) as session:
        for _ in range(2):
            for _ in range(count):
                body = aiohttp.BytesPayload(b'{"stay_open":true,' + OPEN.body()[1:])
                streams.append(await session.post("/v1/chat/completions", data=body))
                streams[-1].raise_for_status()
            sizes.append(proxy.rss())
    return (sizes[1] - sizes[0]) / count / KIB


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9, help="default: 9")
    parser.add_argument("--open", type=int, default=OPEN.requests, help="default: 500")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    args = parser.parse_args()
    with (
        canned_workers() as workers,
        proxy_for(*workers, False) as off,
        proxy_for(*workers, True) as on,
    ):
        rounds = [uvloop.run(cpu_side_by_side(off, on)) for _ in range(args.rounds)]
        memory = [uvloop.run(kib_per_open_stream(proxy, args.open)) for proxy in (off, on)]
    cpu, ratio = [*map(spread, zip(*rounds, strict=True))], spread([b / a for a, b in rounds])
    rows = [
        ["CPU for a stream of 128 tokens, µs", *(shown(each, 0) for each in cpu), shown(ratio)],
        ["An open stream that carried 256 KiB, KiB", *(f"{each:.1f}" for each in memory), ""],
    ]
    print(table(["", "off", "on", "on over off"], rows))
    script.save({"cpu": cpu, "cpu_ratio": ratio, "kib_per_open_stream": memory}, args.json)


if __name__ == "__main__":
    script.run(main)
