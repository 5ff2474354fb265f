"""Media on /inference/v1/generate, which an encoder lays out for the later stages."""

import asyncio

import pytest
from aiohttp import web

from epd_proxy.testing import Fault, SimulatedFleet, picture
from tests.support import audio, calls, merged, proxy_for, rig, scripted, video

PATH = "/inference/v1/generate"


def generate(*parts, ids=None, **fields):
    ids = ids or [7, *(each for number in range(len(parts)) for each in (0, 9 + number))]
    return {
        "token_ids": ids,
        "content_parts": parts,
        "sampling_params": {"max_tokens": 8},
        **fields,
    }


def image(seed=0):
    return {"type": "image_url", "url": picture(seed, 64 + 56 * seed, 64)}


CLIP = {"type": "video_url", "url": video()["video_url"]["url"]}


async def assert_right(client, fleet, body):
    ours, theirs = [await client.post(body, url + PATH) for url in ("", fleet.plain.url)]
    assert ours.status == 200, ours.raw
    assert [ours.json[key] for key in ("choices", "usage")] == [
        theirs.json[key] for key in ("choices", "usage")
    ]
    assert "features" not in ours.json


def media_bytes(fleet):
    return sum(worker.stats.media_bytes_received for worker in fleet.prefills + fleet.decoders)


@pytest.mark.parametrize("prefills", [0, 1])
@pytest.mark.parametrize("metadata", [True, False])
@pytest.mark.parametrize("connector", ["shared_storage", "pull", "mooncake"])
async def test_later_stages_get_no_media(connector, metadata, prefills):
    async with rig(connector=connector, metadata=metadata, prefills=prefills) as (client, fleet):
        for body in (
            generate(image(), ids=[7, 8]),
            generate(image(1), image(2)),
            generate(image(3), image(1), image(1)),
            generate(CLIP, image(), audio()),
            generate(image(4), mm_processor_kwargs={"max_pixels": 3136}),
        ):
            await assert_right(client, fleet, body)
        assert (media_bytes(fleet), fleet.stranded()) == (0, 0)


async def test_items_are_spread_shared_and_reused_once_the_marker_is_known():
    async with rig(encoders=2) as (client, fleet):
        await assert_right(client, fleet, generate(image()))
        await assert_right(client, fleet, generate(image(), ids=[5, 6, 0, 7]))
        assert len(calls(fleet.encoders)) == 1
        body = generate(*map(image, range(7)))
        await asyncio.gather(*(assert_right(client, fleet, body) for _ in range(3)))
        received = [worker.stats.items_received for worker in fleet.encoders]
        assert (sum(received), min(received) > 1, media_bytes(fleet)) == (7, True, 0)


@pytest.mark.parametrize("status", [200, 403, 404])
async def test_an_encoder_without_layouts_is_asked_once_and_media_goes_raw(status):
    asked = []

    async def older(request):
        if request.path == PATH:
            asked.append(request)
            return web.json_response({"choices": []}, status=status)
        options = {"data": await request.read(), "headers": {"X-Request-Id": "epd-probe-"}}
        reply = await client.request(
            request.method, fleet.encoders[0].url + request.path, **options
        )
        return web.Response(status=reply.status, body=reply.raw)

    async with SimulatedFleet() as fleet, proxy_for(fleet.config()) as client:
        async with scripted(older, refuses_probes=False) as url:
            settings = merged(fleet.config(), {"fleets": {"sim": {"encode": {"workers": [url]}}}})
            async with proxy_for(settings) as other:
                for seed in range(3):
                    await assert_right(other, fleet, generate(image(seed)))
        stats = fleet.decoders[0].stats
        assert (len(asked), stats.embeddings_loaded, stats.encodes) == (1, 3, 0)


@pytest.mark.parametrize("status", [403, 404])
async def test_a_wrong_model_or_key_does_not_turn_layouts_off(status):
    async with rig(encoders=1) as (client, fleet):
        if status == 403:
            fleet.encoders[0].inject(Fault(status=403), 2)
        body = generate(image(), model="typo" if status == 404 else "m")
        assert (await client.post(body, PATH)).status == status
        await assert_right(client, fleet, generate(image(1)))
        assert "features" in fleet.decoders[0].requests[-1].body


@pytest.mark.parametrize("connector", ["shared_storage", "mooncake"])
async def test_an_encoder_that_refuses_fragments_gets_whole_prompts_for_those_options(connector):
    listed = {"media_io_kwargs": {"image": {"rgba_background_color": [0, 0, 0]}}}
    async with rig(encoders=1, connector=connector) as (client, fleet):
        await assert_right(client, fleet, generate(image()))
        fleet.encoders[0].inject(Fault(status=501))
        for seed, options in ((1, listed), (3, listed), (5, {})):
            await assert_right(client, fleet, generate(image(seed), image(seed + 1), **options))
        asked = [(r.status, "encode_media_fragment" in r.body) for r in calls(fleet.encoders)]
        assert asked[1:] == [(501, True), (200, False), (200, False), (200, True)]
        assert (media_bytes(fleet), fleet.stranded()) == (0, 0)


@pytest.mark.parametrize("part", [{"type": "text", "text": "x"}, {"type": "other"}])
async def test_a_part_that_is_not_media_gets_the_workers_own_error(part):
    async with rig() as (client, fleet):
        body = generate(image(), part, ids=[7, 0])
        replies = [await client.post(body, url + PATH) for url in ("", fleet.plain.url)]
        assert [reply.status for reply in replies] == [400, 400]


async def test_a_consumer_that_refuses_a_layout_gets_raw_media_for_that_request_alone():
    async with rig() as (client, fleet):
        await assert_right(client, fleet, generate(image()))
        fleet.decoders[0].inject(Fault(status=400))
        for seed in (1, 2):
            await assert_right(client, fleet, generate(image(seed)))
        assert ["features" in r.body for r in fleet.decoders[0].requests] == [
            True,
            True,
            False,
            True,
        ]


async def test_a_prompt_whose_markers_do_not_fit_gets_the_workers_own_error():
    async with rig() as (client, fleet):
        for _ in range(2):
            reply = await client.post(generate(image(), ids=[0, 1, 0]), PATH)
            assert (reply.status, "marker" in reply.error["message"]) == (400, True)
            await assert_right(client, fleet, generate(image()))
        assert "features" in fleet.decoders[0].requests[-1].body


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"return_prompt_features": True}, "return_prompt_features"),
        ({"encode_media_fragment": "image"}, "encode_media_fragment"),
        ({"content_parts": [audio(0), audio(1), audio(2)]}, "content_parts[2]"),
    ],
)
async def test_what_a_client_may_not_send(fields, param):
    async with rig({"limits": {"max_media_items": 2}}) as (client, _):
        assert (await client.post(generate(image()) | fields, PATH)).error["param"] == param
