"""Right routing gives the plain server's answer, and wrong routing does not."""

import base64
import io
import json

import pytest
import zmq.asyncio
from aiohttp import web
from aiohttp.test_utils import TestServer
from PIL import Image

from epd_proxy.testing import SimulatedFleet, Timing, picture
from tests.simulated.client import PREFILL, ask, embeds, raw, rewritten

CAT, DOG = picture(1), picture(2)
CLIP = "data:video/mp4;base64,AAAA"


@pytest.fixture
async def fleet():
    async with SimulatedFleet() as fleet:
        yield fleet


def test_a_picture_is_a_real_png():
    image = Image.open(io.BytesIO(base64.b64decode(picture(3, 30, 20).partition(",")[2])))
    image.load()
    assert image.size == (30, 20)


@pytest.mark.parametrize("kind", ["JPEG", "WEBP", "GIF", "BMP", "TIFF"])
async def test_the_grid_follows_the_size(fleet, kind):
    Image.new("RGB", (280, 140)).save(saved := io.BytesIO(), kind)
    url = "data:image/x;base64," + base64.b64encode(saved.getvalue()).decode()
    reply = await ask(fleet.encoders[0], raw(url, "a"))
    assert reply.entries["uuid:a"]["metadata"] == {"image_grid_thw": [1, 10, 20]}


@pytest.mark.parametrize(
    ("modality", "url", "options"),
    [
        ("image", CAT, {}),
        ("image", picture(1, 300, 300), {"max_pixels": 7056}),
        ("audio", "data:audio/wav;base64,AAAA", {}),
        ("video", CLIP, {"fps": 4}),
        ("video", CLIP, {"use_audio_in_video": True}),
    ],
    ids=["image", "scaled", "audio", "video", "video with audio"],
)
async def test_metadata_gives_the_plain_answer(fleet, modality, url, options):
    fields = {"mm_processor_kwargs": options}
    encoded = await ask(fleet.encoders[0], raw(url, "a", modality), **fields)
    assert len(encoded.entries) == 1 + ("use_audio_in_video" in options)
    reply = await ask(fleet.decoders[0], rewritten("a", encoded), "Why?", **fields)
    assert reply.text == (await ask(fleet.plain, raw(url, None, modality), "Why?", **fields)).text
    assert len(reply.text) == 16
    assert fleet.decoders[0].stats.encodes == 0


async def test_a_reused_uuid_gives_the_first_pictures_answer(fleet):
    await ask(fleet.encoders[0], raw(CAT, "a"))
    reply = await ask(fleet.decoders[0], raw(DOG, "a"))
    assert reply.text == (await ask(fleet.plain, raw(CAT))).text
    assert reply.text != (await ask(fleet.plain, raw(DOG))).text


async def test_a_lost_embedding_is_not_published_again(fleet):
    encoder, decoder = fleet.encoders[0], fleet.decoders[0]
    await ask(encoder, raw(CAT, "a"))
    assert (await ask(decoder, embeds("a"))).status == 200
    fleet.store.clear()
    await ask(encoder, raw(CAT, "a"))
    assert (len(fleet.store), encoder.stats.encodes) == (0, 1)
    assert (await ask(decoder, embeds("a"))).status == 500
    assert (await ask(decoder, raw(CAT, "a"))).status == 200
    assert decoder.stats.encodes == 1


@pytest.mark.parametrize(("partition", "status"), [([1, 2], 200), ([0, 2], 500), (None, 500)])
async def test_per_video_lists_need_the_right_partition(fleet, partition, status):
    parts = []
    for uuid, place in (("a", [0, 2]), ("b", partition)):
        options = {"fps": [1, 3], **({"_epd_video_partition": place} if place else {})}
        reply = await ask(fleet.encoders[0], raw(CLIP, uuid, "video"), mm_processor_kwargs=options)
        parts.append(rewritten(uuid, reply))
    reply = await ask(fleet.decoders[0], *parts, mm_processor_kwargs={"fps": [1, 3]})
    assert reply.status == status


@pytest.mark.parametrize(
    ("part", "fields", "status"),
    [
        (raw(CAT[:60] + "\n" + CAT[60:]), {}, 400),
        (raw(CAT.replace("base64", "BASE64")), {}, 501),
        (raw("file:///a.png"), {}, 400),
        ({"type": "image_url", "image_url": CAT}, {}, 400),
        ({"image_url": CAT}, {}, 200),
        ({"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}}, {}, 200),
        ({**embeds("a"), "type": "text", "text": "hi"}, {}, 500),
        ({**embeds("a"), "image_url": None}, {}, 400),
        ({"type": []}, {}, 400),
        ("\ud800", {}, 400),
        ("hi", {"max_tokens": 0}, 400),
        ("hi", {"max_tokens": 9, "max_completion_tokens": 1, "min_tokens": 2}, 400),
        ("hi", {"stream_options": {"include_usage": True}}, 400),
        ("hi", {"model": "other"}, 404),
    ],
)
async def test_strictness(fleet, part, fields, status):
    assert (await ask(fleet.decoders[0], part, **fields)).status == status


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"n": 129}, "$.n: Input should be less than or equal to 128"),
        ({"messages": [{}]}, "$.messages[0].role: Field required"),
        ({"stop": ["a", 1]}, "$.stop[1]: Input should be a valid string"),
        ({"stream_options": "secret"}, "$.stream_options: Input should be a dictionary"),
        ({"media_io_kwargs": {"secret": 1}}, "$.media_io_kwargs: Input should be a valid"),
    ],
)
async def test_a_schema_error_names_the_field_and_not_the_input(fleet, fields, message):
    status, body = await ask(fleet.plain, "hi", **fields)
    assert (status, message in body["error"]["message"]) == (400, True)
    assert "secret" not in body["error"]["message"]


