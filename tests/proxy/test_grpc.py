"""vLLM's gRPC through the proxy, to simulated workers."""

import asyncio
import base64
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path
from types import SimpleNamespace

import grpc
import pytest
from aiohttp import web
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from grpc import StatusCode
from grpc_health.v1 import health_pb2, health_pb2_grpc

from epd_proxy import Proxy
from epd_proxy.pipeline.links.grpc import _MessageStream
from epd_proxy.testing import Fault, SimulatedFleet, Timing, picture
from epd_proxy.testing.grpc_messages import GenerateRequest, GenerateResponse
from epd_proxy.wire.grpc import messages
from tests import support
from tests.proxy.test_telemetry import scrape
from tests.support import (
    calls,
    chat,
    configured,
    image,
    merged,
    parts_of,
    scripted,
    until,
)
from tests.tenants.teams import teams

BOTH_WAYS = pytest.mark.parametrize("stream", [False, True], ids=["unary", "streamed"])
URI = picture()
PNG = base64.b64decode(URI.partition(",")[2])
PICTURE = {"modality": 1, "data_uri": URI}
LOOPBACK = {"media": {"allowed_hosts": "127.0.0.1"}}
RAW = {"metadata_format": "raw"}
PRIORITY_7 = b"\x60\x07"
FIELD_1000 = b"\xc2\x3e\x06future"


def request(*media, **fields):
    return GenerateRequest(
        media=media, **{"model": "m", "token_ids": {"ids": [*b"What?"]}} | fields
    )


class Caller:
    def __init__(self, channel):
        self.channel = channel

    def start(self, message, stream=False, **options):
        raw = message if isinstance(message, bytes) else message.SerializeToString()
        method = self.channel.unary_stream if stream else self.channel.unary_unary
        path = "/vllm.Inference/Generate" + "Stream" * stream
        return method(path, response_deserializer=GenerateResponse.FromString)(raw, **options)

    async def replies(self, message, stream=False, **options):
        call = self.start(message, stream, **options)
        return [reply async for reply in call] if stream else [await call]

    async def text(self, message, stream=False, **options):
        replies = await self.replies(message, stream, **options)
        assert [reply.HasField("prompt_info") for reply in replies].count(True) == 1
        return "".join(reply.outputs.text for reply in replies)

    async def refusal(self, code, message, stream=False, **options):
        with pytest.raises(grpc.aio.AioRpcError) as caught:
            await self.replies(message, stream, **options)
        assert caught.value.code() is code, caught.value.details()
        return caught.value.details()

    async def health(self, service):
        check = health_pb2_grpc.HealthStub(self.channel).Check
        reply = await check(health_pb2.HealthCheckRequest(service=service))
        return reply.status == reply.SERVING


@asynccontextmanager
async def caller_of(address):
    async with grpc.aio.insecure_channel(address) as channel:
        yield Caller(channel)


@asynccontextmanager
async def rig(settings=None, fleet=None, **options):
    settings = merged({"listen": {"grpc_port": 0}}, settings or {})
    async with (
        support.rig(settings, fleet, grpc=True, **options) as (http, workers),
        caller_of(http.proxy.grpc_url) as caller,
    ):
        caller.http = http
        yield caller, workers


async def plain(workers, message):
    async with caller_of(workers.plain.grpc_url) as caller:
        return await caller.text(message)


async def assert_right(caller, workers, message, stream=False, **options):
    assert await caller.text(message, stream, **options) == await plain(workers, message)


@BOTH_WAYS
async def test_a_tenants_quota_usage_priority_and_salt(stream):
    settings = {"keys": "k", "requests_per_minute": 1}
    async with rig(teams(a=settings)) as (caller, workers):
        message, metadata = request().SerializeToString() + PRIORITY_7, [("x-api-key", "k")]
        replies = await caller.replies(message, stream, metadata=metadata)
        assert "requests_per_minute" in await caller.refusal(
            StatusCode.RESOURCE_EXHAUSTED, message, metadata=metadata
        )
        await caller.http.settle()
        total, sent = await scrape(caller.http), workers.decoders[0].requests[0].raw
        assert [total("epd_tokens_total", kind=kind) for kind in ("prompt", "output")] == [
            replies[0].prompt_info.num_prompt_tokens,
            replies[-1].outputs.finish_info.num_output_tokens,
        ]
        assert (b"epd-tenant-" in sent, sent.count(PRIORITY_7)) == (True, 0)


