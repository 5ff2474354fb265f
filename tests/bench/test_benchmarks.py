"""The benchmarks still run. Tiny scale, our proxy only, and nothing about speed."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cluster.servers import PROGRAM

BENCH = Path(__file__).parents[2] / "bench"


@pytest.fixture
def bench(tmp_path):
    def run(script, flags):
        report = tmp_path / "report.json"
        command = [sys.executable, BENCH / script, "--ours-only", "--json", report, *flags.split()]
        with subprocess.Popen(command) as process:
            try:
                assert process.wait(100) == 0
            finally:
                process.terminate()  # SIGKILL would leave its servers running.
        return json.loads(report.read_text())

    return run


def test_chaos(bench):
    report = bench("chaos.py", "--requests 100 --rate 40 --outage 0.5 --slack 5")
    (run,) = report["runs"]
    assert report["met"]
    assert sum(run["outcomes"].values()) == 100
    assert run["outcomes"]["right"] > 0
    assert {"encode", "prefill", "decode", "reload"} <= {f.split(":")[0] for f in run["faults"]}


def test_resume(tmp_path):
    flags = ["--rounds", "1", "--open", "4", "--json", report := tmp_path / "report.json"]
    subprocess.run([sys.executable, BENCH / "resume.py", *flags], timeout=100, check=True)
    assert json.loads(report.read_text())["cpu_ratio"]["median"] > 0


def test_goodput(bench):
    flags = "--workloads documents --workers 2 --seconds 2 --steps 1 --rounds 1"
    (run,) = bench("goodput.py", flags)["runs"]
    assert (run["policy"], list(run["in_time"])) == ("least_work", ["6.0"])


def test_reuse(bench):
    (result,) = bench("reuse.py", "--workloads catalogue --scale 0.25")["workloads"]
    run = result["runs"]["epd-proxy"]
    assert run["items"] == run["encodes"] == result["unique_items"] < result["requests"]
    assert run["bytes"] == result["unique_bytes"]


def test_reuse_on_given_workers(bench, epd_fleet):
    workers = f"--encoders {epd_fleet.encoders[0].url} --consumers {epd_fleet.decoders[0].url}"
    report = bench("reuse.py", f"{workers} --plain {epd_fleet.plain.url} --conversations 1")
    assert [sample["same"] for sample in report["samples"]] == [True] * 8
    assert len({round(sample["mb"]) for sample in report["samples"]}) == 1


def test_stalls(tmp_path):
    """Its verdict is left aside, since that depends on the machine's speed."""
    flags = ["--kinds", "gzip", "--largest", "130000", "--json", report := tmp_path / "report.json"]
    subprocess.run([sys.executable, BENCH / "stalls.py", *flags], timeout=100, check=False)
    assert json.loads(report.read_text())["kinds"]["gzip"]["crowd"] == {"200": 300}


@pytest.mark.skipif(not PROGRAM, reason="needs valkey-server or redis-server")
def test_bus():
    flags = ["--replicas", "2", "--rates", "20", "--seconds", "1", "--rounds", "1"]
    done = subprocess.run(
        [sys.executable, BENCH / "bus.py", *flags], timeout=100, capture_output=True
    )
    assert b"Hearing" in done.stdout, done.stderr
