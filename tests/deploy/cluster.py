"""A real Kubernetes API server, with Helm and kubectl for it. Nothing here runs pods."""

import json
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
import trustme
import yaml

CHART = Path(__file__).parents[2] / "config/helm/epd-proxy"
PROGRAMS = ("etcd", "kube-apiserver", "kubectl", "helm")
needs_cluster = pytest.mark.skipif(
    not all(map(shutil.which, PROGRAMS)), reason=f"needs {', '.join(PROGRAMS)}"
)


def free_ports(count):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [each.getsockname()[1] for each in sockets]
    for each in sockets:
        each.close()
    return ports


def run(*command, given=None):
    done = subprocess.run(list(map(str, command)), input=given, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def rendered(values=None, release="r"):
    text = run("helm", "template", release, CHART, "-f", "-", given=json.dumps(values or {}))
    return {(e["kind"], e["metadata"]["name"]): e for e in yaml.safe_load_all(text) if e}


class Cluster:
    def __init__(self, folder, host):
        self.folder, self.host, self.processes = folder, host, {}
        self.port, self._etcd_port, self._peer_port = free_ports(3)
        self.url = f"https://{host}:{self.port}"
        authority = trustme.CA()
        authority.cert_pem.write_to_path(folder / "ca.crt")
        issued = authority.issue_cert(host)
        issued.cert_chain_pems[0].write_to_path(folder / "tls.crt")
        issued.private_key_pem.write_to_path(folder / "tls.key")
        (folder / "tokens").write_text("admin-token,admin,admin,system:masters\n")
        self.admin = self.kubeconfig("admin", "admin-token", "default")

    def kubeconfig(self, name, token, namespace):
        server = {"server": self.url, "certificate-authority": str(self.folder / "ca.crt")}
        context = {"cluster": "c", "user": "u", "namespace": namespace}
        settings = {
            "clusters": [{"name": "c", "cluster": server}],
            "users": [{"name": "u", "user": {"token": token}}],
            "contexts": [{"name": "x", "context": context}],
            "current-context": "x",
        }
        (path := self.folder / f"{name}.kubeconfig").write_text(json.dumps(settings))
        path.chmod(0o600)
        return path

    def account(self, namespace, name):
        """A kubeconfig with no more rights than that service account."""
        token = self.kubectl("create", "token", "-n", namespace, name).strip()
        return self.kubeconfig(f"{namespace}-{name}", token, namespace)

    def kubectl(self, *words, given=None):
        cache = f"--cache-dir={self.folder / 'cache'}"
        return run("kubectl", f"--kubeconfig={self.admin}", cache, *words, given=given)

    def get(self, *words):
        return json.loads(self.kubectl("get", "-o", "json", *words))

    def helm(self, *words, given=None):
        return run("helm", f"--kubeconfig={self.admin}", *words, given=given)

    def install(self, namespace, release, values=None):
        words = ("--install", "--create-namespace", "-n", namespace, release, CHART, "-f", "-")
        return self.helm("upgrade", *words, given=json.dumps(values or {}))

    def start(self, program, *flags):
        with open(self.folder / f"{program}.log", "ab") as log:
            self.processes[program] = subprocess.Popen([program, *flags], stdout=log, stderr=log)

    def start_etcd(self):
        own, peer = (f"http://127.0.0.1:{port}" for port in (self._etcd_port, self._peer_port))
        self.start(
            *("etcd", f"--data-dir={self.folder / 'etcd'}", "--unsafe-no-fsync"),
            *(f"--listen-client-urls={own}", f"--advertise-client-urls={own}"),
            f"--listen-peer-urls={peer}",
        )

    def start_api_server(self):
        key = self.folder / "tls.key"
        self.start(
            *("kube-apiserver", f"--etcd-servers=http://127.0.0.1:{self._etcd_port}"),
            *(f"--bind-address={self.host}", f"--secure-port={self.port}"),
            *("--advertise-address=192.0.2.1", "--endpoint-reconciler-type=none"),
            *(f"--tls-cert-file={self.folder / 'tls.crt'}", f"--tls-private-key-file={key}"),
            *(f"--token-auth-file={self.folder / 'tokens'}", "--authorization-mode=RBAC"),
            *(f"--service-account-key-file={key}", f"--service-account-signing-key-file={key}"),
            *("--service-account-issuer=test", "--service-cluster-ip-range=10.96.0.0/16"),
            "--disable-admission-plugins=ServiceAccount",
        )
        give_up_at = time.monotonic() + 90
        while True:
            try:
                return self.kubectl("get", "--raw", "/readyz")
            except AssertionError:
                if time.monotonic() > give_up_at:
                    raise
                time.sleep(0.3)

    def stop(self, program):
        process = self.processes.pop(program)
        process.kill()
        process.wait()


@contextmanager
def running_cluster(folder, host="127.0.0.1"):
    cluster = Cluster(folder, host)
    try:
        cluster.start_etcd()
        cluster.start_api_server()
        yield cluster
    finally:
        for program in list(cluster.processes):
            cluster.stop(program)
