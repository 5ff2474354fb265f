"""The proxy as the front router of simulated SGLang servers."""

import orjson
import pytest

from epd_proxy.testing import Fault, picture
from tests.support import CHAT, calls, chat, image, open_stream, proxy_for, scripted, until
from tests.support import rig as any_rig

GENERATE = "/generate"
EMBEDS = {"media": {"client_embeds": "allow"}}
IDS = [*b"..pppp?!"]
ROW = list(range(8))
PRECOMPUTED = {
    "format": "processor_output",
    "modality": "IMAGE",
    "hash": 2**64 - 1,
    "pad_value": 1_000_001,
    "offsets": [[2, 5]],
    "image_grid_thw": [[1, 4, 4]],
    "mrope_positions": [ROW] * 3,
    "mrope_position_delta": -2,
}
BODIES = [
    (CHAT, chat(image(), max_tokens=5)),
    ("/v1/completions", {"model": "m", "prompt": "Once"}),
    (GENERATE, {"text": "What?", "image_data": picture()}),
    (GENERATE, {"text": "What?", "image_data": [picture(1).partition(",")[2], {"url": picture()}]}),
    (GENERATE, {"input_ids": IDS, "image_data": [PRECOMPUTED], "sampling_params": {"top_k": 1}}),
]


def rig(settings=None, fleet=None, **options):
    return any_rig(settings, fleet, engine="sglang", **{"takes_precomputed": True} | options)


def precomputed(**changes):
    return {"input_ids": IDS, "image_data": [PRECOMPUTED | changes]}


def content(reply):
    assert reply.status == 200, reply.raw
    events = reply.events if reply.is_stream else [reply.json]
    assert events
    return [event.get("choices") or event["text"] for event in events]


async def assert_right(client, workers, body, path):
    expected = content(await client.post(body, workers.plain.url + path))
    assert content(await client.post(body, path)) == expected


@pytest.mark.parametrize("prefills", [0, 1])
async def test_answers_are_right_and_each_pair_has_a_fresh_room(prefills):
    async with rig(EMBEDS, prefills=prefills) as (client, workers):
        for path, body in BODIES:
            for stream in (False, True):
                await assert_right(client, workers, body | {"stream": stream}, path)
        bodies = [record.body for record in calls(workers.decoders)]
        rooms = {body.get("bootstrap_room") for body in bodies}
        assert [record.body for record in calls(workers.prefills)] == bodies * prefills
        assert len(rooms) == len(bodies) if prefills else rooms == {None}
        assert not any(b"uuid" in record.raw for record in calls(workers.decoders))


async def test_clients_internal_fields_are_dropped():
    internal = {"bootstrap_room": 1, "routed_dp_rank": 1, "encoder_urls": [], "mm_hashes": ["a"]}
    entry = {"url": picture(), "content_hash": "sha256:0"}
    async with rig() as (client, workers):
        await client.post({"text": "a", "image_data": entry, **internal}, GENERATE)
        assert calls(workers.decoders)[0].body == {"text": "a", "image_data": picture()}


@pytest.mark.parametrize("prefills", [0, 4], ids=["whole", "split"])
@pytest.mark.parametrize(
    ("path", "make"),
    [
        (CHAT, lambda key, turn: chat(image(key), text=str(turn))),
        (CHAT, lambda key, turn: {"messages": chat(text=str(key))["messages"] * (1 + turn)}),
        (CHAT, lambda key, turn: chat(text=str(turn), session_id=str(key))),
        (GENERATE, lambda key, turn: {"text": str(turn), "image_data": [picture(key)]}),
        (GENERATE, lambda key, turn: precomputed(hash=key) | {"input_ids": [turn] * 8}),
        (
            GENERATE,
            lambda key, _: precomputed(hash=None, pad_value=None) | {"input_ids": [key] * 8},
        ),
    ],
    ids=["picture", "conversation", "session", "image_data", "hash", "null hash"],
)
async def test_affinity(path, make, prefills):
    async with rig(EMBEDS, prefills=prefills, decoders=4) as (client, workers):
        pool, used = workers.prefills or workers.decoders, set()
        for key in range(10):
            for worker in pool:
                worker.requests.clear()
            for turn in range(2):
                assert (await client.post(make(key, turn), path)).status == 200
            [chosen] = [worker for worker in pool if worker.requests]
            used.add(chosen)
        assert len(used) > 1


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", [CHAT, GENERATE])
@pytest.mark.parametrize("stage", ["prefills", "decoders"])
async def test_when_a_half_fails_the_other_is_dropped_and_a_new_room_tried(stage, path, stream):
    body = (chat() if path == CHAT else {"text": "a"}) | {"stream": stream}
    async with rig(prefills=1) as (client, workers):
        [bad] = getattr(workers, stage)
        [other] = {*workers.prefills, *workers.decoders} - {bad}
        # SGLang can also fail under a 200, and a decoder does so without its prefill's data.
        is_event = stream and stage == "prefills"
        bad.inject(Fault(stream_error=True) if is_event else Fault(status=500, delay=0.05))
        if is_event:
            other.inject(Fault(hang=True, after_tokens=0))
        await assert_right(client, workers, body, path)
        await until(lambda: other.requests[0].disconnected)
        assert len({record.body["bootstrap_room"] for record in bad.requests}) == 2
        assert workers.stranded() == 0


