"""The Helm chart: what it renders, and what a real API server makes of that."""

import json
import re
import tomllib

import pytest
import yaml

from epd_proxy import load_config
from tests.deploy.cluster import CHART, needs_cluster, rendered
from tests.deploy.config_keys import SCHEMA, wanted

pytestmark = needs_cluster

ROOT = CHART.parents[2]
SPLIT = {"model": "org/m", "encode": {"replicas": 1}, "store": {"storageClass": "nfs"}}
THREE = SPLIT | {"prefill": {"replicas": 2, "gpus": 2}}


def config_of(objects, tmp_path):
    """As a pod finds it, with each key in its file."""
    text = objects["ConfigMap", "r"]["data"]["proxy.yaml"]
    for name in objects["Secret", "r-keys"]["data"]:
        (tmp_path / name).write_text(name)
    (tmp_path / "state-url").write_text("redis://outside:6379")
    text = re.sub("/etc/epd-proxy/(keys|files)", str(tmp_path), text)
    (tmp_path / "proxy.yaml").write_text(text)
    return load_config(tmp_path / "proxy.yaml")


def pod_of(objects, name):
    return objects["Deployment", name]["spec"]["template"]


@pytest.mark.parametrize(
    ("values", "pools", "deployments"),
    [
        ({}, "encode prefill decode", "r r-state"),
        ({"model": "org/m"}, "decode", "r r-decode r-state"),
        (SPLIT, "encode decode", "r r-decode r-encode r-state"),
        (THREE, "encode prefill decode", "r r-decode r-encode r-prefill r-state"),
        ({"state": {"existingSecret": "mine"}}, "encode prefill decode", "r"),
    ],
)
def test_each_layout_gives_a_valid_and_closed_proxy(tmp_path, values, pools, deployments):
    config = config_of(objects := rendered(values), tmp_path)
    assert " ".join(config.fleets["r"].pools()) == pools
    assert " ".join(sorted(name for kind, name in objects if kind == "Deployment")) == deployments
    assert all((config.has_keys, config.auth.admin_key, config.fleets["r"].api_key, config.state))
    grace = pod_of(objects, "r")["spec"]["terminationGracePeriodSeconds"]
    assert grace > 10 + config.timeouts.drain


def test_settings_are_merged_over_the_charts_own(tmp_path):
    own = {"config": {"limits": {"max_body_bytes": 10**7}}, "fleet": {"objective": {"ttft": 2}}}
    config = config_of(rendered(SPLIT | own), tmp_path)
    fleet = config.fleets["r"]
    assert (config.limits.max_body_bytes, config.limits.max_held_bytes) == (10**7, 2**29)
    assert (fleet.objective.ttft, fleet.store.max_bytes) == (2, 400 * 2**30)


def test_each_stage_gets_its_connectors_and_gpus():
    objects, found = rendered(THREE), {}
    for stage in ("encode", "prefill", "decode"):
        (container,) = pod_of(objects, f"r-{stage}")["spec"]["containers"]
        roles = re.findall(r'"(?:ec|kv)_role":"(\w+)"', " ".join(container["args"]))
        found[stage] = (*roles, container["resources"]["limits"]["nvidia.com/gpu"])
    assert found == {
        "encode": ("ec_producer", 1),
        "prefill": ("ec_consumer", "kv_producer", 2),
        "decode": ("ec_consumer", "kv_consumer", 1),
    }


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"replica": 2}, "replica"),
        ({"decode": {"replica": 2}}, "replica"),
        ({"config": {"probes": {"intervall": 1}}}, "intervall"),
        ({"config": {"tenants": {"a": {"key": "k"}}}}, "key"),
        ({"fleet": {"objectve": {}}}, "objectve"),
        ({"store": {"existingClaim": "c"}}, "store.sizeGi"),
        ({"model": "m", "encode": {"replicas": 1}}, "ReadWriteMany"),
        ({"encode": {"replicas": 1}}, "model: is required"),
        ({"keda": {"prometheus": "http://p"}}, "needs model"),
    ],
)
def test_values_that_cannot_work_are_refused(values, words):
    with pytest.raises(AssertionError, match=words):
        rendered(values)


def test_the_schema_knows_every_key_of_the_proxy():
    """`python -m tests.deploy.config_keys` mends it."""
    assert wanted().items() <= json.loads(SCHEMA.read_text())["properties"].items()


