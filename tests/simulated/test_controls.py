"""Faults, records, restarts, the fixture and the command."""

import asyncio
import subprocess
import sys
import urllib.request
from contextlib import contextmanager
from types import SimpleNamespace

import aiohttp
import pytest
import yaml

from epd_proxy.cli import main
from epd_proxy.testing import Fault, SimulatedFleet, Timing, picture
from tests.simulated.client import CHAT, PREFILL, ask, call, embeds, raw, request
from tests.support import until


@pytest.fixture
async def worker():
    async with SimulatedFleet() as fleet:
        yield fleet.decoders[0]


async def test_faults_queue_in_order(worker):
    worker.inject(Fault(status=503), times=2)
    worker.inject(Fault(delay=0.001))
    worker.inject(Fault(status=500, health=True), times=None)
    assert (await call(worker, "/health")).status == 500
    assert [(await ask(worker, "hi")).status for _ in range(5)] == [503, 503, 200, 500, 500]
    worker.heal()
    assert (await call(worker, "/health")).status == 200
    assert [record.status for record in worker.probes] == [500, 200]
    assert worker.requests[-1].body == request("hi")
    assert worker.requests[-1].headers["content-TYPE"] == "application/json"


@pytest.mark.parametrize("tokens", [None, 3])
async def test_stream_error(worker, tokens):
    worker.inject(Fault(stream_error=True, after_tokens=tokens))
    status, (_, *chunks, error, done) = await ask(worker, "hi", stream=True)
    assert (status, len(chunks), error["error"]["code"], done) == (200, tokens or 0, 500, "[DONE]")


@pytest.mark.parametrize(
    ("tokens", "error"), [(None, aiohttp.ClientConnectionError), (2, aiohttp.ClientPayloadError)]
)
async def test_drop(worker, tokens, error):
    worker.inject(Fault(drop=True, after_tokens=tokens))
    with pytest.raises(error):
        await ask(worker, "hi", stream=True)
    await until(lambda: not worker.active)
    assert not worker.requests[0].disconnected


async def test_closing_the_connection_cancels_the_request_and_frees_its_slot():
    async with SimulatedFleet(timing=Timing(consumer_slots=1)) as fleet:
        worker = fleet.decoders[0]
        worker.inject(Fault(hang=True, after_tokens=1))
        async with aiohttp.request("POST", worker.url + CHAT, json=request("a", stream=True)) as r:
            await r.content.readline()
            queued = asyncio.create_task(ask(worker, "b"))
            await until(lambda: worker.active == 2)
            assert [record.status for record in worker.requests] == [None, None]
        assert (await queued).status == 200
        assert [record.disconnected for record in worker.requests] == [True, False]


async def test_stop_resets_and_start_forgets(worker):
    await ask(worker, raw(picture(), "a"))
    worker.inject(Fault(hang=True))
    hung = asyncio.create_task(ask(worker, "hi"))
    await until(lambda: worker.active)
    await worker.stop()
    with pytest.raises(aiohttp.ClientConnectionError):
        await hung
    with pytest.raises(aiohttp.ClientConnectorError):
        await ask(worker, "hi")
    await worker.start()
    assert (await ask(worker, {"type": "image_url", "uuid": "a"})).status == 400


async def test_a_dead_engine_fails_everything_until_a_restart(worker):
    await ask(worker, embeds("a", image_grid_thw=[4, 4]))
    assert (await ask(worker, "hi")).status == 500
    await worker.start()
    assert (await ask(worker, "hi")).status == 200


async def test_large_bodies_are_taken_but_not_hoarded(worker):
    for _ in range(2):
        async with aiohttp.request(
            "POST", worker.url + "/start_profile", data=bytes(128 << 20)
        ) as response:
            assert response.status == 200
    assert len(worker.requests) == 1


@pytest.mark.epd_fleet(encoders=2, api_key="k")
def test_the_fixture_serves_blocking_tests(epd_fleet):
    with urllib.request.urlopen(epd_fleet.encoders[1].url + "/version") as response:
        assert response.status == 200


@pytest.mark.epd_fleet(api_key="k")
async def test_the_fixture_serves_async_tests(epd_fleet):
    worker = epd_fleet.decoders[0]
    await worker.stop()
    await worker.start()
    assert await call(worker, "/v1/models") == (401, {"error": "Unauthorized"})
    reply = await call(worker, "/v1/models", headers={"Authorization": "Bearer k"})
    assert reply.body["data"][0]["id"] == "m"


def test_importing_the_plugin_loads_no_server():
    code = "import sys, epd_proxy.testing.plugin; sys.exit('aiohttp' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@contextmanager
def sim(*flags):
    command = [sys.executable, "-m", "epd_proxy", "sim", *map(str, flags)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.terminate()


async def test_the_command_prints_a_configuration():
    with sim("--encoders", 2, "--dp-size", 2, "--connector", "mooncake") as process:
        lines = []
        while (line := process.stdout.readline()) not in ("...\n", ""):
            lines.append(line)
        pools = yaml.safe_load("".join(lines))["fleets"]["sim"]
        assert len(pools["decode"]["workers"][0]["ec_zmq_addrs"]) == 2
        encoder = SimpleNamespace(url=pools["encode"]["workers"][1])
        await ask(encoder, raw(picture()))
        assert (await call(encoder, "/sim/stats")).body["encodes"] == 1
    assert process.returncode == 0


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--role plain --port 70000", "at most 65535"),
        ("--encoders -1", "--encoders"),
        ("--decode-token nan", "--decode-token"),
        ("--port 1", "need --role"),
        ("--role encode", "needs --store"),
    ],
)
def test_a_mistake_is_one_line(capsys, flags, words):
    assert main(["sim", *flags.split()]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert words in line


async def test_separate_processes_share_a_folder(tmp_path, worker):
    with (
        sim("--role", "encode", "--store", tmp_path) as e,
        sim("--role", "prefill", "--store", tmp_path) as p,
        sim("--role", "decode", "--store", tmp_path) as d,
    ):
        encoder, prefill, decoder = (
            SimpleNamespace(url=process.stdout.readline().strip()) for process in (e, p, d)
        )

        async def lease():
            reply = await ask(prefill, embeds("a"), max_tokens=1, kv_transfer_params=PREFILL)
            return {"kv_transfer_params": reply.body["kv_transfer_params"]}

        await ask(encoder, raw(picture(), "a"))
        reply = await ask(decoder, embeds("a"), **await lease())
        assert reply.text == (await ask(worker, raw(picture()))).text
        orphan = await lease()
        p.kill()
        p.wait()
        assert (await ask(decoder, embeds("a"), **orphan)).status == 500