@pytest.mark.parametrize("stage", ["prefills", "decoders"])
async def test_a_refusal_or_a_hang_up_drops_both_halves(stage):
    async with rig(prefills=1) as (client, workers):
        [bad], halves = getattr(workers, stage), [*workers.prefills, *workers.decoders]
        bad.inject(Fault(status=400, message="its own words"))
        assert (await client.post(chat())).error["message"] == "its own words"
        await client.settle()
        bad.inject(Fault(hang=True))
        running = client.start(chat())
        await until(lambda: len(bad.requests) == 2 and all(worker.active for worker in halves))
        running.cancel()
        await until(lambda: not any(worker.active for worker in halves))
        assert workers.stranded() == 0


@pytest.mark.parametrize("stage", ["prefills", "decoders"])
async def test_a_stopped_worker_is_passed_over(stage):
    async with rig(prefills=2, decoders=2) as (client, workers):
        await getattr(workers, stage)[0].stop()
        for seed in range(8):
            await assert_right(client, workers, chat(image(seed)), CHAT)


async def test_a_stock_server_that_refuses_precomputed_input_gets_a_short_reason():
    async with rig(EMBEDS, takes_precomputed=False) as (client, _):
        for stream in (False, True):
            reply = await client.post(precomputed() | {"stream": stream}, GENERATE)
            assert reply.status == 400
            assert "epd-proxy worker --engine sglang" in reply.error["message"]


@pytest.mark.parametrize(
    ("path", "body", "field"),
    [
        (CHAT, chat(n=2), "n"),
        (GENERATE, {"text": "a", "sampling_params": {"n": 2}}, "sampling_params.n"),
    ],
)
async def test_several_choices_with_a_prefill_pool_are_our_own_400(path, body, field):
    async with rig(prefills=1) as (client, workers):
        assert (await client.post(body, path)).error["param"] == field
        assert not calls(workers.prefills + workers.decoders)


@pytest.mark.parametrize(
    ("path", "body", "status", "tries"),
    [
        (CHAT, chat(image(), n=2), 400, 1),
        (GENERATE, {"text": ["a", "b"], "image_data": [picture()] * 2}, 400, 1),
        (CHAT, chat(n=2), 502, 3),
        (CHAT, chat(image()), 502, 3),
    ],
)
async def test_a_500_is_the_requests_only_with_several_sequences_of_media(
    path, body, status, tries
):
    async with rig() as (client, workers):
        workers.decoders[0].inject(Fault(status=500, message="unhashable type: 'list'"), None)
        assert (await client.post(body, path)).status == status
        assert len(calls(workers.decoders)) == tries


async def test_a_server_is_not_blamed_for_its_encoder():
    async with rig(fleet={"decode": {"policy": "round_robin"}}, decoders=2) as (client, workers):
        fault = Fault(status=502, message="no route to 10.0.0.1", only="image_url")
        workers.decoders[0].inject(fault, None)
        for seed in range(12):
            await assert_right(client, workers, chat(image(seed)), CHAT)
        assert len(workers.decoders[0].requests) == 6
        workers.decoders[1].inject(fault, None)
        error = (await client.post(chat(image()))).error
        assert error["code"] == 503
        assert error["message"] == "The decode worker got no answer from its encoder"


async def test_an_aborted_stream_gives_its_reason():
    reason = {"type": "abort", "status_code": 400, "message": "Too long"}

    async def worker(request):
        response = await open_stream(request)
        await response.write(
            b"data: %b\n\n" % orjson.dumps({"meta_info": {"finish_reason": reason}})
        )
        return response

    async with scripted(worker) as url:
        fleet = {"engine": "sglang", "decode": {"workers": [url]}}
        async with proxy_for({"fleets": {"f": fleet}, "probes": {"interval": 0}}) as client:
            reply = await client.post({"text": "a", "stream": True}, GENERATE)
    assert (reply.status, reply.error["message"]) == (400, "Too long")


