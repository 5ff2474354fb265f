"""A proxy in front of simulated workers, and the requests that tests send it."""

import asyncio
import base64
import json
import ssl
import time
from contextlib import asynccontextmanager
from dataclasses import dataclass
from types import SimpleNamespace

import aiohttp
import trustme
from aiohttp import web
from yarl import URL

from epd_proxy import Proxy, load_config
from epd_proxy.scheduling.engines import Engine
from epd_proxy.testing import SimulatedFleet, picture

CHAT = "/v1/chat/completions"


def image(seed=0, size=64, **extra):
    return {"type": "image_url", "image_url": {"url": picture(seed, size, size)}, **extra}


def data_url(mime, content):
    return f"data:{mime};base64,{base64.b64encode(content).decode()}"


def video(seed=0):
    return {"type": "video_url", "video_url": {"url": data_url("video/mp4", b"%d" % seed * 2000)}}


def audio(seed=0):
    data = base64.b64encode(b"%d" % seed * 2000).decode()
    return {"type": "input_audio", "input_audio": {"data": data, "format": "wav"}}


def chat(*parts, text="What is this?", **fields):
    content = [*parts, {"type": "text", "text": text}]
    return {"model": "m", "messages": [{"role": "user", "content": content}], **fields}


def parts_of(record):
    """The parts of a recorded request, without its text."""
    contents = [message.get("content") for message in record.body["messages"]]
    parts = [part for content in contents if isinstance(content, list) for part in content]
    return [part for part in parts if isinstance(part, dict) and part.get("type") != "text"]


def calls(workers):
    return [record for worker in workers for record in worker.requests]


async def until(condition, seconds=20):
    """The deadline only ends a test that has failed; it measures nothing."""
    give_up_at = time.monotonic() + seconds
    while not (await result if asyncio.iscoroutine(result := condition()) else result):
        assert time.monotonic() < give_up_at, "the condition never held"
        await asyncio.sleep(0.01)


@dataclass
class Reply:
    status: int
    headers: dict
    raw: bytes

    @property
    def json(self):
        return json.loads(self.raw)

    @property
    def events(self):
        lines = [line[6:] for line in self.raw.split(b"\n") if line.startswith(b"data: ")]
        return [json.loads(line) for line in lines if line != b"[DONE]"]

    @property
    def is_stream(self):
        return self.headers["Content-Type"].startswith("text/event-stream")

    @property
    def text(self):
        assert self.status == 200, self.raw
        if not self.is_stream:
            return self.json["choices"][0]["message"]["content"]
        choices = [choice for event in self.events for choice in event.get("choices", [])]
        return "".join(choice["delta"].get("content") or "" for choice in choices)

    @property
    def error(self):
        return (self.events[-1] if self.is_stream else self.json)["error"]


class Client:
    proxy = admin_headers = None

    def __init__(self, session, url):
        self.session, self.url = session, url

    async def request(self, method, path, **options):
        url = path if path.startswith("http") else self.url + path
        async with self.session.request(method, url, **options) as response:
            return Reply(response.status, response.headers, await response.read())

    async def get(self, path, **options):
        return await self.request("GET", path, **options)

    async def post(self, body, path=CHAT, headers=None):
        if isinstance(body, dict):
            body = json.dumps(body).encode()
        if isinstance(body, bytes):
            body = aiohttp.BytesPayload(body)
        headers = {"Content-Type": "application/json", **(headers or {})}
        return await self.request("POST", path, data=body, headers=headers)

    def start(self, body, **options):
        """A request in the background. Cancelling it hangs up."""
        return asyncio.create_task(self.post(body, **options))

    async def load(self):
        if self.proxy is not None:  # Where clients have keys, /health shows it only to an admin.
            return self.proxy._server.runtime.load()
        return (await self.get("/health", headers=self.admin_headers)).json["load"]

    async def settle(self):
        async def is_idle():
            return not any((await self.load()).values())

        await until(is_idle)

    async def connect(self):
        url = URL(self.url)
        return await asyncio.open_connection(url.host, url.port)


def merged(base, changes):
    both = base | changes
    nested = [
        key for key in changes if isinstance(base.get(key), dict) and changes[key] is not None
    ]
    return both | {key: merged(base[key], changes[key]) for key in nested}


def configured(settings):
    return load_config(merged({"listen": {"host": "127.0.0.1", "port": 0}}, settings))


@asynccontextmanager
async def client_of(url):
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        yield Client(session, url)


@asynccontextmanager
async def proxy_for(settings):
    """Also checks, at the end of every test, that all counters have returned to zero."""
    async with Proxy(configured(settings)) as proxy, client_of(proxy.url) as client:
        client.proxy = proxy
        yield client
        await client.settle()


@asynccontextmanager
async def rig(settings=None, fleet=None, **options):
    """`options` are the simulated fleet's; `settings` and `fleet` go into the configuration."""
    async with SimulatedFleet(**options) as workers:
        whole = merged(workers.config(), {"fleets": {"sim": fleet or {}}, **(settings or {})})
        async with proxy_for(whole) as client:
            client.settings = whole
            await probed(client.proxy)
            yield client, workers


async def probed(proxy):
    """Waits for the probes of revisions that are running or due."""
    for surveys in list(proxy._server.runtime.surveyor.surveys.values()):
        for survey in list(surveys.values()):
            await survey.finish()


def back_up(proxy, *stages):
    """The scheduler takes these stages for backed up, however fast the machine is.

    Each engine has room for as many calls as the gate that is returned has `allowed` in all.
    """
    gate, first = SimpleNamespace(allowed=0), {}

    class BackedUp(Engine):
        __slots__ = ()

        def backlog(self, now):
            return 100 * (self.pool.turn - first[self.pool] >= gate.allowed)

    for worker in proxy._server.runtime.fleets.workers():
        for engine in worker.engines if worker.stage in stages else ():
            engine.__class__, first[engine.pool] = BackedUp, engine.pool.turn
            engine.open, engine.limit = 1, 10**6
            worker.former_engines.append(SimpleNamespace(open=-1, heard=0))
    return gate


async def plain_answer(client, workers, body):
    return (await client.post(body, workers.plain.url + CHAT)).text


async def assert_right(client, workers, body):
    assert (await client.post(body)).text == await plain_answer(client, workers, body)


@asynccontextmanager
async def scripted(handler, *, refuses_probes=True):
    """The URL of a healthy server that leaves every other request to `handler`."""

    async def route(request):
        if refuses_probes and request.headers.get("X-Request-Id", "").startswith("epd-probe-"):
            return web.Response(status=404)
        return web.Response() if request.path == "/health" else await handler(request)

    server = web.Server(route, handler_cancellation=True)
    runner = web.ServerRunner(server, shutdown_timeout=0.1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, backlog=1024).start()
    try:
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()


def fleet_of(**pools):
    return {"fleets": {"f": {stage: {"workers": [url]} for stage, url in pools.items()}}}


async def open_stream(request):
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    return response


DONE = b"data: [DONE]\n\n"


def token(text):
    return b"data: %b\n\n" % json.dumps({"choices": [{"delta": {"content": text}}]}).encode()


def authority(folder, name="127.0.0.1"):
    """Writes ca.pem and server.pem, and returns a client's context that trusts them."""
    ca = trustme.CA()
    ca.cert_pem.write_to_path(folder / "ca.pem")
    ca.issue_cert(name).private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")
    return ssl.create_default_context(cafile=folder / "ca.pem")
