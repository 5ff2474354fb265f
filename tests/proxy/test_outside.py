"""Ways of clients, balancers and workers that the proxy must go along with."""

import asyncio
import base64
from contextlib import asynccontextmanager

import anthropic
import openai
import pytest
from aiohttp import web

from epd_proxy.config.schema import WorkerConfig
from epd_proxy.fleet.worker import WorkerState
from epd_proxy.testing import Fault, SimulatedFleet, Timing, picture
from tests.proxy.test_models import LOAD
from tests.proxy.test_resume import assert_unbroken
from tests.streams import BODIES
from tests.support import (
    CHAT,
    assert_right,
    calls,
    chat,
    fleet_of,
    image,
    merged,
    open_stream,
    parts_of,
    probed,
    proxy_for,
    rig,
    scripted,
    token,
    video,
)


async def test_large_cookies_and_tokens_are_served():
    headers = {"Cookie": "a=" + "b" * 12_000, "Authorization": "Bearer " + "c" * 9000}

    async def worker(request):
        return web.json_response({"choices": []})

    async with (
        scripted(worker) as url,
        proxy_for(fleet_of(decode=url) | {"auth": {"api_keys": "c" * 9000}}) as client,
    ):
        assert (await client.post(chat(), headers=headers)).status == 200


async def test_the_official_clients_find_the_model_and_the_request_id():
    async with rig(model="org/m") as (client, _):
        async with openai.AsyncOpenAI(base_url=f"{client.url}/v1", api_key="-") as api:
            assert (await api.models.retrieve("org/m")).id == "org/m"
            with pytest.raises(openai.NotFoundError, match="no such model"):
                await api.models.retrieve("other")
        async with anthropic.AsyncAnthropic(base_url=client.url, api_key="-") as api:
            asked = {"max_tokens": 1, "messages": [{"role": "user", "content": "Hi"}]}
            named = {"extra_headers": {"X-Request-Id": "r1"}}
            assert (await api.messages.create(model="org/m", **asked, **named))._request_id == "r1"
            with pytest.raises(anthropic.NotFoundError) as caught:
                await api.messages.create(model="other", **asked, **named)
            assert caught.value.request_id == "r1"


@pytest.mark.parametrize(("given", "root"), [("/llm", "/llm"), ("a/b/", "/a/b")])
async def test_a_root_path_covers_the_api_and_the_page(given, root):
    async with rig({"listen": {"root_path": given}}) as (client, _):
        for prefix in (root, ""):
            assert (await client.post(chat(image(), stream=True), prefix + CHAT)).text
            for path in ("/health", "/v1/models/m", "/metrics", "/inference/v1/render_fingerprint"):
                assert (await client.get(prefix + path)).status == 200
            assert (await client.get(f"{prefix}/status?data")).json["level"] == "well"
        for home in (root, f"{root}/"):
            async with client.session.get(client.url + home) as page:
                assert (page.status, page.url.path) == (200, f"{root}/status")
        assert (await client.get(f"{root}x/health")).status == 404
        page = {"Origin": "https://other.example"}
        assert (await client.post({}, f"{root}/start_profile", page)).status == 403


async def test_a_downloaded_picture_has_the_type_of_its_bytes():
    async def host(request):
        return web.Response(
            body=base64.b64decode(picture().partition(",")[2]), content_type="image/jpg"
        )

    async with (
        scripted(host) as site,
        rig({"media": {"allowed_hosts": "127.0.0.1"}}) as (client, fleet),
    ):
        block = {"type": "image", "source": {"type": "url", "url": f"{site}/a"}}
        await client.post(chat(block, max_tokens=1), "/v1/messages")
        assert parts_of(fleet.decoders[0].requests[0])[0]["source"]["media_type"] == "image/png"


