"""Time and memory as properties. Time is counted in lines run, so no result depends on a clock."""

import contextlib
import sys
import tracemalloc
from dataclasses import dataclass


@dataclass
class Cost:
    lines: int = 0
    peak_bytes: int = 0
    kept_bytes: int = 0


@contextlib.contextmanager
def measured(most_lines):
    """Counts the lines that run, in libraries too, and fails at once past `most_lines`."""
    cost, tracer = Cost(), sys.gettrace()

    def count(frame, event, arg):
        cost.lines += 1
        if cost.lines > most_lines:
            raise AssertionError(f"over {most_lines} lines, in {frame.f_code.co_filename}")
        return count

    tracemalloc.start()
    sys.settrace(count)
    try:
        yield cost
    finally:
        sys.settrace(tracer)
        cost.kept_bytes, cost.peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()


@contextlib.contextmanager
def linear_in(size):
    with measured(5000 + 100 * size) as cost:
        yield
    assert cost.peak_bytes <= 2**19 + 200 * size
