#!/usr/bin/env python3
"""The json, base64 and raw formats: the consumer's body, proxy CPU, and real throughput.

Without flags it uses zero-latency workers. Given real workers, it starts a proxy per format in
front of them and runs `epd-proxy bench`, which gets any further flags.
"""

import argparse
import asyncio
import subprocess
import sys
from contextlib import AbstractContextManager, ExitStack

import aiohttp
import uvloop
from harness import script
from harness.overhead import KIB, Workload, canned_workers, cpu_per_request
from harness.peers import serve_ours
from harness.processes import Server
from harness.tables import shown, spread, table

FORMATS = ("json", "base64", "raw")
WORKLOAD = Workload("4x256KiB", requests=200, images=4, image_bytes=256 * KIB)


def proxy_with(
    form: str, encoders: list[str], consumers: list[str]
) -> AbstractContextManager[Server]:
    pools = {"encode": {"workers": encoders}, "decode": {"workers": consumers}}
    return serve_ours({"fleets": {"f": {"metadata_format": form, **pools}}}, form)


async def last_body_size(consumer: Server) -> int:
    async with asyncio.timeout(10), aiohttp.request("GET", f"{consumer.url}/last_size") as reply:
        return int(await reply.text())


def costs(rounds: int) -> str:
    cpu: dict[str, list[float]] = {form: [] for form in FORMATS}
    sizes = {}
    with canned_workers() as (encoder, consumer):
        for form in FORMATS * rounds:
            with proxy_with(form, [encoder.url], [consumer.url]) as proxy:
                run = cpu_per_request(proxy, WORKLOAD, WORKLOAD.requests, form != "raw")
                cpu[form].append(uvloop.run(run))
            sizes[form] = uvloop.run(last_body_size(consumer))
    rows = [[form, f"{sizes[form]:,}", shown(spread(cpu[form]), 0)] for form in FORMATS]
    return table([WORKLOAD.name, "consumer's body, bytes", "proxy CPU, us (min-max)"], rows)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="default: 5")
    parser.add_argument("--encoders", nargs="+", metavar="URL", help="real workers")
    parser.add_argument("--consumers", nargs="+", metavar="URL")
    args, bench_flags = parser.parse_known_args()
    if bool(args.encoders) != bool(args.consumers) or (bench_flags and not args.encoders):
        parser.error("real workers, and flags for `epd-proxy bench`, need both pools")
    if not args.encoders:
        print(costs(args.rounds))
        return 0
    with ExitStack() as stack:
        urls = [
            stack.enter_context(proxy_with(f, args.encoders, args.consumers)).url for f in FORMATS
        ]
        print(*map("{}: {}".format, FORMATS, urls), sep="\n", file=sys.stderr)
        bench = [sys.executable, "-m", "epd_proxy", "bench", "--rounds", str(args.rounds)]
        return subprocess.call([*bench, *bench_flags, "--url", *urls])


if __name__ == "__main__":
    script.run(main)