async def test_probes_take_the_cheap_route_until_a_worker_is_in_doubt():
    async with rig({"probes": {"interval": 0.05}}) as (client, workers):
        [worker] = workers.decoders

        def asked():
            return {record.path for record in worker.probes}

        await until(lambda: len(worker.probes) > 3)
        assert asked() == {"/ready"}
        worker.inject(Fault(hang=True))
        waiting = client.start(chat())
        await until(lambda: "/health" in asked())
        waiting.cancel()


async def test_the_version_is_all_that_clients_see_of_the_servers_settings():
    async with rig() as (client, _):
        assert (await client.get("/version")).json == {"version": "1.0.1"}


async def test_each_engine_has_only_its_own_generate():
    async with rig() as (client, _):
        body = {"token_ids": [1], "sampling_params": {}}
        assert (await client.post(body, "/inference/v1/generate")).status == 404
    async with any_rig() as (client, _):
        assert (await client.post({"text": "a"}, GENERATE)).status == 404


async def test_files_and_embeds_are_refused_by_default():
    async with rig() as (client, workers):
        for fields, cause in [
            ({"image_data": "file:a.png"}, "file:"),
            ({"video_data": ["clips/a.mp4"]}, "video_data[0]"),
            ({"audio_data": {"url": f"{workers.plain.url}/a.wav"}}, "audio_data"),
            ({"image_data": 7}, "image_data"),
            (precomputed(), "client_embeds"),
            ({"input_embeds": [[0.5]]}, "client_embeds"),
        ]:
            reply = await client.post({"text": "a", **fields}, GENERATE)
            assert reply.status == 400
            assert cause in reply.error["message"]
        assert not calls(workers.decoders)


async def test_precomputed_metadata_is_forwarded_unchanged():
    async with rig(EMBEDS) as (client, workers):
        for body in [
            precomputed(),
            precomputed(mrope_positions=[[ROW]] * 3, mrope_position_delta=[[0]]),
            precomputed(mrope_position_delta=[0], offsets=[[0, 0], [7, 7]], hash=0),
            precomputed(format="precomputed_embedding", pad_value=None, feature="A" * 100_000),
            {"input_ids": IDS, "video_data": PRECOMPUTED | {"video_grid_thw": [[2, 4, 4]]}},
            {"input_ids": [IDS, IDS], "image_data": [PRECOMPUTED, [PRECOMPUTED]]},
            {"text": ["a", "b"], "image_data": [{"format": "processor_output", "hash": 1}] * 2},
        ]:
            workers.decoders[0].requests.clear()
            await client.post(body, GENERATE)
            assert [record.body for record in calls(workers.decoders)] == [body]


async def test_what_sglang_would_ignore_is_refused_by_name():
    wrong = {
        "format": [None, "other"],
        "modality": ["text", 1],
        "hash": [-1, 2**64, "ab", 1.5, True, [1]],
        "pad_value": ["1", [1]],
        "offsets": [[2, 5], [[2, 8]], [[-1, 2]], [[5, 2]], [[1, 2, 3]], [[1.5, 2]], "ab"],
        "image_grid_thw": [[1, 4, 4], [[4, 4]], [[1, 4, 4.5]]],
        "video_grid_thw": [[[1, 4, 4], [1]]],
        "mrope_positions": [ROW, [ROW] * 2, [ROW[1:]] * 3, [[ROW] * 2] * 3, [ROW, ROW, ROW[1:]]],
        "mrope_position_delta": [[1, 2], [[1], [2]], [[[1]]], [], 0.5],
    }
    cases = [(precomputed(**{key: value}), key) for key in wrong for value in wrong[key]]
    cases += [
        (precomputed(hash=None), "pad_value: is ignored without hash"),
        (precomputed(format="precomputed_embedding"), "pad_value: is read only"),
        (precomputed(mrope_position_delta=None), "without its delta"),
        (precomputed(mrope_positions=None), "without mrope_positions"),
        ({"text": "a", "image_data": PRECOMPUTED}, "needs input_ids"),
        ({"input_ids": IDS, "image_data": [PRECOMPUTED, picture()]}, "only entry"),
        ({"input_ids": [IDS, IDS[:4]], "image_data": [PRECOMPUTED] * 2}, "image_data[1].offsets"),
        ({"input_ids": [IDS, IDS[:4]], "image_data": PRECOMPUTED}, "offsets"),
    ]
    async with rig(EMBEDS) as (client, workers):
        for body, cause in cases:
            reply = await client.post(body, GENERATE)
            assert reply.status == 400, body
            assert cause in reply.error["message"]
        assert not calls(workers.decoders)
