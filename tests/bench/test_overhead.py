"""The speed benchmarks still run, with no peer to install and nothing about speed."""

import json
import subprocess
import sys
from pathlib import Path


def report_of(script, flags, folder):
    script, report = Path(__file__).parents[2] / "bench" / script, folder / "report.json"
    subprocess.run([sys.executable, script, *flags.split(), "--json", report], check=True)
    return json.loads(report.read_text())


def test_overhead(tmp_path):
    flags = "--peers bare-aiohttp --rounds=1 --scale=0.05 --workloads 4x4KiB stream"
    rows = report_of("overhead.py", flags, tmp_path)["cpu"]
    assert [row["workload"] for row in rows] == ["4x4KiB", "stream"]


def test_throughput(tmp_path):
    report = report_of("throughput.py", "--processes 1 2 --rounds=1 --seconds=1", tmp_path)
    assert (report["format_version"], list(report["processes"])) == (1, ["1", "2"])
