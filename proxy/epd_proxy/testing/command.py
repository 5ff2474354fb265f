"""`epd-proxy sim`: a whole simulated fleet, or one worker as a process of its own."""

import argparse
import asyncio
import json
import math
import signal
import sys
from dataclasses import fields
from pathlib import Path

import uvloop
import yaml

from .fleet import SimulatedFleet
from .job import Json
from .options import CONNECTORS, ENGINES, FORMS, KV_CONNECTORS, ROLES, Settings, Timing
from .store import Store
from .worker import SimulatedWorker

_TIMING_HELP = {
    "encode_item": "seconds to encode one item",
    "encode_megapixel": "further seconds for each million pixels",
    "receive_megabyte": "seconds to decode a million bytes of media, cached or not",
    "prefill_token": "seconds for each uncached prompt token",
    "decode_token": "seconds for each output token",
    "encoder_slots": "items encoded at once; 0 is unlimited",
    "consumer_slots": "requests generating at once; 0 is unlimited",
    "encoder_cache_items": "size of each worker's media cache",
    "prefix_cache_tokens": "size of each worker's prefix cache",
    "batch_tokens": "tokens in one step of a batch; 0 turns batching off",
    "decode_sequence": "with batching, further seconds a step for each running request",
    "context_token": "with batching, further seconds a step for each prompt token being answered",
    "attention_pair": "with batching, prefill for each unit of a prompt's squared length",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("a whole fleet").add_argument
    add("--encoders", type=int, default=1, metavar="N", help="encode workers (1)")
    add("--prefills", type=int, default=0, metavar="N", help="prefill workers (0)")
    add("--decoders", type=int, default=1, metavar="N", help="decode workers (1)")

    add = parser.add_argument_group("one worker").add_argument
    add("--role", choices=ROLES, help="run only one worker, in this role (a whole fleet)")
    add("--port", type=int, default=0, help="its port (any free one)")
    add(
        "--zmq-port",
        type=int,
        default=0,
        metavar="PORT",
        help="Mooncake port of replica 0 (any free one)",
    )
    add("--store", type=Path, metavar="DIR", help="the folder that the workers share (none)")

    add = parser.add_argument_group("behaviour").add_argument
    add(
        "--model", default=Settings.model, metavar="NAME", help="the name in requests (%(default)s)"
    )
    add(
        "--connector",
        choices=CONNECTORS,
        default=Settings.connector,
        help="how embeddings are handed over (%(default)s)",
    )
    add(
        "--engine",
        choices=ENGINES,
        default=Settings.engine,
        help="the engine to imitate (%(default)s)",
    )
    add(
        "--kv-connector",
        choices=KV_CONNECTORS,
        default=Settings.kv_connector,
        help="how the KV cache is handed over (%(default)s)",
    )
    add("--grpc", action="store_true", help="also serve vllm.Inference, on a free port")
    add("--no-metadata", dest="metadata", action="store_false", help="encoders report no metadata")
    add(
        "--forms",
        nargs="*",
        choices=FORMS,
        default=list(FORMS),
        help="metadata forms to accept (both)",
    )
    add(
        "--decoders-load-embeddings",
        action="store_true",
        help="decoders read embeddings, even behind prefill workers",
    )
    add(
        "--takes-precomputed",
        action="store_true",
        help="take precomputed embeddings, as `worker --engine sglang` does",
    )
    add("--takes-prompt-ids", action="store_true", help="as vLLM's --enable-prompt-token-ids")
    add("--noise", type=float, default=0.0, metavar="N", help="how far log probabilities vary (0)")
    add("--api-key", metavar="KEY", help="a key that /v1 paths ask for (none)")
    add(
        "--dp-size",
        type=int,
        default=1,
        metavar="N",
        help="replicas per prefill or decode worker (1)",
    )
    add(
        "--max-model-len",
        type=int,
        default=Settings.max_model_len,
        metavar="N",
        help="most tokens in a prompt and its answer (%(default)s)",
    )
    add(
        "--max-items",
        type=int,
        metavar="N",
        help="most items of one modality in a prompt (no limit)",
    )

    add = parser.add_argument_group("timing").add_argument
    for name, default in vars(Timing()).items():
        flag = "--" + name.replace("_", "-")
        add(
            flag,
            type=type(default),
            default=default,
            metavar="N",
            help=f"{_TIMING_HELP[name]} ({default})",
        )


def run(args: argparse.Namespace) -> int:
    try:
        _check(args)
        uvloop.run(_serve(args))
    except (ValueError, OSError, ImportError) as error:
        print(f"epd-proxy sim: {error}", file=sys.stderr)
        return 2
    return 0


def _check(args: argparse.Namespace) -> None:
    for name, value in vars(args).items():
        if isinstance(value, int | float) and not 0 <= value < math.inf:
            raise ValueError(f"--{name.replace('_', '-')} must be a finite number of at least 0")
    if max(args.port, args.zmq_port) > 65535:  # A larger number would wrap around.
        raise ValueError("a port is at most 65535")
    if args.role is None and (args.port or args.zmq_port or args.store):
        raise ValueError("--port, --zmq-port and --store need --role")
    if args.role not in (None, "plain") and args.store is None:
        raise ValueError(f"--role {args.role} needs --store")


async def _serve(args: argparse.Namespace) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    timing = Timing(**{field.name: getattr(args, field.name) for field in fields(Timing)})
    given = {**vars(args), "timing": timing}
    options = {field.name: given[field.name] for field in fields(Settings)}
    await (_serve_worker if args.role else _serve_fleet)(args, options, stop)


async def _serve_worker(args: argparse.Namespace, options: Json, stop: asyncio.Event) -> None:
    store = Store(args.store)
    worker = SimulatedWorker(args.role, Settings(**options), store, args.port, args.zmq_port)
    try:
        await worker.start()
        entry = worker.config()
        print(entry if isinstance(entry, str) else json.dumps(entry), flush=True)
        await stop.wait()
    finally:
        await worker.stop()


async def _serve_fleet(args: argparse.Namespace, options: Json, stop: asyncio.Event) -> None:
    async with SimulatedFleet(args.encoders, args.prefills, args.decoders, **options) as fleet:
        config = fleet.config()
        if args.api_key:
            config["fleets"]["sim"]["api_key"] = args.api_key
        print(f"# Simulated workers. A plain server: {fleet.plain.url}")
        # YAML's end marker tells a program that reads from a pipe that nothing more will come.
        print(yaml.safe_dump(config, sort_keys=False, explicit_end=True), end="", flush=True)
        await stop.wait()
