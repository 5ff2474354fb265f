"""Stands in for a node: it runs pods as processes, each with a network namespace of its own.

Services are TCP relays on the bridge between them. Images are not pulled, so `path` must lead to
the programs that they would hold. NetworkPolicies and limits are not enforced. It needs root.
"""

import asyncio
import base64
import contextlib
import itertools
import os
import random
import re
import shlex
import signal
import ssl
from pathlib import Path

import aiohttp

from tests.deploy.cluster import run

_ACCOUNT = "/run/secrets/kubernetes.io/serviceaccount"


@contextlib.contextmanager
def bridge():
    """Its name, and the first three parts of its addresses, in the range that is kept for tests."""
    name, network = f"epd{os.getpid()}", f"198.18.{os.getpid() % 250}"
    run("ip", "link", "add", name, "type", "bridge")
    try:
        # Without an address of its own, it would change as pods come and go.
        run("ip", "link", "set", name, "address", "02:00:00:00:00:01", "up")
        run("ip", "address", "add", f"{network}.1/24", "dev", name)
        yield name, network
    finally:
        run("ip", "link", "delete", name)


class Kubelet:
    def __init__(self, cluster, link, namespace, path):
        self.cluster, self.namespace, self.path = cluster, namespace, path
        self.bridge, self.network = link
        self.pods, self.services, self.hooks = {}, {}, []
        self._numbers, self._tasks, self._servers = itertools.count(2), {}, []

    async def __aenter__(self):
        trust = ssl.create_default_context(cafile=self.cluster.folder / "ca.crt")
        self._api = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(ssl=trust),
            headers={"Authorization": "Bearer admin-token"},
        )
        self._following = asyncio.create_task(self._follow())
        return self

    async def __aexit__(self, *_):
        tasks = [self._following, *self._tasks.values()]
        for each in self._servers:
            each.close()
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self._api.close()

    def check(self):
        """Raises what has gone wrong with any pod."""
        for task in (self._following, *self._tasks.values()):
            if task.done():
                task.result()

    async def ask(self, path, method="GET", body=None, group="api/v1"):
        url = f"{self.cluster.url}/{group}/namespaces/{self.namespace}/{path}"
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        async with self._api.request(method, url, json=body, headers={"Content-Type": kind}) as r:
            return await r.json()

    def log(self, name):
        return (self.cluster.folder / "pods" / name / "log").read_text(errors="replace")

    async def _follow(self):
        while True:
            self.pods = {p["metadata"]["name"]: p for p in (await self.ask("pods"))["items"]}
            for service in (await self.ask("services"))["items"]:
                if service["metadata"]["name"] not in self.services:
                    await self._serve(service)
            for name, pod in self.pods.items():
                if (uid := pod["metadata"]["uid"]) not in self._tasks:
                    self._tasks[uid] = asyncio.create_task(self._run(name, pod))
            await asyncio.sleep(0.5)

    async def _serve(self, service):
        spec, address = service["spec"], f"{self.network}.{next(self._numbers)}"
        self.services[service["metadata"]["name"]] = address
        run("ip", "address", "add", f"{address}/24", "dev", self.bridge)

        def takes(pod):
            is_ready = {"type": "Ready", "status": "True"}.items()
            serves = any(is_ready <= each.items() for each in pod["status"].get("conditions", ()))
            serves = serves and "deletionTimestamp" not in pod["metadata"]
            is_ours = spec["selector"].items() <= pod["metadata"]["labels"].items()
            is_listed = serves or spec.get("publishNotReadyAddresses")
            return is_ours and is_listed and "podIP" in pod["status"]

        async def copy(reader, writer):
            with contextlib.closing(writer), contextlib.suppress(OSError):
                while data := await reader.read(2**16):
                    writer.write(data)
                    await writer.drain()

        async def relay(reader, writer):
            with contextlib.closing(writer), contextlib.suppress(OSError, IndexError):
                pod = random.choice(list(filter(takes, self.pods.values())))
                far = await asyncio.open_connection(pod["status"]["podIP"], _port(pod))
                await asyncio.gather(copy(reader, far[1]), copy(far[0], writer))

        self._servers.append(await asyncio.start_server(relay, address, spec["ports"][0]["port"]))

    async def _run(self, name, pod):
        number = next(self._numbers)
        ip, netns = f"{self.network}.{number}", f"{self.bridge}p{number}"
        (folder := self.cluster.folder / "pods" / name).mkdir(parents=True, exist_ok=True)
        await self.ask(f"pods/{name}/binding", "POST", {"metadata": {"name": name}, **_NODE})
        (container,), user = pod["spec"]["containers"], pod["spec"]["securityContext"]["runAsUser"]
        variables = await self._variables(container, ip)
        words = [*container.get("command", ["epd-proxy"]), *container.get("args", ())]
        words = [re.sub(r"\$\((\w+)\)", lambda found: variables[found[1]], each) for each in words]
        # The programs lie in root's own folders, which an image's would not.
        as_user = f"setpriv --reuid={user} --regid={user} --clear-groups {_MAY_READ}".split()
        script = [*await self._mounts(pod, folder), shlex.join(["exec", *as_user, *words])]
        process = None
        try:
            run("sh", "-ec", _NETWORK.format(netns=netns, ip=ip, bridge=self.bridge))
            with open(folder / "log", "ab") as log:
                options = {"env": variables, "stdout": log, "stderr": log, "cwd": "/"}
                shell = ("ip", "netns", "exec", netns, "sh", "-ec", "\n".join(script))
                process = await asyncio.create_subprocess_exec(
                    *shell, start_new_session=True, **options
                )
                await self._attend(name, pod, ip, process, folder)
                if process.returncode is not None:
                    assert pod["spec"]["restartPolicy"] == "Never", self.log(name)[-4000:]
                    phase = "Failed" if process.returncode else "Succeeded"
                    await self.ask(f"pods/{name}/status", "PATCH", {"status": {"phase": phase}})
                    return
                async with asyncio.timeout(pod["spec"]["terminationGracePeriodSeconds"]):
                    if hook := container.get("lifecycle", {}).get("preStop"):
                        inside = ("nsenter", f"--target={process.pid}", "--net", "--mount")
                        command = (*inside, *as_user, *hook["exec"]["command"])
                        running = await asyncio.create_subprocess_exec(*command, **options)
                        self.hooks.append((name, await running.wait()))
                    process.terminate()
                    await process.wait()
            await self.ask(f"pods/{name}?gracePeriodSeconds=0", "DELETE")
        finally:
            if process is not None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
            run("ip", "netns", "delete", netns)

    async def _attend(self, name, pod, ip, process, folder):
        """Until it ends or is deleted."""
        probe, was_ready = pod["spec"]["containers"][0].get("readinessProbe"), None
        while process.returncode is None and "deletionTimestamp" not in self.pods[name]["metadata"]:
            is_ready = bool(probe) and await _passes(probe, ip, _port(pod))
            if is_ready != was_ready:
                now = run("date", "-u", "+%FT%TZ").strip()
                ready = {"type": "Ready", "status": str(is_ready), "lastTransitionTime": now}
                status = {"phase": "Running", "podIP": ip, "conditions": [ready]}
                await self.ask(f"pods/{name}/status", "PATCH", {"status": status})
            was_ready = is_ready
            await asyncio.sleep(1)
            for volume in pod["spec"].get("volumes", ()):
                await self._fill(volume, folder)

    async def _variables(self, container, ip):
        variables = {"PATH": self.path, "KUBERNETES_SERVICE_HOST": self.cluster.host}
        variables["KUBERNETES_SERVICE_PORT"] = str(self.cluster.port)
        for each in container.get("env", ()):
            match each.get("valueFrom"):
                case {"fieldRef": {"fieldPath": "status.podIP"}}:
                    variables[each["name"]] = ip
                case {"secretKeyRef": {"name": name, "key": key}}:
                    variables[each["name"]] = (await self.secret(name))[key]
                case _:
                    variables[each["name"]] = each["value"]
        return variables

    async def secret(self, name):
        data = (await self.ask(f"secrets/{name}"))["data"]
        return {key: base64.b64decode(value).decode() for key, value in data.items()}

    async def _fill(self, volume, folder):
        """Returns the folder that is to be mounted."""
        if claim := volume.get("persistentVolumeClaim"):
            path = self.cluster.folder / "claims" / claim["claimName"]
        else:
            path = folder / volume["name"]
        path.mkdir(parents=True, exist_ok=True)
        path.chmod(0o777)
        for source in volume.get("projected", {}).get("sources", [volume]):
            files = {}
            if secret := source.get("secret"):
                files = await self.secret(secret.get("secretName") or secret["name"])
                if "items" in secret:
                    files = {item["path"]: files[item["key"]] for item in secret["items"]}
            elif config := source.get("configMap"):
                files = (await self.ask(f"configmaps/{config['name']}"))["data"]
            for name, text in files.items():
                (path / ".new").write_text(text)
                (path / ".new").replace(path / name)
        return path

    async def _mounts(self, pod, folder):
        """Shell commands. Overlays keep the mount points off this machine's own folders."""
        spec = pod["spec"]
        volumes = {v["name"]: await self._fill(v, folder) for v in spec.get("volumes", ())}
        mounts = spec["containers"][0].get("volumeMounts", ())
        targets = {each["mountPath"]: volumes[each["name"]] for each in mounts}
        targets["/tmp"] = await self._fill({"name": "tmp"}, folder)
        if spec.get("automountServiceAccountToken", True):
            targets = {_ACCOUNT: (account := await self._fill({"name": "sa"}, folder)), **targets}
            asked = await self.ask(
                f"serviceaccounts/{spec['serviceAccountName']}/token", "POST", {}
            )
            (account / "token").write_text(asked["status"]["token"])
            (account / "namespace").write_text(self.namespace)
            (account / "ca.crt").write_bytes((self.cluster.folder / "ca.crt").read_bytes())
        names = [f"{address} {name}\n" for name, address in self.services.items()]
        (folder / "hosts").write_text("".join(["127.0.0.1 localhost\n", *names]))
        commands = []
        for top in ("etc", "run", "mnt", "home"):
            upper, work = (Path(folder, "root", top, each) for each in ("upper", "work"))
            commands.append(f"mkdir -p {upper} {work}")
            options = f"lowerdir=/{top},upperdir={upper},workdir={work}"
            commands.append(f"mount -t overlay overlay -o {options} /{top}")
        commands.append(f"mount --bind {folder / 'hosts'} /etc/hosts")
        return commands + [f"mkdir -p {to}; mount --bind {at} {to}" for to, at in targets.items()]


_NODE = {"target": {"kind": "Node", "name": "node"}}
_MAY_READ = "--inh-caps=+dac_read_search --ambient-caps=+dac_read_search"
_NETWORK = """
    ip netns add {netns}
    ip link add {netns} type veth peer name eth0 netns {netns}
    ip link set {netns} master {bridge} up
    ip -n {netns} address add {ip}/24 dev eth0
    ip -n {netns} link set eth0 up
    ip -n {netns} link set lo up
"""


def _port(pod):
    return pod["spec"]["containers"][0]["ports"][0]["containerPort"]


async def _passes(probe, ip, port):
    with contextlib.suppress(OSError, TimeoutError):
        async with asyncio.timeout(probe["timeoutSeconds"] * probe["failureThreshold"]):
            reader, writer = await asyncio.open_connection(ip, port)
            with contextlib.closing(writer):
                if "httpGet" not in probe:
                    return True
                writer.write(f"GET {probe['httpGet']['path']} HTTP/1.0\r\n\r\n".encode())
                return b" 200 " in await reader.readline()
    return False
