"""Errors have OpenAI's shape, name their cause and give nothing away."""

import asyncio
import gc
import gzip
import json
import logging
import random
import tracemalloc

import pytest
from aiohttp import web

from epd_proxy.testing import Fault, picture
from epd_proxy.wire.media import Media
from tests.support import (
    calls,
    chat,
    data_url,
    fleet_of,
    image,
    proxy_for,
    rig,
    scripted,
    until,
    video,
)


@pytest.mark.parametrize(
    ("body", "named"),
    [
        (b"", "not valid JSON"),
        (b'{"messages": [', "not valid JSON"),
        (b"[]", "JSON object"),
        (b'{"messages": [], "x": "\xff"}', "UTF-8"),
        (b'{"messages": [], "data": "\xff%b"}' % (b"A" * 2000), "UTF-8"),
        (b'{"x":' + b"[" * 9_000, "limits.max_nesting"),
        (b'{"cache_salt":' + b"[" * 900 + b"]" * 900 + b"}", "limits.max_nesting"),
        (b'{"x":[' + b"1.0," * 2_000_000 + b"1]}", "limits.max_json_values"),
        (chat(video(1), video(2), session_id="s" * 70_000), "session_id"),
        ({}, "messages"),
        ({"messages": "hi"}, "messages"),
        ({"messages": ["hi"]}, "messages[0]"),
        (chat(model=["m"]), "model"),
        (chat({"type": "image_url", "image_url": None}), "messages[0].content[0]"),
        (chat({"type": "image_url", "image_url": {"url": 5}}), "image_url.url"),
        (chat({"image_url": "data:image/png,abc"}), "data URL"),
        (chat({"image_url": "data:image/png;base64,"}), "empty"),
        (chat({"image_url": 'data:image/png;base64,AA"}]'}), "base64"),
        (chat({"image_url": "cat.png"}), "URL"),
        (chat({"input_audio": "AAAA"}), "input_audio"),
        (chat({"input_audio": {"data": "AAAA", "format": "wav;base64,B"}}), "format"),
        (chat(video(), video(), mm_processor_kwargs={"fps": [1]}), "fps"),
        (chat(mm_processor_kwargs={"_epd_video_partition": [0, 1]}), "_epd_video_partition"),
        (chat(*[image(0, 1)] * 1025), "limits.max_media_items"),
    ],
    ids=range(24),
)
async def test_bad_input_is_a_400_before_any_worker_is_called(body, named):
    async with rig() as (client, fleet):
        reply = await client.post(body)
        assert (reply.status, reply.error["code"]) == (400, 400)
        assert reply.error.keys() == {"message", "type", "param", "code"}
        assert named in reply.error["message"]
        assert not calls(fleet.encoders + fleet.decoders)


async def test_no_shape_of_part_is_the_proxys_own_fault():
    rng = random.Random(0)
    values = [None, 1, "", "text", "image_url", [], {}, picture(0, 24, 24), "\ud800", 1e999]
    keys = [
        "type",
        "uuid",
        "image_url",
        "video_url",
        "input_audio",
        "text",
        "url",
        "data",
        "format",
    ]
    fields = ["mm_processor_kwargs", "cache_salt", "session_id", "n", "vllm_xargs", "stream"]

    def value():
        return rng.choice(values) if rng.random() < 0.7 else thing(keys)

    def thing(names):
        return {name: value() for name in rng.sample(names, rng.randrange(3))}

    async with rig({"media": {"client_uuids": "trust", "urls": "forward"}}, decoders=2) as (
        client,
        _,
    ):
        for _ in range(600):
            assert (await client.post(chat(thing(keys), **thing(fields)))).status != 500


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("stage", ["encoders", "prefills", "decoders"])
async def test_a_workers_4xx_arrives_with_its_status_and_message(stage, stream):
    async with rig(fleet={"metadata_format": "json"}, prefills=1) as (client, fleet):
        (worker,) = getattr(fleet, stage)
        worker.inject(Fault(status=400, message="max_tokens is too large"))
        reply = await client.post(chat(image(), stream=stream))
        assert (reply.status, reply.error["message"]) == (400, "max_tokens is too large")
        assert len(worker.requests) == 1
        assert len(calls(fleet.decoders)) == (stage == "decoders")


