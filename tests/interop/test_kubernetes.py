"""The chart's own commands, variables and files, run as pods with real vLLM on the CPU."""

import asyncio
import base64
import itertools
import os
import shutil
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import pytest

from tests.deploy.cluster import needs_cluster, running_cluster
from tests.deploy.kubelet import Kubelet, bridge
from tests.interop.rig import setting
from tests.support import chat, client_of, image, merged

pytestmark = [
    needs_cluster,
    pytest.mark.skipif(os.environ.get("EPD_WORKER_KIND") != "kubernetes", reason="another kind"),
    pytest.mark.timeout(1500),
]

_CONTROLLERS = "deployment-controller,replicaset-controller,garbage-collector-controller"
_NO_GPU = {"gpus": 0}
ON_A_CPU = {
    "args": [
        *("--enforce-eager", "--dtype=float32", "--max-model-len=1024", "--max-num-seqs=4"),
        *("--max-num-batched-tokens=1024", '--limit-mm-per-prompt={"image":8,"video":1}'),
    ],
    "env": {
        **dict.fromkeys(("VLLM_NO_USAGE_STATS", "VLLM_CPU_KVCACHE_SPACE", "OMP_NUM_THREADS"), 1),
        "VLLM_TARGET_DEVICE": "cpu",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "USER": "vllm",
        "VLLM_ENABLE_V1_MULTIPROCESSING": 0,
        "TORCHDYNAMO_DISABLE": 1,
    },
    "kvTransfer": {"kv_buffer_device": "cpu"},
    "servedName": "m",
}


@pytest.fixture
async def node(tmp_path_factory):
    assert os.geteuid() == 0, "network namespaces need root"
    folder, python = tmp_path_factory.mktemp("node"), Path(setting("EPD_VLLM_PYTHON"))
    # Pods have a /tmp of their own, so the images' programs must lie elsewhere.
    (vllm := python.with_name("vllm")).write_text(
        f'#!/bin/sh\nexec {python} -m vllm.entrypoints.cli.main "$@"\n'
    )
    vllm.chmod(0o755)
    valkey = Path(shutil.which("valkey-server")).parent
    path = f"{Path(sys.executable).parent}:{python.parent}:{valkey}:/usr/bin:/usr/sbin:/bin"
    with bridge() as link, running_cluster(folder, f"{link[1]}.1") as cluster:
        flags = (f"--kubeconfig={cluster.admin}", "--leader-elect=false", "--secure-port=0")
        cluster.start("kube-controller-manager", *flags, f"--controllers={_CONTROLLERS}")
        async with Kubelet(cluster, link, "fleet", path) as kubelet:
            yield kubelet


async def install(node, values):
    """Returns once every Deployment has just the pods that it wants, all of them available."""
    await asyncio.to_thread(node.cluster.install, "fleet", "r", values)
    while True:
        await asyncio.sleep(1)
        node.check()
        wanted = (await node.ask("deployments", group="apis/apps/v1"))["items"]
        lasting = [pod for pod in node.pods.values() if pod["spec"]["restartPolicy"] == "Always"]
        if len(lasting) == sum(each["spec"]["replicas"] for each in wanted) and all(
            each["status"].get("observedGeneration") == each["metadata"]["generation"]
            and each["status"].get("updatedReplicas") == each["spec"]["replicas"]
            and each["status"].get("availableReplicas") == each["spec"]["replicas"]
            for each in wanted
        ):
            return


def question(seed, is_stream=True):
    return chat(image(seed), max_tokens=24, temperature=0, ignore_eos=True, stream=is_stream)


async def bearer(node, name):
    return {"Authorization": f"Bearer {(await node.secret('r-keys'))[f'{name}-key']}"}


async def assert_whole_path(node, client, stages, seeds):
    """The answers are the plain server's, and each stage has done its part."""
    for seed in seeds:
        ours = await client.post(question(seed), headers=await bearer(node, "client"))
        plain = await client.post(question(seed), setting("EPD_PLAIN_URL") + "/v1/chat/completions")
        assert ours.text == plain.text
        query = f"/status?id={ours.headers['X-Request-Id']}"
        (logged,) = (await client.get(query, headers=await bearer(node, "read"))).json["requests"]
        calls = [(call["stage"], call["outcome"]) for call in logged["calls"]]
        assert (calls, logged["formats"]) == ([(s, "ok") for s in stages], {"image": "json"})
    output = await asyncio.to_thread(node.cluster.helm, "test", "-n", "fleet", "r")
    assert "Succeeded" in output, node.log("r-check")


@asynccontextmanager
async def under_load(node, client):
    """No request may fail, and none may need to be resumed."""
    key, answers, seeds = await bearer(node, "client"), [], itertools.count(1000)

    async def user(is_stream):
        while True:
            body = question(next(seeds), is_stream)
            answers.append((await client.post(body, headers=key)).text)
            await asyncio.sleep(0.7)

    async with asyncio.TaskGroup() as group:
        users = [group.create_task(user(is_stream)) for is_stream in (True, True, False)]
        yield
        for each in users:
            each.cancel()
    print(f"{len(answers)} requests were served")
    assert len(answers) > 20
    assert all(answers)
    assert not [hook for hook in node.hooks if hook[1]]


async def test_a_fleet_serves_and_changes_without_failing_a_request(node):
    values = {
        "model": setting("EPD_MODEL_DIR"),
        "vllm": ON_A_CPU,
        "store": {"storageClass": "shared"},
        "fleet": {"resume_streams": False},  # A drain that came too late would otherwise be hidden.
        "encode": _NO_GPU | {"replicas": 1},
        "prefill": _NO_GPU,
        "decode": _NO_GPU,
    }
    await install(node, values)
    async with client_of(f"http://{node.services['r']}:8000") as client:
        assert (await client.post(question(0))).status == 401
        await assert_whole_path(node, client, ("encode", "decode"), range(3))

        async with under_load(node, client):
            # The layout changes, which also replaces the decoder, and the decoders grow to two.
            values = merged(values, {"prefill": {"replicas": 1}, "decode": {"replicas": 2}})
            await install(node, values)
        await assert_whole_path(node, client, ("encode", "prefill", "decode"), range(3, 6))

        async with under_load(node, client):
            await install(node, values := merged(values, {"decode": {"replicas": 1}}))
            values = merged(values, {"image": "another", "vllm": {"image": "another"}})
            await install(node, values)
        await assert_whole_path(node, client, ("encode", "prefill", "decode"), range(6, 8))

        async with under_load(node, client):
            await install(node, merged(values, {"prefill": {"replicas": 0}}))

        old, key = await bearer(node, "client"), base64.b64encode(b"new").decode()
        await node.ask("secrets/r-keys", "PATCH", {"data": {"client-key": key}})
        while (await client.get("/v1/models", headers=old)).status != 401:
            await asyncio.sleep(0.5)
        assert (await client.get("/v1/models", headers=await bearer(node, "client"))).status == 200
