"""What each worker is sent."""

import json
from contextlib import asynccontextmanager

import pytest
from aiohttp import web

from epd_proxy.testing import Fault, picture
from tests.support import (
    assert_right,
    audio,
    calls,
    chat,
    fleet_of,
    image,
    parts_of,
    proxy_for,
    rig,
    scripted,
    video,
)


async def test_everything_but_media_arrives_unchanged():
    schema = {"z": {"default": picture(9)}, "a": {"uuid": "x"}, "m": {"features": 10**30}}
    body = chat(image(0, mine=[1, 2.0]), text=picture(8), invented={"data": "A" * 5000})
    body["messages"] += [
        {"role": "oracle", "content": "é", "x": 1},
        {"role": "assistant", "content": None},
    ]
    body |= {"tools": [{"type": "function", "function": {"name": "f", "parameters": schema}}]}
    raw = json.dumps(body).encode()[:-1] + b',"tiny":1e-400}'
    async with rig(prefills=1) as (client, fleet):
        assert (await client.post(raw)).status == 200
        (record,) = fleet.decoders[0].requests
        got = record.body
        assert b'"tiny":1e-400' in record.raw
        del got["tiny"], got["kv_transfer_params"]
        assert got["messages"][0]["content"].pop(0)["mine"] == [1, 2.0]
        body["messages"][0]["content"].pop(0)
        assert json.dumps(got) == json.dumps(body)


async def test_a_request_that_needs_no_change_is_forwarded_as_it_came():
    raw = json.dumps(chat(text=picture()), indent=3).encode()
    async with rig() as (client, fleet):
        await client.post(raw)
        assert fleet.decoders[0].requests[0].raw == raw
        assert not calls(fleet.encoders)


async def test_encoders_get_the_options_and_consumers_the_engines_own_hash():
    fields = {
        "mm_processor_kwargs": {"max_pixels": 1000},
        "media_io_kwargs": {"image": {"a": 1}},
        "priority": 3,
        "session_id": "s",
    }
    async with rig(connector="pull") as (client, fleet):
        await assert_right(client, fleet, chat(image(), temperature=0, **fields))
        (call,), (sent,) = fleet.encoders[0].requests, fleet.decoders[0].requests
        assert fields.items() <= call.body.items()
        assert "temperature" not in call.body
        params = sent.body["ec_transfer_params"]
        (item,) = params["ec_items"]
        assert item["mm_hash"].startswith("content:")
        assert "peer_port" in params[item["mm_hash"]]
        assert parts_of(sent)[0]["uuid"] == parts_of(call)[0]["uuid"]


async def test_key_trace_and_request_id_reach_every_hop():
    trace = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"
    headers = {"Authorization": "Bearer k", "traceparent": trace, "X-Request-Id": "r1"}
    async with rig(prefills=1, api_key="k") as (client, fleet):
        reply = await client.post(chat(image()), headers={**headers, "X-data-parallel-rank": "5"})
        assert (reply.status, reply.headers["X-Request-Id"]) == (200, "r1")
        records = calls(fleet.encoders + fleet.prefills + fleet.decoders)
        assert [r.headers["X-Request-Id"][:3] for r in records] == ["r1:", "r1-", "r1-"]
        assert [r.headers["traceparent"] for r in records] == [trace] * 3
        assert not any("X-data-parallel-rank" in record.headers for record in records)
        assert (await client.get("/v1/models", headers=headers)).json["data"][0]["id"] == "m"
        assert (await client.post(chat())).error["code"] == 401


@pytest.mark.parametrize(
    "limits",
    [
        {
            "max_tokens": 50,
            "min_tokens": 10,
            "stream": True,
            "stream_options": {"include_usage": True},
        },
        {"max_completion_tokens": 20},
        {},
    ],
)
async def test_the_clients_limits_reach_only_decode(limits):
    async with rig(prefills=1) as (client, fleet):
        await assert_right(client, fleet, chat(image(), **limits))
        prefill, decode = (record.body for record in calls(fleet.prefills + fleet.decoders))
        assert prefill["max_tokens"] == prefill.get("max_completion_tokens", 1) == 1
        assert prefill["stream"] is False
        assert not {"min_tokens", "stream_options"} & prefill.keys()
        assert {
            key: decode[key] for key in decode.keys() - {*chat(), "kv_transfer_params"}
        } == limits
        assert prefill["messages"] == decode["messages"]


