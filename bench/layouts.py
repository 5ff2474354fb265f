#!/usr/bin/env python3
"""What layouts save a real vLLM consumer on /inference/v1/generate, by its own metrics.

It starts two proxies in front of the given workers, which need --enable-scale-out and no other
traffic. One sends the consumer layouts, and the other raw media. Every picture is new.
"""

import argparse
import random
import re
import time
from collections.abc import Iterator

import aiohttp
import orjson
import uvloop
from formats import proxy_with
from harness import script
from harness.tables import shown, spread, table

from epd_proxy.loadgen.media import DataUrl, generated

COUNTERS = {"http_request_size_bytes_sum": 1, "process_cpu_seconds_total": 1000}
COLUMNS = ("consumer's body, bytes", "its API server's CPU, ms", "reply, ms")


async def counters(session: aiohttp.ClientSession, url: str) -> list[float]:
    async with session.get(f"{url}/metrics") as reply:
        text = await reply.text()
    return [
        scale * sum(map(float, re.findall(rf"^{name}\S* (\S+)$", text, re.M)))
        for name, scale in COUNTERS.items()
    ]


async def one_round(url: str, args: argparse.Namespace, pictures: Iterator[DataUrl]) -> list[float]:
    """The figures of COLUMNS, for each request."""
    async with aiohttp.ClientSession(raise_for_status=True) as session:
        prompt = {"prompt": args.marker * args.images + "What is it?"}
        async with session.post(f"{args.consumer}/tokenize", json=prompt) as reply:
            ids = (await reply.json())["tokens"]
        before, began = await counters(session, args.consumer), time.monotonic()
        for _ in range(args.requests):
            parts = [{"type": "image_url", "url": next(pictures)()} for _ in range(args.images)]
            body = {"token_ids": ids, "content_parts": parts, "sampling_params": {"max_tokens": 1}}
            data = aiohttp.BytesPayload(orjson.dumps(body), content_type="application/json")
            async with session.post(f"{url}/inference/v1/generate", data=data) as reply:
                await reply.read()
        took, after = time.monotonic() - began, await counters(session, args.consumer)
    totals = [*(new - old for new, old in zip(after, before, strict=True)), took * 1000]
    return [total / args.requests for total in totals]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--encoder", metavar="URL", required=True)
    parser.add_argument("--consumer", metavar="URL", required=True)
    parser.add_argument("--rounds", type=int, default=5, help="default: 5")
    parser.add_argument("--requests", type=int, default=12, help="in a round; default: 12")
    parser.add_argument("--images", type=int, default=2, help="of 1024 x 1024; default: 2")
    qwen = "<|vision_start|><|image_pad|><|vision_end|>"
    parser.add_argument("--marker", default=qwen, help="of a picture; default: Qwen-VL's")
    args = parser.parse_args()
    workers, pictures = ([args.encoder], [args.consumer]), generated(random.Random(), 1024, 1024)
    with proxy_with("auto", *workers) as layout, proxy_with("raw", *workers) as raw:
        _, *rounds = (  # The first round warms the workers up.
            [uvloop.run(one_round(proxy.url, args, pictures)) for proxy in (layout, raw)]
            for _ in range(1 + args.rounds)
        )
    rows = []
    for place, name in enumerate(COLUMNS):
        ours, others = ([each[side][place] for each in rounds] for side in (0, 1))
        ratios = [one / (other or 1) for one, other in zip(ours, others, strict=True)]
        rows.append(
            [name, shown(spread(ours), 0), shown(spread(others), 0), shown(spread(ratios), 3)]
        )
    print(table(["For a request", "layout", "raw", "layout over raw"], rows))
    return 0


if __name__ == "__main__":
    script.run(main)