async def serve_picture(_):
    return web.Response(body=PNG, content_type="image/png")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"connector": "pull"},
        {"connector": "mooncake", "dp_size": 2},
        {"prefills": 1},
        {"prefills": 1, "connector": "pull", "kv_connector": "mooncake", "dp_size": 2},
    ],
    ids=str,
)
async def test_answers_are_right_and_only_encoders_encode(options):
    clip, sound = ({"modality": kind, "raw_bytes": b"%d" % kind * 2000} for kind in (2, 3))
    stopping = {"max_new_tokens": 5, "min_new_tokens": 3}
    async with rig(**options) as (caller, workers):
        for stream in (False, True):
            await assert_right(caller, workers, request(), stream)
            message = request(PICTURE, clip, sound, stopping=stopping)
            await assert_right(caller, workers, message, stream)
        consumer = (workers.prefills or workers.decoders)[0]
        assert (consumer.stats.encodes, consumer.stats.embeddings_loaded) == (0, 6)
        assert workers.stranded() == 0


async def test_one_picture_has_one_uuid_whichever_way_it_came():
    async with scripted(serve_picture) as site, rig(LOOPBACK, RAW) as (caller, workers):
        await caller.http.post(chat(image()))
        for source in (
            {"data_uri": URI, "uuid": "the client's"},
            {"raw_bytes": PNG},
            {"raw_bytes": PNG, "mime_type": "IMAGE/PNG; x=y"},
            {"url": f"{site}/a.png"},
        ):
            await assert_right(caller, workers, request({"modality": 1, **source}))
        by_http, *by_grpc = workers.decoders[0].requests
        items = [record.body["media"][0] for record in by_grpc]
        assert {item["uuid"] for item in items} == {parts_of(by_http)[0]["uuid"]}
        assert (items[1]["mime_type"], items[3]["data_uri"]) == ("image/png", URI)
        assert workers.encoders[0].stats.encodes == 1


@pytest.mark.parametrize(
    ("part", "where"),
    [
        (lambda message: message, "GenerateRequest"),
        (lambda message: message.media[0], "media[0]"),
        (lambda message: message.stopping, "stopping"),
        (lambda message: message.kv, "kv"),
    ],
)
async def test_a_field_that_the_proxy_does_not_know_is_refused_by_its_number(part, where):
    part(message := request(PICTURE)).MergeFromString(FIELD_1000)
    async with rig() as (caller, workers):
        words = await caller.refusal(StatusCode.INVALID_ARGUMENT, message)
        assert (words.startswith(f"{where}: field 1000 "), calls(workers.decoders)) == (True, [])


@pytest.mark.parametrize("size", [12_000, 60_000])
async def test_a_large_token_is_served(size):
    async with rig({"auth": {"api_keys": "c" * size}}) as (caller, workers):
        metadata = [("authorization", "Bearer " + "c" * size)]
        await assert_right(caller, workers, request(), metadata=metadata)


async def test_known_fields_pass_intact_with_their_explicit_zeros():
    decoding = {"presence_penalty": 0, "frequency_penalty": 0, "logit_bias": {7: 1}}
    fields = {"temperature": 0, "sampling": {"seed": -3}, "decoding": decoding, "request_id": "r"}
    message = messages.GenerateRequest(model="m", text="Hi", extra_args_json='{"a":1}', **fields)
    async with rig() as (caller, workers):
        await caller.replies(message)
        assert messages.GenerateRequest.FromString(workers.decoders[0].requests[0].raw) == message


def test_a_reply_loses_what_is_internal_or_unknown_and_nothing_else():
    reply = GenerateResponse(outputs={"text": "a", "finish_info": {"finish_reason": 1}})
    expected, finish = reply.SerializeToString(), reply.outputs.finish_info
    for part in (reply, reply.outputs, finish):
        part.MergeFromString(FIELD_1000)
    finish.kv_transfer_params["remote_host"] = "p1"
    finish.kv_transfer_params_json = finish.ec_transfer_params_json = '{"remote_host":"p1"}'
    assert messages.for_client(reply.SerializeToString()) == (expected, 1)


