"""The flags of `epd-proxy bench`, and the values that each accepts."""

import argparse
import re
from pathlib import Path
from typing import Any, NoReturn
from urllib.parse import urlsplit

from epd_proxy.commands.traffic_flags import add_workload_flags
from epd_proxy.commands.values import json_object, number, plot_file
from epd_proxy.config.schema import STAGES
from epd_proxy.wire.body import Json

LAYOUT = "2E1P2D"
TRACE_REQUESTS = 10_000


def add_bench_flags(parser: argparse.ArgumentParser) -> None:
    def refuse(message: str) -> NoReturn:
        parser.exit(2, f"epd-proxy: {message}\n")  # The long usage text would hide the message.

    parser.error = refuse  # type: ignore[method-assign]
    count, many = number(int, 1), number(int, 0)
    positive = number(float, 0.001)

    add = parser.add_argument_group("server").add_argument
    add("--url", type=_url, nargs="+", action="extend", help="servers to compare (simulated)")
    add("--layout", type=layout, help=f"the simulated fleet; 4D is four plain servers ({LAYOUT})")
    add("--model", metavar="NAME", help="the model's name (the first that the server lists)")
    add("--api-key", metavar="KEY", help="sent to every URL ($OPENAI_API_KEY)")
    add("--timeout", type=positive, default=300, metavar="S", help="seconds per request (300)")

    group = parser.add_argument_group("load")
    add = group.add_mutually_exclusive_group().add_argument
    several: dict[str, Any] = {"type": positive, "nargs": "+", "action": "extend"}
    add("--concurrency", type=count, metavar="N", help="requests in flight at once (8)")
    add("--rate", **several, help="requests a second; several make a sweep (none)")
    add("--speed", **several, metavar="X", help="multiples of a trace's recorded pace (1)")
    search = "search for the highest rate within the objective, in trials of S seconds (off; 30)"
    add("--find-capacity", type=positive, nargs="?", const=30, metavar="S", help=search)
    add = group.add_argument
    requests = f"requests in each run (100; of a trace, up to {TRACE_REQUESTS})"
    add("--requests", type=count, metavar="N", help=requests)
    add("--rounds", type=count, metavar="N", help="runs of each URL and rate (1; 3 to compare)")
    add("--warmup", type=many, default=0, metavar="N", help="uncounted requests to each URL (0)")

    add = parser.add_argument_group("requests").add_argument
    trace = "replay a request log, aiperf or Mooncake JSONL, Azure CSV or request bodies (none)"
    add("--trace", type=Path, metavar="FILE", help=trace)
    add("--max-tokens", type=count, default=32, metavar="N", help="tokens in each answer (32)")
    add("--extra-body", type=_fields, default={}, metavar="JSON", help="more request fields (none)")
    add("--seed", type=int, metavar="N", help="repeats a workload (a new one each time)")

    add_workload_flags(parser)

    add = parser.add_argument_group("results").add_argument
    add("--slo-ttft", type=positive, default=1000, metavar="MS", help="time to first token (1000)")
    add("--slo-tpot", type=positive, default=50, metavar="MS", help="time per output token (50)")
    cards = "cards behind each URL, for the capacity per card (one per simulated worker)"
    add("--cards", type=count, nargs="+", metavar="N", help=cards)
    add("--json", action="store_true", help="print JSON, and the tables on standard error")
    add("--plot", type=plot_file, metavar="FILE", help="draw a sweep as PNG, SVG or PDF (none)")


def layout(text: str) -> dict[str, int]:
    if match := re.fullmatch(r"(?:(\d\d?)E)?(?:(\d\d?)P)?([1-9]\d?)D?", text, re.IGNORECASE):
        return dict(zip(STAGES, map(int, match.groups("0")), strict=True))
    raise argparse.ArgumentTypeError(f"{text!r} is not a layout such as 2E1P2D, 1E3D or 4D")


def _fields(text: str) -> Json:
    fields = json_object(text)
    if "messages" in fields:
        raise argparse.ArgumentTypeError("to send your own messages, put the body in a --trace")
    if fields.get("stream", True) is not True:
        raise argparse.ArgumentTypeError("replies must stream, or no token could be timed")
    return fields


def _url(text: str) -> str:
    try:
        parts = urlsplit(text)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    # A password in the URL would end up in the stored results.
    if not is_valid or parts.username is not None or parts.query or parts.fragment:
        raise argparse.ArgumentTypeError("expected http(s)://HOST[:PORT][/PATH]")
    return text.rstrip("/").removesuffix("/v1/chat/completions").removesuffix("/v1")
