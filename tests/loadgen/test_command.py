import json
import socket

import pytest
from PIL import Image

from epd_proxy.cli import main
from epd_proxy.testing import Fault


@pytest.fixture
def bench(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    monkeypatch.setattr("epd_proxy.commands.bench.prepare_process", lambda: None)

    def run(flags):
        try:
            status = main(["bench", "--seed=1", "--requests=4", "--max-tokens=2", *flags.split()])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


def test_with_no_url_it_measures_a_simulated_fleet_and_says_so(bench):
    status, out, err = bench("--json --turns 2")
    report = json.loads(out)
    assert (status, report["format_version"], report["completed"], report["failed"]) == (0, 1, 4, 0)
    assert report["simulation"]["latency_model"]
    assert all(words in err for words in ("simulated", "p99", "stage: prefill"))
    assert "\r" not in err  # no progress bar off a terminal


def test_a_sweep_is_compared_and_plotted_even_if_a_server_always_fails(bench, epd_fleet):
    broken = epd_fleet.decoders[0]
    broken.inject(Fault(status=500), times=None)
    status, out, _ = bench(
        f"--url {epd_fleet.plain.url}/v1 {broken.url} --rate 200 400 --plot a.png"
    )
    assert status == 1
    assert "12 failed, status 500" in out
    assert "of 3 rounds" in out
    assert Image.open("a.png").format == "PNG"


def test_a_folder_of_pictures(bench, epd_fleet, tmp_path):
    for name in ("a.JPG", "b.png"):
        Image.new("RGB", (40, 40)).save(tmp_path / name)
    (tmp_path / "notes.txt").touch()
    assert bench(f"--url {epd_fleet.plain.url} --image-dir . --concurrency 1")[0] == 0
    assert epd_fleet.plain.stats.encodes == 2


@pytest.mark.epd_fleet(api_key="secret", model="other")
def test_the_key_is_sent_and_never_shown(bench, epd_fleet, monkeypatch):
    flags = f"--url {epd_fleet.plain.url} --json"
    assert "--api-key" in bench(flags)[2]
    monkeypatch.setenv("OPENAI_API_KEY", "secret")
    status, out, err = bench(flags)
    assert (status, json.loads(out)["results"][0]["model"]) == (0, "other")
    assert "secret" not in out + err
    assert bench(f"{flags} --api-key wrong")[0] == 2


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--url {closed}", "cannot reach"),
        ("--url localhost", "http(s)://"),
        ("--requests 0", "at least 1"),
        ("--rate nan", "--rate"),
        ("--rate 1 --concurrency 8", "not allowed"),
        ("--repeat-share 2", "from 0 to 1"),
        ("--image-size 0x4", "WIDTHxHEIGHT"),
        ("--image-dir .", "holds no"),
        ("--image-dir missing", "No such file"),
        ("--extra-body []", "JSON object"),
        ("--plot a.png", "needs --rate"),
        ("--rate 1 --plot missing/a.png", "no folder"),
    ],
)
def test_a_mistake_is_one_line(bench, flags, words):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        status, out, err = bench(flags.format(closed=f"http://127.0.0.1:{closed.getsockname()[1]}"))
    assert (status, out, len(err.splitlines())) == (2, "", 1)
    assert words in err
