#!/usr/bin/env python3
"""Encoder traffic, cache hits and time to first token, beside vLLM's example proxy.

By default, four seeded workloads run on simulated workers, which start cold for each proxy. With
--encoders, --consumers and --plain, the multi-turn chat runs on real vLLM instead.
Exits 1 if a request fails, an answer differs or, with --check, a target is missed.
"""

import argparse
import asyncio
import math
import secrets
import sys
from base64 import b64decode
from contextlib import AsyncExitStack
from dataclasses import replace
from pathlib import Path
from statistics import mean, median
from typing import Any

import psutil
import uvloop
from harness import script
from harness.chat import answer, get, require_done
from harness.peers import OURS, VLLM_EXAMPLE, Peer
from harness.relay import Call, relay
from harness.simulated import Fleet, simulate
from harness.tables import table

from epd_proxy.loadgen.client import client, serialise
from epd_proxy.loadgen.driver import Driver
from epd_proxy.loadgen.mix import Mix, Sides, Span
from epd_proxy.loadgen.simulated import LATENCY_MODEL
from epd_proxy.loadgen.summary import percentile
from epd_proxy.loadgen.workload import Conversation, Workload
from epd_proxy.wire.body import Json

POOLS = {"encode": 4, "prefill_decode": 4}
TURNS = 8
MAX_BYTES_RATIO = 1.05
#: The least speed-up in median time to first token. "No worse" allows 5% for noise.
SPEED_UP = {"chat": 2.0, "unique": 0.95}


def pictures(*sizes: Sides, count: Span = (1, 1), **more: Any) -> Mix:
    return Mix((1, 1), (16, 16), 10, pictures=count, sizes=sizes, pause=1, **more)


# Each workload has a description, a mix, its requests a second and its number of requests.
WORKLOADS = {
    "chat": (
        "Conversations of 8 turns, each turn with a new 1024x1024 picture",
        *(pictures((1024, 1024), turns=(TURNS, TURNS)), 12, 192),
    ),
    "catalogue": (
        "One of 500 768x768 pictures, some far more popular",
        *(pictures((768, 768), documents=500), 20, 300),
    ),
    "mixed": (
        "1 to 3 new pictures, a tenth 3840x2160 and the rest 224x224",
        *(pictures((3840, 2160), *[(224, 224)] * 9, count=(1, 3)), 10, 150),
    ),
    "unique": ("One new 1024x1024 picture", pictures((1024, 1024)), 12, 200),
}


def unique_sizes(conversations: list[Conversation]) -> list[int]:
    """The size in bytes of each distinct picture in the conversations."""
    urls = {
        part["image_url"]["url"]
        for turns in conversations
        for message in turns[-1].body["messages"]
        if message["role"] == "user"
        for part in message["content"]
        if "image_url" in part
    }
    return [len(b64decode(serialise(url).partition(b",")[2])) for url in urls]


def imbalance(amounts: list[int]) -> float:
    return max(amounts) / mean(amounts)


async def drive(url: str, fleet: Fleet, workload: Workload, rate: float) -> Json:
    async with client() as session:
        psutil.cpu_percent()
        conversations, arrivals = workload.conversations("m", ""), workload.arrivals(rate, 0)
        run = await Driver(session, [url]).on_schedule(conversations, arrivals)
        require_done(run.replies, f"to {url}")
        ttfts = [1000 * reply.token_times[0] for reply in run.replies]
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
    description, mix, rate, count = WORKLOADS[name]
    workload = Workload(mix=mix, seed=args.seed, requests=max(1, round(count * args.scale)))
    sizes = unique_sizes(workload.conversations("m", ""))
    runs = {}
    for peer in peers:
        print(f"Running {name} through {peer.name}", file=sys.stderr)
        with (
            simulate(POOLS, **LATENCY_MODEL) as fleet,
            peer.serve(fleet.urls("encode"), fleet.urls("prefill_decode")) as proxy,
        ):
            runs[peer.name] = uvloop.run(drive(proxy.url, fleet, workload, rate))
    ratio = runs[OURS.name]["bytes"] / sum(sizes)
    what = f"bytes to encoders over unique bytes, at most {MAX_BYTES_RATIO}"
    targets = [{"what": what, "value": ratio, "met": ratio <= MAX_BYTES_RATIO}]
    if VLLM_EXAMPLE in peers and name in SPEED_UP:
        ratio = runs[VLLM_EXAMPLE.name]["ttft_p50_ms"] / runs[OURS.name]["ttft_p50_ms"]
        what = f"p50 TTFT, the example's over ours, at least {SPEED_UP[name]}"
        targets.append({"what": what, "value": ratio, "met": ratio >= SPEED_UP[name]})
    return {
        "workload": name,
        "description": f"{description}; {rate} requests a second",
        "requests": workload.requests,
        "unique_items": len(sizes),
        "unique_bytes": sum(sizes),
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
            f"Latency model (assumed; seconds, per worker): {model}",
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
        # The content is not seeded: workers' caches outlive a run, and must be cold for each proxy.
        # The mix has no text, so that eight turns fit the context of a tiny test model.
        mix = replace(WORKLOADS["chat"][1], text=(0, 0), output=(0, 0), system=0)
        workload = Workload(max_tokens=16, mix=mix, requests=length, extra_body={"temperature": 0})
        bodies = [turn.body for turn in workload.conversations(args.model, secrets.token_hex())[0]]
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
            # The proxy starts in a thread, since the relays on this loop must answer its probes.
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
