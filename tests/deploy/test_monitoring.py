"""The dashboard and the alert rules use only metrics and labels that exist."""

import json
import re
from pathlib import Path

import pytest
import yaml

from epd_proxy.telemetry.metrics import METRICS

FOLDER = Path(__file__).parents[2] / "config/monitoring"


def queries():
    """Each with the text that quotes its result's labels."""
    for panel in json.loads((FOLDER / "dashboard.json").read_text())["panels"]:
        for target in panel["targets"]:
            yield pytest.param(target["expr"], target["legendFormat"], id=panel["title"])
    for group in yaml.safe_load((FOLDER / "alerts.yaml").read_text())["groups"]:
        for rule in group["rules"]:
            yield pytest.param(rule["expr"], str(rule["annotations"]), id=rule["alert"])


def exposed():
    series = {}
    for name, (kind, labels, *_) in METRICS.items():
        labels = {*labels, "job", "instance"}  # Prometheus adds these
        if kind == "histogram":
            series |= {f"{name}_bucket": {*labels, "le"}, f"{name}_count": labels}
            name += "_sum"
        series[name] = labels
    return series


@pytest.mark.parametrize(("query", "text"), list(queries()))
def test_a_query(query, text):
    names, series = set(re.findall(r"epd_\w+", query)), exposed()
    assert names
    assert names <= series.keys()
    groupings = [set(by.split(", ")) for by in re.findall(r"by \((.*?)\)", query)]
    for name, matchers in re.findall(r"(epd_\w+)(\{.*?\})?", query):
        grouped = () if name in query.partition("unless")[2] else groupings
        assert set(re.findall(r'(\w+)[=!~]+"', matchers)).union(*grouped) <= series[name]
    quoted = set(re.findall(r"\{\{ ?(?:\$labels\.)?(\w+) ?\}\}", text))
    assert quoted <= (groupings[0] if groupings else set())
