#!/usr/bin/env python3
"""Where the proxy's CPU goes in each workload of overhead.py. Needs Linux's `perf`, and root."""

import argparse
import re
import shutil
import subprocess
import tempfile
from collections import Counter

import uvloop
from harness import script
from harness.overhead import Workload, canned_workers, drive
from harness.peers import OURS
from harness.processes import BenchError, Server
from harness.tables import table
from overhead import TARGETS

#: Each pattern matches the name of the library that a sample falls in.
SHARES = {
    "interpreter": r"^(lib)?python",
    "kernel": r"^\[kernel",
    "BLAKE3": r"^blake3",
    "libc (copies, searches)": r"^libc\.",
    "event loop, parsers, rest": r"",
}


def profile(proxy: Server, workload: Workload, seconds: float) -> Counter[str]:
    uvloop.run(drive(proxy, workload, workload.requests))
    with tempfile.TemporaryDirectory() as folder:
        record = ["perf", "record", "-q", "-e", "cpu-clock", "-p", str(proxy.process.pid)]
        with subprocess.Popen([*record, "--", "sleep", str(seconds)], cwd=folder) as recording:
            while recording.poll() is None:
                uvloop.run(drive(proxy, workload, workload.requests // 2))
        report = ["perf", "report", "--stdio", "--sort", "dso"]
        text = subprocess.run(report, cwd=folder, capture_output=True, text=True).stdout
    shares: Counter[str] = Counter()
    for percent, library in re.findall(r"^\s*([\d.]+)%\s+(\S+)", text, re.MULTILINE):
        shares[next(name for name, at in SHARES.items() if re.match(at, library))] += float(percent)
    if not shares:
        raise BenchError("perf recorded nothing")
    return shares


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=6, help="for each workload; default: 6")
    args = parser.parse_args()
    if not shutil.which("perf"):
        raise BenchError("perf is not installed")
    rows = []
    with canned_workers() as (encoder, decoder):
        for workload in TARGETS:
            with OURS.serve([encoder.url], [decoder.url]) as proxy:
                shares = profile(proxy, workload, args.seconds)
            rows.append([workload.name, *(f"{shares[name]:.0f}%" for name in SHARES)])
    print(table(["workload", *SHARES], rows))


if __name__ == "__main__":
    script.run(main)