@pytest.mark.parametrize("n", [3, 3.0, "3"])
async def test_several_sequences_never_share_a_hand_off(n):
    async with rig(prefills=1) as (client, fleet):
        await client.post(chat(image(), n=n))
        assert not calls(fleet.prefills)
        assert parts_of(fleet.decoders[0].requests[0])[0]["type"] == "image_url"


async def through_scripted_encoder(entries, *parts):
    """What the decoder is sent when the encoder replies with `entries(part)`."""
    sent = []

    async def encoder(request):
        content = (await request.json())["messages"][0]["content"]
        found = {
            f"h{p['uuid']}": {"item_indices": [i], **entries(i)} for i, p in enumerate(content)
        }
        return web.json_response({"ec_transfer_params": found})

    async def decoder(request):
        sent.append(await request.read())
        return web.json_response({"ok": 1, "kv_transfer_params": {"remote_host": "10.0.0.1"}})

    async with (
        scripted(encoder) as e,
        scripted(decoder) as d,
        proxy_for(fleet_of(encode=e, decode=d)) as client,
    ):
        assert (await client.post(chat(*parts))).json == {"ok": 1, "kv_transfer_params": None}
    return sent[0], json.loads(sent[0])["messages"][0]["content"][:-1]


async def test_arrays_are_flat_and_keep_their_number_types():
    metadata = {"video_grid_thw": [[1, 2, 2]], "second_per_grid_ts": 2.0}
    raw, _ = await through_scripted_encoder(lambda _: {"metadata": metadata}, video())
    assert b'"video_embeds":{"video_grid_thw":[1,2,2],"second_per_grid_ts":[2.0]}' in raw


async def test_a_video_with_only_its_grid_goes_raw_under_its_uuid():
    metadata = {"video_grid_thw": [4, 2, 2]}
    raw, (part,) = await through_scripted_encoder(lambda _: {"metadata": metadata}, video())
    assert part == video() | {"uuid": part["uuid"]}
    assert b'"h%b"' % part["uuid"].encode() in raw


@pytest.mark.parametrize("second", [{}, {"image_grid_thw": ["<script>"]}, {"other": [1]}])
async def test_one_item_without_usable_metadata_keeps_its_modality_raw(second):
    def entries(index):
        return {"metadata": second if index else next(firsts)}

    firsts = iter([{"image_grid_thw": [1, 2, 2]}, {"video_grid_thw": [1, 2, 2], "timestamps": [0]}])
    raw, parts = await through_scripted_encoder(entries, image(1), image(2), video())
    assert [part["type"] for part in parts] == ["image_url", "image_url", "video_url"]
    assert all(b'"h%b"' % part["uuid"].encode() in raw for part in parts)
    assert b"script" not in raw


async def test_with_audio_present_one_raw_item_keeps_all_raw():
    def entries(index):
        return {"metadata": {} if index else {"n": [1]}}

    _, parts = await through_scripted_encoder(entries, image(1), image(2), audio())
    assert [part["type"] for part in parts] == ["image_url", "image_url", "input_audio"]


def forms_seen(worker):
    def form(part):
        if part["type"] == "image_url":
            return "raw"
        return "base64" if isinstance(part["image_embeds"]["image_grid_thw"], str) else "json"

    return [form(parts_of(record)[0]) for record in worker.requests]


