"""What a schema cannot check: that the image, the manifests and the proxy agree."""

import json
import re
import tomllib
from pathlib import Path

import pytest
import yaml
from yarl import URL

from epd_proxy import load_config
from epd_proxy.config.schema import DNS_PREFIX
from tests.support import rig

ROOT = Path(__file__).parents[2]
DOCKERFILE = (ROOT / "Dockerfile").read_text()
OBJECTS = {
    (each["kind"], each["metadata"]["name"]): each
    for file in (ROOT / "config/kubernetes").glob("*.yaml")
    for each in yaml.safe_load_all(file.read_text())
}
TEMPLATE = OBJECTS["Deployment", "epd-proxy"]["spec"]["template"]
POD = TEMPLATE["spec"]
(CONTAINER,) = POD["containers"]


@pytest.fixture
def config(tmp_path, monkeypatch):
    """As the pod finds it, with the Secret that the manual creates."""
    for name in re.findall(r"--from-literal=(\w+)", (ROOT / "docs/deploying.md").read_text()):
        monkeypatch.setenv(name, name.lower())
    (volume,), (mount,) = POD["volumes"], CONTAINER["volumeMounts"]
    assert "subPath" not in mount
    name = str(Path(CONTAINER["args"][-1]).relative_to(mount["mountPath"]))
    (tmp_path / name).write_text(OBJECTS["ConfigMap", volume["configMap"]["name"]]["data"][name])
    return load_config(tmp_path / name)


def test_the_service_reaches_the_proxy(config):
    service, (port,) = OBJECTS["Service", "epd-proxy"]["spec"], CONTAINER["ports"]
    assert service["selector"].items() <= TEMPLATE["metadata"]["labels"].items()
    assert service["ports"][0]["targetPort"] == port["name"]
    assert port["containerPort"] == config.listen.port


def test_workers_are_found_through_headless_services(config):
    for pool in config.fleets["main"].pools().values():
        (worker,) = pool.workers
        assert worker.url.startswith(DNS_PREFIX)
        url = URL(worker.url)
        service = OBJECTS["Service", url.host]["spec"]
        assert (service["clusterIP"], service["ports"][0]["port"]) == ("None", url.port)


def test_the_grace_period_outlasts_the_drain(config):
    _, sleep = CONTAINER["lifecycle"]["preStop"]["exec"]["command"]
    assert POD["terminationGracePeriodSeconds"] > int(sleep) + config.timeouts.drain


async def test_probes_need_no_key(config):
    async with rig({"auth": config.auth.model_dump()}) as (client, _):
        for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
            assert (await client.get(CONTAINER[probe]["httpGet"]["path"])).status == 200


def test_the_image_has_no_torch_and_is_not_root():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    needs = project["dependencies"]
    for extra in re.search(r"ARG EXTRAS=(.*)", DOCKERFILE)[1].split(","):
        needs += project["optional-dependencies"][extra]
    assert not [need for need in needs if re.match("torch|transformers|epd-proxy", need)]
    assert re.search(r"^USER [1-9]", DOCKERFILE, re.MULTILINE)
    assert json.loads(re.search(r"CMD (.*)", DOCKERFILE)[1]) == CONTAINER["args"]
