"""The pod watch against a real API server, with no more rights than the chart's Role gives."""

import asyncio
import json
import sys

import pytest
from yarl import URL

from epd_proxy.errors import ConfigError
from epd_proxy.testing import SimulatedFleet, Timing
from tests.deploy.cluster import needs_cluster
from tests.support import assert_right, calls, chat, configured, image, proxy_for, until

pytestmark = needs_cluster


def settings(selector="epd-role={}"):
    def pool(stage):
        return {"workers": [{"pods": {"selector": selector.format(stage), "port": 1}}]}

    skippable = {stage: pool(stage) | {"bypass": "auto"} for stage in ("encode", "prefill")}
    return {"fleets": {"f": {**skippable, "decode": pool("decode")}}}


class Namespace:
    def __init__(self, cluster, name):
        self.cluster, self.name = cluster, name

    async def kubectl(self, *words, given=None):
        return await asyncio.to_thread(self.cluster.kubectl, "-n", self.name, *words, given=given)

    async def add(self, name, role, worker, is_ready=True, **annotations):
        own = {"port": str(URL(worker.url).port), **annotations}
        metadata = {"name": name, "labels": {"epd-role": role}}
        metadata["annotations"] = {f"epd-proxy/{key}": value for key, value in own.items()}
        spec = {"nodeName": "n", "containers": [{"name": "c", "image": "i"}]}
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}
        await self.kubectl("create", "-f", "-", given=json.dumps(pod))
        await self.set_ready(name, is_ready)

    async def set_ready(self, name, is_ready):
        status = {"phase": "Running", "podIP": "127.0.0.1"}
        status["conditions"] = [{"type": "Ready", "status": str(is_ready)}]
        patch = json.dumps({"status": status})
        await self.kubectl("patch", "pod", name, "--subresource=status", "-p", patch)


@pytest.fixture
def pods(cluster, monkeypatch, request):
    name = request.node.name.replace("_", "-")[:40].strip("-")
    cluster.install(name, "r")
    monkeypatch.setenv("KUBECONFIG", str(cluster.account(name, "r")))
    return Namespace(cluster, name)


async def status(client):
    return (await client.get("/status?data")).json


async def shows(client, *states):
    async def does():
        return sorted(w["state"] for w in (await status(client))["workers"]) == sorted(states)

    await until(does)


async def notices(client):
    return " ".join(each["text"] for each in (await status(client))["notices"])


async def test_pods_join_when_ready_and_drain_when_deleted(pods):
    async with (
        SimulatedFleet(decoders=2, timing=Timing(decode_token=0.01)) as fleet,
        proxy_for(settings()) as client,
    ):
        assert (await client.get("/health")).status == 503
        await pods.add("d0", "decode", fleet.decoders[0])
        await pods.add("d1", "decode", fleet.decoders[1], is_ready=False)
        await pods.add("p0", "prefill", fleet.plain, is_ready=False)
        await pods.add("e0", "encode", fleet.encoders[0])
        await shows(client, "up", "up")
        await assert_right(client, fleet, chat(image()))
        assert "No pod of epd-role=prefill is in service" in await notices(client)

        long = client.start(chat(max_tokens=100_000, stream=True))
        await until(lambda: len(calls(fleet.decoders)) == 2)
        await pods.set_ready("d1", True)
        await pods.kubectl("delete", "pod", "d0", "--wait=false")
        await shows(client, "up", "up", "draining")
        await assert_right(client, fleet, chat(image()))
        assert len(fleet.decoders[1].requests) == 1
        drain = f"/drain?url={fleet.decoders[0].url}"
        assert ((await client.get(drain)).json["requests"], long.done()) == (1, False)
        long.cancel()
        assert (await client.get(f"{drain}&wait=20")).json["empty"]
        await pods.kubectl("delete", "pod", "d0", "--force")
        await shows(client, "up", "up")


async def test_a_bad_annotation_is_reported_and_harms_no_other_pod(pods, tmp_path):
    async with SimulatedFleet(encoders=0, decoders=2) as fleet:
        await pods.add("good", "decode", fleet.decoders[0], weight="2")
        await pods.add("bad", "decode", fleet.decoders[1], weight="heavy")
        async with proxy_for(settings()) as client:
            await assert_right(client, fleet, chat())
            assert "Pod bad gets no requests: epd-proxy/weight: expected" in await notices(client)
            assert b"epd_pods_ok 0" in (await client.get("/metrics")).raw
        (file := tmp_path / "proxy.yaml").write_text(json.dumps(settings()))
        command = (sys.executable, "-m", "epd_proxy", "check", "--live", "--config", file)
        check = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
        output = (await check.communicate())[0].decode()
        assert check.returncode == 1
        assert "FAIL   Pod bad" in output
        assert f"ok     decode {fleet.decoders[0].url}" in output


async def test_pods_stay_while_the_api_server_is_away(pods):
    async with SimulatedFleet(encoders=0, decoders=2) as fleet:
        await pods.add("d0", "decode", fleet.decoders[0])
        async with proxy_for(settings()) as client:

            async def says_so():
                return "cannot be reached" in await notices(client)

            pods.cluster.stop("kube-apiserver")
            try:
                await until(says_so)
                with pytest.raises(ConfigError, match="cannot be watched"):
                    await client.proxy.reload(configured(settings("other={}")))
                await assert_right(client, fleet, chat())
            finally:
                await asyncio.to_thread(pods.cluster.start_api_server)
            await pods.add("d1", "decode", fleet.decoders[1])
            await shows(client, "up", "up")


async def test_a_missing_permission_names_the_rule_and_is_outlived(pods):
    binding = await pods.kubectl("get", "rolebinding", "r", "-o", "json")
    await pods.kubectl("delete", "rolebinding", "r")
    async with SimulatedFleet(encoders=0) as fleet:
        await pods.add("d0", "decode", fleet.decoders[0])
        async with proxy_for(settings()) as client:
            assert "resources: [pods], verbs: [list, watch]" in await notices(client)
            await pods.kubectl("create", "-f", "-", given=binding)
            await shows(client, "up")
