"""Through the proxy, every kind of request gets the plain server's answer."""

import base64
import gzip
import json
import textwrap

import pytest
from aiohttp import web

from epd_proxy.testing import picture
from tests.support import (
    assert_right,
    audio,
    calls,
    chat,
    data_url,
    image,
    parts_of,
    plain_answer,
    rig,
    scripted,
    video,
)

URL = picture(1)
TRACK = {"load_audio_from_video": True}
REQUESTS = [
    chat(),
    chat(image(1)),
    chat(image(2), image(3, 128), image(2), stream=True),
    chat(video(1), image(4), audio(1)),
    chat(image(1), mm_processor_kwargs={"max_pixels": 1000}, media_io_kwargs={"image": {"a": 1}}),
    chat(video(2), mm_processor_kwargs=TRACK),
    chat(video(3), video(3), mm_processor_kwargs={"fps": [1, 2]}),
    chat(video(4), video(5), mm_processor_kwargs={**TRACK, "videos_kwargs": {"fps": [1, 2]}}),
]


@pytest.mark.parametrize("prefills", [0, 1])
@pytest.mark.parametrize("metadata", [True, False])
@pytest.mark.parametrize("form", ["auto", "json", "base64", "raw"])
async def test_consumers_answer_rightly_and_never_encode(prefills, metadata, form):
    options = {"encoders": 2, "prefills": prefills, "metadata": metadata}
    async with rig(fleet={"metadata_format": form}, **options) as (client, fleet):
        for body in REQUESTS:
            await assert_right(client, fleet, body)
        consumer = (fleet.prefills or fleet.decoders)[0]
        assert consumer.stats.encodes == 0
        assert len(consumer.requests) == len(REQUESTS)
        assert fleet.stranded() == 0


@pytest.mark.parametrize(
    "part",
    [
        {"type": "image_url", "image_url": URL},
        {"type": "input_image", "image_url": URL, "detail": "auto"},
        {"image_url": URL},
        {"image_url": {"url": URL}},
        {"type": "text", "text": "x", "uuid": "a", "image_url": URL},
        {"type": "image_url", "image_url": {"url": URL}, "video_url": None, "uuid": None},
        {"image_url": URL.replace("image/png;", "image/jpeg;name=a.png;charset=utf-8;")},
        {"image_url": URL.replace("data:image/png;base64", "DATA:;BASE64")},
        {"image_url": URL[:22] + "\r\n".join(textwrap.wrap(URL[22:], 76)) + "\n"},
        {**image(1), "image_embeds": None},
        {"image_url": URL.replace("png;", "png;name=Größe.png;")},
    ],
    ids=range(11),
)
async def test_every_spelling_of_a_picture_gets_one_uuid(part):
    raw = json.dumps(chat(part), ensure_ascii=False).encode()
    async with rig() as (client, fleet):
        assert (await client.post(raw)).text == (await client.post(chat(image(1)))).text
        first, second = (parts_of(record)[0] for record in fleet.decoders[0].requests)
        assert first["uuid"] == second["uuid"]
        assert first["type"] == "image_embeds"
        assert "image_url" not in first


async def test_media_is_found_in_every_role_and_turn():
    sound = {"type": "audio_url", "audio_url": {"url": data_url("audio/wav", b"sound")}}
    roles = {"system": image(), "user": video(), "assistant": sound, "tool": audio()}
    messages = [{"role": role, "content": ["text", part]} for role, part in roles.items()]
    async with rig() as (client, fleet):
        await assert_right(client, fleet, {"model": "m", "messages": messages})
        kinds = [part["type"] for part in parts_of(fleet.decoders[0].requests[0])]
        assert kinds == ["image_embeds", "video_embeds", "audio_embeds", "audio_embeds"]
        assert len(calls(fleet.encoders)) == 4


async def test_bodies_as_real_clients_send_them():
    body = chat(image(1, 256))
    raw = json.dumps(body).encode()

    async def chunked():
        for start in range(0, len(raw), 999):
            yield raw[start : start + 999]

    async with rig() as (client, fleet):
        replies = [
            await client.post(chunked()),
            await client.post(gzip.compress(raw), headers={"Content-Encoding": "gzip"}),
            await client.post(b"\xef\xbb\xbf" + raw),
            await client.post(raw.replace(b"/", b"\\/")),
            await client.post(json.dumps(body, indent=2).encode()),
            await client.post(raw, headers={"Expect": "100-continue"}),
        ]
        assert {reply.text for reply in replies} == {await plain_answer(client, fleet, body)}
        assert len(fleet.store) == 1


async def test_nine_mebibytes_pass_with_default_settings():
    async with rig() as (client, fleet):
        await assert_right(client, fleet, chat(image(1, 1600)))


@pytest.mark.parametrize(("limit", "sizes"), [(0, [5]), (2, [1, 2, 2])])
async def test_images_share_a_call_up_to_the_batch_limit(limit, sizes):
    async with rig(fleet={"encode": {"max_batch_images": limit}}) as (client, fleet):
        await assert_right(client, fleet, chat(*map(image, range(5))))
        assert sorted(len(parts_of(record)) for record in calls(fleet.encoders)) == sizes


async def test_a_fleet_without_encoders_forwards_media_raw():
    async with rig(encoders=0) as (client, fleet):
        await assert_right(client, fleet, chat(image(), video()))
        assert "ec_transfer_params" not in fleet.decoders[0].requests[0].body


@pytest.mark.parametrize(("metadata", "form"), [(True, "auto"), (False, "auto"), (True, "raw")])
async def test_a_forwarded_url_is_never_taken_for_its_earlier_content(metadata, form):
    shown, downloads = [1], []

    async def serve_picture(request):
        downloads.append(request.path)
        return web.Response(body=base64.b64decode(picture(shown[0])[22:]))

    settings, fleet_settings = (
        {"media": {"urls": "forward", "allowed_hosts": "127.0.0.1"}},
        {"metadata_format": form},
    )
    async with (
        scripted(serve_picture) as site,
        rig(settings, fleet_settings, metadata=metadata, prefills=1) as (client, fleet),
    ):
        for shown[0] in (1, 2):
            reply = await client.post(chat({"image_url": f"{site}/a.png"}))
            assert reply.text == await plain_answer(client, fleet, chat(image(shown[0])))
        consumers = calls(fleet.prefills + fleet.decoders)
        if metadata and form == "auto":
            assert len(downloads) == 2
            assert not any(b"a.png" in record.raw for record in consumers)
        else:
            assert not any("uuid" in parts_of(record)[0] for record in consumers)
        if form == "raw":  # An encoder would store it under a name that ignores the weights.
            assert not calls(fleet.encoders)
