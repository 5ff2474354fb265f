"""epd-proxy worker"""

import argparse
import asyncio
import importlib.util
import logging
import signal
import socket
from contextlib import AbstractAsyncContextManager
from pathlib import Path

import uvloop
from yarl import URL

from epd_proxy.commands.values import json_object, number
from epd_proxy.errors import ConfigError
from epd_proxy.workers.options import DEFAULT_ITEM_LIMIT, MODALITIES, Options

READY = "Serving at "
_SGLANG_KEYS = ("run", "engine", "model", "host", "port", "served_model_name", "sglang_flags")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--engine",
        choices=["transformers", "sglang"],
        default="transformers",
        help="what runs the model (%(default)s)",
    )
    model = "for Transformers, a SmolVLM or Qwen2.5-VL checkpoint (required)"
    add("--model", required=True, metavar="NAME_OR_DIR", help=model)
    add("--host", default="127.0.0.1", help="address to listen on (%(default)s)")
    add("--port", type=number(int, 0, 65535), default=0, help="port to listen on (any free one)")
    add("--served-model-name", metavar="NAME", help="the name in requests (that of --model)")
    add(
        "sglang_flags",
        nargs="*",
        metavar="-- FLAG",
        help="with sglang: those of `sglang serve` (none)",
    )
    add = parser.add_argument_group("with Transformers").add_argument
    add("--role", choices=["encode", "decode"], help="the stage that it serves (required)")
    add("--store", metavar="DIR", type=Path, help="the folder both roles share (required)")
    add("--device", default=Options.device, help="a torch device (%(default)s)")
    add(
        "--dtype",
        default=Options.dtype,
        choices=["auto", "float32", "bfloat16", "float16"],
        help="the weights' precision (%(default)s)",
    )
    add("--compile", action="store_true", help="compile the encoder's towers")
    limits = (
        f'most items in a prompt, such as {{"image": 2, "video": 0}} ({DEFAULT_ITEM_LIMIT} each)'
    )
    add("--limit-mm-per-prompt", metavar="JSON", type=_limits, default={}, help=limits)
    add(
        "--mm-processor-kwargs",
        metavar="JSON",
        type=json_object,
        default={},
        help="options for the model's processor (none)",
    )
    for flag, default, summary in (
        ("--store-mib", Options.store_bytes // 2**20, "the store's size limit, in MiB"),
        ("--request-timeout", Options.request_timeout, "seconds that a request may take"),
    ):
        kind = number(int, 1, 10**9)
        add(flag, metavar="N", type=kind, default=default, help=f"{summary} (%(default)s)")


def run(args: argparse.Namespace) -> int:
    if args.engine == "sglang":
        return _run_sglang(args)
    if args.sglang_flags:
        raise ConfigError(f"{args.sglang_flags[0]}: further flags need --engine sglang")
    if not (args.role and args.store):
        raise ConfigError("--role and --store are required")
    require_extra()
    # This import takes seconds, so it is not at the top, where it would slow down --help.
    from epd_proxy.workers.server import Worker

    logging.basicConfig(format=f"{args.role}: %(message)s")
    logging.getLogger("epd_proxy").setLevel(logging.INFO)
    given = {key: value for key, value in vars(args).items() if key in Options.__annotations__}
    worker = Worker(Options(**given, store_bytes=args.store_mib * 2**20))
    uvloop.run(_serve(worker.serving(args.host, args.port)))
    return 0


def _run_sglang(args: argparse.Namespace) -> int:
    add_arguments(parser := argparse.ArgumentParser())
    for key, value in vars(args).items():
        if key not in _SGLANG_KEYS and value != parser.get_default(key):
            flag = "--" + key.replace("_", "-")
            raise ConfigError(f"{flag} is for Transformers; SGLang's own flags go after --")
    if not importlib.util.find_spec("sglang"):
        raise ConfigError("SGLang is not installed here; install epd-proxy into its environment")
    from epd_proxy.workers.sglang import serve

    if not (port := args.port):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
    flags = ["--model-path", args.model, "--host", args.host, "--port", str(port)]
    flags += ["--served-model-name", args.served_model_name or args.model, *args.sglang_flags]
    url = URL.build(scheme="http", host=args.host, port=port)
    serve(flags, lambda: print(f"{READY}{url}", flush=True))
    return 0


def require_extra() -> None:
    if not all(map(importlib.util.find_spec, ("torch", "transformers", "PIL"))):
        raise ConfigError("real workers need an extra: pip install 'epd-proxy[workers]'")


async def _serve(serving: AbstractAsyncContextManager[str]) -> None:
    stop = asyncio.Event()
    for ending in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(ending, stop.set)
    async with serving as url:
        print(READY + url, flush=True)
        await stop.wait()


def _limits(text: str) -> dict[str, int]:
    limits = json_object(text)
    if not all(key in MODALITIES and type(n) is int and n >= 0 for key, n in limits.items()):
        raise argparse.ArgumentTypeError(f"needs a count for any of {', '.join(MODALITIES)}")
    return limits
