"""What a release read or wrote. The samples beside this file were made by it, and never change."""

import json
import logging
import re
from pathlib import Path

import pytest
import yaml

from epd_proxy import load_config
from epd_proxy.cli import main
from epd_proxy.loadgen.request_log import read_log
from epd_proxy.telemetry.metrics import METRICS
from tests.support import chat, image, rig, video
from tests.tenants.teams import READER, key, teams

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
        if name != "epd_worker_load":  # The changelog names what replaces it.
            assert [METRICS[name].kind, *METRICS[name].labels] == expected


@pytest.mark.parametrize("version", [1, 2])
async def test_the_request_log_keeps_its_fields_and_is_still_read(caplog, version):
    assert len(list(read_log(HERE / f"request-log-{version}.jsonl", []))) == 4
    caplog.set_level(logging.INFO, "epd_proxy.requests")
    async with rig({"log_requests": True} | (teams() if version > 1 else {}), prefills=1) as (
        client,
        _,
    ):
        for body in (chat(), chat(image(), image(), stream=True), chat(image(), video()), b"{"):
            await client.post(body, headers=key("a"))
            await client.settle()
    lines = [record.message for record in caplog.records if record.name.endswith("requests")]
    released = (HERE / f"request-log-{version}.jsonl").read_text().splitlines()
    for old, new in zip(released, lines, strict=True):
        old, new = (
            json.loads(line) | {"kv_cache_tokens": None} for line in (old, new)
        )  # It is polled.
        assert shape(old).items() <= shape(new).items()


def test_a_benchmarks_result_keeps_its_fields(capsys, monkeypatch):
    monkeypatch.setattr("epd_proxy.commands.bench.prepare_process", lambda: None)
    assert main(["bench", "--requests=4", "--seed=1", "--max-tokens=4", "--json"]) == 0
    released = json.loads((HERE / "bench-1.json").read_text())
    assert shape(released).items() <= shape(json.loads(capsys.readouterr().out)).items()


def names(value):
    """The paths of its fields, whatever the lengths of its lists."""
    return {re.sub(r"/\d+", "/*", path) for path in leaves(value)}


def test_a_plan_keeps_its_fields(capsys):
    assert main(["plan", "--workers=2", "--json"]) == 0
    released = json.loads((HERE / "plan-1.json").read_text())
    assert names(released) <= names(json.loads(capsys.readouterr().out))


async def test_the_status_lost_only_the_fields_that_the_changelog_names():
    released = json.loads((HERE / "status-1.json").read_text())
    async with rig(teams(), prefills=1) as (client, _):
        status = (await client.get("/status?data", headers=READER)).json
    lost = {
        re.sub(r"^/workers/\*", "", path).split("/")[1] for path in names(released) - names(status)
    }
    assert (status["format_version"], len(lost)) == (2, 9)
    assert all(f"`{name}`" in (HERE.parents[1] / "CHANGELOG.md").read_text() for name in lost)
