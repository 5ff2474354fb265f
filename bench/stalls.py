#!/usr/bin/env python3
"""How long one costly request stalls all others, and how much memory many of them take.

Each kind of body is sent at the sizes where a default limit begins, while a second client asks for
/livez without pause. Exits 1 if the proxy answers 500, stalls or grows beyond its bounds.
"""

import argparse
import asyncio
import http.client
import json
import multiprocessing
import sys
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import aiohttp
import uvloop
from harness import script
from harness.costly import MAKERS, Costly
from harness.overhead import KIB, MIB, machine
from harness.peers import OURS
from harness.processes import HOST, Server, serve
from harness.tables import table
from harness.workers import command

MAX_STALL_S = 0.25
SIZES = [120 * KIB, 290 * KIB, 1500 * KIB, 3900 * KIB, 9 * MIB, 15 * MIB, 120 * MIB]
BUFFER_LIMIT, CROWD = 128 * MIB, 100  # The default `max_body_bytes` allows no lower limit.
CROWD_SIZES = [4 * KIB, 120 * KIB, 640 * KIB, 8 * MIB]
# The last crowd is sent again with a pause, so the proxy frees the memory it had reserved.
PAUSE_AT, PAUSE_S = 64 * KIB, 1.5


def ask_without_pause(port: int, slowest: Any) -> None:
    """Runs in its own process, so that the time to build a body is not counted as a stall."""
    connection = http.client.HTTPConnection(HOST, port, timeout=120)
    while True:
        start = time.perf_counter()
        connection.request("GET", "/livez")
        connection.getresponse().read()
        slowest.value = max(slowest.value, time.perf_counter() - start)
        time.sleep(0.005)


async def send(proxy: Server, request: Costly, count: int = 1, pause_s: float = 0) -> list[int]:
    async def with_a_pause() -> AsyncIterator[bytes]:
        yield request.body[:PAUSE_AT]
        await asyncio.sleep(pause_s)
        yield request.body[PAUSE_AT:]

    async def one(session: aiohttp.ClientSession) -> int:
        body = with_a_pause() if pause_s else aiohttp.BytesPayload(request.body)
        headers = {**(request.headers or {}), "Content-Length": str(len(request.body))}
        async with session.post(request.path, data=body, headers=headers) as response:
            await response.read()
            return response.status

    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(proxy.url, connector=connector) as session:
        return await asyncio.gather(*(one(session) for _ in range(count)))


def stall(proxy: Server, kind: str, sizes: list[int]) -> dict[str, Any]:
    slowest, worst, statuses = multiprocessing.Value("d", 0), (0.0, 0), []
    watcher = multiprocessing.Process(target=ask_without_pause, args=(proxy.port, slowest))
    watcher.start()
    try:
        for size in sizes:
            request, slowest.value = MAKERS[kind](size), 0
            statuses += uvloop.run(send(proxy, request))
            time.sleep(0.1)
            worst = max(worst, (slowest.value, size))
    finally:
        watcher.kill()
    return {"stall_s": worst[0], "at_bytes": worst[1], "statuses": statuses}


def growth(proxy: Server, kind: str, sizes: list[int]) -> dict[str, Any]:
    idle, statuses = proxy.rss(), Counter[int]()
    for size in sizes:
        statuses.update(uvloop.run(send(proxy, MAKERS[kind](size), CROWD)))
    statuses.update(uvloop.run(send(proxy, MAKERS[kind](sizes[-1]), CROWD, PAUSE_S)))
    return {"growth": ((proxy.peak_rss() or proxy.rss()) - idle) / BUFFER_LIMIT, "crowd": statuses}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kinds", nargs="+", choices=list(MAKERS), default=list(MAKERS))
    parser.add_argument("--largest", type=int, default=SIZES[-1], help="body, in bytes")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    args = parser.parse_args()
    sizes, crowd_sizes = ([s for s in each if s <= args.largest] for each in (SIZES, CROWD_SIZES))
    results = {}
    with (
        serve("worker", lambda port: command("sink", port)) as worker,
        tempfile.NamedTemporaryFile("w") as limits,
    ):
        json.dump({"limits": {"max_held_bytes": BUFFER_LIMIT}}, limits)
        limits.flush()
        encoders, slow = [f"{worker.url}/e{n}" for n in range(2)], [f"{worker.url}/slow"]
        for kind in args.kinds:
            with OURS.serve(encoders, [worker.url]) as proxy:
                results[kind] = stall(proxy, kind, sizes)
            with OURS.serve(encoders, slow, "--config", limits.name) as proxy:
                results[kind] |= growth(proxy, kind, crowd_sizes)
            print(kind, results[kind], file=sys.stderr)
    rows = [
        [
            kind,
            " ".join(map(str, each["statuses"])),
            f"{each['stall_s'] * 1000:.0f} at {each['at_bytes'] / MIB:.1f} MiB",
            f"{each['growth']:.2f}",
            ", ".join(f"{count} x {status}" for status, count in sorted(each["crowd"].items())),
        ]
        for kind, each in results.items()
    ]
    alone, together = ([size // KIB for size in each] for each in (sizes, crowd_sizes))
    print(f"Sizes in KiB: {alone}; {CROWD} at once of {together}\n")
    print(table(["body", "statuses", "longest stall, ms", "growth / limit", "crowd"], rows))
    script.save({"machine": machine(), "kinds": results}, args.json)
    return int(
        any(
            each["stall_s"] > MAX_STALL_S
            or each["growth"] > 2
            or 500 in (*each["statuses"], *each["crowd"])
            for each in results.values()
        )
    )


if __name__ == "__main__":
    script.run(main)