def test_the_options_refer_to_what_exists():
    monitoring = dict.fromkeys(("serviceMonitor", "alerts", "dashboard"), True)
    options = {"monitoring": monitoring | {"labels": {"release": "prom"}}}
    options |= {"route": {"parentRefs": [{"name": "g"}]}, "keda": {"prometheus": "http://p"}}
    objects = rendered(SPLIT | options)
    monitor, service = objects["ServiceMonitor", "r"], objects["Service", "r-admin"]
    assert monitor["spec"]["selector"]["matchLabels"] == service["metadata"]["labels"]
    assert monitor["metadata"]["labels"]["release"] == "prom"
    alerts = yaml.safe_load((ROOT / "config/monitoring/alerts.yaml").read_text())
    assert objects["PrometheusRule", "r"]["spec"] == alerts
    assert json.loads(objects["ConfigMap", "r-dashboard"]["data"]["epd-proxy.json"])["panels"]
    assert objects["HTTPRoute", "r"]["spec"]["rules"][0]["timeouts"]["request"] == "0s"
    for stage in ("encode", "decode"):
        scaled = objects["ScaledObject", f"r-{stage}"]["spec"]
        assert ("Deployment", scaled["scaleTargetRef"]["name"]) in objects
        assert f'fleet="r", stage="{stage}"' in scaled["triggers"][0]["metadata"]["query"]


def test_the_image_has_the_extras_but_no_torch_and_is_not_root():
    dockerfile = (ROOT / "Dockerfile").read_text()
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = re.search(r"ARG EXTRAS=(.*)", dockerfile)[1].split(",")
    needs = [need for extra in extras for need in project["optional-dependencies"][extra]]
    assert {"kubernetes", "state"} <= set(extras)
    assert not [n for n in needs + project["dependencies"] if re.match("torch|epd-proxy", n)]
    assert re.search(r"^USER [1-9]", dockerfile, re.MULTILINE)


def test_an_upgrade_keeps_the_keys_and_pods_meet_the_restricted_standard(cluster):
    cluster.install("upgrade", "r", THREE)
    keys = cluster.get("-n", "upgrade", "secret", "r-keys")["data"]
    cluster.install("upgrade", "r", SPLIT | {"replicas": 2})
    new = {"client-key": "bmV3"}
    cluster.kubectl("patch", "-n", "upgrade", "secret", "r-keys", "-p", json.dumps({"data": new}))
    cluster.helm("rollback", "-n", "upgrade", "r")
    assert cluster.get("-n", "upgrade", "secret", "r-keys")["data"] == keys | new
    assert len(set(keys.values())) == 5
    cluster.kubectl(
        "label", "namespace", "upgrade", "pod-security.kubernetes.io/enforce=restricted"
    )
    objects = rendered(THREE)
    specs = [pod_of(objects, name)["spec"] for kind, name in objects if kind == "Deployment"]
    pods = [
        {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": f"p{number}"}, "spec": spec}
        for number, spec in enumerate([*specs, objects["Pod", "r-check"]["spec"]])
    ]
    made = cluster.kubectl("create", "-n", "upgrade", "-f", "-", given=yaml.safe_dump_all(pods))
    assert made.count("created") == 6


def test_two_releases_never_take_each_others_pods(cluster, tmp_path):
    labels = {
        "own": {"epd-role": "decode"},
        "claimed": {"epd-role": "decode", "epd-release": "r"},
        "other": pod_of(rendered(SPLIT, "s"), "s-decode")["metadata"]["labels"],
    }
    spec = {"containers": [{"name": "c", "image": "i"}]}
    pods = [
        {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, "labels": own}, "spec": spec}
        for name, own in labels.items()
    ]
    cluster.kubectl("create", "namespace", "two")
    cluster.kubectl("create", "-n", "two", "-f", "-", given=yaml.safe_dump_all(pods))
    for values, expected in (({}, {"own", "claimed"}), (SPLIT, {"claimed"})):
        entries = config_of(rendered(values), tmp_path).fleets["r"].decode.workers
        lists = [cluster.get("pods", "-n", "two", "-l", each.pods.selector) for each in entries]
        assert {pod["metadata"]["name"] for each in lists for pod in each["items"]} == expected
