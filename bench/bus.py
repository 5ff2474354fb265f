#!/usr/bin/env python3
"""What the bus between replicas costs in CPU, on zero-latency workers and a real Valkey or Redis.

Requests arrive at a fixed rate, and are spread over all replicas but one, which only listens. Each
request has about 3,000 tokens, most of which come from one of 200 documents.
"""

import argparse
import random
import time
from contextlib import ExitStack
from itertools import product
from typing import Any

import uvloop
from harness import script
from harness.chat import require_done, send_at_rate
from harness.overhead import canned_workers, pool
from harness.peers import serve_ours
from harness.processes import Server
from harness.state import state_server
from harness.tables import shown, spread, table
from msgspec import msgpack

from epd_proxy import load_config
from epd_proxy.fleet.fleets import Fleets
from epd_proxy.loadgen.mix import Mix
from epd_proxy.scheduling.events import Answered, Ended, Heard, Started
from epd_proxy.scheduling.jobs import SideCall
from epd_proxy.scheduling.news import Journal, News
from epd_proxy.wire.prefix import USUAL_TOKENS, Prefix

WORKERS = 8
DOCUMENTS = Mix((40, 40), (3, 3), system=3000, systems=200)


def prompt(rng: random.Random, tokens: int) -> str:
    return random.Random(rng.randrange(200)).randbytes(2 * tokens).hex() + rng.randbytes(100).hex()


def applying_us(tokens: int) -> float:
    """Microseconds to decode and apply another replica's events for one request."""
    workers = [f"http://d{number}" for number in range(WORKERS)]
    config, schedulers = load_config({"fleets": {"f": {"decode": {"workers": workers}}}}), []
    for _ in range(2):
        (fleets := Fleets()).configure(config)
        schedulers.append(next(iter(fleets)).scheduler)
    (sender, hearer), rng, batches = schedulers, random.Random(0), []
    sender.journal = Journal()
    for number in range(4000):
        job, now = SideCall(sender.pools["decode"].engines), 1 + number / 400
        job.prompt, job.is_stream = Prefix([prompt(rng, tokens)], "", USUAL_TOKENS), True
        work = sender.choose(job, now).work
        for event in (Started(work, now), Answered(work, now), Ended(work, now, True)):
            sender.apply(event)
        batches.append((msgpack.encode(sender.journal.take(now)), now))
    decode, began_at = msgpack.Decoder(News).decode, time.process_time()
    for batch, now in batches:
        hearer.apply(Heard("other", decode(batch), now, {}))
    return (time.process_time() - began_at) / len(batches) * 1e6


def load(proxies: list[Server], rate: float, seconds: float) -> None:
    replies = uvloop.run(send_at_rate([each.url for each in proxies], DOCUMENTS, rate, seconds))
    require_done(replies, "to the replicas")


def cores(replicas: int, rates: list[float], seconds: float, has_bus: bool) -> list[list[float]]:
    """For each rate, the cores that each replica has used. The last replica only listens."""
    with ExitStack() as stack:
        _, decoder = stack.enter_context(canned_workers())
        config: dict[str, Any] = {"fleets": {"f": {"decode": {"workers": pool(decoder, WORKERS)}}}}
        if has_bus:
            config["state"] = {"url": stack.enter_context(state_server()).url}
        proxies = [stack.enter_context(serve_ours(config)) for _ in range(replicas)]
        load(proxies[:-1], 100, 1)
        used = []
        for rate in rates:
            before, began_at = [each.cpu_seconds() for each in proxies], time.monotonic()
            load(proxies[:-1], rate, seconds)
            took = time.monotonic() - began_at
            used.append(
                [(p.cpu_seconds() - b) / took for p, b in zip(proxies, before, strict=True)]
            )
        return used


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicas", type=int, nargs="+", default=[3, 8], help="default: 3 8")
    parser.add_argument("--rates", type=float, nargs="+", default=[40, 400], help="default: 40 400")
    parser.add_argument("--seconds", type=float, default=5, help="for each rate; default: 5")
    parser.add_argument("--rounds", type=int, default=3, help="default: 3")
    args = parser.parse_args()
    if min(args.replicas) < 2 or min(*args.rates, args.seconds, args.rounds) <= 0:
        parser.error("--replicas must be at least 2, and the rest positive")
    rounds = range(args.rounds)
    rows = [
        [f"{n:,}", shown(spread([applying_us(n) for _ in rounds]), 0)] for n in (300, 3000, 30_000)
    ]
    print(table(["A prompt's tokens", "Applying another replica's request, µs"], rows), end="\n\n")
    runs = {
        (count, number): [cores(count, args.rates, args.seconds, bus) for bus in (False, True)]
        for count, number in product(args.replicas, rounds)
    }
    rows = []
    for count, (place, rate) in product(args.replicas, enumerate(args.rates)):
        pairs = [[each[place] for each in runs[count, number]] for number in rounds]
        hearing = spread([100 * (on[-1] - off[-1]) for off, on in pairs])
        ratio = spread([sum(on) / sum(off) for off, on in pairs])
        rows.append([str(count), f"{rate:g}", shown(hearing, 1), shown(ratio)])
    headings = [
        "Replicas",
        "Requests a second",
        "Hearing, % of a core",
        "All CPU, over that with no bus",
    ]
    print(table(headings, rows))


if __name__ == "__main__":
    script.run(main)
