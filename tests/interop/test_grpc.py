"""A client generated from vLLM's own inference.proto, through the proxy to Rust frontends."""

import asyncio
import importlib
import math
import secrets
import shutil
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import grpc
import pytest
from aiohttp import web
from yarl import URL

from epd_proxy.wire.grpc import request as grpc_request
from epd_proxy.wire.grpc.layout import put_layout
from tests.interop.parts import MEDIA, b64, picture
from tests.interop.rig import MODEL, counter, keep, kill, listener, only, serving, setting
from tests.interop.test_store import zero
from tests.support import proxy_for

pytestmark = only("rust")
# The tiny model's vision start, its token for an image or a video, and its vision end.
MARKERS = {"MODALITY_IMAGE": [259, 261, 260], "MODALITY_VIDEO": [259, 262, 260]}
BOTH_WAYS = pytest.mark.parametrize("stream", [False, True], ids=["unary", "streamed"])


@pytest.fixture(scope="module")
def vllm(tmp_path_factory):
    """The generated messages and stub."""
    folder = tmp_path_factory.mktemp("generated")
    shutil.copy(setting("EPD_VLLM_PROTO"), folder / "inference.proto")
    flags = ["-I.", "--python_out=.", "--grpc_python_out=.", "inference.proto"]
    subprocess.run([sys.executable, "-m", "grpc_tools.protoc", *flags], cwd=folder, check=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        messages = importlib.import_module("inference_pb2")
        messages.Stub = importlib.import_module("inference_pb2_grpc").InferenceStub
    return messages


def grpc_address(name):
    url = URL(setting(name))
    return f"{url.host}:{url.port + 10}"


def entry(name, address=None):
    return {"url": setting(name), "grpc_url": address or grpc_address(name)}


@asynccontextmanager
async def through_proxy(decoder=None, prefills=(), encoders=None):
    """The gRPC address of a new proxy, whose uuids no store or cache has seen."""
    worker = entry("EPD_DECODE_URL" if prefills else "EPD_PREFILL_DECODE_URL", decoder)
    fleet = {
        "encode": {"workers": encoders or setting("EPD_ENCODER_URLS").split(",")},
        "decode": {"workers": [worker]},
        "cache_epoch": secrets.token_hex(8),
        "resume_streams": True,
    }
    if prefills:
        fleet["prefill"] = {"workers": list(map(entry, prefills)), "policy": "round_robin"}
    settings = {"listen": {"grpc_port": 0}, "media": {"allowed_hosts": "127.0.0.1"}}
    async with proxy_for(settings | {"fleets": {"real": fleet}}) as client:
        yield client.proxy.grpc_url


async def ask(vllm, address, *sources, stream=False, **fields):
    """Token ids, and log probabilities since a few tokens can agree by chance."""
    media = [{"modality": "MODALITY_IMAGE", **source} for source in sources]
    markers = [token for item in media for token in MARKERS[item["modality"]]]
    request = vllm.GenerateRequest(
        token_ids={"ids": [*markers, *b"What do you see?"]},
        media=media,
        temperature=0,
        stopping={"max_new_tokens": 8, "ignore_eos": True},
        response={"output_token_ids": True, "output_logprobs": True},
        **{"model": MODEL} | fields,
    )
    async with grpc.aio.insecure_channel(address) as channel:
        stub = vllm.Stub(channel)
        if stream:
            replies = [reply async for reply in stub.GenerateStream(request)]
        else:
            replies = [await stub.Generate(request)]
    assert replies[0].prompt_info.num_prompt_tokens
    ids = [token for reply in replies for token in reply.outputs.token_ids]
    logprobs = [value for reply in replies for value in reply.outputs.logprobs]
    assert len(ids) == len(logprobs) == 8
    return ids + logprobs


async def plain(vllm, *sources):
    return pytest.approx(await ask(vllm, grpc_address("EPD_PLAIN_URL"), *sources), abs=2e-3)


@BOTH_WAYS
@pytest.mark.parametrize("pictures", [0, 2])
async def test_answers_equal_the_plain_servers(vllm, pictures, stream):
    sources = [{"raw_bytes": picture(), "mime_type": "image/png"} for _ in range(pictures)]
    async with through_proxy() as address:
        assert await ask(vllm, address, *sources, stream=stream) == await plain(vllm, *sources)


@asynccontextmanager
async def tapped(vllm, on_request):
    """The consumer's gRPC address, with `on_request` called just before it gets a message.

    If that returns a number, the stream breaks after so many messages.
    """
    async with grpc.aio.insecure_channel(grpc_address("EPD_PREFILL_DECODE_URL")) as channel:

        def relay(name):
            async def handle(raw, context):
                left = on_request(vllm.GenerateRequest.FromString(raw)) or math.inf
                async for reply in channel.unary_stream(f"/vllm.Inference/{name}")(raw):
                    yield reply
                    if not (left := left - 1):
                        await context.abort(grpc.StatusCode.UNAVAILABLE)

            return grpc.unary_stream_rpc_method_handler(handle)

        methods = {name: relay(name) for name in ("Generate", "GenerateStream")}
        server = grpc.aio.server(
            handlers=[grpc.method_handlers_generic_handler("vllm.Inference", methods)]
        )
        port = server.add_insecure_port("127.0.0.1:0")
        await server.start()
        try:
            yield f"127.0.0.1:{port}"
        finally:
            await server.stop(None)


@BOTH_WAYS
@pytest.mark.parametrize("kind", ["raw_bytes", "data_uri", "url"])
async def test_the_answer_is_right_and_comes_from_the_stored_embedding(vllm, kind, stream):
    store, content = Path(setting("EPD_STORE_DIR")), picture()

    def zero_embedding(request):
        zero(store / f"uuid:{request.media[0].uuid}" / "encoder_cache.safetensors")

    async def download(_):
        return web.Response(body=content, content_type="image/png")

    async with serving(download) as site:
        uri = f"data:image/png;base64,{b64(content)}"
        source = {kind: {"raw_bytes": content, "data_uri": uri, "url": f"{site}/a.png"}[kind]}
        expected = await plain(vllm, {"data_uri": uri})  # vLLM refuses loopback URLs
        async with through_proxy() as address:
            assert await ask(vllm, address, source, stream=stream) == expected
        async with tapped(vllm, zero_embedding) as tap, through_proxy(tap) as address:
            assert await ask(vllm, address, source, stream=stream) != expected


@BOTH_WAYS
async def test_a_workers_status_passes_through(vllm, stream):
    async with through_proxy() as address:
        with pytest.raises(grpc.aio.AioRpcError) as caught:
            await ask(vllm, address, stream=stream, model="other")
    assert caught.value.code() is grpc.StatusCode.NOT_FOUND


@BOTH_WAYS
async def test_a_video_comes_from_its_stored_embedding(vllm, stream):
    store, clip = Path(setting("EPD_STORE_DIR")), (MEDIA / "clip.mp4").read_bytes()
    source = {"modality": "MODALITY_VIDEO", "raw_bytes": clip, "mime_type": "video/mp4"}

    def zero_embedding(request):
        zero(store / f"uuid:{request.media[0].uuid}" / "encoder_cache.safetensors")

    expected = await plain(vllm, source)
    async with through_proxy() as address:
        assert await ask(vllm, address, source, stream=stream) == expected
    async with tapped(vllm, zero_embedding) as tap, through_proxy(tap) as address:
        assert await ask(vllm, address, source, stream=stream) != expected


async def test_a_broken_stream_goes_on(vllm):
    source, cuts = new_picture(), [None, 3]
    async with tapped(vllm, lambda _: cuts.pop()) as tap, through_proxy(tap) as address:
        assert await ask(vllm, address, source, stream=True) == await plain(vllm, source)
    assert not cuts


def new_picture():
    return {"raw_bytes": picture(), "mime_type": "image/png"}


@BOTH_WAYS
async def test_the_decoder_uses_the_prefill_workers_cache(vllm, stream):
    def handed_over():
        return counter(setting("EPD_DECODE_URL"), "vllm:external_prefix_cache_hits_total")

    source, before = new_picture(), await handed_over()
    async with through_proxy(prefills=["EPD_PREFILL_URL"]) as address:
        assert await ask(vllm, address, source, stream=stream) == await plain(vllm, source)
    assert await handed_over() > before


async def test_replies_have_the_fields_that_the_simulator_is_held_to(vllm):
    kept = {}
    for stage, method in (("plain", "GenerateStream"), ("prefill", "Generate")):
        request = vllm.GenerateRequest(
            model=MODEL,
            token_ids={"ids": [*b"What?"]},
            temperature=0,
            stopping={"max_new_tokens": 1},
            response={"output_token_ids": True},
        )
        if stage == "prefill":
            request.kv.kv_transfer_params.update({"do_remote_decode": True})
        raw = request.SerializeToString()
        async with grpc.aio.insecure_channel(grpc_address(f"EPD_{stage.upper()}_URL")) as channel:
            replies = [r async for r in channel.unary_stream(f"/vllm.Inference/{method}")(raw)]
        finish = vllm.GenerateResponse.FromString(replies[-1]).outputs.finish_info
        assert finish.HasField("kv_transfer_params") == (stage == "prefill")
        kept[stage] = {"method": method, "request": b64(raw), "replies": list(map(b64, replies))}
    keep("grpc", kept)


async def test_a_killed_prefill_worker_costs_no_request(vllm):
    sources, process = [new_picture() for _ in range(6)], listener(setting("EPD_SPARE_PREFILL_URL"))
    async with through_proxy(prefills=["EPD_PREFILL_URL", "EPD_SPARE_PREFILL_URL"]) as address:
        for each in [process, *process.children(recursive=True)]:
            each.suspend()
        calls = [asyncio.create_task(ask(vllm, address, source)) for source in sources]
        await asyncio.wait(calls, return_when=asyncio.FIRST_COMPLETED)
        kill(process)
        assert await asyncio.gather(*calls) == [await plain(vllm, source) for source in sources]


@pytest.mark.parametrize("prefills", [(), ("EPD_PREFILL_URL",)], ids=["E+PD", "E+P+D"])
@pytest.mark.parametrize("frontend", ["rust", "python"])
async def test_later_stages_get_only_the_layout(vllm, monkeypatch, prefills, frontend):
    if "prompt_media" not in vllm.ResponseOptions.DESCRIPTOR.fields_by_name:
        pytest.skip("this release gives no layouts")
    laid_out = []
    monkeypatch.setattr(
        grpc_request, "put_layout", lambda *given: laid_out.append(put_layout(*given))
    )
    encoder = entry("EPD_ENCODER_URLS") if frontend == "rust" else setting("EPD_SPARE_ENCODER_URL")
    first, second = ({"raw_bytes": picture()} for _ in range(2))
    async with through_proxy(prefills=prefills, encoders=[encoder]) as address:
        for sources in ([first], [first], [first, second]):
            assert await ask(vllm, address, *sources) == await plain(vllm, *sources)
    assert len(laid_out) == 3 * (1 + len(prefills))
