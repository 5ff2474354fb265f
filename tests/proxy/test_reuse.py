"""Each picture is encoded once, and each conversation stays where its cache is."""

import asyncio

import pytest

from epd_proxy.testing import Fault
from tests.support import (
    assert_right,
    calls,
    chat,
    data_url,
    image,
    parts_of,
    plain_answer,
    rig,
    until,
    video,
)

TRUST = {"media": {"client_uuids": "trust"}}
NO_CACHE = {"cache": {"max_items": 0}}
BY_UUID = {"type": "image_url", "image_url": None}


def uploads(fleet):
    return sum(len(parts_of(record)) for record in calls(fleet.encoders))


def conversation(number, turns, **fields):
    messages = [{"role": "system", "content": "The same for everyone."}]
    for turn in range(turns):
        messages += chat(image(100 * number + turn, 16))["messages"]
        messages += [{"role": "assistant", "content": "I see."}]
    return {"model": "m", "messages": messages[:-1], **fields}


async def until_in_flight(client, count):
    async def holds():
        return (await client.load())["in_flight"] >= count

    await until(holds)


@pytest.mark.parametrize("metadata", [True, False])
@pytest.mark.parametrize(("settings", "expected"), [({}, 8), (NO_CACHE, 36)])
async def test_an_eight_turn_chat_uploads_eight_pictures(settings, expected, metadata):
    async with rig(settings, encoders=4, metadata=metadata) as (client, fleet):
        for turns in range(1, 9):
            await assert_right(client, fleet, conversation(0, turns))
        assert uploads(fleet) == expected


async def test_a_burst_uploads_a_picture_once():
    async with rig(NO_CACHE) as (client, fleet):
        fleet.encoders[0].inject(Fault(delay=2))
        body = chat(image(), image())
        await asyncio.gather(*(assert_right(client, fleet, body) for _ in range(30)))
        assert uploads(fleet) == 1


async def test_options_salt_and_place_in_a_list_each_need_their_own_encoding():
    bodies = [
        chat(video()),
        chat(video(), cache_salt="s"),
        chat(video(), media_io_kwargs={"video": {"num_frames": 2}}),
        chat(video(), video(), mm_processor_kwargs={"fps": [1, 2]}),
    ]
    async with rig() as (client, fleet):
        for body in bodies * 2:
            await assert_right(client, fleet, body)
        assert uploads(fleet) == 5
        assert {record.status for record in calls(fleet.decoders)} == {200}


async def test_the_cache_is_bounded_and_keeps_what_is_used():
    async with rig({"cache": {"max_items": 2}}) as (client, fleet):
        for seed in (1, 2, 1, 3, 1, 2):
            await client.post(chat(image(seed)))
        assert uploads(fleet) == 4


@pytest.mark.parametrize(("connector", "expected"), [("shared_storage", 1), ("pull", 2)])
async def test_a_peers_handle_is_kept_only_briefly(connector, expected):
    async with rig({"cache": {"peer_ttl": 0}}, connector=connector) as (client, fleet):
        for _ in range(2):
            await client.post(chat(image()))
        assert uploads(fleet) == expected


async def test_a_waiter_survives_the_first_requests_hang_up():
    async with rig() as (client, fleet):
        fleet.encoders[0].inject(Fault(delay=2))
        first = client.start(chat(image()))
        await until(lambda: len(calls(fleet.encoders)))
        second = client.start(chat(image()))
        await until_in_flight(client, 2)
        first.cancel()
        assert (await second).text == await plain_answer(client, fleet, chat(image()))
        assert uploads(fleet) == 1


async def test_the_call_is_cancelled_when_nobody_waits():
    async with rig() as (client, fleet):
        fleet.encoders[0].inject(Fault(hang=True))
        requests = [client.start(chat(image())) for _ in range(3)]
        await until_in_flight(client, 3)
        await until(lambda: len(calls(fleet.encoders)))
        for request in requests:
            request.cancel()
        await until(lambda: fleet.encoders[0].requests[0].disconnected)
        await assert_right(client, fleet, chat(image()))