async def test_an_older_release_refuses_arrays():
    async with SimulatedFleet(forms=("base64",)) as fleet:
        assert (await ask(fleet.decoders[0], embeds("a"))).status == 400


async def test_urls_are_downloaded(fleet):
    async def serve(_):
        return web.Response(body=base64.b64decode(CAT.partition(",")[2]))

    app = web.Application()
    app.router.add_get("/cat", serve)
    async with TestServer(app) as server:
        reply = await ask(fleet.plain, raw(str(server.make_url("/cat"))))
        assert reply.text == (await ask(fleet.plain, raw(CAT))).text
        assert (await ask(fleet.plain, raw(str(server.make_url("/gone"))))).status == 422


async def test_caches_are_finite():
    async with SimulatedFleet(timing=Timing(encoder_cache_items=1, prefix_cache_tokens=64)) as sim:
        for url in (CAT, CAT, DOG, CAT):
            await ask(sim.encoders[0], raw(url))
        assert sim.encoders[0].stats.encodes == 3
        for text in ("a" * 256, "a" * 256, "b" * 256, "a" * 256):
            await ask(sim.decoders[0], text)
        assert sim.decoders[0].stats.prefix_hit_tokens == 64


async def test_a_lease_serves_one_decode_of_one_choice():
    async with SimulatedFleet(prefills=1) as fleet:
        await ask(fleet.encoders[0], raw(CAT, "a"))
        first = await ask(fleet.prefills[0], embeds("a"), max_tokens=1, kv_transfer_params=PREFILL)
        lease = {"kv_transfer_params": first.body["kv_transfer_params"]}
        assert fleet.stranded() == 1
        reply = await ask(fleet.decoders[0], embeds("a"), n=2, **lease)
        assert reply.text == (await ask(fleet.plain, raw(CAT))).text
        assert reply.body["choices"][1]["message"]["content"] != reply.text
        assert fleet.stranded() == 0
        assert (await ask(fleet.decoders[0], embeds("a"), **lease)).status == 500


async def test_pull_needs_the_handle_and_the_same_encoder():
    async with SimulatedFleet(connector="pull") as fleet:
        handles = {"ec_transfer_params": (await ask(fleet.encoders[0], raw(CAT, "a"))).entries}
        assert (await ask(fleet.decoders[0], embeds("a"))).status == 500
        assert (await ask(fleet.decoders[0], embeds("a"), **handles)).status == 200
        await fleet.encoders[0].start()
        assert (await ask(fleet.decoders[0], embeds("a"), **handles)).status == 500


async def control(address, **message):
    with zmq.asyncio.Context() as context, context.socket(zmq.REQ) as socket:
        socket.connect(address)
        await socket.send(json.dumps(message).encode())
        return json.loads(await socket.recv())


async def test_mooncake_pushes_to_one_replica_once():
    async with SimulatedFleet(connector="mooncake", dp_size=2) as fleet:
        decoder = fleet.decoders[0]
        await decoder.start()
        address = fleet.config()["fleets"]["sim"]["decode"]["workers"][0]["ec_zmq_addrs"][1]

        async def push(transfer_id):
            params = {"consumer_zmq": address, "ec_items": [{"transfer_id": transfer_id}]}
            await ask(fleet.encoders[0], raw(CAT, "a"), ec_transfer_params=params)

        async def consume(part, rank, transfer_id="t"):
            params = {"ec_items": [{"mm_hash": "uuid:a", "transfer_id": transfer_id}]}
            headers = {"X-data-parallel-rank": str(rank)}
            return (await ask(decoder, part, headers=headers, ec_transfer_params=params)).status

        await push("t")
        assert [await consume(embeds("a"), rank) for rank in (2, 0)] == [400, 500]
        assert fleet.stranded() == 1
        assert await consume(embeds("a"), 1) == 200
        assert fleet.stranded() == 0
        assert await consume(raw(CAT, "a"), 1) == 500
        assert (await ask(decoder, raw(CAT, "a"))).status == 200

        await push("u")
        peers = await control(address, op="peers")
        assert peers == {"ok": True, "result": {"ports": [int(address.rpartition(":")[2])]}}
        assert (await control(address, op="cancel", transfer_id="u", abandon=True))["ok"]
        assert fleet.stranded() == 0
        assert await consume(embeds("a"), 1, "u") == 500
