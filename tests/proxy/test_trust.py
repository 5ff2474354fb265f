"""Clients cannot name media or speak the workers' internal protocol."""

import pytest

from tests.support import calls, chat, data_url, image, parts_of, plain_answer, rig, video

GRID = {"image_grid_thw": [1.0, 4.0, 4.0]}


@pytest.mark.parametrize("uuid", ["a", "x" * 300, "../../etc", 7, {"a": 1}])
@pytest.mark.parametrize("setting", ["ignore", "trust"])
async def test_a_clients_uuid_never_reaches_a_worker(uuid, setting):
    async with rig({"media": {"client_uuids": setting}}) as (client, fleet):
        reply = await client.post(chat(image(1, uuid=uuid)))
        assert reply.text == await plain_answer(client, fleet, chat(image(1)))
        for record in calls(fleet.encoders + fleet.decoders):
            assert len(bytes.fromhex(parts_of(record)[0]["uuid"])) == 32


async def test_one_uuid_for_two_pictures_gives_two_answers():
    async with rig() as (client, fleet):
        for seed in (1, 2):
            reply = await client.post(chat(image(seed, uuid="a")))
            assert reply.text == await plain_answer(client, fleet, chat(image(seed)))


async def test_salt_epoch_and_decoder_type_all_change_the_uuid():
    def clip(mime):
        return {"video_url": data_url(mime, b"same bytes")}

    async with rig() as (client, fleet):
        for body in (
            chat(clip("video/mp4")),
            chat(clip("video/jpeg")),
            chat(clip("a/b"), cache_salt="s"),
        ):
            await client.post(body)
        uuids = {parts_of(record)[0]["uuid"] for record in calls(fleet.decoders)}
    async with rig(fleet={"cache_epoch": "2"}) as (client, fleet):
        await client.post(chat(clip("video/mp4")))
        assert len(uuids | {parts_of(fleet.decoders[0].requests[0])[0]["uuid"]}) == 4


@pytest.mark.parametrize(
    "message",
    [
        {"content": [{"type": "image_embeds", "image_embeds": GRID, "uuid": "a"}]},
        {"content": [{"type": "text", "text": "x", "uuid": "a", "image_embeds": GRID}]},
        {"content": [{"video_embeds": GRID}]},
        {"content": [{"type": "audio_embeds"}]},
        {"content": [{"image_pil": None, "uuid": "a"}]},
        {"content": [{**image(), "audio_embeds": GRID}]},
        {"content": "x", "reasoning": {"type": "prompt_embeds", "uuid": "a", "image_embeds": GRID}},
        {"content": "x", "reasoning_content": {"uuid": "a", "image_embeds": GRID}},
    ],
    ids=range(8),
)
@pytest.mark.parametrize("encoders", [0, 1])
async def test_embeddings_are_refused_wherever_workers_would_read_them(message, encoders):
    async with rig(encoders=encoders) as (client, fleet):
        reply = await client.post({"model": "m", "messages": [{"role": "user", **message}]})
        assert reply.status == 400
        assert "media.client_embeds" in reply.error["message"]
        assert not calls(fleet.encoders + fleet.decoders)


async def test_allowed_embeddings_cannot_claim_a_pictures_uuid():
    async with rig({"media": {"client_embeds": "allow"}}) as (client, fleet):
        await client.post(chat(image()))
        (ours,) = parts_of(fleet.decoders[0].requests[0])
        await client.post(chat(ours))
        (theirs,) = parts_of(fleet.decoders[0].requests[1])
        assert theirs["image_embeds"] == ours["image_embeds"]
        assert theirs["uuid"] != ours["uuid"]


async def test_a_uuid_alone_names_the_setting():
    async with rig() as (client, _):
        reply = await client.post(chat({"type": "image_url", "image_url": None, "uuid": "a"}))
        assert (reply.status, reply.error["param"]) == (400, "messages[0].content[0]")
        assert "media.client_uuids" in reply.error["message"]


async def test_transfer_parameters_are_dropped():
    evil = {"ec_transfer_params": {"peer_host": "evil"}, "kv_transfer_params": {"h": "evil"}}
    body = chat({"type": "text", "text": "x", "uuid": "evil"}, bootstrap_host="evil", **evil)
    body |= {"encoder_handoff": {"url": "evil"}}
    body |= {"vllm_xargs": {**evil, "mine": 1}, "sampling_params": {"extra_args": evil}}
    async with rig() as (client, fleet):
        assert (await client.post(body)).status == 200
        (record,) = fleet.decoders[0].requests
        assert b"evil" not in record.raw
        assert record.body["vllm_xargs"] == {"mine": 1}


async def test_media_under_reasoning_loses_its_uuid_and_is_not_encoded():
    message = {"role": "assistant", "content": "x", "reasoning": image(uuid="a")}
    async with rig() as (client, fleet):
        await client.post({"model": "m", "messages": [message]})
        assert not calls(fleet.encoders)
        assert fleet.decoders[0].requests[0].body["messages"][0]["reasoning"] == image()


async def test_a_media_part_cannot_carry_prompt_embeds_past_the_checks():
    async with rig(encoders=0) as (client, fleet):
        await client.post(chat({**video(), "prompt_embeds": None, "data": "AAAA"}))
        assert "prompt_embeds" not in parts_of(fleet.decoders[0].requests[0])[0]