async def test_errors_and_logs_hold_no_media_key_or_address(caplog):
    caplog.set_level(logging.DEBUG, "epd_proxy")
    async with rig({"log_requests": True}, {"api_key": "fleet-key"}) as (client, fleet):
        worker = fleet.decoders[0]
        told = f"bad {picture()} for fleet-key at {worker.url}"
        worker.inject(Fault(status=400, message=told))
        worker.inject(Fault(status=500, message=told), times=None)
        refused, failed = await client.post(chat(text="secret")), await client.post(chat())
        assert refused.error["message"] == "bad data:image/png;base64,... for [hidden] at [hidden]"
        assert failed.error["message"] == "The decode worker failed with status 500"
        assert not any(word in caplog.text for word in ("secret", "fleet-key", "base64"))


async def test_the_first_item_that_fails_cancels_its_siblings():
    async with rig() as (client, fleet):
        encoder = fleet.encoders[0]
        encoder.inject(Fault(hang=True))
        encoder.inject(Fault(status=400))
        assert (await client.post(chat(video(1), video(2)))).status == 400
        await until(lambda: encoder.requests[0].disconnected)
        assert not calls(fleet.decoders)


async def test_a_corrupt_picture_is_the_clients_error():
    async with rig(encoders=2) as (client, _):
        reply = await client.post(chat({"image_url": data_url("image/png", b"\x89PNG junk")}))
        assert reply.status == 400


async def test_one_byte_over_the_limit_is_a_413_however_it_is_sent():
    raw = json.dumps(chat(text="x" * 5000)).encode()

    async def chunked():
        yield raw
        yield b" "

    async with rig({"limits": {"max_body_bytes": len(raw)}}) as (client, fleet):
        zipped = {"Content-Encoding": "gzip"}
        for reply in (
            await client.post(raw + b" "),
            await client.post(chunked()),
            await client.post(gzip.compress(raw + b" "), headers=zipped),
            await client.post(gzip.compress(b" " * 2**21), headers=zipped),
        ):
            assert reply.status == 413
            assert "limits.max_body_bytes" in reply.error["message"]
        assert not calls(fleet.decoders)
        assert (await client.post(raw)).status == 200


async def test_other_routes_methods_and_encodings():
    async with rig() as (client, _):
        assert (await client.post({}, "/reset_prefix_cache")).error["code"] == 404
        assert (await client.get("/v1/chat/completions")).error["code"] == 405
        assert (await client.post(b"junk" * 9, headers={"Content-Encoding": "gzip"})).status == 400
        assert (await client.post(chat(), headers={"Content-Encoding": "lz4"})).status == 415


async def test_a_failed_requests_body_is_freed_without_a_collection():
    async def refusing(request):
        while await request.content.readany():
            pass
        return web.json_response({}, status=404)

    raw = json.dumps(chat(image(0, 1000))).encode()
    async with scripted(refusing) as url, proxy_for(fleet_of(encode=url, decode=url)) as client:
        gc.disable()
        tracemalloc.start()
        try:
            assert [(await client.post(raw)).status for _ in range(4)] == [404] * 4
            in_memory, _ = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
            gc.enable()
        assert in_memory < len(raw)


@pytest.mark.parametrize("case", ["two encoder errors", "hang-up", "both halves time out"])
async def test_no_way_of_failing_leaves_media_to_the_collector(case):
    timeouts = {"timeouts": {"prefill": 0.3, "decode": 0.3} if "time" in case else {}}
    async with rig(timeouts, prefills=1, kv_connector="mooncake") as (client, fleet):
        if "encoder" in case:
            fleet.encoders[0].inject(Fault(status=400, delay=0.1), times=2)
        for worker in fleet.prefills + fleet.decoders:
            worker.inject(Fault(hang=True), times=None)
        gc.collect()
        gc.disable()
        try:
            request = client.start(chat(video(1), video(2)))
            if case == "hang-up":
                await until(lambda: fleet.decoders[0].active)
                request.cancel()
            await asyncio.wait([request])
            await client.settle()
            assert not any(type(each) is Media for each in gc.get_objects())
        finally:
            gc.enable()
