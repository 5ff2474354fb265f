"""`epd-proxy serve` as a process: signals, its file, and several processes."""

import asyncio
import contextlib
import json
import os
import resource
import signal
import socket
import subprocess
import sys
import time
from collections import Counter
from contextlib import asynccontextmanager

import psutil
import pytest
from aiohttp import web

from epd_proxy.testing import Fault, SimulatedFleet
from tests.proxy.test_telemetry import scrape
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

CLOSE = {"Connection": "close"}  # A new connection lets each request reach a different process.


async def logged(process, words):
    while words.encode() not in (line := await process.stderr.readline()):
        assert line, f"the process ended without saying {words!r}"
    return line.decode()


@asynccontextmanager
async def serving(*flags, **options):
    command = [sys.executable, "-m", "epd_proxy", "--host", "127.0.0.1", "--port", "0", *flags]
    process = await asyncio.create_subprocess_exec(
        *map(str, command), stderr=asyncio.subprocess.PIPE, **options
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


async def test_a_key_in_a_file_of_its_own_changes_with_no_restart(tmp_path):
    (key := tmp_path / "key").write_text("old\n")
    async with SimulatedFleet() as fleet:
        settings = fleet.config() | {"auth": {"api_keys": [f"${{file:{key}}}"]}}
        (tmp_path / "p.yaml").write_text(json.dumps(settings))
        async with serving("-c", tmp_path / "p.yaml") as (process, client):
            key.unlink()
            assert "No such file" in await logged(process, "not reloaded")
            key.write_text("new\n")
            await logged(process, "INFO reloaded")
            for name, status in (("old", 401), ("new", 200)):
                assert (await client.post(chat(), headers={"X-API-Key": name})).status == status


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


async def test_a_half_written_file_does_not_drop_the_keys(tmp_path):
    file = tmp_path / "p.yaml"
    async with SimulatedFleet() as fleet:
        settings = fleet_of(decode=fleet.decoders[0].url)
        file.write_text(json.dumps(settings | {"auth": {"api_keys": ["k"]}}))
        async with serving("-c", file) as (process, client):
            file.write_text(json.dumps(settings))
            assert "api_keys: []" in await logged(process, "not reloaded")
            assert (await client.post(chat())).status == 401
            file.write_text(json.dumps(settings | {"auth": {"api_keys": []}}))
            await logged(process, "INFO reloaded")
            assert (await client.post(chat())).status == 200


async def test_a_registration_needs_no_tls_file(tmp_path):
    context, file = authority(tmp_path), tmp_path / "p.yaml"
    tls = {"cert_file": f"{tmp_path}/server.pem", "worker_ca_file": f"{tmp_path}/ca.pem"}
    fleets = {"f": {"dynamic_registration": True}}
    file.write_text(json.dumps({"tls": tls, "auth": {"admin_key": "a"}, "fleets": fleets}))
    async with serving("-c", file, "--processes", 2) as (process, client):
        children = psutil.Process(process.pid).children()
        for name in tls.values():
            (tmp_path / name).unlink()
        body = {"role": "encode", "url": "http://127.0.0.1:1"}
        options = {"json": body, "headers": {"X-API-Key": "a"}, "ssl": context}
        assert (await client.request("POST", "/instances", **options)).json == {"registered": True}
        assert all(map(is_running, children))


async def test_a_frozen_process_is_replaced():
    async with SimulatedFleet() as fleet:
        flags = ("--decode-servers-urls", fleet.decoders[0].url, "--processes", 2)
        async with serving(*flags) as (process, client):
            psutil.Process(process.pid).children()[0].suspend()
            replies = await asyncio.gather(*(client.post(chat()) for _ in range(20)))
            assert {reply.status for reply in replies} == {200}
            await logged(process, "does not answer")


async def test_idle_connections_give_way_at_the_descriptor_limit():
    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))

    async with SimulatedFleet() as fleet:
        decoder, flags = fleet.decoders[0], ("--probe-interval", 0.05)
        async with serving("--decode-servers-urls", decoder.url, *flags, preexec_fn=limit) as (
            process,
            client,
        ):
            decoder.inject(Fault(delay=3), times=60)
            running = [client.start(chat()) for _ in range(60)]
            await until(lambda: len(decoder.requests) == 60)
            idle = [await client.connect() for _ in range(250)]
            assert "256 open files" in await logged(process, "WARNING")
            assert (await client.post(chat())).status == 200
            assert {reply.status for reply in await asyncio.gather(*running)} == {200}
            for _, writer in idle:
                writer.close()


def test_long_log_lines_of_several_processes_stay_whole():
    writer = (
        "import logging, sys; from epd_proxy.telemetry.log_writer import LogWriter\n"
        "logging.basicConfig(format='%(message)s', handlers=[LogWriter(2)])\n"
        "for size in [10, 100_000] * 10: logging.error(sys.argv[1] * size)\n"
        "sys.stdin.read()"
    )
    reading, writing = os.pipe()
    with contextlib.ExitStack() as stack:
        for letter in "abc":
            command = [sys.executable, "-c", writer, letter]
            stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stderr=writing))
        os.close(writing)
        log = stack.enter_context(open(reading))
        time.sleep(1)  # A full pipe makes the writers take turns in the middle of their lines.
        lines = [log.readline().strip() for _ in range(60)]
    found = Counter(("".join(set(line)), len(line)) for line in lines)
    assert found == {(letter, size): 10 for letter in "abc" for size in (10, 100_000)}


async def test_a_log_that_nobody_reads_stops_nothing():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    async def is_up():
        with contextlib.suppress(OSError):
            return (await client.get("/health")).status == 200

    async def has_dropped():
        await client.post(chat(*[image(0, 8)] * 1000))  # Its line lists every item.
        return (await scrape(client))("epd_log_lines_dropped_total") > 0

    async with SimulatedFleet() as fleet, client_of(f"http://127.0.0.1:{port}") as client:
        encoder, decoder = fleet.encoders[0].url, fleet.decoders[0].url
        urls = f"--encode-servers-urls {encoder} --decode-servers-urls {decoder}"
        flags = f"-m epd_proxy --host 127.0.0.1 --port {port} --log-requests {urls}".split()
        with subprocess.Popen([sys.executable, *flags], stderr=subprocess.PIPE) as process:
            try:
                await until(is_up)
                await until(has_dropped, 90)
                process.terminate()
                await until(lambda: process.poll() == 0)
            finally:
                process.kill()