async def test_a_waiter_is_not_failed_by_another_requests_item():
    corrupt = {"image_url": data_url("image/png", b"junk")}
    async with rig({"retries": {"per_request": 0}}) as (client, fleet):
        fleet.encoders[0].inject(Fault(delay=0.5))
        first = client.start(chat(image(), corrupt))
        await until(lambda: len(calls(fleet.encoders)))
        await assert_right(client, fleet, chat(image()))
        assert (await first).status == 400


async def test_the_same_media_goes_to_the_same_encoder():
    async with rig(NO_CACHE, encoders=4) as (client, fleet):
        for seed in [*range(40)] * 2:
            await client.post(chat(image(seed, 8)))
        assert sum(encoder.stats.encodes for encoder in fleet.encoders) == 40


async def test_one_requests_pictures_spread_over_idle_encoders():
    async with rig(encoders=4) as (client, fleet):
        await client.post(chat(*map(image, range(4))))
        assert [len(encoder.requests) for encoder in fleet.encoders] == [1] * 4


async def test_load_is_pixels_and_not_requests():
    async with rig(encoders=2) as (client, fleet):
        await client.post(chat(image(0, 1024), *(image(seed) for seed in range(1, 9))))
        assert sorted(len(parts_of(record)) for record in calls(fleet.encoders)) == [1, 8]


@pytest.mark.parametrize("policy", ["least_work", "affinity"])
@pytest.mark.parametrize("prefills", [0, 4])
async def test_conversations_spread_and_then_stay(prefills, policy):
    pools = {stage: {"policy": policy} for stage in ["decode", "prefill"][: 1 + bool(prefills)]}
    async with rig(fleet=pools, prefills=prefills, decoders=4) as (client, fleet):
        for turns in (1, 2, 3):
            for user in range(60):
                await client.post(conversation(user, turns, user=str(user)))
        homes = [{r.body["user"] for r in w.requests} for w in fleet.prefills or fleet.decoders]
        assert all(homes)
        assert sum(map(len, homes)) == 60
        if prefills and policy == "affinity":
            assert [len(worker.requests) for worker in fleet.decoders] == [45] * 4


@pytest.mark.parametrize("name", ["session_id", "prompt_cache_key", "X-Session-ID"])
async def test_a_session_id_outranks_the_opening(name):
    async with rig(decoders=4) as (client, fleet):
        for turn in range(12):
            fields, headers = ({}, {name: "s"}) if name.startswith("X") else ({name: "s"}, {})
            await client.post(chat(text=str(turn), **fields), headers=headers)
        assert sorted(len(worker.requests) for worker in fleet.decoders) == [0, 0, 0, 12]


@pytest.mark.parametrize("settings", [{}, NO_CACHE])
async def test_a_trusted_uuid_alone_stands_for_its_media(settings):
    async with rig(TRUST | settings, {"encode": {"policy": "round_robin"}}, encoders=4) as (
        client,
        _,
    ):
        pictures = [image(seed, uuid=str(seed)) for seed in range(6)]
        expected = (await client.post(chat(*pictures))).text
        references = chat(*({**BY_UUID, "uuid": str(seed)} for seed in range(6)))
        assert (await client.post(references)).text == expected
        stranger = await client.post(references, headers={"Authorization": "Bearer other"})
        assert stranger.status == 400


async def test_a_trusted_uuid_whose_embedding_is_lost_asks_for_the_media():
    async with rig(TRUST, decoders=2) as (client, fleet):
        expected = (await client.post(chat(image(uuid="a")))).text
        fleet.store.clear()
        reply = await client.post(chat({**BY_UUID, "uuid": "a"}))
        assert reply.status == 400
        assert (await client.post(chat(image(uuid="a")))).text == expected
        assert (await client.post(chat({**BY_UUID, "uuid": "a"}))).text == expected