async def test_no_request_ends_on_a_mixture_of_forms(monkeypatch):
    async with rig() as (client, fleet):
        await assert_right(client, fleet, chat(image(), video()))
        monkeypatch.setattr("epd_proxy.wire.encoder.is_exact", lambda kind, _: kind == "video")
        await assert_right(client, fleet, chat(image(1), video()))
        monkeypatch.setattr("epd_proxy.wire.encoder.is_exact", lambda kind, _: kind == "image")
        fleet.decoders[0].inject(Fault(status=400))
        await assert_right(client, fleet, chat(image(2), video(2)))
        assert [r.status for r in fleet.decoders[0].requests] == [200, 200, 400, 200]


async def test_a_decoder_gets_raw_media_if_prefill_hands_nothing_over(monkeypatch):
    monkeypatch.setattr("epd_proxy.testing.leases.grant", lambda *_: None)
    async with rig(prefills=1) as (client, fleet):
        await assert_right(client, fleet, chat(image()))
        assert [parts_of(r)[0]["type"] for r in fleet.decoders[0].requests] == ["image_url"]


@pytest.mark.parametrize("models", [[], ["m"]])
@pytest.mark.parametrize("prefills", [0, 2])
@pytest.mark.parametrize("parts", [(), (image(),)], ids=["text", "picture"])
async def test_an_adapter_that_workers_load_on_demand(models, prefills, parts):
    async with SimulatedFleet(
        prefills=prefills, decoders=3, timing=Timing(decode_token=0.005)
    ) as fleet:
        for worker in (*fleet.prefills, *fleet.decoders, fleet.plain):
            worker.model.on_demand = ["late"]
        spread = {"models": models, "decode": {"policy": "round_robin"}}
        async with proxy_for(merged(fleet.config(), {"fleets": {"sim": spread}})) as client:
            await probed(client.proxy)  # The lists must be from before the adapter is loaded.
            await assert_right(client, fleet, body := chat(*parts, model="late"))
            await client.get("/v1/models")
            await asyncio.gather(*(assert_right(client, fleet, body) for _ in range(6)))
            assert all(worker.requests for worker in fleet.decoders)
            assert sum(worker.stats.encodes for worker in fleet.prefills + fleet.decoders) == 0
            assert (await client.post(chat(*parts, model="typo"))).status == 404


@asynccontextmanager
async def on_demand(names, settings, **options):
    async with SimulatedFleet(**options) as fleet:
        for worker in fleet.decoders:
            worker.model.on_demand = names
        whole = merged(fleet.config(), {"fleets": {"sim": settings}})
        whole["fleets"]["sim"].pop("api_key", None)
        async with proxy_for(whole) as client:

            async def status(model, key="right", url=""):
                body, headers = chat(model=model, max_tokens=1), {"Authorization": f"Bearer {key}"}
                return (await client.post(body, url + CHAT, headers)).status

            client.status = status
            yield client, fleet


async def test_a_worker_that_lacks_one_adapter_still_loads_others_on_demand():
    settings = {"models": ["m"], "decode": {"policy": "round_robin"}}
    async with on_demand(["late", "late2"], settings, decoders=3) as (client, fleet):
        first = fleet.decoders[0]
        assert await client.status("late") == 200
        await client.post({"lora_name": "own", "lora_path": "/x"}, first.url + LOAD)
        await client.status("late2", url=first.url)
        await client.get("/v1/models")
        assert {await client.status("own") for _ in range(6)} == {200}
        assert [r.status for r in calls(fleet.decoders)].count(404) == 2
        for worker in fleet.decoders:
            worker.requests.clear()
        assert {await client.status("late2") for _ in range(9)} == {200}
        assert [len(worker.requests) for worker in fleet.decoders] == [3, 3, 3]
        await first.stop()
        assert await client.status("late2") == 200


