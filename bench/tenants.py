#!/usr/bin/env python3
"""Do tenants get their shares on modelled workers, and does a quota hold over three replicas?"""

import argparse
import asyncio
import json
import random
import signal
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import ExitStack, asynccontextmanager
from itertools import cycle
from pathlib import Path
from typing import Any

import uvloop
from goodput import CARD, TPOT, TTFT
from harness import script
from harness.peers import OURS
from harness.pictures import stand_in
from harness.processes import HOST, BenchError, serve
from harness.state import state_server
from harness.tables import table

from epd_proxy.loadgen.client import Reply, ask, client
from epd_proxy.testing import SimulatedFleet

Body = Callable[[random.Random], dict[str, Any]]
LAYOUTS = {"4": (0, 4), "2E4D": (2, 4)}
LIGHT_RATE, BUSY, FLOOD = 6, 0.8, 5
WARM_UP_SECONDS = 8
QUOTAS = {"requests_per_minute": 600, "tokens_per_minute": 60_000}


def chat(pictures: int, side: int, words: int, output: int) -> Body:
    def body(rng: random.Random) -> dict[str, Any]:
        urls = [stand_in(rng, side, side, side * side // 32) for _ in range(pictures)]
        content = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
        content.append({"type": "text", "text": rng.randbytes(2 * words).hex(" ", 2)})
        messages = [{"role": "user", "content": content}]
        return {"model": "m", "messages": messages, "max_tokens": output, "stream": True}

    return body


LIGHT, MEDIUM, HEAVY = chat(1, 448, 60, 24), chat(1, 1024, 200, 32), chat(3, 1280, 40, 32)


@asynccontextmanager
async def proxies(settings: dict[str, Any], count: int = 1) -> AsyncIterator[list[str]]:
    with ExitStack() as stack:
        file = Path(stack.enter_context(tempfile.TemporaryDirectory()), "proxy.yaml")
        file.write_text(json.dumps(settings))
        command = [*OURS.install(), "--config", str(file), "--host", HOST, "--port"]
        starting = [serve(OURS.name, lambda port: [*command, str(port)]) for _ in range(count)]
        yield [(await asyncio.to_thread(stack.enter_context, each)).url for each in starting]


@asynccontextmanager
async def modelled(
    layout: str, has_objective: bool, weights: dict[str, float]
) -> AsyncIterator[list[str]]:
    encoders, decoders = LAYOUTS[layout]
    async with SimulatedFleet(encoders=encoders, decoders=decoders, timing=CARD) as fleet:
        tenants = {name: {"keys": [name], "weight": weight} for name, weight in weights.items()}
        settings = {**fleet.config(), "tenants": tenants}
        if has_objective:
            settings["fleets"]["sim"]["objective"] = {"ttft": TTFT, "tpot": TPOT}
        async with proxies(settings) as urls:
            yield urls


async def offer(
    urls: Sequence[str], key: str, body: Body, rate: float, seconds: float, seed: int
) -> list[tuple[float, Reply]]:
    """Random arrivals. Returns each reply that ended in time, with the moment that it did."""
    rng, ended, turns = random.Random(f"{key} {seed}"), [], cycle(urls)
    began_at = due = time.monotonic()

    async def one(request: dict[str, Any]) -> None:
        reply = await ask(http, next(turns), request)
        ended.append((time.monotonic() - began_at, reply))

    async with client(api_key=key) as http:
        running = set()
        while (due := due + rng.expovariate(rate)) < began_at + seconds:
            await asyncio.sleep(due - time.monotonic())
            running.add(task := asyncio.create_task(one(body(rng))))
            task.add_done_callback(running.discard)
        # The slowest replies are the last to end, and a percentile must not miss them.
        await asyncio.sleep(0 if not running else 2 * TTFT)
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)
    return ended


def served(replies: list[tuple[float, Reply]], seconds: float) -> list[Reply]:
    return [
        reply for at, reply in replies if WARM_UP_SECONDS < at < seconds and reply.end == "done"
    ]


async def beside_light(
    case: tuple[str, bool], rate: float, seconds: float, seed: int
) -> tuple[float, float]:
    """The light tenant's p99 first token, and the heavy one's requests a second."""
    async with modelled(*case, {"light": 1, "heavy": 1}) as urls:
        light, heavy = await asyncio.gather(
            offer(urls, "light", LIGHT, LIGHT_RATE, seconds, seed),
            offer(urls, "heavy", HEAVY, rate, seconds + 2 * TTFT, seed),
        )
    if failed := [reply.end for _, reply in light if reply.end != "done"]:
        raise BenchError(f"{len(failed)} of the light tenant's requests failed: {failed[0]}")
    times = [reply.ttft or 0 for at, reply in light if at > WARM_UP_SECONDS]
    p99 = statistics.quantiles(times, n=100, method="inclusive")[-1]
    return p99, len(served(heavy, seconds)) / (seconds - WARM_UP_SECONDS)


async def fairness(case: tuple[str, bool], args: argparse.Namespace) -> dict[str, Any]:
    seconds, (_, cards) = args.seconds, LAYOUTS[case[0]]
    _, capacity = await beside_light(case, 3 * cards, seconds / 2 + WARM_UP_SECONDS / 2, 0)
    rounds = []
    for seed in range(args.rounds):
        (busy, _), (flooded, got) = await asyncio.gather(
            *(beside_light(case, load * capacity, seconds, seed) for load in (BUSY, FLOOD))
        )
        async with modelled(*case, {"three": 3, "one": 1}) as urls:
            three, one = await asyncio.gather(
                offer(urls, "three", HEAVY, 2 * capacity, seconds, seed),
                offer(urls, "one", MEDIUM, 4 * capacity, seconds, seed),
            )
        ratio = work(HEAVY, len(served(three, seconds))) / work(MEDIUM, len(served(one, seconds)))
        rounds.append({"busy": busy, "flooded": flooded, "heavy_per_s": got, "shares": ratio})
    return {"layout": case[0], "objective": case[1], "capacity": capacity, "rounds": rounds}


def work(body: Body, requests: int) -> float:
    """In the seconds that the modelled card takes, which the proxy does not know."""
    pictures, side, words, output = {HEAVY: (3, 1280, 40, 32), MEDIUM: (1, 1024, 200, 32)}[body]
    encoding = pictures * (CARD.encode_item + CARD.encode_megapixel * side * side / 1e6)
    prompt = (pictures * (side // 28) ** 2 + words * 5 / 4) * CARD.prefill_token
    return requests * (encoding + prompt + output * CARD.decode_sequence) or 1e-9


async def replicas(args: argparse.Namespace) -> dict[str, Any]:
    """Two tenants ask for thrice their quotas. A third has room, and must not notice the kill."""
    seconds, text = args.seconds, chat(0, 0, 100, 8)
    tenants = {name: {"keys": [name], name: limit} for name, limit in QUOTAS.items()}
    tenants["roomy"] = {"keys": ["roomy"], "requests_per_minute": 12_000, "max_in_flight": 256}
    with state_server() as state:
        async with SimulatedFleet(encoders=0, decoders=2) as fleet:
            settings = {"tenants": tenants, "state": {"url": state.url}}
            async with proxies(fleet.config() | settings, 3) as urls:
                window = min(seconds, 55)  # Within one minute, nothing expires.
                by_requests, by_tokens = await asyncio.gather(
                    *(offer(urls, name, text, 1800 / window, window, 0) for name in QUOTAS)
                )
                async with (
                    client() as http,
                    http.post(
                        f"{fleet.plain.url}/v1/chat/completions",
                        json=text(random.Random()) | {"stream": False},
                    ) as reply,
                ):
                    each = (await reply.json())["usage"]["total_tokens"]
                loop = asyncio.get_running_loop()
                loop.call_later(window / 6, state.signal, signal.SIGSTOP)
                loop.call_later(window / 3, state.close)
                roomy = await offer(urls, "roomy", text, 100, window / 2, 0)
    done = [sum(reply.end == "done" for _, reply in run) for run in (by_requests, by_tokens)]
    return {
        "requests_per_minute": done[0] / QUOTAS["requests_per_minute"],
        "tokens_per_minute": done[1] * each / QUOTAS["tokens_per_minute"],
        "outage": dict(Counter(reply.end for _, reply in roomy)),
        "outage_slowest": max(reply.latency for _, reply in roomy),
    }


def render(report: dict[str, Any]) -> str:
    def spread(values: list[float]) -> str:
        return f"{statistics.median(values):.2f} ({min(values):.2f}-{max(values):.2f})"

    rows = [
        [
            case["layout"],
            "yes" if case["objective"] else "no",
            *(spread([each[key] for each in case["rounds"]]) for key in ("busy", "flooded")),
            spread([each["flooded"] / each["busy"] for each in case["rounds"]]),
            spread([each["shares"] for each in case["rounds"]]),
        ]
        for case in report["fairness"]
    ]
    header = ["layout", "objective", "p99 at 80%, s", "p99 in the flood, s", "ratio", "work at 3:1"]
    text = "On modelled workers: median (min-max)\n\n" + table(header, rows)
    if shared := report.get("replicas"):
        used = ", ".join(f"{shared[name]:.1%} of {name}" for name in QUOTAS)
        text += f"\n\nThree replicas served {used}.\nWith the state server frozen and then killed: "
        text += f"{shared['outage']}, the slowest in {shared['outage_slowest']:.2f} s."
    return text


async def measure(args: argparse.Namespace) -> dict[str, Any]:
    cases = [(layout, has_objective) for layout in args.layouts for has_objective in (False, True)]
    report: dict[str, Any] = {"fairness": [await fairness(case, args) for case in cases]}
    if not args.no_replicas:
        report["replicas"] = await replicas(args)
    return report


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layouts", nargs="*", choices=LAYOUTS, default=list(LAYOUTS))
    parser.add_argument("--seconds", type=float, default=68, help="of each trial; default: 68")
    parser.add_argument("--rounds", type=int, default=3, help="seeds; default: 3")
    parser.add_argument("--no-replicas", action="store_true", help="leave out the state server")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    args = parser.parse_args()
    if args.rounds < 1 or args.seconds <= WARM_UP_SECONDS:
        parser.error(f"expected at least one round, of more than {WARM_UP_SECONDS} seconds")
    report = uvloop.run(measure(args))
    print(render(report))
    script.save(report, args.json)


if __name__ == "__main__":
    script.run(main)
