#!/usr/bin/env python3
"""Do tenants get their shares on modelled workers, and does a quota hold over three replicas?"""

import argparse
import asyncio
import signal
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path
from typing import Any

import uvloop
from goodput import CARD, TPOT, TTFT
from harness import script
from harness.chat import require_done, send_at_rate
from harness.peers import serve_ours
from harness.state import state_server
from harness.tables import p99, shown, spread, table

from epd_proxy.loadgen.client import Reply
from epd_proxy.loadgen.mix import Mix
from epd_proxy.testing import SimulatedFleet

LAYOUTS = {"4": (0, 4), "2E4D": (2, 4)}
LIGHT_RATE, BUSY, FLOOD = 6, 0.8, 5
WARM_UP_SECONDS = 8
QUOTAS = {"requests_per_minute": 600, "tokens_per_minute": 60_000}


def chat(pictures: int, side: int, text: int, output: int) -> Mix:
    return Mix((text, text), (output, output), pictures=(pictures, pictures), sizes=((side, side),))


LIGHT, MEDIUM, HEAVY = chat(1, 448, 75, 24), chat(1, 1024, 250, 32), chat(3, 1280, 50, 32)


@asynccontextmanager
async def proxies(settings: dict[str, Any], count: int = 1) -> AsyncIterator[list[str]]:
    with ExitStack() as stack:
        starting = [serve_ours(settings) for _ in range(count)]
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


def served(replies: list[Reply], seconds: float) -> list[Reply]:
    done = (reply for reply in replies if reply.end == "done")
    return [reply for reply in done if WARM_UP_SECONDS < reply.began_at + reply.latency < seconds]


async def beside_light(
    case: tuple[str, bool], rate: float, seconds: float, seed: int
) -> tuple[float, float]:
    """The light tenant's p99 first token, and the heavy one's requests a second."""
    async with modelled(*case, {"light": 1, "heavy": 1}) as urls:
        light, heavy = await asyncio.gather(
            send_at_rate(urls, LIGHT, LIGHT_RATE, seconds, seed, api_key="light"),
            send_at_rate(urls, HEAVY, rate, seconds + 2 * TTFT, seed + 100, api_key="heavy"),
        )
    require_done(light, "of the light tenant")
    times = [reply.ttft or 0 for reply in light if reply.began_at > WARM_UP_SECONDS]
    return p99(times), len(served(heavy, seconds)) / (seconds - WARM_UP_SECONDS)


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
                send_at_rate(urls, HEAVY, 2 * capacity, seconds, seed, api_key="three"),
                send_at_rate(urls, MEDIUM, 4 * capacity, seconds, seed + 100, api_key="one"),
            )
        ratio = work(HEAVY, len(served(three, seconds))) / work(MEDIUM, len(served(one, seconds)))
        rounds.append({"busy": busy, "flooded": flooded, "heavy_per_s": got, "shares": ratio})
    return {"layout": case[0], "objective": case[1], "capacity": capacity, "rounds": rounds}


def work(mix: Mix, requests: int) -> float:
    """The requests' work in seconds of the modelled card, whose costs the proxy does not know."""
    pictures, side, text, output = mix.pictures[0], mix.sizes[0][0], mix.text[0], mix.output[0]
    encoding = pictures * (CARD.encode_item + CARD.encode_megapixel * side * side / 1e6)
    prompt = (pictures * (side // 28) ** 2 + text) * CARD.prefill_token
    return requests * (encoding + prompt + output * CARD.decode_sequence) or 1e-9


async def replicas(args: argparse.Namespace) -> dict[str, Any]:
    """Two tenants send three times their quotas. A third must not notice a state outage."""
    seconds, text = args.seconds, chat(0, 0, 100, 8)
    tenants = {name: {"keys": [name], name: limit} for name, limit in QUOTAS.items()}
    tenants["roomy"] = {"keys": ["roomy"], "requests_per_minute": 12_000, "max_in_flight": 256}
    with state_server() as state:
        async with SimulatedFleet(encoders=0, decoders=2) as fleet:
            settings = {"tenants": tenants, "state": {"url": state.url}}
            async with proxies(fleet.config() | settings, 3) as urls:
                window = min(seconds, 55)  # Within one minute, nothing expires.
                by_requests, by_tokens = await asyncio.gather(
                    *(
                        send_at_rate(urls, text, 1800 / window, window, api_key=name)
                        for name in QUOTAS
                    )
                )
                loop = asyncio.get_running_loop()
                loop.call_later(window / 6, state.signal, signal.SIGSTOP)
                loop.call_later(window / 3, state.close)
                roomy = await send_at_rate(urls, text, 100, window / 2, api_key="roomy")
    requests = sum(reply.end == "done" for reply in by_requests)
    tokens = sum((reply.prompt_tokens or 0) + reply.tokens for reply in by_tokens)
    return {
        "requests_per_minute": requests / QUOTAS["requests_per_minute"],
        "tokens_per_minute": tokens / QUOTAS["tokens_per_minute"],
        "outage": dict(Counter(reply.end for reply in roomy)),
        "outage_slowest": max(reply.latency for reply in roomy),
    }


def render(report: dict[str, Any]) -> str:
    rows = [
        [
            case["layout"],
            "yes" if case["objective"] else "no",
            *(shown(spread([each[key] for each in case["rounds"]])) for key in ("busy", "flooded")),
            shown(spread([each["flooded"] / each["busy"] for each in case["rounds"]])),
            shown(spread([each["shares"] for each in case["rounds"]])),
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
