"""`epd-proxy serve` as a process: signals, its file, and several processes."""

import asyncio
import json
import signal
import sys
from contextlib import asynccontextmanager

import psutil
import pytest
from aiohttp import web

from epd_proxy.testing import Fault, SimulatedFleet
from tests.support import (
    CHAT,
    assert_right,
    authority,
    chat,
    client_of,
    fleet_of,
    image,
    scripted,
    until,
)

CLOSE = {"Connection": "close"}  # so that each request may meet another process


async def logged(process, words):
    while words.encode() not in (line := await process.stderr.readline()):
        assert line, f"the process ended without saying {words!r}"
    return line.decode()


@asynccontextmanager
async def serving(*flags):
    command = [sys.executable, "-m", "epd_proxy", "--host", "127.0.0.1", "--port", "0", *flags]
    process = await asyncio.create_subprocess_exec(
        *map(str, command), stderr=asyncio.subprocess.PIPE
    )
    try:
        async with client_of((await logged(process, "serving at")).split()[-1]) as client:
            yield process, client
    finally:
        if process.returncode is None:
            process.terminate()
        _, rest = await process.communicate()
    assert b"Traceback" not in rest, rest.decode()


async def test_the_example_proxys_command_line():
    async with SimulatedFleet(prefills=1) as fleet:
        pools = {"encode": fleet.encoders, "prefill": fleet.prefills, "decode": fleet.decoders}
        flags = [f"--{stage}-servers-urls={workers[0].url}" for stage, workers in pools.items()]
        async with serving(*flags, "--log-requests") as (process, client):
            await assert_right(client, fleet, chat(image()))
            assert json.loads(await logged(process, CHAT))["status"] == 200


@pytest.mark.parametrize("processes", [1, 2])
async def test_reloads_by_configmap_swap_and_by_signal(tmp_path, processes):
    def publish(version, text):
        """As the kubelet does it: a new folder, and one link moved."""
        (tmp_path / version).mkdir()
        (tmp_path / version / "p.yaml").write_text(text)
        (tmp_path / "next").symlink_to(version)
        (tmp_path / "next").rename(tmp_path / "..data")

    async with SimulatedFleet(decoders=2) as fleet:
        first, second = (json.dumps(fleet_of(decode=worker.url)) for worker in fleet.decoders)
        publish("1", first)
        (tmp_path / "p.yaml").symlink_to("..data/p.yaml")
        async with serving("-c", tmp_path / "p.yaml", "--processes", processes) as (
            process,
            client,
        ):
            publish("2", second)
            await logged(process, "INFO reloaded")
            publish("3", "fleet: {}")
            assert "did you mean fleets" in await logged(process, "not reloaded")
            process.send_signal(signal.SIGHUP)
            await logged(process, "not reloaded")
            assert {(await client.post(chat(), headers=CLOSE)).status for _ in range(10)} == {200}
            assert [len(worker.requests) for worker in fleet.decoders] == [0, 10]


@pytest.mark.parametrize("processes", [1, 2])
async def test_sigterm_finishes_requests_and_uploads(processes):
    raw, go_on = json.dumps(chat()).encode(), asyncio.Event()

    async def upload():
        yield raw[:9]
        await go_on.wait()
        yield raw[9:]

    async with SimulatedFleet() as fleet:
        decoder = fleet.decoders[0]
        flags = ("--decode-servers-urls", decoder.url, "--processes", processes)
        async with serving(*flags) as (process, client):
            decoder.inject(Fault(delay=1))
            uploading, running = client.start(upload()), client.start(chat(stream=True))
            await until(lambda: len(decoder.requests))
            process.terminate()
            await logged(process, "draining")
            assert (await running).text
            go_on.set()
            assert (await uploading).text
            assert await process.wait() == 0


@pytest.mark.parametrize("has_tls", [False, True])
async def test_sigterm_lets_a_slow_client_read_a_large_reply_to_its_end(tmp_path, has_tls):
    async def decoder(request):
        return web.Response(body=bytes(20_000_000))

    context, size = authority(tmp_path), 0
    async with scripted(decoder) as url:
        tls = {"cert_file": f"{tmp_path}/server.pem"} if has_tls else {}
        (tmp_path / "p.yaml").write_text(json.dumps(fleet_of(decode=url) | {"tls": tls}))
        async with (
            serving("-c", tmp_path / "p.yaml") as (process, client),
            client.session.post(client.url + CHAT, json=chat(), ssl=context) as response,
        ):
            process.terminate()
            await logged(process, "draining")
            async for chunk in response.content.iter_any():
                size += len(chunk)
                await asyncio.sleep(0.02)
    assert size == 20_000_000


async def test_restarted_processes_have_the_registrations(monkeypatch):
    monkeypatch.setenv("ADMIN_API_KEY", "a")
    async with (
        SimulatedFleet() as fleet,
        serving("--dynamic-registration", "--processes", 2) as (process, client),
    ):
        body = {"role": "prefill_decode", "url": fleet.decoders[0].url}
        await client.post(body, "/instances", {"X-API-Key": "a", **CLOSE})
        refusal = await client.post(
            {**body, "role": "encode"}, "/instances", {"X-API-Key": "a", **CLOSE}
        )
        assert refusal.status == 409
        assert {(await client.post(chat(), headers=CLOSE)).status for _ in range(20)} == {200}
        counted = b'epd_requests_total{route="/v1/chat/completions",status="200"} %d.0'
        admin = {"X-API-Key": "a", **CLOSE}
        assert counted % 20 in (await client.get("/metrics", headers=admin)).raw
        for child in psutil.Process(process.pid).children():
            child.kill()
        await logged(process, "restarting")
        await logged(process, "restarting")
        assert {(await client.post(chat(), headers=CLOSE)).status for _ in range(20)} == {200}
        assert counted % 40 in (await client.get("/metrics", headers=admin)).raw
        children = psutil.Process(process.pid).children()
        assert len(children) == 2
        process.kill()
        await until(lambda: not any(map(is_running, children)))


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
