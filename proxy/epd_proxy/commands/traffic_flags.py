"""The flags that say what `bench` sends, and what `plan` plans for without a log."""

import argparse
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from epd_proxy.commands.values import number
from epd_proxy.errors import ConfigError
from epd_proxy.loadgen.media import read_folder
from epd_proxy.loadgen.mix import Mix
from epd_proxy.loadgen.replay import Replay
from epd_proxy.loadgen.traces import read_trace
from epd_proxy.loadgen.traces.recorded import MAX_TOKENS
from epd_proxy.loadgen.workload import Traffic, Workload
from epd_proxy.wire.body import Json

_MAX_SIDE = 16_384
TRAFFIC_FLAGS = ("seed", "requests", "max_tokens", "extra_body")
WORKLOAD_FLAGS: Json = {  # The values are the flags' defaults.
    "images": 1,
    "image_size": (512, 512),
    "videos": 0,
    "video_frames": 8,
    "repeat_share": 0,
    "turns": 1,
    "prompt_tokens": (0, 0),
    "prefix_tokens": 0,
    "prefixes": 1,
}

Rules = Mapping[str, Sequence[str]]
_NEEDS: Rules = {"video_frames": ("videos",), "prefixes": ("prefix_tokens",)}
_EXCLUDES: Rules = {"trace": ("image_dir", *(n for n in WORKLOAD_FLAGS if n != "image_size"))}


def add_workload_flags(parser: argparse.ArgumentParser) -> None:
    count, many = number(int, 1), number(int, 0)
    group = parser.add_argument_group("generated requests")
    add = group.add_mutually_exclusive_group().add_argument
    add("--image-size", type=_size, metavar="WxH", help="pixels of a picture or frame (512x512)")
    add("--image-dir", type=Path, metavar="DIR", help="send the pictures in this folder (none)")
    add = group.add_argument
    add("--images", type=many, metavar="N", help="pictures added in each turn (1)")
    add("--videos", type=many, metavar="N", help="videos added in each turn (0)")
    add("--video-frames", type=count, metavar="N", help="frames in a video (8)")
    share, tokens = number(float, 0, 1), number(int, 0, MAX_TOKENS)
    add("--repeat-share", type=share, metavar="P", help="share of media that repeats, 0 to 1 (0)")
    add("--turns", type=count, metavar="N", help="requests in a conversation (1)")
    add("--prompt-tokens", type=_span, metavar="N[-M]", help="text added in each turn (0)")
    add("--prefix-tokens", type=tokens, metavar="N", help="length of a shared system prompt (0)")
    add("--prefixes", type=count, metavar="N", help="different system prompts (1)")


def check_flags(args: argparse.Namespace, needs: Rules, excludes: Rules) -> None:
    """A flag in `needs` requires one of its listed flags. One in `excludes` forbids them all."""

    def flag(name: str) -> str:
        return "a log" if name == "log" else "--" + name.replace("_", "-")

    names = {name for name, value in vars(args).items() if value is not None}
    for name, needed in (*needs.items(), *_NEEDS.items()):
        if name in names and names.isdisjoint(needed):
            raise ConfigError(f"{flag(name)} needs {' or '.join(map(flag, needed))}")
    for name, excluded in (*excludes.items(), *_EXCLUDES.items()):
        for other in excluded:
            if {name, other} <= names:
                raise ConfigError(f"{flag(other)} is not allowed with {flag(name)}")


def given(args: argparse.Namespace, *names: str) -> Json:
    return {name: value for name in names if (value := getattr(args, name, None)) is not None}


def traffic_of(args: argparse.Namespace, most_requests: int, notes: list[str]) -> Traffic:
    """`most_requests` bounds what is read of a trace or a folder."""
    if args.trace:
        width, height = args.image_size or WORKLOAD_FLAGS["image_size"]
        trace = read_trace(args.trace, most_requests, width * height, notes)
        args.requests = len(trace)
        return Replay(**given(args, *TRAFFIC_FLAGS), trace=trace)
    workload = workload_of(**given(args, *TRAFFIC_FLAGS, *WORKLOAD_FLAGS))
    if not args.image_dir:
        return workload
    pictures = read_folder(args.image_dir, most_requests * workload.mix.pictures[1])
    return replace(workload, own_pictures=pictures)


def workload_of(**given: Any) -> Workload:
    """The keywords are the names in TRAFFIC_FLAGS and WORKLOAD_FLAGS."""
    flags = argparse.Namespace(**WORKLOAD_FLAGS | given)
    mix = Mix(
        text=flags.prompt_tokens,
        output=(0, 0),
        system=flags.prefix_tokens,
        systems=flags.prefixes,
        pictures=(flags.images, flags.images),
        sizes=(flags.image_size,),
        videos=flags.videos,
        repeat_share=flags.repeat_share,
        turns=(flags.turns, flags.turns),
        pause=0,
        is_skewed=False,
    )
    others = {name: value for name, value in given.items() if name not in WORKLOAD_FLAGS}
    return Workload(mix=mix, video_frames=flags.video_frames, **others)


def _span(text: str) -> tuple[int, int]:
    if match := re.fullmatch(r"(\d{1,7})(?:-(\d{1,7}))?", text):
        least, most = int(match[1]), int(match[2] or match[1])
        if least <= most:
            return least, most
    raise argparse.ArgumentTypeError(f"{text!r} is not a number or a range, such as 100-2000")


def _size(text: str) -> tuple[int, int]:
    if match := re.fullmatch(r"([1-9]\d{0,5})(?:x([1-9]\d{0,5}))?", text):
        size = int(match[1]), int(match[2] or match[1])
        if max(size) <= _MAX_SIDE:
            return size
    raise argparse.ArgumentTypeError(f"{text!r} is not WIDTHxHEIGHT, each 1 to {_MAX_SIDE}")
