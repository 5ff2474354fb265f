#!/usr/bin/env python3
"""Encoder traffic, cache hits and time to first token, beside vLLM's example proxy.

By default, four seeded workloads run on simulated workers, which start cold for each proxy. With
--encoders, --consumers and --plain, the multi-turn chat runs on real vLLM instead.
Exits 1 if a request fails, an answer differs or, with --check, a target is missed.
"""

import argparse
import asyncio
import math
import random
import secrets
import sys
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from pathlib import Path
from statistics import mean, median

import psutil
import uvloop
from harness import script
from harness.chat import answer, get
from harness.peers import OURS, VLLM_EXAMPLE, Peer
from harness.pictures import stand_in
from harness.relay import Call, relay
from harness.simulated import Fleet, simulate
from harness.tables import table

from epd_proxy.loadgen.client import client
from epd_proxy.loadgen.simulated import LATENCY_MODEL
from epd_proxy.loadgen.summary import percentile
from epd_proxy.loadgen.workload import prompts
from epd_proxy.testing import picture
from epd_proxy.wire.body import Json

POOLS = {"encode": 4, "prefill_decode": 4}
BYTES_PER_PIXEL = 0.25  # As in a good JPEG.
OUTPUT_TOKENS = 16
TURNS = 8
SYSTEM = {"role": "system", "content": "You describe pictures briefly and exactly."}
MAX_BYTES_RATIO = 1.05
#: The least speed-up in median time to first token. "No worse" allows 5% for noise.
SPEED_UP = {"chat": 2.0, "unique": 0.95}


@dataclass
class Workload:
    """Conversations, as the pause before each request and its messages."""

    rng: random.Random
    conversations: list[list[tuple[float, list[Json]]]] = field(default_factory=list)
    unique_items: int = 0
    unique_bytes: int = 0
    clock: float = 0

    def picture(self, width: int, height: int) -> str:
        size = round(width * height * BYTES_PER_PIXEL)
        self.unique_items += 1
        self.unique_bytes += size
        return stand_in(self.rng, width, height, size)

    def add(self, rate: float, pictures_by_turn: list[list[str]]) -> None:
        """Conversations begin as a Poisson process; a user thinks for about a second a turn."""
        self.clock += self.rng.expovariate(rate)
        pauses = [self.clock, *(self.rng.uniform(0.5, 1.5) for _ in pictures_by_turn[1:])]
        question = f"Case {len(self.conversations)}, turn {{}}: what is this?"
        turns = prompts(question, pictures_by_turn, SYSTEM)
        self.conversations.append(list(zip(pauses, turns, strict=True)))


def chat(load: Workload, count: int) -> None:
    """Conversations of 8 turns, each turn with a new 1024x1024 picture; 1.5 begin a second"""
    for _ in range(count):
        load.add(1.5, [[load.picture(1024, 1024)] for _ in range(TURNS)])


def catalogue(load: Workload, count: int) -> None:
    """One of 500 768x768 pictures, by Zipf's law with exponent 1; 20 requests a second"""
    ranks = load.rng.choices(range(500), [1 / rank for rank in range(1, 501)], k=count)
    pictures = {rank: load.picture(768, 768) for rank in sorted(set(ranks))}
    for rank in ranks:
        load.add(20, [[pictures[rank]]])


def mixed(load: Workload, count: int) -> None:
    """1 to 3 new pictures, a tenth 3840x2160 and the rest 224x224; 10 requests a second"""
    for _ in range(count):
        sizes = load.rng.choices([(3840, 2160), (224, 224)], (1, 9), k=load.rng.randint(1, 3))
        load.add(10, [[load.picture(*size) for size in sizes]])


def unique(load: Workload, count: int) -> None:
    """One new 1024x1024 picture; 12 requests a second"""
    for _ in range(count):
        load.add(12, [[load.picture(1024, 1024)]])


WORKLOADS: dict[str, tuple[Callable[[Workload, int], None], int]] = {
    "chat": (chat, 24),
    "catalogue": (catalogue, 300),
    "mixed": (mixed, 150),
    "unique": (unique, 200),
}


def body(messages: list[Json], model: str = "m") -> Json:
    options = {"max_tokens": OUTPUT_TOKENS, "temperature": 0, "stream": True}
    return {"model": model, "messages": messages, **options}


def imbalance(amounts: list[int]) -> float:
    return max(amounts) / mean(amounts)


async def drive(url: str, fleet: Fleet, load: Workload) -> Json:
    ttfts: list[float] = []

    async def converse(conversation: list[tuple[float, list[Json]]]) -> None:
        for pause, messages in conversation:
            await asyncio.sleep(pause)
            ttfts.append(1000 * ((await answer(session, url, body(messages))).ttft or math.inf))

    async with client() as session:
        psutil.cpu_percent()
        await asyncio.gather(*map(converse, load.conversations))
        cpu = psutil.cpu_percent()
        encoders, consumers = [
            [await get(session, f"{worker}/sim/stats") for worker in fleet.urls(role)]
            for role in POOLS
        ]
    received = [stats["media_bytes_received"] for stats in encoders]
    prompted = [stats["prompt_tokens"] for stats in consumers]
    return {
        "items": sum(stats["items_received"] for stats in encoders),
        "bytes": sum(received),
        "encodes": sum(stats["encodes"] for stats in encoders + consumers),
        "prefix_hits": sum(stats["prefix_hit_tokens"] for stats in consumers) / sum(prompted),
        "encoder_imbalance": imbalance(received),
        "consumer_imbalance": imbalance(prompted),
        "ttft_p50_ms": median(ttfts),
        "ttft_p99_ms": percentile(ttfts, 99),
        "machine_cpu_percent": cpu,
    }


