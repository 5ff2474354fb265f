"""What a schema cannot check: that the image, the manifests and the proxy agree."""

import asyncio
import json
import os
import re
import shutil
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
OPTIONAL = ROOT / "config/kubernetes/optional"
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


def test_the_replicas_reach_their_state_server(config):
    url = URL(config.state.url)
    assert OBJECTS["Service", url.host]["spec"]["ports"][0]["port"] == url.port


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
async def test_the_workers_hook_drains_it_within_its_grace_period():
    pod = yaml.safe_load((OPTIONAL / "drain-patch.yaml").read_text())["spec"]["template"]["spec"]
    *shell, script = pod["containers"][0]["lifecycle"]["preStop"]["exec"]["command"]
    assert pod["terminationGracePeriodSeconds"] > int(re.search(r"wait=(\d+)", script)[1])
    async with rig({"auth": {"admin_key": "a"}}) as (client, fleet):
        script = script.replace("http://epd-proxy:8000", client.url)
        script = script.replace("8003", str(URL(fleet.decoders[0].url).port))
        variables = {"PATH": os.environ["PATH"], "POD_IP": "127.0.0.1", "ADMIN_KEY": "a"}
        hook = await asyncio.create_subprocess_exec(*shell, script, env=variables, stdout=-1)
        assert json.loads((await hook.communicate())[0])["empty"]


def test_the_autoscaler_asks_about_pools_that_exist(config):
    queries = re.findall(
        r'(\w+)\{fleet="(\w+)", stage="(\w+)"', (OPTIONAL / "keda.yaml").read_text()
    )
    assert queries == [
        ("epd_pool_workers_wanted", "main", each) for each in config.fleets["main"].pools()
    ]
