"""A real Valkey or Redis, and replicas that share it."""

import shutil
import socket
import subprocess
from contextlib import AsyncExitStack, asynccontextmanager

from redis import Redis

from tests.proxy.test_telemetry import scrape
from tests.support import proxy_for, until

PROGRAM = shutil.which("valkey-server") or shutil.which("redis-server")
ADMIN = {"X-API-Key": "admin"}
OPEN = {"auth": {"admin_key": "admin"}, "fleets": {"f": {"dynamic_registration": True}}}


class StateServer:
    """It is on a socket file of its own, and on `port` if given. It stores nothing on disk."""

    def __init__(self, folder, flags, port):
        self.path, self.port = str(folder / "s"), port
        url = f"redis://127.0.0.1:{port}" if port else f"unix://{self.path}"
        self.settings = {"state": {"url": url}}
        self._flags = ["--port", str(port or 0), "--bind", "127.0.0.1", "--unixsocket", self.path]
        self._flags += ["--save", "", "--dir", str(folder), *flags]

    async def start(self):
        self.process = subprocess.Popen([PROGRAM, *self._flags], stdout=subprocess.DEVNULL)
        await until(self._answers)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __call__(self, *command):
        with Redis(unix_socket_path=self.path) as client:
            return client.execute_command(*command)

    def _answers(self):
        with socket.socket(socket.AF_UNIX) as probe:
            return probe.connect_ex(self.path) == 0


def peers_of(client):
    return client.proxy._server._member.reports


async def in_touch(clients):
    def hears_all(peers):
        return peers.is_in_touch and len(peers.living()) >= len(clients) - 1

    await until(lambda: all(hears_all(peers_of(each)) for each in clients))


@asynccontextmanager
async def replicas(settings, count):
    async with AsyncExitStack() as stack:
        clients = [await stack.enter_async_context(proxy_for(settings)) for _ in range(count)]
        await in_touch(clients)
        yield clients


async def register(client, url):
    reply = await client.post({"role": "prefill_decode", "url": url}, "/instances", ADMIN)
    assert reply.status == 200


async def until_live(client, *urls):
    async def lists_them():
        listing = (await client.get("/instances", headers=ADMIN)).json["prefill_decode"]
        return sorted(listing["live"]) == sorted(urls)

    await until(lists_them)


async def until_metric(client, name, value, **labels):
    async def shows_it():
        return (await scrape(client, headers=ADMIN))(name, **labels) == value

    await until(shows_it)
