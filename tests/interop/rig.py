"""The real workers that the environment names, and how the tests talk to them."""

import asyncio
import json
import os
import secrets
import subprocess
import sys
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import psutil
import pytest
from aiohttp import test_utils, web
from openai import AsyncOpenAI
from yarl import URL

import epd_proxy
from tests.recording import by_stage, recording
from tests.support import merged, probed, until

KIND = os.environ.get("EPD_WORKER_KIND") or "qwen3"
MODEL = os.environ.get("EPD_MODEL") or "m"
ADMIN = {"X-API-Key": "admin"}
# The Rust frontend takes raw media alone and SmolVLM reports no metadata to put in a format.
FORMATS = ["auto", "json", "base64", "raw"] if KIND == "qwen3" else ["auto"]


def only(*kinds):
    return pytest.mark.skipif(KIND not in kinds, reason=f"{KIND} workers do not support this")


def setting(name):
    return os.environ.get(name) or pytest.skip(f"{name} is not set")


def listener(url):
    """The process of a worker on this machine."""
    (process,) = {
        psutil.Process(each.pid)
        for each in psutil.net_connections("tcp")
        if each.status == psutil.CONN_LISTEN and each.laddr.port == URL(url).port
    }
    return process


def kill(process):
    for each in [*process.children(recursive=True), process]:
        each.kill()


@contextmanager
def frozen(url):
    family = [process := listener(url), *process.children(recursive=True)]
    for each in family:
        each.suspend()
    try:
        yield
    finally:
        for each in family:
            each.resume()


async def kill_while_called(url, calls):
    """Runs `calls`, and kills the worker once one of them is waiting on it."""
    process, port = listener(url), URL(url).port
    for each in [process, *process.children(recursive=True)]:
        each.suspend()
    with recording() as hops:
        results = asyncio.gather(*calls)
        await until(lambda: any(URL(hop["url"]).port == port for hop in hops))
    await asyncio.sleep(0.5)
    kill(process)
    return await results


async def counter(url, name, label=""):
    """The sum of a worker's samples of one metric, of those that have `label`."""
    async with aiohttp.request("GET", f"{url}/metrics") as reply:
        lines = (await reply.text()).splitlines()
    samples = [line for line in lines if line.startswith(f"{name}{{") and label in line]
    return sum(float(line.split()[-1]) for line in samples)


def keep(name, traffic):
    """With EPD_CAPTURE_DIR, the traffic is kept for tests/simulated to compare with."""
    if folder := os.environ.get("EPD_CAPTURE_DIR"):
        Path(folder, f"{KIND}_{name}.json").write_text(json.dumps(traffic, indent=1) + "\n")


def capture(name, body, hops, pools, path="/v1/chat/completions"):
    keep(name, {"path": path, "client_request": body, "hops": by_stage(hops, pools)})


def check_live(folder, pools, **settings):
    """The command's exit status, and its output on one line."""
    fleet = settings | {stage: {"workers": each} for stage, each in pools.items()}
    (file := folder / "proxy.yaml").write_text(json.dumps({"fleets": {"f": fleet}}))
    command = [sys.executable, "-m", "epd_proxy", "check", "--live", "--config", file]
    done = subprocess.run(command, capture_output=True, text=True)
    return done.returncode, " ".join(done.stdout.split())


def client(url):
    return AsyncOpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0)


@asynccontextmanager
async def through_proxy(pools, metadata_format="auto", urls="forward", general=None, **settings):
    """A client of a new proxy, whose uuids no store or cache has seen."""
    fleet = {role: {"workers": workers} for role, workers in pools.items()}
    fleet |= {"metadata_format": metadata_format, "cache_epoch": secrets.token_hex(8)}
    if KIND == "mooncake" and "prefill" in pools:
        fleet["kv_connector"] = "mooncake"
    fleet = merged(fleet, settings)
    config = {
        "listen": {"host": "127.0.0.1", "port": 0},
        "media": {"urls": urls, "allowed_hosts": "127.0.0.1"},
        "auth": {"admin_key": ADMIN["X-API-Key"]},
        "fleets": {"real": fleet},
    }
    config = merged(config, general or {})
    async with (
        epd_proxy.Proxy(epd_proxy.load_config(config)) as proxy,
        client(proxy.url) as api,
    ):
        api.proxy, api.settings = proxy, config
        await probed(proxy)
        yield api


@asynccontextmanager
async def serving(handler):
    """The URL of a loopback server that sends every request to `handler`."""
    app = web.Application()
    app.router.add_route("*", "/{path:.*}", handler)
    async with test_utils.TestServer(app) as server:
        yield f"http://{server.host}:{server.port}"


@dataclass
class Answer:
    """A few tokens can agree by chance, so their log probabilities are compared too."""

    text: str
    logprobs: list[float]
    finish_reason: str
    prompt_tokens: int

    def __eq__(self, other):
        # Batching and cached prefixes reorder sums, which moves the last digits.
        return vars(self) == vars(other) | {"logprobs": pytest.approx(other.logprobs, abs=2e-3)}


def user(*parts):
    return [{"role": "user", "content": [*parts, {"type": "text", "text": "What do you see?"}]}]


async def ask_all(api, messages, stream=False, **options):
    """One answer for each choice."""
    reply = await api.chat.completions.create(
        model=MODEL,
        messages=messages,
        stream=stream,
        extra_body={"temperature": 0, "max_tokens": 8, "logprobs": True} | options,
        **({"stream_options": {"include_usage": True}} if stream else {}),
    )
    chunks = [chunk async for chunk in reply] if stream else [reply]
    answers = {}
    for choice in (choice for chunk in chunks for choice in chunk.choices):
        answer = answers.setdefault(
            choice.index, Answer("", [], "", chunks[-1].usage.prompt_tokens)
        )
        answer.text += (choice.delta if stream else choice.message).content or ""
        if choice.logprobs:
            answer.logprobs += [token.logprob for token in choice.logprobs.content or []]
        answer.finish_reason = choice.finish_reason or answer.finish_reason
    return [answers[index] for index in sorted(answers)]


async def ask(api, messages, **options):
    [answer] = await ask_all(api, messages, **options)
    assert answer.logprobs
    return answer


def is_probe(request):
    return request.headers.get("X-Request-Id", "").startswith("epd-probe-")
