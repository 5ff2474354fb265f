"""The benchmarks still run. Tiny scale, no peer to install, and nothing about speed."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cluster.servers import PROGRAM

BENCH = Path(__file__).parents[2] / "bench"


@pytest.fixture
def bench(tmp_path):
    def run(script, flags, statuses=(0,)):
        report = tmp_path / "report.json"
        command = [sys.executable, BENCH / script, "--json", report, *flags.split()]
        with subprocess.Popen(command) as process:
            try:
                assert process.wait(100) in statuses
            finally:
                process.terminate()  # SIGKILL would leave its servers running.
        return json.loads(report.read_text())

    return run


def test_chaos(bench):
    report = bench("chaos.py", "--ours-only --requests 100 --rate 40 --outage 0.5 --slack 5")
    (run,) = report["runs"]
    assert report["met"]
    assert sum(run["outcomes"].values()) == 100
    assert run["outcomes"]["right"] > 0
    assert {"encode", "prefill", "decode", "reload"} <= {f.split(":")[0] for f in run["faults"]}


def test_overhead(bench):
    flags = "--peers bare-aiohttp --rounds=1 --scale=0.05 --workloads 4x4KiB stream"
    assert [row["workload"] for row in bench("overhead.py", flags)["cpu"]] == ["4x4KiB", "stream"]


def test_throughput(bench):
    report = bench("throughput.py", "--processes 1 2 --rounds=1 --seconds=1")
    assert (report["format_version"], list(report["processes"])) == (1, ["1", "2"])


def test_resume(bench):
    assert bench("resume.py", "--rounds 1 --open 4")["cpu_ratio"]["median"] > 0


def test_goodput(bench):
    flags = "--ours-only --workloads documents --workers 2 --seconds 2 --steps 1 --rounds 1"
    (run,) = bench("goodput.py", flags)["runs"]
    assert (run["policy"], list(run["in_time"])) == ("least_work", ["6.0"])


def test_reuse(bench):
    (result,) = bench("reuse.py", "--ours-only --workloads catalogue --scale 0.25")["workloads"]
    run = result["runs"]["epd-proxy"]
    assert run["items"] == run["encodes"] == result["unique_items"] < result["requests"]
    assert run["bytes"] == result["unique_bytes"]


def test_reuse_on_given_workers(bench, epd_fleet):
    workers = f"--encoders {epd_fleet.encoders[0].url} --consumers {epd_fleet.decoders[0].url}"
    report = bench(
        "reuse.py", f"--ours-only {workers} --plain {epd_fleet.plain.url} --conversations 1"
    )
    assert [sample["same"] for sample in report["samples"]] == [True] * 8
    assert len({round(sample["mb"]) for sample in report["samples"]}) == 1


def test_stalls(bench):
    """Either exit status passes, since the verdict depends on the machine's speed."""
    report = bench("stalls.py", "--kinds gzip --largest 130000", statuses=(0, 1))
    assert report["kinds"]["gzip"]["crowd"] == {"200": 300}


@pytest.mark.skipif(not PROGRAM, reason="needs valkey-server or redis-server")
def test_bus():
    flags = ["--replicas", "2", "--rates", "20", "--seconds", "1", "--rounds", "1"]
    done = subprocess.run(
        [sys.executable, BENCH / "bus.py", *flags], timeout=100, capture_output=True
    )
    assert b"Hearing" in done.stdout, done.stderr
