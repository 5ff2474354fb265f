"""From a log's lines to a plan."""

import json
import logging
from pathlib import Path

import pytest

from epd_proxy.cli import main
from epd_proxy.errors import ConfigError
from epd_proxy.planning.layouts import Layout
from epd_proxy.planning.recording import read_recording
from tests.support import chat, image, rig, until

RELEASED = Path(__file__).parents[1] / "released/request-log-1.jsonl"


def line(at, **changes):
    call = {"stage": "decode", "worker": "http://d", "outcome": "ok", "start_ms": 0, "ms": 50}
    head = {"format_version": 2, "time": at, "route": "/", "status": 200, "fleet": "f"}
    return {
        **head,
        "stream": True,
        "ms": 250,
        "first_token_ms": 50,
        "tokens": {"prompt": 300, "cached": 0, "output": 11, "estimated": False},
        "workers": {"decode": "http://d"},
        "prefix": [["rules", 100], [f"own{at}", 150]],
        "calls": [call],
        **changes,
    }


@pytest.fixture
def log(tmp_path):
    def write(lines):
        (file := tmp_path / "log").write_text("".join(json.dumps(each) + "\n" for each in lines))
        return file

    return write


def test_the_example_is_planned_and_drawn(capsys, tmp_path):
    assert main(["plan", "--workers=2", "--rate=3", "--json", f"--plot={tmp_path}/a.svg"]) == 0
    out, text = capsys.readouterr()
    plan = json.loads(out)
    layouts = {(e["encode"], e["prefill"], e["decode"]): e for e in plan["layouts"]}
    rates = [each["capacity_per_s"] for each in layouts.values()]
    assert (plan["format_version"], set(layouts)) == (1, {(0, 0, 2), (1, 0, 1), (0, 1, 1)})
    assert rates == sorted(rates, reverse=True)
    assert layouts[1, 0, 1]["at_rate"]["in_time"] > 0.9
    for name, logged in plan["fit"]["logged"].items():
        assert plan["fit"]["replayed"][name] == pytest.approx(logged, rel=0.1)
    assert "made-up traffic" in text
    assert "bypass: never, and no objective" in " ".join(text.split())
    assert "1E1D" in (tmp_path / "a.svg").read_text()


@pytest.mark.parametrize(
    ("lines", "flags", "expected"),
    [
        (None, [], ["format version 1", "are guessed", "only 3 requests", "1 of the requests got"]),
        ([line(0)], [], ["Do not split", "no media", "--kv-cache-tokens", "bench --url URL"]),
        ([line(0)], ["--tpot=0.001"], ["No layout meets the objective"]),
        (
            [line(0, bypassed={"encode": "cached"})],
            ["--hold"],
            ["bypass: auto, and that objective"],
        ),
    ],
)
def test_a_plan_says_what_it_assumes_and_lacks(capsys, log, lines, flags, expected):
    assert main(["plan", str(log(lines) if lines else RELEASED), "--workers=1", *flags]) == 0
    text = " ".join(capsys.readouterr().out.split())
    assert [each for each in expected if each not in text] == []


def test_only_the_busiest_stretch_of_one_fleet_is_kept(log, monkeypatch):
    monkeypatch.setattr("epd_proxy.planning.recording.STRETCH_REQUESTS", 8)
    times = [*range(20), *(20 + n / 10 for n in range(12)), *range(30, 50)]
    file = log([*map(line, times), line(60, fleet="other"), line(61, calls=[])])
    recording = read_recording(file, None)
    assert (recording.in_log, len(recording.requests)) == (52, 8)
    assert recording.rate == pytest.approx(10)
    assert [end for _, end in recording.requests[0].prompt.pieces] == [200, 300]
    assert "other (1)" in recording.notes[0]
    assert read_recording(file, "other").in_log == 1
    with pytest.raises(ConfigError, match=r"no request that was answered by fleet x.*f \(52\)"):
        read_recording(file, "x")


async def test_the_proxys_own_log_is_understood(caplog, log):
    def lines():
        return [json.loads(r.message) for r in caplog.records if r.name.endswith("requests")]

    async def has_shown_the_cache():
        await client.post(chat(text="Again?"))
        return lines()[-1]["kv_cache_tokens"]

    caplog.set_level(logging.INFO, "epd_proxy.requests")
    async with rig({"log_requests": True}, prefills=2) as (client, _):
        for body in (chat(image(1), stream=True), chat(image(1), image(2), max_tokens=5)):
            await client.post(body)
            await client.settle()
        await until(has_shown_the_cache)
    recording = read_recording(log(lines()), None)
    first, second, *_ = recording.requests
    assert recording.layout() in (Layout(1, 1, 1), Layout(1, 2, 1))
    assert recording.cache_tokens == 262_144
    assert (first.prompt.is_stream, second.prompt.is_stream, second.prompt.output) == (1, 0, 5)
    assert first.prompt.pieces[0][0] == second.prompt.pieces[0][0]
    assert first.prompt.items[0].name == second.prompt.items[0].name
    calls = [(call.stage, call.items) for call in second.calls]
    assert calls == [("encode", second.prompt.items[1:]), ("prefill", ()), ("decode", ())]


def test_a_model_that_does_not_reproduce_its_log_gives_no_advice(capsys, log):
    """Every third request waits a second for something that the log does not show."""
    slow = {"stage": "decode", "worker": "http://d", "outcome": "ok", "start_ms": 0, "ms": 1050}
    late = {"ms": 1250, "first_token_ms": 1050, "calls": [slow]}
    file = log([line(2 * n, **(late if n % 3 == 0 else {})) for n in range(60)])
    assert main(["plan", str(file), "--workers=1", "--json"]) == 0
    out, text = capsys.readouterr()
    assert (json.loads(out)["has_advice"], json.loads(out)["layouts"]) == (False, [])
    assert "No advice, since the model does not reproduce the log" in text
    assert "requests a second" not in text.partition("No advice")[0]


def test_a_plan_for_one_tenant(capsys, log):
    long = {"tokens": {"prompt": 300, "cached": 0, "output": 101, "estimated": False}, "ms": 2050}
    file = log([line(3 * n, tenant="ab"[n % 2], **(long if n % 2 else {})) for n in range(60)])

    def capacity(tenant):
        flags = ["--workers=1", "--max-num-seqs=4", "--json", f"--tenant={tenant}"]
        assert main(["plan", str(file), *flags]) == 0
        return json.loads(capsys.readouterr().out)["layouts"][0]["capacity_per_s"]

    assert capacity("a") > 3 * capacity("b")
    assert main(["plan", str(file), "--tenant=c"]) == 2
    assert "busiest stretch has a (30), b (30)" in capsys.readouterr().err
