"""The overhead benchmark still runs, with no peer and nothing about speed."""

import json
import subprocess
import sys
from pathlib import Path


def test_overhead(tmp_path):
    script, report = Path(__file__).parents[2] / "bench/overhead.py", tmp_path / "report.json"
    flags = ["--peers", "--rounds=1", "--scale=0.05", "--workloads", "4x4KiB", "stream", "--json"]
    subprocess.run([sys.executable, script, *flags, report], check=True)
    rows = json.loads(report.read_text())["cpu"]
    assert [row["workload"] for row in rows] == ["4x4KiB", "stream"]
