"""What a release read or wrote. The samples beside this file were made by it, and never change."""

import json
import logging
from pathlib import Path

import yaml

from epd_proxy import load_config
from epd_proxy.cli import main
from epd_proxy.telemetry.metrics import METRICS
from tests.support import chat, image, rig, video

HERE = Path(__file__).parent


def leaves(value, path=""):
    """Every plain value, by its path."""
    if not isinstance(value, dict | list):
        return {path: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {k: v for key, item in items for k, v in leaves(item, f"{path}/{key}").items()}


def shape(value):
    kinds = {int: float}
    return {path: kinds.get(type(leaf), type(leaf)) for path, leaf in leaves(value).items()}


def test_a_configuration_keeps_every_value():
    file = HERE / "configuration-1.yaml"
    loaded = load_config(file).model_dump(mode="json")
    assert leaves(yaml.safe_load(file.read_text())).items() <= leaves(loaded).items()


def test_metrics_keep_their_names_kinds_and_labels():
    for name, expected in json.loads((HERE / "metrics-1.json").read_text()).items():
        assert [METRICS[name].kind, *METRICS[name].labels] == expected


async def test_the_request_log_keeps_its_fields(caplog):
    caplog.set_level(logging.INFO, "epd_proxy.requests")
    async with rig({"log_requests": True}, prefills=1) as (client, _):
        for body in (chat(), chat(image(), image(), stream=True), chat(image(), video()), b"{"):
            await client.post(body)
            await client.settle()
    lines = [record.message for record in caplog.records if record.name.endswith("requests")]
    released = (HERE / "request-log-1.jsonl").read_text().splitlines()
    for old, new in zip(released, lines, strict=True):
        assert shape(json.loads(old)).items() <= shape(json.loads(new)).items()


def test_a_benchmarks_result_keeps_its_fields(capsys, monkeypatch):
    monkeypatch.setattr("epd_proxy.commands.bench.prepare_process", lambda: None)
    assert main(["bench", "--requests=4", "--seed=1", "--max-tokens=4", "--json"]) == 0
    released = json.loads((HERE / "bench-1.json").read_text())
    assert shape(released).items() <= shape(json.loads(capsys.readouterr().out)).items()
