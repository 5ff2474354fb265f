"""epd-proxy serve"""

import argparse
from functools import partial
from pathlib import Path

import uvloop

from epd_proxy.config.flags import add_serve_flags, load_from_flags
from epd_proxy.front.lifecycle.process import prepare_process
from epd_proxy.front.lifecycle.service import run_service


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_serve_flags(parser)


def run(args: argparse.Namespace) -> int:
    prepare_process()
    load = partial(load_from_flags, args)
    uvloop.run(run_service(load, Path(args.config) if args.config else None))
    return 0
