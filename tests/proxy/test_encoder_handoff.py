"""An encode pool of simulated SGLang encoders, which the proxy chooses for the language servers."""

import asyncio

import pytest

from epd_proxy.errors import ConfigError
from epd_proxy.testing import Fault, picture
from tests.support import CHAT, audio, calls, chat, configured, image, plain_answer, until, video
from tests.support import rig as any_rig

GENERATE = "/generate"
SHOWN = "<|vision_start|><|image_pad|><|vision_end|>"
ASKED = {"text": f"See {SHOWN}.", "image_data": picture()}
BOTH_WAYS = pytest.mark.parametrize("stream", [False, True])


def rig(settings=None, fleet=None, **options):
    return any_rig(settings, fleet, engine="sglang", connector="encoder_handoff", **options)


def generations(workers):
    return [record for record in calls(workers) if record.path != "/tokenize"]


async def assert_right(client, workers, body):
    assert (await client.post(body)).text == await plain_answer(client, workers, body)


@BOTH_WAYS
@pytest.mark.parametrize("prefills", [0, 1])
async def test_chats_are_right_and_the_consumer_gets_no_media(prefills, stream):
    async with rig(prefills=prefills) as (client, workers):
        for parts in ([], [image()], [image(1), video(), image(2)]):
            await assert_right(client, workers, chat(*parts, stream=stream, max_tokens=9))
        consumed = generations(workers.prefills or workers.decoders)
        assert [record.path for record in consumed] == [CHAT, GENERATE, GENERATE]
        assert not any(b"base64" in record.raw for record in consumed)
        parts = [(r.body["modality"], len(r.body["mm_items"])) for r in calls(workers.encoders)]
        assert sorted(parts) == [("IMAGE", 1), ("IMAGE", 2), ("VIDEO", 1)]
        assert workers.stranded() == 0


async def test_generate_takes_text_or_ids_and_never_the_clients_rid():
    async with rig() as (client, workers):
        right = (await client.post(ASKED, workers.plain.url + GENERATE)).json["text"]
        ids = (await client.post({"prompt": ASKED["text"]}, "/tokenize")).json["tokens"]
        for body in (
            ASKED,
            {"input_ids": ids, "text": "Other", "image_data": [{"url": picture()}]},
        ):
            assert (await client.post({**body, "rid": "mine"}, GENERATE)).json["text"] == right
        assert not any(b"mine" in record.raw for record in calls(workers.decoders))


async def test_a_picture_stays_with_one_encoder_and_pictures_spread():
    async with rig(encoders=4) as (client, workers):
        for seed in [*range(16)] * 2:
            assert (await client.post(chat(image(seed)))).status == 200
        assert sum(worker.stats.encodes for worker in workers.encoders) == 16
        assert sum(bool(worker.requests) for worker in workers.encoders) > 2


@BOTH_WAYS
@pytest.mark.parametrize("fault", [None, Fault(status=500), Fault(drop=True), Fault(status=503)])
@pytest.mark.parametrize("stage", ["encoders", "decoders"])
async def test_a_worker_that_fails_costs_no_request(stage, fault, stream):
    async with rig(encoders=2, decoders=2) as (client, workers):
        bad = getattr(workers, stage)[0]
        await bad.stop() if fault is None else bad.inject(fault, None)
        chats = [chat(image(seed), stream=stream) for seed in range(12)]
        await asyncio.gather(*(assert_right(client, workers, body) for body in chats))
        await until(lambda: not workers.stranded())


async def test_an_encoders_own_error_wins_over_the_servers_word_of_it():
    async with rig({"retries": {"per_request": 0}}) as (client, workers):
        workers.decoders[0].inject(Fault(status=500, only="encoder_handoff"))
        workers.encoders[0].inject(Fault(status=400, message="Not a picture", delay=0.05))
        assert (await client.post(chat(image()))).error["message"] == "Not a picture"


