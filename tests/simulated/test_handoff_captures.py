"""Requests that were recorded through the proxy on real workers, sent again to simulated ones.

Every call between the proxy and a worker must have its recorded shape.
"""

import base64
import json
from pathlib import Path

import grpc
import pytest
from google.protobuf.json_format import MessageToDict

from epd_proxy.testing import SimulatedFleet, grpc_messages
from tests.recording import by_stage, recording
from tests.support import rig

FOLDER = Path(__file__).parents[1] / "captures/handoffs"
SGLANG = {"engine": "sglang", "connector": "encoder_handoff"}
FLEETS = {
    "audio_sound": {"prefills": 1},
    "audio_track": {"prefills": 1},
    "pull_picture": {"prefills": 1, "connector": "pull"},
    "push_picture": {"prefills": 1, "kv_connector": "nixl_push"},
    "mooncake_picture": {"prefills": 1, "connector": "mooncake", "kv_connector": "mooncake"},
    "ranks_picture": {"prefills": 1, "dp_size": 2},
    **{f"pooling_{name}": {"encoders": 0} for name in ("embeddings", "score", "rerank")},
    "sglang-split_p_d": {"prefills": 1, "engine": "sglang"},
    "sglang-split_our_e_p_d": {"prefills": 1, **SGLANG},
    "sglang-handoff_our_e_pd": SGLANG,
}


def shape(value):
    """Lists of numbers are as long as the model makes them, and names of embeddings are hashes."""
    if isinstance(value, dict):
        return {key.partition(":")[0]: shape(item) for key, item in value.items()}
    if isinstance(value, list):
        shapes = list(map(shape, value))
        return shapes[:1] if all(each == "number" for each in shapes) else shapes
    return "number" if type(value) in (int, float) else type(value).__name__


def within(real, ours):
    """The real shape, without the fields that ours lacks."""
    if isinstance(real, dict) and isinstance(ours, dict):
        return {key: within(item, ours[key]) for key, item in real.items() if key in ours}
    if isinstance(real, list) and isinstance(ours, list) and len(real) == len(ours):
        return list(map(within, real, ours))
    return real


def test_every_recording_is_replayed():
    assert {path.stem for path in FOLDER.glob("*.json")} == {*FLEETS, "rust_grpc"}


@pytest.mark.parametrize("name", FLEETS)
async def test_the_calls_keep_their_shapes(name):
    # The simulated model names this field as Qwen3-VL does, and Qwen2.5-Omni does not.
    text = (FOLDER / f"{name}.json").read_text().replace("second_per_grid_ts", "timestamps")
    real = json.loads(text)
    async with rig(**FLEETS[name]) as (client, _):
        with recording() as hops:
            assert (await client.post(real["client_request"], real["path"])).status == 200
        fleet = client.settings["fleets"]["sim"]
    pools = {stage: pool["workers"] for stage, pool in fleet.items() if isinstance(pool, dict)}
    ours = by_stage(hops, pools)
    assert [(hop["hop"], hop["request"]["path"]) for hop in ours] == [
        (hop["hop"], hop["request"]["path"]) for hop in real["hops"]
    ]
    for hop, real_hop in zip(ours, real["hops"], strict=True):
        assert shape(hop["request"]) == shape(real_hop["request"]), hop["hop"]
        reply, real_reply = shape(hop.get("response")), shape(real_hop.get("response"))
        if name.startswith("sglang"):
            real_reply = within(real_reply, reply)  # Its timings and statistics are left out.
        assert reply == real_reply, hop["hop"]


@pytest.mark.parametrize("stage", ["plain", "prefill"])
async def test_grpc_replies_fill_the_same_fields(stage):
    def shapes(replies):
        parsed = map(grpc_messages.GenerateResponse.FromString, replies)
        return [shape(MessageToDict(each)) for each in parsed]

    real = json.loads((FOLDER / "rust_grpc.json").read_text())[stage]
    async with SimulatedFleet(prefills=1, grpc=True) as fleet:
        worker = fleet.plain if stage == "plain" else fleet.prefills[0]
        async with grpc.aio.insecure_channel(worker.grpc_url) as channel:
            call = channel.unary_stream(f"/vllm.Inference/{real['method']}")
            replies = [each async for each in call(base64.b64decode(real["request"]))]
    assert shapes(replies) == shapes(map(base64.b64decode, real["replies"]))
