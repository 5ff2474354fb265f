"""Replays requests recorded from real vLLM workers. Statuses, shapes and crashes must match."""

import json
from itertools import groupby
from pathlib import Path

import pytest

from epd_proxy.testing import SimulatedFleet, picture
from tests.simulated.client import CHAT, ask, call, events, raw

CAPTURES = {
    path.stem: json.loads(path.read_text())
    for path in sorted((Path(__file__).parents[1] / "captures").glob("*.json"))
}
LIMITS = {"max_model_len": 1024, "max_items": 4}
# Before a capture was recorded, the encoder had seen a square picture under its uuid. This is the
# picture's side in pixels: 56 if the capture is not listed, and None if there was no picture.
PRIMED = {
    "direct_dec_grid_smaller_than_stored": 112,
    "direct_dec_not_in_store": None,
    "direct_dec_not_in_store_stream": None,
    "direct_dec_raw_after_miss": None,
    "direct_enc_first": None,
    "direct_enc_uuid_only_miss": None,
}


def shape(value):
    if isinstance(value, dict):
        return {key.partition(":")[0]: shape(item) for key, item in value.items()}
    return [shape(item) for item in value] if isinstance(value, list) else type(value)


def assert_alike(reply, captured):
    assert reply.status == captured["status"], reply.body
    real = captured["body"]
    if isinstance(real, str):
        # A real model may stop early, so consecutive events of the same shape count as one.
        ours, theirs = (
            [kind for kind, _ in groupby(shape(stream))] for stream in (reply.body, events(real))
        )
        assert ours == theirs
        return
    assert shape(reply.body) == shape(real)
    if "error" in real:
        assert reply.body["error"]["type"] == real["error"]["type"]
    elif real["ec_transfer_params"]:
        pairs = zip(reply.entries.items(), real["ec_transfer_params"].items(), strict=True)
        for (name, entry), (real_name, real_entry) in pairs:
            assert name == real_name or name.startswith("content:")
            # Videos are not decoded, so their timestamps are made up.
            entry["metadata"].pop("timestamps", None)
            metadata = {k: v for k, v in real_entry["metadata"].items() if k != "timestamps"}
            assert entry == {**real_entry, "metadata": metadata}


async def prime(fleet, body, side=56, **fields):
    content = body["messages"][0]["content"]
    if side and isinstance(content, list) and (uuid := content[0].get("uuid")):
        await ask(fleet.encoders[0], raw(picture(0, side, side), uuid), **fields)


@pytest.mark.parametrize("name", [name for name in CAPTURES if name.startswith("direct_")])
async def test_direct_call(name):
    capture = CAPTURES[name]
    body = capture["request"].get("body", capture["request"])
    tier = name.split("_")[1]
    async with SimulatedFleet(prefills=int(tier in ("prefill", "decode")), **LIMITS) as fleet:
        pools = {"enc": fleet.encoders, "prefill": fleet.prefills, "mono": [fleet.plain]}
        worker = pools.get(tier, fleet.decoders)[0]
        options = {"max_pixels": 7056} if name.endswith("kwargs_only_on_encoder") else None
        await prime(fleet, body, PRIMED.get(name, 56), mm_processor_kwargs=options)
        assert_alike(await call(worker, CHAT, body), capture["response"])
        died = capture.get("health_after") != 200
        assert worker.dead == died
        assert (await call(worker, "/health")).status == (503 if died else 200)


@pytest.mark.parametrize("name", [name for name in CAPTURES if name.startswith("rust_")])
async def test_rust_frontend(name):
    capture = CAPTURES[name]
    async with SimulatedFleet(forms=()) as fleet:
        worker = (fleet.encoders if "encoder" in name else fleet.decoders)[0]
        reply = await call(worker, CHAT, capture["request"])
        assert reply.status == capture["response"]["status"]


@pytest.mark.parametrize("name", [name for name in CAPTURES if "hops" in CAPTURES[name]])
async def test_hops_of_a_proxied_request(name):
    capture = CAPTURES[name]
    options = {"prefills": int("_e_p_d_" in name), "metadata": not name.startswith("smol")}
    async with SimulatedFleet(**options, **LIMITS) as fleet:
        if name.startswith("pain_store_entry_deleted") or name.endswith("uuid_only"):
            if not name.endswith("fresh_uuid"):
                await prime(fleet, capture["hops"][0]["request"]["body"])
            if name.startswith("pain"):
                fleet.store.clear()
        if name.endswith("uuid_reused_other_image"):
            await prime(fleet, capture["hops"][0]["request"]["body"])
        pools = {"encoder": fleet.encoders, "prefill": fleet.prefills}
        lease = None
        for hop in capture["hops"]:
            body = hop["request"]["body"]
            if hop["hop"] == "decode":
                body = {**body, "kv_transfer_params": lease}
            reply = await call(pools.get(hop["hop"], fleet.decoders)[0], CHAT, body)
            assert_alike(reply, hop["response"])
            if hop["hop"] == "prefill":
                lease = reply.body.get("kv_transfer_params")
        assert fleet.encoders[0].dead == (name == "pain_uuid_300_chars")
        assert fleet.stranded() == 0
        # These depend on an earlier picture, or on real timestamps that the simulator cannot know.
        comparable = "uuid" not in name and "jpeg_frames" not in name
        if comparable and capture.get("same_text") and "choices" in reply.body:
            plain = await call(fleet.plain, CHAT, capture["client_request"])
            assert reply.text == plain.text