def measure_workload(name: str, peers: list[Peer], args: argparse.Namespace) -> Json:
    build, count = WORKLOADS[name]
    load = Workload(random.Random(f"{args.seed} {name}"))
    build(load, max(1, round(count * args.scale)))
    runs = {}
    for peer in peers:
        print(f"Running {name} through {peer.name}", file=sys.stderr)
        with (
            simulate(POOLS, **LATENCY_MODEL) as fleet,
            peer.serve(fleet.urls("encode"), fleet.urls("prefill_decode")) as proxy,
        ):
            runs[peer.name] = uvloop.run(drive(proxy.url, fleet, load))
    ratio = runs[OURS.name]["bytes"] / load.unique_bytes
    what = f"bytes to encoders over unique bytes, at most {MAX_BYTES_RATIO}"
    targets = [{"what": what, "value": ratio, "met": ratio <= MAX_BYTES_RATIO}]
    if VLLM_EXAMPLE in peers and name in SPEED_UP:
        ratio = runs[VLLM_EXAMPLE.name]["ttft_p50_ms"] / runs[OURS.name]["ttft_p50_ms"]
        what = f"p50 TTFT, the example's over ours, at least {SPEED_UP[name]}"
        targets.append({"what": what, "value": ratio, "met": ratio >= SPEED_UP[name]})
    return {
        "workload": name,
        "description": build.__doc__,
        "requests": sum(map(len, load.conversations)),
        "unique_items": load.unique_items,
        "unique_bytes": load.unique_bytes,
        "runs": runs,
        "targets": targets,
    }


def measure_simulated(peers: list[Peer], args: argparse.Namespace) -> Json:
    results = [measure_workload(name, peers, args) for name in args.workloads]
    return {
        "mode": "simulated",
        "seed": args.seed,
        "pools": POOLS,
        "latency_model": LATENCY_MODEL,
        "workloads": results,
        "met": all(target["met"] for result in results for target in result["targets"]),
    }


def render_simulated(report: Json) -> str:
    header = ["workload", "proxy", "items", "MB", "encodes", "prefix hits", "imbalance E, PD"]
    header += ["p50 ms", "p99 ms", "CPU"]
    cells = (
        "{items}|{megabytes:.1f}|{encodes}|{prefix_hits:.0%}|"
        "{encoder_imbalance:.2f}, {consumer_imbalance:.2f}|"
        "{ttft_p50_ms:,.0f}|{ttft_p99_ms:,.0f}|{machine_cpu_percent:.0f}%"
    )
    rows, notes, targets = [], [], []
    for result in report["workloads"]:
        name = result["workload"]
        notes.append(
            f"{name}: {result['description']}. {result['requests']} requests, "
            f"{result['unique_items']} unique pictures, {result['unique_bytes'] / 1e6:.1f} MB"
        )
        for proxy, run in result["runs"].items():
            rows.append(
                [name, proxy, *cells.format(megabytes=run["bytes"] / 1e6, **run).split("|")]
            )
        for target in result["targets"]:
            verdict = "met" if target["met"] else "MISSED"
            targets.append([name, target["what"], f"{target['value']:.2f}", verdict])
    model = ", ".join(f"{key} {value:g}" for key, value in report["latency_model"].items())
    return "\n\n".join(
        [
            f"Simulated workers {report['pools']}, seed {report['seed']}\n"
            f"Latency model (assumed; seconds, per worker): {model}\n"
            f"Pictures hold {BYTES_PER_PIXEL} bytes a pixel; answers have {OUTPUT_TOKENS} tokens",
            "\n".join(notes),
            table(header, rows),
            "Items and MB are what encoders received. Prefix hits are a share of prompt tokens.\n"
            "Imbalance is the busiest worker over the mean: media bytes (E), prompt tokens (PD).\n"
            "p50 and p99 are times to first token (TTFT). CPU is the whole machine's.",
            table(["workload", "target", "value", "verdict"], targets),
        ]
    )


