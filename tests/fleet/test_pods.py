"""Which workers and pools some pods make."""

import random

import pytest

from epd_proxy.config.schema import WorkerConfig
from epd_proxy.errors import ConfigError
from epd_proxy.fleet.discovery.pods import Pod, with_pods, workers_among
from tests.support import configured

PODS = {"pods": {"selector": "a=b", "port": 8003}, "weight": 2}
ENTRY = WorkerConfig.model_validate(PODS)
READY = Pod("p", "10.0.0.1", is_ready=True, is_deleted=False)


def found(*pods, **annotations):
    pairs = tuple((name.replace("_", "-"), text) for name, text in annotations.items())
    return workers_among(pods or [READY._replace(annotations=pairs)], ENTRY, "vllm")


@pytest.mark.parametrize(
    ("pods", "expected"),
    [
        ([READY], [("http://10.0.0.1:8003", False)]),
        ([READY._replace(ip="fd00::1")], [("http://[fd00::1]:8003", False)]),
        ([READY._replace(is_ready=False)], []),
        ([READY._replace(ip=None)], []),
        ([READY._replace(is_ready=False, is_deleted=True)], [("http://10.0.0.1:8003", True)]),
        ([READY, READY._replace(name="q", is_deleted=True)], [("http://10.0.0.1:8003", False)]),
    ],
)
def test_a_pods_state(pods, expected):
    assert [(worker.url, worker.drain) for worker in found(*pods).workers] == expected


def test_annotations_override_the_entry():
    (worker,) = found(port="81", dp_size="2", ec_zmq_ports="90, 91", grpc_port="82").workers
    assert (worker.url, worker.grpc_url, worker.weight) == ("http://10.0.0.1:81", "10.0.0.1:82", 2)
    assert (worker.dp_size, worker.ec_zmq_addrs[1]) == (2, "tcp://10.0.0.1:91")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("port", "80@elsewhere"),
        ("port", "80,81"),
        ("port", "0"),
        ("weight", "nan"),
        ("dp_size", "0"),
        ("ec_zmq_ports", "90,91"),
        ("wieght", "2"),
    ],
)
def test_a_bad_annotation_is_named(name, text):
    workers, _, (problem,) = found(**{name: text})
    assert (workers, f"epd-proxy/{name.replace('_', '-')}: " in problem) == ((), True)


def test_no_annotation_raises_or_leads_to_another_host():
    rng, names = random.Random(0), ("port", "weight", "dp_size", "grpc_port", "ec_zmq_ports")
    for _ in range(2000):
        text = "".join(rng.choices("0189 ,.-e/@:#\n\u0663", k=rng.randint(0, 6)))
        workers, _, problems = found(**{rng.choice(names): text})
        assert len(workers) + len(problems) == 1
        assert all(worker.url.rpartition(":")[0] == "http://10.0.0.1" for worker in workers)


@pytest.mark.parametrize(
    ("stage", "bypass", "pods", "is_kept"),
    [
        ("encode", "auto", [], False),
        ("encode", "auto", [READY._replace(is_ready=False)], True),
        ("encode", "never", [], True),
        ("prefill", "auto", [READY._replace(is_ready=False)], True),
        ("prefill", "auto", [], False),
        ("prefill", "auto", [READY], True),
        ("prefill", "never", [], True),
    ],
)
def test_a_stage_that_may_be_bypassed_is_left_out_without_pods(stage, bypass, pods, is_kept):
    pools = {stage: {"workers": [PODS], "bypass": bypass}, "decode": {"workers": ["http://d"]}}
    fleet = configured({"fleets": {"f": pools}}).fleets["f"]
    assert (
        stage in with_pods(fleet, {ENTRY: workers_among(pods, ENTRY, "vllm")}).pools()
    ) is is_kept


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        (PODS | {"url": "http://d"}, "either url or pods"),
        ({"weight": 1}, "either url or pods"),
        (PODS | {"grpc_url": "d:1"}, "in annotations"),
        ({"pods": {"selector": "a"}}, "pods.port: is required"),
    ],
)
def test_a_bad_entry(entry, words):
    with pytest.raises(ConfigError, match=words):
        configured({"fleets": {"f": {"decode": {"workers": [entry]}}}})
