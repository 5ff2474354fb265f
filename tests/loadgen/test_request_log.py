import json
import random
from pathlib import Path

import pytest

from epd_proxy.errors import ConfigError
from epd_proxy.loadgen.request_log import read_log

RELEASED = Path(__file__).parents[1] / "released/request-log-1.jsonl"
LINE = {
    "format_version": 2,
    "time": 100.5,
    "route": "/v1/chat/completions",
    "status": 200,
    "ms": 9,
    "model": "modèle",
    "stages_ms": {"decode": 4},
    "tokens": {"prompt": 90, "cached": 0, "output": 3, "estimated": False},
    "prefix": [["ab", 64], ["cd", 90]],
    "inputs": [{"hash": "ef", "modality": "image", "bytes": 9, "pixels": 65536, "piece": 1}],
    "later_field": [1],
}
TEXT = json.dumps(LINE, ensure_ascii=False)


@pytest.fixture
def read(tmp_path):
    def run(content):
        file, notes = tmp_path / "log", []
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return list(read_log(file, notes)), notes

    return run


def test_a_released_log_loads_with_one_note(read):
    lines, (note,) = read(RELEASED.read_bytes())
    assert [line["status"] for line in lines] == [200, 200, 200, 400]
    assert (lines[1]["tokens"], lines[1]["prefix"], lines[1]["inputs"]) == (None, [], [])
    assert "version 1 have no token counts" in note


@pytest.mark.parametrize(
    "content",
    [
        f"\ufeff{TEXT}\r\n\r\n{TEXT}",
        f'2026-01-01 WARNING a worker said {{"error": 1}}\n{TEXT}\nTraceback:\n{TEXT}\n',
        f"proxy-1  | {TEXT}\n2026-01-01T00:00:00Z {TEXT}\n",
        b"caf\xe9\n" + f"{TEXT}\n{TEXT}\n".encode(),
    ],
)
def test_what_surrounds_the_lines_makes_no_difference(read, content):
    lines, notes = read(content)
    assert (lines, notes) == read(f"{TEXT}\n{TEXT}\n")
    assert [line["prefix"][1] for line in lines] == [("cd", 90)] * 2


def test_the_last_line_may_be_cut_anywhere(read):
    data = TEXT.encode()
    for end in (*range(2, len(data), 9), data.index(b"\xc3") + 1):
        lines, (note,) = read(data + b"\n" + data[:end])
        assert (len(lines), note[:7]) == (1, "Line 2,")


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (f"{TEXT}\n{TEXT[:50]}\n{TEXT}\n", "line 2: Invalid JSON"),
        (json.dumps(LINE | {"format_version": 3, "time": "noon"}), "line 1: format version 3"),
        ("hello\n" + json.dumps(LINE | {"prefix": [["a", -1]]}), "line 2: prefix.0.1: "),
        (json.dumps(LINE | {"tokens": {}}), "tokens.prompt: Field required"),
        (json.dumps(LINE | {"time": float("nan")}), "line 1: time: "),
        (TEXT.encode("utf-16"), "save it as UTF-8"),
        (f"{TEXT}\n".encode("cp1252"), "line 1: not UTF-8"),
        ("listening\n", "--log-requests"),
    ],
)
def test_a_bad_log_is_refused_with_its_cause(read, content, words):
    with pytest.raises(ConfigError, match=words):
        read(content)


def test_a_damaged_line_is_read_or_refused_in_one_line(read):
    rng, refusals = random.Random(0), []
    for _ in range(100):
        data = bytearray(TEXT.encode())
        data[rng.randrange(len(data))] = rng.choice(b'"{}[],:-e0\xff ')
        try:
            read(bytes(data) + b"\n")
        except ConfigError as error:
            refusals.append(str(error))
    assert len(refusals) > 30
    assert not any("\n" in message for message in refusals)