async def measure_real(peers: list[Peer], args: argparse.Namespace) -> Json:
    """One request at a time, so that every encoder call belongs to a known turn."""
    calls: list[Call] = []
    samples: list[Json] = []

    async def converse(url: str, length: int) -> list[Json]:
        # Never seeded: the workers' caches outlive a run, and no proxy may warm another's.
        pictures = [[picture(secrets.randbits(64), 1024, 1024)] for _ in range(length)]
        # A terse question, so that eight turns fit the context of a tiny test model.
        bodies = [body(messages, args.model) for messages in prompts("And {}?", pictures, SYSTEM)]
        results = []
        for turn, request in enumerate(bodies, 1):
            calls.clear()
            reply = await answer(session, url, request)
            hop = max(c.end for c in calls) - min(c.start for c in calls) if calls else 0
            sample = {
                "turn": turn,
                "answer": reply.text,
                "ttft_ms": 1000 * (reply.ttft or math.inf),
            }
            results.append({**sample, "hop_ms": 1000 * hop, "mb": sum(c.size for c in calls) / 1e6})
        for sample, request in zip(results, bodies, strict=True):
            sample["same"] = sample["answer"] == (await answer(session, args.plain, request)).text
        return results

    async with AsyncExitStack() as stack:
        session = await stack.enter_async_context(client())
        encoders = [
            await stack.enter_async_context(relay(session, u, calls)) for u in args.encoders
        ]
        urls = {}
        for peer in peers:
            # In a thread, since the relays must answer the probes of a proxy that is starting.
            server = peer.serve(encoders, args.consumers)
            urls[peer.name] = (await asyncio.to_thread(stack.enter_context, server)).url
            await converse(urls[peer.name], 2)  # A warm-up.
        for number in range(args.conversations):
            for name in list(urls)[:: -1 if number % 2 else 1]:
                print(f"Conversation {number + 1} through {name}", file=sys.stderr)
                samples += [{"proxy": name, **s} for s in await converse(urls[name], TURNS)]
    p50 = {name: median(s["ttft_ms"] for s in samples if s["proxy"] == name) for name in urls}
    return {
        "mode": "real",
        "encoders": len(args.encoders),
        "consumers": len(args.consumers),
        "conversations": args.conversations,
        "samples": samples,
        "ttft_p50_ms": p50,
        "ttft_ratio": p50[VLLM_EXAMPLE.name] / p50[OURS.name] if VLLM_EXAMPLE in peers else None,
        "met": all(sample["same"] for sample in samples if sample["proxy"] == OURS.name),
    }


def render_real(report: Json) -> str:
    rows, lines = [], []
    for name, p50 in report["ttft_p50_ms"].items():
        samples = [sample for sample in report["samples"] if sample["proxy"] == name]
        by_turn = [[s for s in samples if s["turn"] == turn + 1] for turn in range(TURNS)]
        for key, label in (
            ("hop_ms", "encoder hop, ms"),
            ("mb", "sent, MB"),
            ("ttft_ms", "TTFT, ms"),
        ):
            rows.append([name, label, *(f"{median(s[key] for s in t):,.0f}" for t in by_turn)])
        lines.append(
            f"{name}: p50 TTFT {p50:,.0f} ms; {sum(s['same'] for s in samples)} of {len(samples)} "
            f"answers equal the plain server's ({len({s['answer'] for s in samples})} distinct)"
        )
    if report["ttft_ratio"]:
        lines.append(f"p50 TTFT, the example's over ours: {report['ttft_ratio']:.2f}")
    title = (
        "Encoders: {encoders}; consumers: {consumers}. One new 1024x1024 PNG a turn; medians of "
        "{conversations} conversations.\nA relay in front of the encoders times the hop, and adds "
        "a copy of each body to it."
    ).format(**report)
    header = ["proxy", "turn", *(str(turn + 1) for turn in range(TURNS))]
    return "\n\n".join([title, table(header, rows), "\n".join(lines)])


def main() -> int:
    def urls(text: str) -> list[str]:
        return [url.rstrip("/") for url in text.split(",")]

    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--ours-only", action="store_true", help="leave out the example proxy")
    add("--json", type=Path, metavar="FILE", help="also write the results here")
    add = parser.add_argument_group("simulated workers").add_argument
    add("--workloads", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    add("--scale", type=float, default=1, help="multiplies the number of requests")
    add("--seed", type=int, default=1)
    add("--check", action="store_true", help="exit 1 if a target is missed")
    add = parser.add_argument_group("real workers").add_argument
    add("--encoders", type=urls, metavar="URLS", help="separated by commas")
    add("--consumers", type=urls, metavar="URLS", help="workers that prefill and decode")
    add("--plain", metavar="URL", help="a server that does everything itself, for the answers")
    add("--model", default="m")
    add("--conversations", type=int, default=5, help="for each proxy; default: 5")
    args = parser.parse_args()
    real = [args.encoders, args.consumers, args.plain]
    if any(real) != all(real):
        parser.error("--encoders, --consumers and --plain go together")
    if args.scale <= 0 or args.conversations < 1:
        parser.error("--scale and --conversations must be positive")
    peers = [OURS] if args.ours_only else [OURS, VLLM_EXAMPLE]
    if args.plain:
        print(render_real(report := uvloop.run(measure_real(peers, args))))
    else:
        print(render_simulated(report := measure_simulated(peers, args)))
    script.save(report, args.json)
    return int(bool(args.check or args.plain) and not report["met"])


if __name__ == "__main__":
    script.run(main)