@BOTH_WAYS
async def test_no_spelling_of_transfer_parameters_gets_through(stream):
    steering = '{"do_remote_decode":true,"remote_host":"theirs"}'
    message = messages.GenerateRequest(
        model="m",
        text="Hi",
        kv={"kv_transfer_params_json": steering, "ec_transfer_params_json": steering},
        extra_args_json=f'{{"kv_transfer_params":{steering}}}',
        kv_hints=b"\x0a\x06theirs",
    )
    async with rig(prefills=1) as (caller, workers):
        replies = await caller.replies(message, stream)
        assert not any(b"theirs" in r.raw for r in calls(workers.prefills + workers.decoders))
        assert not any(b"remote_" in reply.SerializeToString() for reply in replies)
        assert workers.stranded() == 0
        for wrong in (request(extra_args_json="[1]"), request(response={"prompt_media": True})):
            await caller.refusal(StatusCode.INVALID_ARGUMENT, wrong, stream)


@pytest.mark.parametrize("encodes_over_grpc", [False, True])
async def test_later_stages_get_the_layout_and_no_media(encodes_over_grpc):
    async with rig(prefills=1) as (caller, workers):
        (encoder,) = workers.encoders
        if encodes_over_grpc:
            pool = {"workers": [{"url": encoder.url, "grpc_url": encoder.grpc_url}]}
            settings = merged(caller.http.settings, {"fleets": {"sim": {"encode": pool}}})
            await caller.http.proxy.reload(configured(settings))
        for ids in ([1, 0, 2], [3, 4, 0, 5]):
            await assert_right(caller, workers, request(PICTURE, token_ids={"ids": ids}))
        assert [each.path.startswith("/vllm") for each in encoder.requests] == [encodes_over_grpc]
        assert not any(w.stats.media_bytes_received for w in workers.prefills + workers.decoders)


async def test_clients_cannot_set_transfer_parameters():
    params = {"do_remote_prefill": True}
    async with rig() as (caller, workers):
        await caller.text(request(kv={"kv_transfer_params": params, "ec_transfer_params": params}))
        assert not workers.decoders[0].requests[0].body.get("kv")


async def test_whole_numbers_reach_encoders_as_integers():
    clip = {"modality": 2, "data_uri": support.video()["video_url"]["url"]}
    async with rig() as (caller, workers):
        options = {"video": {"fps": 2}}
        await assert_right(caller, workers, request(PICTURE, media_io_kwargs=options))
        assert type(workers.encoders[0].requests[0].body["media_io_kwargs"]["video"]["fps"]) is int
        assert workers.decoders[0].stats.encodes == 0
        # The frontends name a video with options differently, so only the decoder encodes it.
        await assert_right(caller, workers, request(clip, media_io_kwargs=options))
        assert (len(workers.encoders[0].requests), workers.decoders[0].stats.encodes) == (1, 1)


async def test_a_request_that_bypasses_the_prefix_cache_takes_no_handoff():
    async with rig(prefills=1) as (caller, workers):
        await assert_right(caller, workers, request(PICTURE, kv={"bypass_prefix_cache": True}))
        assert not calls(workers.prefills)


async def test_prompt_logprobs_skip_the_prefill_hop():
    async with rig(prefills=1) as (caller, workers):
        await assert_right(caller, workers, request(PICTURE, response={"prompt_logprobs": True}))
        assert not calls(workers.prefills)


