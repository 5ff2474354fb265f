"""Parsers for flag values that several commands share."""

import argparse
import json
import math
from collections.abc import Callable
from pathlib import Path

from epd_proxy.wire.body import Json

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def number(kind: type[float], low: float, high: float = math.inf) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            if low <= (value := kind(text)) <= high and value != math.inf:
                return value
        except ValueError:
            pass
        noun = "a whole number" if kind is int else "a number"
        limits = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise argparse.ArgumentTypeError(f"{text!r} is not {noun} {limits}")

    return parse


def json_object(text: str) -> Json:
    try:
        if isinstance(value := json.loads(text), dict):
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError("expected a JSON object")


def plot_file(text: str) -> Path:
    file = Path(text)
    if file.suffix.lower() not in _PLOT_SUFFIXES:
        raise argparse.ArgumentTypeError(f"the name must end in {', '.join(_PLOT_SUFFIXES)}")
    if not file.parent.is_dir():
        raise argparse.ArgumentTypeError(f"there is no folder {file.parent}")
    return file
