"""How every benchmark starts and ends."""

import json
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from .processes import BenchError

FORMAT_VERSION = 1


def run(main: Callable[[], int | None]) -> NoReturn:
    # The servers have their own process groups, so SIGTERM must raise for cleanup to stop them.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        sys.exit(main())
    except BenchError as error:
        sys.exit(str(error))


def save(report: dict[str, Any], file: Path | None) -> None:
    if file:
        file.write_text(json.dumps({"format_version": FORMAT_VERSION, **report}, indent=2) + "\n")