@BOTH_WAYS
async def test_bad_input_is_named_and_reaches_no_worker(stream):
    async with rig({"limits": {"max_media_items": 3}}) as (caller, workers):
        for item, cause in [
            ({"modality": 1}, "source"),
            ({"data_uri": URI}, "modality"),
            ({"modality": 9, "data_uri": URI}, "modality"),
            ({"modality": 1, "url": URI}, "http or https"),
            ({"modality": 1, "url": "file:a.png"}, "http or https"),
            ({"modality": 1, "data_uri": "http://127.0.0.1/a.png"}, "data scheme"),
            ({"modality": 1, "data_uri": "data:image/png;base64,é"}, "base64"),
            ({"modality": 1, "raw_bytes": b""}, "empty"),
            ({"modality": 1, "raw_bytes": PNG, "mime_type": "a,b"}, "media type"),
            ({"modality": 1, "features": {"identifier": "a"}}, "client_embeds"),
        ]:
            message = request(PICTURE, PICTURE, item)
            details = await caller.refusal(StatusCode.INVALID_ARGUMENT, message, stream)
            assert "media[2]" in details
            assert cause in details
        for message, cause in [
            (request(PICTURE, token_ids=None, text="What?"), "token_ids"),
            (request(*[PICTURE] * 4), "max_media_items"),
            (b"\xff\xff", "GenerateRequest"),
        ]:
            assert cause in await caller.refusal(StatusCode.INVALID_ARGUMENT, message, stream)
        assert not calls([*workers.encoders, *workers.decoders])


async def test_allowed_features_pass_under_a_scoped_name():
    features = {"kwargs": b"\x80", "identifier": "a", "offset": 1, "length": 2}
    async with rig({"media": {"client_embeds": "allow"}}) as (caller, workers):
        message = request({"modality": 1, "features": features})
        await caller.refusal(StatusCode.INVALID_ARGUMENT, message)  # simulated workers take none
        [record] = calls([*workers.encoders, *workers.decoders])
        sent = GenerateRequest.FromString(record.raw).media[0].features
        assert sent.identifier not in ("", "a")
        assert (sent.kwargs, sent.offset, sent.length) == (b"\x80", 1, 2)


@BOTH_WAYS
async def test_workers_statuses_pass_through(stream):
    async with rig(fleet=RAW) as (caller, workers):
        for status, code in [
            (400, StatusCode.INVALID_ARGUMENT),
            (404, StatusCode.NOT_FOUND),
            (412, StatusCode.FAILED_PRECONDITION),
            (429, StatusCode.RESOURCE_EXHAUSTED),
            (503, StatusCode.UNAVAILABLE),
        ]:
            workers.decoders[0].inject(Fault(status=status, message="its own words"))
            assert await caller.refusal(code, request(PICTURE), stream) == "its own words"
        broken = request({"modality": 1, "raw_bytes": b"not a picture"})
        assert "image" in await caller.refusal(StatusCode.INVALID_ARGUMENT, broken, stream)
        workers.decoders[0].inject(Fault(status=500), times=None)
        await caller.refusal(StatusCode.INTERNAL, request(), stream)


async def test_messages_are_capped_at_32_mib():
    async with rig() as (caller, workers):
        large = request({"modality": 1, "data_uri": picture(1, 1200, 1200)})  # over grpcio's 4 MiB
        await assert_right(caller, workers, large)
        too_large = request({"modality": 1, "raw_bytes": bytes(32 << 20)})
        await caller.refusal(StatusCode.RESOURCE_EXHAUSTED, too_large)


async def test_keys():
    settings = {"auth": {"api_keys": ["front"]}}
    async with rig(settings, {"api_key": "back"}, api_key="back") as (caller, workers):
        for metadata in ([], [("authorization", "Bearer back")]):
            await caller.refusal(StatusCode.UNAUTHENTICATED, request(PICTURE), metadata=metadata)
        assert not calls([*workers.encoders, *workers.decoders])
        for entry in (("authorization", "Bearer front"), ("x-api-key", "front")):
            assert await caller.text(request(PICTURE), metadata=[entry])
        assert await caller.health("liveness")


@pytest.mark.parametrize("urls", ["fetch", "forward"])
async def test_the_url_policy_applies(urls):
    fetches = []

    async def serve(asked):
        fetches.append(asked.path)
        return await serve_picture(asked)

    async with scripted(serve) as site:
        message = request({"modality": 1, "url": f"{site}/a.png"})
        async with rig({"media": {"urls": urls}}) as (caller, _):
            assert "media[0]" in await caller.refusal(StatusCode.INVALID_ARGUMENT, message)
            assert not fetches
        async with rig(merged(LOOPBACK, {"media": {"urls": urls}}), RAW) as (caller, workers):
            await assert_right(caller, workers, message)
            assert ("url" in workers.decoders[0].requests[0].body["media"][0]) == (urls != "fetch")