def test_a_workers_refusals_of_models_expire_and_are_bounded():
    worker = WorkerState("f", "decode", WorkerConfig(url="http://d"), 0, print)
    for number in range(1025):
        worker.refused_model(f"a{number}", 0)
    asked = [("a0", 1), ("a1", 59), ("a1", 60), ("b", 1)]
    assert [worker.lacks_model(*each) for each in asked] == [False, True, False, False]


async def test_many_adapters_are_first_used_at_once():
    names = [f"a{number}" for number in range(40)]
    async with on_demand(names, {"models": ["m"]}) as (client, _):
        assert set(await asyncio.gather(*map(client.status, names))) == {200}


@pytest.mark.parametrize("limits", [{"_MAX_LOOKUPS": 0}, {"_LOADS_AT_ONCE": 0, "_LOAD_SECONDS": 0}])
async def test_a_name_that_cannot_be_looked_up_is_unavailable_and_not_unknown(monkeypatch, limits):
    for name, value in limits.items():
        monkeypatch.setattr(f"epd_proxy.fleet.catalog.{name}", value)
    async with on_demand(["late"], {"models": ["m"]}) as (client, _):
        assert [await client.status(name) for name in ("late", "m")] == [503, 200]


async def test_a_wrong_key_does_not_hide_an_adapter_that_is_loaded_on_demand():
    async with on_demand(["a", "b"], {"models": ["m"]}, api_key="right") as (client, _):
        together = await asyncio.gather(client.status("a", "wrong"), client.status("a"))
        await client.status("b", "wrong")
        assert (together[1], await client.status("b")) == (200, 200)


@pytest.mark.parametrize(("first", "expected"), [(404, 404), (429, 200), (500, 200)])
async def test_only_a_404_is_remembered_of_a_name(first, expected):
    statuses, cards = [first], [{"id": "m"}]

    async def worker(request):
        if request.method == "GET":
            return web.json_response({"data": cards})
        if (await request.json()).get("model") == "late":
            if statuses:
                return web.json_response({}, status=statuses.pop())
            cards.append({"id": "late", "parent": "m"})
        return web.json_response({"choices": []})

    async with scripted(worker, refuses_probes=False) as url:
        settings = merged(fleet_of(decode=url), {"fleets": {"f": {"models": ["m"]}}})
        async with proxy_for(settings) as client:
            await client.post(chat(model="late"))
            assert (await client.post(chat(model="late"))).status == expected


async def test_a_replica_that_never_saw_it_loaded_survives_its_only_holder():
    async with SimulatedFleet(decoders=2) as fleet:
        for worker in (*fleet.decoders, fleet.plain):
            worker.model.on_demand = ["late"]
        fleet.decoders[0]._engine.loaded.add("late")
        async with proxy_for(fleet.config()) as client:
            await assert_right(client, fleet, body := chat(image(), model="late"))
            await fleet.decoders[0].stop()
            await assert_right(client, fleet, body)


async def test_only_the_first_resume_tries_ids_on_workers_that_ignore_them():
    async with rig(fleet={"resume_streams": True}) as (client, fleet):
        for expected in (3, 2):
            fleet.decoders[0].requests.clear()
            fleet.decoders[0].inject(Fault(drop=True, after_tokens=3))
            await assert_unbroken(client, fleet, BODIES[CHAT](None))
            assert sum(record.path == CHAT for record in calls(fleet.decoders)) == expected


async def test_a_stream_is_not_resumed_under_a_models_own_penalty():
    asked = []

    async def worker(request):
        asked.append(request.path)
        if request.path.endswith("/render"):
            return web.json_response({"sampling_params": {"presence_penalty": 1.5}})
        await (stream := await open_stream(request)).write(token("a"))
        return stream

    async with scripted(worker, refuses_probes=False) as url:
        settings = merged(fleet_of(decode=url), {"fleets": {"f": {"resume_streams": True}}})
        async with proxy_for(settings) as client:
            assert (await client.post(chat(stream=True))).error["code"] == 502
            assert (asked.count(CHAT), "/tokenize" in asked) == (1, False)
