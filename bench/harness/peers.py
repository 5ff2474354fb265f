"""The proxies under test. Peers are installed on first use, each in its own environment."""

import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .processes import HOST, BenchError, Server, free_ports, serve

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "epd-proxy" / "peers"


def example_flags(port: int, encoders: list[str], decoders: list[str]) -> list[str]:
    return [
        *("--host", HOST, "--port", str(port)),
        *("--encode-servers-urls", ",".join(encoders)),
        *("--decode-servers-urls", ",".join(decoders)),
    ]


@dataclass(frozen=True)
class Peer:
    name: str
    #: Installs what is missing and returns the start of the command line.
    install: Callable[[], list[str]]
    flags: Callable[[int, list[str], list[str]], list[str]] = example_flags
    #: Whether it calls encoders and rewrites, or makes one plain hop to a decoder.
    disaggregates: bool = True

    def serve(
        self, encoders: list[str], decoders: list[str], *extra: str
    ) -> AbstractContextManager[Server]:
        program = [*self.install(), *extra]
        return serve(self.name, lambda port: program + self.flags(port, encoders, decoders))


def run(*command: str | Path) -> str:
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise BenchError(f"{' '.join(map(str, command))} failed:\n{done.stderr[-2000:]}")
    return done.stdout


def environment(name: str, *requirements: str) -> Path:
    """A cached virtual environment, rebuilt when its requirements or our Python change."""
    home = CACHE / name
    stamp, wanted = home / "installed", "\n".join([sys.version, *requirements])
    if not stamp.exists() or stamp.read_text() != wanted:
        print(f"Installing {name} in {home}", file=sys.stderr)
        shutil.rmtree(home, ignore_errors=True)
        run(sys.executable, "-m", "venv", home)
        run(home / "bin/python", "-m", "pip", "install", *requirements)
        stamp.write_text(wanted)
    return home


def _install_example() -> list[str]:
    version = "0.36.0"
    # The versions that this vLLM release installs; uvicorn picks up uvloop and httptools itself.
    home = environment(
        f"vllm-example-{version}",
        *("aiohttp==3.14.5", "fastapi==0.136.3", "httptools==0.9.0", "msgspec==0.23.0"),
        *("starlette==1.11.2", "uvicorn==0.58.0", "uvloop==0.24.0", "unearth"),
    )
    script = home / "disagg_epd_proxy.py"
    if not script.exists():
        member = f"vllm-{version}/examples/disaggregated/disaggregated_encoder/{script.name}"
        with tempfile.TemporaryDirectory(dir=home) as folder:
            run(home / "bin/unearth", "--no-binary", "-d", folder, f"vllm=={version}")
            with tarfile.open(Path(folder, f"vllm-{version}.tar.gz")) as archive:
                archive.extract(member, folder, filter="data")
            Path(folder, member).replace(script)
    return [str(home / "bin/python"), str(script)]


def router_flags(
    port: int, _: list[str], decoders: list[str], policy: str = "round_robin"
) -> list[str]:
    """The default policy is the one that costs the least CPU."""
    (metrics_port,) = free_ports(1)
    return [
        *("--host", HOST, "--port", str(port), "--worker-urls", *decoders),
        *("--prometheus-host", HOST, "--prometheus-port", str(metrics_port)),
        *("--policy", policy, "--log-level", "error"),
    ]


def _find_nginx() -> list[str]:
    if not (program := shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin")):
        raise BenchError("nginx is not installed; install it, or leave it out with --peers")
    return [program]


def _nginx_flags(port: int, _: list[str], decoders: list[str]) -> list[str]:
    home = CACHE / "nginx"
    home.mkdir(parents=True, exist_ok=True)
    servers = "".join(f"server {url.removeprefix('http://')};" for url in decoders)
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    (home / "nginx.conf").write_text(f"""
        daemon off; master_process off; pid nginx.pid; events {{ worker_connections 8192; }}
        http {{
            access_log off; client_max_body_size 0; client_body_buffer_size 256k;
            {"".join(f"{kind}_temp_path {kind};" for kind in kinds)}
            upstream decoders {{ {servers} keepalive 64; }}
            server {{
                listen {HOST}:{port};
                location / {{
                    proxy_pass http://decoders; proxy_http_version 1.1;
                    proxy_set_header Connection "";
                    proxy_buffering off; proxy_request_buffering off;
                }}
            }}
        }}""")
    return ["-p", str(home), "-c", "nginx.conf", "-e", "stderr"]


def earlier(revision: str) -> Peer:
    """This project at another commit, on the same interpreter and libraries."""
    root = Path(__file__).parents[2]
    commit = run("git", "-C", root, "rev-parse", "--short", f"{revision}^{{commit}}").strip()
    home = CACHE / f"epd-proxy-{commit}"

    def install() -> list[str]:
        if not (home / "proxy").exists():
            home.mkdir(parents=True, exist_ok=True)
            run("git", "-C", root, "archive", "-o", home / "source.tar", commit, "proxy")
            shutil.unpack_archive(home / "source.tar", home, filter="data")
        return ["env", f"PYTHONPATH={home / 'proxy'}", *OURS.install()]

    return Peer(commit, install)


OURS = Peer("epd-proxy", lambda: [sys.executable, "-m", "epd_proxy", "serve"])
VLLM_EXAMPLE = Peer("vllm-example", _install_example)
VLLM_ROUTER = Peer(
    "vllm-router",
    lambda: [str(environment("vllm-router-0.1.17", "vllm-router==0.1.17") / "bin/vllm-router")],
    router_flags,
    disaggregates=False,  # Its wheel cannot start in EPD mode.
)
SMG = Peer(
    "smg",
    lambda: [str(environment("smg-1.13.0", "smg==1.13.0") / "bin/smg"), "launch", "--backend=vllm"],
    router_flags,
    disaggregates=False,
)
BARE = Peer(
    "bare-aiohttp",
    lambda: [sys.executable, str(Path(__file__).with_name("bare.py"))],
    lambda port, _, decoders: [str(port), decoders[0].rpartition(":")[2]],
    disaggregates=False,
)
NGINX = Peer("nginx", _find_nginx, _nginx_flags, disaggregates=False)


@contextmanager
def serve_ours(config: dict[str, Any], name: str = OURS.name) -> Iterator[Server]:
    """Runs epd-proxy with a configuration file, for settings that have no flag."""
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "proxy.yaml")).write_text(json.dumps(config))
        command = [*OURS.install(), "--config", str(file), "--host", HOST]
        with serve(name, lambda port: [*command, "--port", str(port)]) as proxy:
            yield proxy