async def test_admission_is_shared_with_http():
    async with rig({"limits": {"max_in_flight": 1, "max_queue": 1}}) as (caller, workers):

        async def is_queued():
            return (await caller.http.load())["queued"]

        workers.decoders[0].inject(Fault(hang=True))
        running = caller.start(request())
        await until(lambda: workers.decoders[0].active)
        waiting = caller.start(request())
        await until(is_queued)
        await caller.refusal(StatusCode.RESOURCE_EXHAUSTED, request())
        assert (await caller.http.post(chat())).status == 429
        running.cancel()
        assert (await waiting).outputs.text


@BOTH_WAYS
@pytest.mark.parametrize("stage", ["prefills", "decoders"])
@pytest.mark.parametrize(
    "fault",
    [None, Fault(status=503), Fault(drop=True), Fault(stream_error=True), Fault(hang=True)],
    ids=["refused", "overloaded", "dropped", "error after prompt_info", "killed"],
)
async def test_failover(fault, stage, stream):
    in_turn = {pool: {"policy": "round_robin"} for pool in ("prefill", "decode")}
    async with rig({"probes": {"interval": 0}}, in_turn, prefills=2, decoders=2) as (
        caller,
        workers,
    ):
        bad = getattr(workers, stage)[0]
        if fault:
            bad.inject(fault, times=None)
        else:
            await bad.stop()
        answers = asyncio.gather(*(caller.text(request(PICTURE), stream) for _ in range(2)))
        if fault:
            await until(lambda: bad.requests)
        if fault and fault.hang:
            await bad.stop()
        assert await answers == [await plain(workers, request(PICTURE))] * 2


async def test_a_worker_that_comes_back_is_used_again():
    async with rig({"probes": {"interval": 0.05, "quarantine": 0}}) as (caller, workers):
        await caller.text(request())
        await workers.decoders[0].stop()
        await caller.refusal(StatusCode.UNAVAILABLE, request())

        async def is_unready():
            return not await caller.health("readiness")

        await until(is_unready)
        assert [await caller.health(name) for name in ("liveness", "", "vllm.Inference")] == [
            True,
            False,
            False,
        ]
        await workers.decoders[0].start()
        await until(lambda: caller.health("readiness"))
        await assert_right(caller, workers, request())


@pytest.mark.parametrize(
    ("fault", "code"),
    [
        ("stream_error", StatusCode.INTERNAL),
        ("drop", StatusCode.UNAVAILABLE),
        ("hang", StatusCode.DEADLINE_EXCEEDED),
    ],
)
async def test_a_stream_that_breaks_after_a_token_is_not_retried(fault, code):
    settings = {"timeouts": {"stream_idle": 0.5}} if fault == "hang" else {}
    async with rig(settings) as (caller, workers):
        workers.decoders[0].inject(Fault(**{fault: True}, after_tokens=2))
        await caller.refusal(code, request(), stream=True)
        assert len(calls(workers.decoders)) == 1


@BOTH_WAYS
async def test_a_lost_embedding_is_encoded_again(stream):
    async with rig(connector="mooncake") as (caller, workers):
        workers.store.receivers.clear()  # so that no push arrives
        await assert_right(caller, workers, request(PICTURE), stream)
        assert [record.status for record in workers.decoders[0].requests] == [500, 500, 200]
        assert len(calls(workers.encoders)) == 2


@BOTH_WAYS
async def test_deadlines(stream):
    async with rig({"timeouts": {"decode": 0.2}, "retries": {"per_request": 0}}) as (
        caller,
        workers,
    ):
        workers.decoders[0].inject(Fault(hang=True))
        assert "decode" in await caller.refusal(StatusCode.DEADLINE_EXCEEDED, request(), stream)
        workers.encoders[0].inject(Fault(hang=True))
        await caller.refusal(StatusCode.DEADLINE_EXCEEDED, request(PICTURE), stream, timeout=0.2)
        await until(lambda: not workers.decoders[0].active + workers.encoders[0].active)


