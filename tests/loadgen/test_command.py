import json
import socket
from pathlib import Path

import pytest
from PIL import Image

from epd_proxy.cli import main
from epd_proxy.loadgen.client import Reply
from epd_proxy.loadgen.driver import Driver, Run
from epd_proxy.testing import Fault


@pytest.fixture
def bench(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    monkeypatch.setattr("epd_proxy.commands.bench.prepare_process", lambda: None)

    def run(flags):
        count = [] if "--find-capacity" in flags else ["--requests=4"]
        try:
            status = main(["bench", "--seed=1", "--max-tokens=2", *count, *flags.split()])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


def test_with_no_url_it_measures_a_simulated_fleet_and_says_so(bench):
    status, out, err = bench("--json --turns 2 --layout 1e2p1d --videos 1 --prompt-tokens 9-99")
    report = json.loads(out)
    assert (status, report["format_version"], report["completed"], report["failed"]) == (0, 1, 4, 0)
    assert report["simulation"]["latency_model"]
    assert report["simulation"]["pools"] == {"encode": 1, "prefill": 2, "decode": 1}
    assert all(words in err for words in ("simulated", "p99", "stage: prefill"))
    assert "\r" not in err  # no progress bar off a terminal


@pytest.mark.parametrize("flags", ["--rate 1 2", "--speed 2", "--find-capacity 1"])
@pytest.mark.parametrize("second_start", [0, 100])
def test_a_pace_is_refused_for_a_trace_whose_delays_set_it(bench, flags, second_start):
    sessions = [[{"timestamp": at}, {"delay": 20_000}] for at in (0, second_start)]
    rows = [{"turns": [{"text": "Hi", **turn} for turn in turns]} for turns in sessions]
    Path("trace").write_text("\n".join(map(json.dumps, rows)))
    status, _, err = bench(f"--trace trace {flags}")
    assert (status, "their delays set the rate" in err) == (2, True)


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


def test_a_trace_is_replayed_at_multiples_of_its_pace(bench, epd_fleet):
    rows = [{"timestamp": n * 1000, "input_length": 700, "output_length": 3} for n in range(5)]
    Path("t.jsonl").write_text("\n".join(map(json.dumps, rows)))
    status, out, err = bench(f"--url {epd_fleet.plain.url} --trace t.jsonl --speed 100 200 --json")
    report = json.loads(out)
    assert (status, [result["rate_per_s"] for result in report["results"]]) == (0, [100, 200])
    for figures in (report["trace"], *report["results"]):
        assert (figures["prompt_tokens"]["mean"], figures["output_tokens"]["mean"]) == (700, 3)
    assert "Only the first 4 requests" in err


def test_a_search_reports_the_capacity_per_card(bench, epd_fleet, monkeypatch):
    async def run(self, conversations, arrivals):  # A server that can take 50 requests a second.
        ttft = 0.1 if arrivals[-1] >= len(arrivals) / 50 else 9
        for _ in conversations:
            self._run.replies.append(Reply(end="done", token_times=[ttft]))
            self._on_reply(self._run.replies[-1])
        return Run(self._run.replies, duration=1)

    async def alone(self, conversations, users):
        return Run([Reply(end="done", token_times=[0.1]) for _ in conversations], duration=1)

    monkeypatch.setattr(Driver, "on_schedule", run)
    monkeypatch.setattr(Driver, "with_users", alone)
    flags = f"--url {epd_fleet.plain.url} --find-capacity 10 --cards 4 --json --plot a.svg"
    status, out, err = bench(flags)
    (found,) = json.loads(out)["capacity"]
    assert (status, found["rate_per_s"]) == (0, pytest.approx(50, rel=0.15))
    assert found["rate_per_card_per_s"] == found["rate_per_s"] / 4
    assert 1 < found["too_much_per_s"] / found["rate_per_s"] <= 1.05
    assert all(words in err for words in ("80 requests a second: too much", "per card on 4"))


def test_a_server_that_fails_when_idle_has_no_capacity(bench, epd_fleet):
    epd_fleet.plain.inject(Fault(status=500), times=None)
    status, out, _ = bench(f"--url {epd_fleet.plain.url} --find-capacity")
    assert (status, "5 failed, status 500" in out, "Capacity: none" in out) == (1, True, True)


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
        ('--extra-body {{"messages":[]}}', "in a --trace"),
        ('--extra-body {{"stream":false}}', "must stream"),
        ("--layout 2E", "such as 2E1P2D"),
        ("--layout 4D --url {closed}", "not allowed with --url"),
        ("--prompt-tokens 9-1", "such as 100-2000"),
        ("--speed 2", "needs --trace"),
        ("--trace missing", "No such file"),
        ("--trace missing --turns 2", "--turns is not allowed with --trace"),
        ("--find-capacity --cards 1 2", "one for each URL"),
        ("--find-capacity --requests 9", "no effect"),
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
