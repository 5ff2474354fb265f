"""The flags of `epd-proxy bench`, and the values that each accepts."""

import argparse
import re
from pathlib import Path
from typing import NoReturn
from urllib.parse import urlsplit

from epd_proxy.commands.values import json_object, number

_MAX_SIDE = 16_384
_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def add_bench_flags(parser: argparse.ArgumentParser) -> None:
    def refuse(message: str) -> NoReturn:
        parser.exit(2, f"epd-proxy: {message}\n")  # The long usage text would hide the message.

    parser.error = refuse  # type: ignore[method-assign]
    count, many = number(int, 1), number(int, 0)
    positive = number(float, 0.001)

    add = parser.add_argument_group("server").add_argument
    add("--url", type=_url, nargs="+", action="extend", help="servers to compare (simulated)")
    add("--model", help="the model's name (the first that the server lists)")
    add("--api-key", metavar="KEY", help="sent to every URL ($OPENAI_API_KEY)")
    add("--timeout", type=positive, default=300, metavar="S", help="seconds per request (300)")

    group = parser.add_argument_group("load")
    add = group.add_mutually_exclusive_group().add_argument
    add("--concurrency", type=count, metavar="N", help="requests in flight at once (8)")
    add("--rate", type=positive, nargs="+", action="extend", help="Poisson requests a second")
    add = group.add_argument
    add("--requests", type=count, default=100, metavar="N", help="requests in each run (100)")
    add("--rounds", type=count, metavar="N", help="runs of each URL and rate (1; 3 to compare)")
    add("--warmup", type=many, default=0, metavar="N", help="uncounted requests to each URL (0)")

    group = parser.add_argument_group("workload")
    add = group.add_mutually_exclusive_group().add_argument
    add("--image-size", type=_size, default=(512, 512), metavar="WxH", help="pixels (512x512)")
    add("--image-dir", type=Path, metavar="DIR", help="send the pictures in this folder")
    add = group.add_argument
    add("--images", type=many, default=1, metavar="N", help="pictures added in each turn (1)")
    share = number(float, 0, 1)
    add("--repeat-share", type=share, default=0, metavar="P", help="share of repeats, 0 to 1 (0)")
    add("--turns", type=count, default=1, metavar="N", help="requests in a conversation (1)")
    add("--max-tokens", type=count, default=32, metavar="N", help="tokens in each answer (32)")
    add("--extra-body", type=json_object, default={}, metavar="JSON", help="more request fields")
    add("--seed", type=int, metavar="N", help="repeats a workload (a new one each time)")

    add = parser.add_argument_group("results").add_argument
    add("--slo-ttft", type=positive, default=1000, metavar="MS", help="TTFT objective (1000)")
    add("--slo-tpot", type=positive, default=50, metavar="MS", help="TPOT objective (50)")
    add("--json", action="store_true", help="print JSON, and the tables on standard error")
    add("--plot", type=_plot_file, metavar="FILE", help="draw a sweep over rates")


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


def _size(text: str) -> tuple[int, int]:
    if match := re.fullmatch(r"([1-9]\d{0,5})(?:x([1-9]\d{0,5}))?", text):
        size = int(match[1]), int(match[2] or match[1])
        if max(size) <= _MAX_SIDE:
            return size
    raise argparse.ArgumentTypeError(f"{text!r} is not WIDTHxHEIGHT, each 1 to {_MAX_SIDE}")


def _plot_file(text: str) -> Path:
    file = Path(text)
    if file.suffix.lower() not in _PLOT_SUFFIXES:
        raise argparse.ArgumentTypeError(f"the name must end in {', '.join(_PLOT_SUFFIXES)}")
    if not file.parent.is_dir():
        raise argparse.ArgumentTypeError(f"there is no folder {file.parent}")
    return file