@pytest.mark.parametrize(
    ("status", "message"),
    [(502, "No connection"), (400, "names an encoder outside --encoder-urls")],
)
async def test_an_encoder_that_the_server_cannot_use_is_passed_over(status, message):
    async with rig(encoders=2) as (client, workers):
        url = f'{workers.encoders[0].url}"'
        workers.decoders[0].inject(Fault(status=status, message=message, only=url), None)
        await asyncio.gather(*(assert_right(client, workers, chat(image(n))) for n in range(12)))


async def test_the_server_that_answers_says_how_it_streams():
    async with rig(decoders=2) as (client, workers):
        await asyncio.gather(*(client.post(chat(image(n), stream=True)) for n in range(8)))
        for worker in (each for each in workers.decoders if generations([each])):
            assert "/server_info" in [record.path for record in worker.probes]


async def test_without_encoders_only_media_fails():
    async with rig() as (client, workers):
        await workers.encoders[0].stop()
        error = (await client.post(chat(image()))).error
        assert (error["code"], "encode" in error["message"]) == (503, True)
        await assert_right(client, workers, chat())


@pytest.mark.parametrize("stage", ["encoders", "decoders"])
async def test_a_hang_up_drops_both_calls(stage):
    async with rig() as (client, workers):
        both = [*workers.encoders, *workers.decoders]
        getattr(workers, stage)[0].inject(Fault(hang=True, only='id"'))
        running = client.start(chat(image()))
        await until(lambda: all(worker.active for worker in both))
        running.cancel()
        await until(lambda: not any(worker.active for worker in both))


async def test_a_stream_that_fails_late_ends_in_a_chats_error():
    async with rig() as (client, workers):
        workers.decoders[0].inject(Fault(stream_error=True, after_tokens=2, only="handoff"))
        reply = await client.post(chat(image(), stream=True))
        assert (len(reply.text), reply.error["code"]) == (2, 500)
        assert reply.raw.count(b"[DONE]") == 1


@pytest.mark.parametrize(
    ("path", "body", "field"),
    [
        (CHAT, chat(image(), n=2), "n"),
        (CHAT, chat(image(), tools=[{"type": "function"}]), "tools"),
        (CHAT, chat(image(), response_format={"type": "other"}), "response_format"),
        (CHAT, chat(image(), tool_choice="required"), "tool_choice"),
        (CHAT, chat(image(), model="m:adapter"), "model"),
        (CHAT, chat(audio()), "messages[0].content[0]"),
        ("/v1/responses", {"input": chat(image())["messages"]}, "input[0].content[0]"),
        (GENERATE, {"text": [SHOWN] * 2, "image_data": [picture()] * 2}, "text"),
        (GENERATE, {"text": SHOWN, "image_data": [[picture()]]}, "image_data"),
    ],
)
async def test_what_is_not_served_is_named_and_reaches_no_encoder(path, body, field):
    async with rig() as (client, workers):
        error = (await client.post(body, path)).error
        assert (error["code"], error["param"]) == (400, field)
        assert not calls(workers.encoders)


async def test_a_prompt_that_is_too_long_reaches_no_encoder():
    async with rig(max_model_len=500) as (client, workers):
        error = (await client.post(chat(image(), text="a" * 3000))).error
        assert (error["code"], "500 tokens" in error["message"]) == (400, True)
        assert not calls(workers.encoders)


async def test_a_stray_placeholder_is_the_requests_fault():
    async with rig() as (client, workers):
        error = (await client.post(chat(image(), text=SHOWN))).error
        assert (error["code"], "one placeholder" in error["message"]) == (400, True)
        assert len(generations(workers.decoders)) == 1


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        ({"encode": {"workers": "http://e", "bypass": "auto"}}, "bypass"),
        ({"encode": {"workers": "http://e", "when_down": "raw"}}, "when_down"),
        ({"encode": {"workers": "http://e"}, "store": {"path": "a"}}, "store"),
    ],
)
def test_vllms_settings_for_encoders_are_errors(settings, key):
    fleet = {"engine": "sglang", "decode": {"workers": "http://d"}, **settings}
    with pytest.raises(ConfigError, match=f"{key} is for vLLM"):
        configured({"fleets": {"f": fleet}})