@BOTH_WAYS
async def test_cancelling_aborts_whichever_stage_is_running(stream):
    async with rig(prefills=1) as (caller, workers):
        for [worker] in (workers.encoders, workers.prefills, workers.decoders):
            worker.inject(Fault(hang=True, after_tokens=1))
            call = caller.start(request(PICTURE), stream)
            await until(lambda: worker.active)  # noqa: B023
            if stream and worker.role == "decode":
                await call.read()
            call.cancel()
            await until(lambda: worker.requests[-1].disconnected)  # noqa: B023
            await caller.http.settle()


@pytest.mark.parametrize(
    ("in_message", "in_metadata", "expected"),
    [("a", "b", "a"), ("", "b", "b"), ("", "", None), ("é\n", "", None)],
)
async def test_one_request_id_is_on_every_hop(in_message, in_metadata, expected):
    async with rig(prefills=1) as (caller, workers):
        metadata = [("x-request-id", in_metadata), ("x-data-parallel-rank", "7")]
        call = caller.start(request(PICTURE, request_id=in_message), metadata=metadata)
        await call
        given = (await call.trailing_metadata())["x-request-id"]
        assert given == (expected or given) != ""
        assert workers.encoders[0].requests[0].headers["X-Request-Id"].startswith(given)
        records = calls([*workers.prefills, *workers.decoders])
        (paired,) = {x for r in records for x in (r.headers["x-request-id"], r.body["request_id"])}
        assert paired.startswith(f"{given}-")


async def test_a_drain_finishes_running_calls():
    async with SimulatedFleet(grpc=True, timing=Timing(decode_token=0.02)) as workers:
        config = configured({"listen": {"grpc_port": 0}, **workers.config()})
        proxy = await Proxy(config).__aenter__()
        async with caller_of(proxy.grpc_url) as caller:
            answer = asyncio.create_task(caller.text(request(PICTURE), stream=True))
            await until(lambda: workers.decoders[0].requests)
            await proxy.__aexit__(None)
            assert await answer == await plain(workers, request(PICTURE))
            await caller.refusal(StatusCode.UNAVAILABLE, request())


def test_the_descriptor_is_in_step_with_the_proto(tmp_path):
    folder, fresh = Path(messages.__file__).parent, tmp_path / "fresh.binpb"
    protoc = ["-m", "grpc_tools.protoc", "-I.", f"--descriptor_set_out={fresh}", "inference.proto"]
    subprocess.run([sys.executable, *protoc], cwd=folder, check=True)
    kept = FileDescriptorSet.FromString((folder / "inference.binpb").read_bytes())
    assert FileDescriptorSet.FromString(fresh.read_bytes()) == kept


def test_http_alone_imports_nothing_of_grpc():
    code = """if True:
        import asyncio, sys, epd_proxy.cli
        from tests.support import assert_right, chat, image, rig

        async def main():
            async with rig(prefills=1) as (client, workers):
                await assert_right(client, workers, chat(image()))

        asyncio.run(main())
        words = ("grpc", "protobuf")
        sys.exit([name for name in sys.modules if any(word in name for word in words)] or 0)
    """
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2], check=True)


async def test_odd_struct_values_are_no_internal_error():
    message = request(PICTURE, media_io_kwargs={"video": {"fps": 1e300}})
    async with rig() as (caller, _):
        assert await caller.text(message)
        message.media_io_kwargs["video"].fields.get_or_create("unset")
        details = await caller.refusal(StatusCode.INVALID_ARGUMENT, message)
        assert "media_io_kwargs" in details


@pytest.mark.parametrize("turns", range(4))
async def test_a_cancel_that_comes_as_a_write_ends_is_not_lost(turns):
    class Sink:
        def write(self, data):
            return False

        async def drain(self):
            await written.wait()

    written, worker = asyncio.Event(), SimpleNamespace(read=asyncio.Event().wait)
    stream = _MessageStream([b""], None, worker)
    relaying = asyncio.create_task(stream.relay(Sink(), 120))
    await asyncio.sleep(0.01)
    written.set()
    for _ in range(turns):
        await asyncio.sleep(0)
    relaying.cancel()
    await until(relaying.cancelled)
