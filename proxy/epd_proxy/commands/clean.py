"""epd-proxy clean"""

import argparse
import threading
import time
from pathlib import Path

from epd_proxy.commands.values import number
from epd_proxy.errors import ConfigError
from epd_proxy.store.cleaner import MIN_IDLE_SECONDS, clean


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", type=Path, help="the workers' shared_storage_path")
    parser.add_argument(
        "--max-bytes",
        type=number(int, 0),
        required=True,
        metavar="N",
        help="the size to keep it under, in bytes (required)",
    )
    parser.add_argument(
        "--every",
        type=number(float, 1),
        metavar="SECONDS",
        help="clean again at this interval until stopped (clean once)",
    )


def run(args: argparse.Namespace) -> int:
    while True:
        try:
            report = clean(args.path, args.max_bytes, threading.Event())
        except OSError as error:
            raise ConfigError(f"cannot read {args.path}: {error.strerror}") from None
        line = (
            f"Deleted {report.deleted} embeddings; {report.entries} remain ({report.size} bytes)."
        )
        if report.refused:
            line += f" This user may not delete {report.refused} of them."
        elif report.size > args.max_bytes:
            line += f" They may have been used in the last {MIN_IDLE_SECONDS // 60} minutes."
        print(line, flush=True)
        if args.every is None:
            return int(report.refused > 0)
        time.sleep(args.every)