@pytest.mark.parametrize(
    ("forms", "expected"),
    [
        (("json", "base64"), ["json", "json"]),
        (("base64",), ["json", "base64", "base64"]),
        ((), ["json", "base64", "raw", "raw"]),
    ],
)
@pytest.mark.parametrize("prefills", [0, 1])
async def test_the_ladder_steps_down_and_remembers(forms, expected, prefills):
    async with rig(forms=forms, prefills=prefills) as (client, fleet):
        await assert_right(client, fleet, chat(image(1), stream=True))
        await assert_right(client, fleet, chat(image(2)))
        assert forms_seen((fleet.prefills or fleet.decoders)[0]) == expected
        assert len(calls(fleet.encoders)) == 2


async def test_a_step_at_decode_prefills_again_and_changes_only_the_decoders_form():
    async with rig(prefills=1) as (client, fleet):
        fleet.decoders[0].inject(Fault(status=422))
        await assert_right(client, fleet, chat(image()))
        assert forms_seen(fleet.prefills[0]) == ["json", "json"]
        assert forms_seen(fleet.decoders[0]) == ["json", "base64"]


async def test_a_clients_error_is_the_first_one_and_teaches_the_ladder_nothing():
    async with rig() as (client, fleet):
        decoder = fleet.decoders[0]
        for message in ("first", "second", "third"):
            decoder.inject(Fault(status=400, message=message))
        assert (await client.post(chat(image()))).error["message"] == "first"
        await assert_right(client, fleet, chat(image()))
        decoder.inject(Fault(status=400, message="settled"))
        assert (await client.post(chat(image()))).error["message"] == "settled"
        assert forms_seen(decoder) == ["json", "base64", "raw", "json", "json"]


async def test_a_fixed_format_never_steps_down():
    async with rig(fleet={"metadata_format": "json"}, forms=()) as (client, fleet):
        assert (await client.post(chat(image()))).status == 400
        assert forms_seen(fleet.decoders[0]) == ["json"]


@asynccontextmanager
async def encoded_by(answer, **worker):
    """Yields a client, the encoder's calls and the decoder's parts. `answer` gives its entries."""
    asked, sent = [], []

    async def encoder(request):
        (part,) = (await request.json())["messages"][0]["content"]
        asked.append((part.get("uuid"), request.headers.get("X-data-parallel-rank")))
        return web.json_response({"ec_transfer_params": answer(*asked[-1])})

    async def decoder(request):
        sent.append((await request.json())["messages"][0]["content"][0])
        return web.json_response({})

    async with scripted(encoder) as e, scripted(decoder) as d:
        settings = fleet_of(encode={"url": e, **worker}, decode=d) | {"cache": {"peer_ttl": 100}}
        async with proxy_for(settings) as client:
            yield client, asked, sent


def pulled(uuid, rank):
    entry = {"item_indices": [0], "metadata": {"image_grid_thw": [1, 2, 2]}}
    return {uuid: entry | {"peer_host": "e", "peer_port": 1000 + int(rank or 0)}}


async def test_an_encoders_ranks_are_addressed_and_do_not_look_like_restarts():
    async with encoded_by(pulled, dp_size=2) as (client, asked, _):
        for seed in [*range(20)] * 2:
            assert (await client.post(chat(image(seed)))).status == 200
    assert len(asked) == 20
    assert {rank for _, rank in asked} == {"0", "1"}


async def test_that_a_pull_connector_cannot_serve_an_item_is_not_remembered():
    answers = iter([pulled, lambda uuid, _: {uuid: {"item_indices": [0], "metadata": {}}}, pulled])
    async with encoded_by(lambda *call: next(answers)(*call)) as (client, _, sent):
        for seed in (1, 2, 2):
            await client.post(chat(image(seed)))
    assert [part["type"] for part in sent] == ["image_embeds", "image_url", "image_embeds"]


async def test_an_encoder_that_gives_a_video_and_its_sound_one_name_gets_no_more_videos():
    def with_sound(uuid, _):
        return {uuid: {"item_indices": [0, 1], "metadata": {"video_grid_thw": [1, 2, 2]}}}

    async with encoded_by(with_sound) as (client, asked, sent):
        for seed in (1, 2):
            await client.post(chat(video(seed)))
    assert len(asked) == 1
    assert sent == [video(1), video(2)]
