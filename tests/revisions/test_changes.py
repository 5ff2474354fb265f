"""Workers whose weights or media options change, behind proxies with default settings."""

import asyncio
import base64
import io
import logging
from contextlib import asynccontextmanager

import pytest
from PIL import Image

from epd_proxy.revisions import survey, surveyor
from epd_proxy.revisions.probe import Probe
from epd_proxy.testing import Fault, SimulatedFleet, picture
from epd_proxy.wire.media import Media
from tests.support import (
    CHAT,
    assert_right,
    calls,
    chat,
    image,
    merged,
    parts_of,
    probed,
    proxy_for,
    rig,
    until,
)

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
LAYOUTS = pytest.mark.parametrize("prefills", [0, 1], ids=["E+PD", "E+P+D"])
PROBES = "epd-probe-"


def body_for(path, seed=0, size=448, **fields):
    url = picture(seed, size, size)
    if path == RESPONSES:
        content = [{"type": "input_image", "image_url": url}]
        return {"model": "m", "input": [{"role": "user", "content": content}], **fields}
    if path == MESSAGES:
        source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
        messages = [{"role": "user", "content": [{"type": "image", "source": source}]}]
        return {"model": "m", "max_tokens": 16, "messages": messages, **fields}
    return chat(image(seed, size), **fields)


async def say(client, path=CHAT, url="", **options):
    reply = await client.post(body_for(path, **options), url + path)
    assert reply.status == 200, reply.raw
    if path == CHAT:
        return reply.text
    return (reply.json["output"][0] if path == RESPONSES else reply.json)["content"][0]["text"]


async def assert_plain(client, fleet, **options):
    for path in (CHAT, RESPONSES, MESSAGES):
        assert await say(client, path, **options) == await say(
            client, path, fleet.plain.url, **options
        )


def everyone(fleet):
    return [*fleet.encoders, *fleet.prefills, *fleet.decoders, fleet.plain]


async def restart(workers, **model):
    for worker in workers:
        vars(worker.model).update(model)
        await worker.start()


async def noticed(*clients):
    """Waits until the proxies see a simulated restart, which shows only in the start time."""

    def knows(worker, by_url):
        return by_url[worker.url]._engine.started_at in worker.start_times

    for client in clients:
        by_url = {worker.url: worker for worker in everyone(client.workers)}
        workers = client.proxy._server.runtime.fleets.workers()
        await until(lambda: all(knows(worker, by_url) for worker in workers))  # noqa: B023
        await probed(client.proxy)


@asynccontextmanager
async def proxy_of(fleet, **settings):
    async with proxy_for(merged(fleet.config(), settings)) as client:
        client.workers = fleet
        yield client


@asynccontextmanager
async def serving(settings=None, **options):
    async with SimulatedFleet(**options) as fleet, proxy_of(fleet, **settings or {}) as client:
        yield client, fleet


def uuids(fleet):
    return {part.get("uuid") for record in calls(fleet.encoders) for part in parts_of(record)}


def consumers_encodes(fleet):
    return sum(worker.stats.encodes for worker in fleet.prefills + fleet.decoders)


@pytest.fixture(autouse=True)
def _quick_polls(monkeypatch):
    monkeypatch.setattr("epd_proxy.fleet.polls._IDLE_POLL_SECONDS", 0.1)
    monkeypatch.setattr("epd_proxy.scheduling.readings._USUAL_INTERVAL", 0.2)


@LAYOUTS
@pytest.mark.parametrize("noise", [0, 0.02])
async def test_new_weights_a_rollback_and_a_new_proxy(prefills, noise):
    async with serving(prefills=prefills, noise=noise) as (client, fleet):
        for weights, encoded in (("", 2), ("new", 4), ("newer", 6), ("", 6), ("new", 6)):
            await restart(everyone(fleet), vision=weights)
            await noticed(client)
            await assert_plain(client, fleet)
            async with proxy_of(fleet) as restarted:
                await assert_plain(restarted, fleet)
            assert (len(fleet.store), consumers_encodes(fleet)) == (encoded, 0)


async def test_a_restart_is_noticed_by_the_very_next_request():
    async with serving({"probes": {"interval": 0}}) as (client, fleet):
        for weights in ("", "new", "newer"):
            await restart(everyone(fleet), vision=weights)
            await assert_plain(client, fleet)


@LAYOUTS
async def test_ten_restarts_with_the_same_weights_rename_nothing(prefills):
    async with serving(prefills=prefills, noise=0.02) as (client, fleet):
        for _ in range(11):
            await assert_plain(client, fleet)
            await restart(everyone(fleet))
            await noticed(client)
        assert (len(calls(fleet.encoders)), consumers_encodes(fleet)) == (2, 0)


@pytest.mark.parametrize("is_emptied", [True, False])
async def test_a_lower_max_pixels_kills_no_engine_behind_two_replicas(is_emptied):
    async with serving() as (first, fleet), proxy_of(fleet) as second:
        await assert_plain(first, fleet)
        await restart(everyone(fleet), max_pixels=224 * 224)
        if is_emptied:
            fleet.store.clear()
        await noticed(first, second)
        for client in (second, first):
            await assert_plain(client, fleet)
        assert not any(worker.dead for worker in everyone(fleet))
        assert consumers_encodes(fleet) == 0


@pytest.mark.parametrize(
    "change",
    [{"vision": "new", "language": "new"}, {"language": "new"}, {"max_pixels": 224 * 224}],
    ids=["weights", "language", "max_pixels"],
)
@pytest.mark.parametrize("order", [1, -1], ids=["encoders first", "decoders first"])
@pytest.mark.parametrize("prefills", [0, 2], ids=["E+PD", "E+P+D"])
@pytest.mark.parametrize("connector", ["shared_storage", "pull", "mooncake"])
async def test_a_rolling_update_mixes_nothing(connector, prefills, order, change):
    options = {"encoders": 2, "prefills": prefills, "decoders": 2, "connector": connector}
    async with serving(**options) as (client, fleet):
        cases = [{"path": path, "seed": seed} for path in (CHAT, MESSAGES) for seed in range(3)]
        old = [await say(client, url=fleet.plain.url, **case) for case in cases]
        await restart([fleet.plain], **change)
        new = [await say(client, url=fleet.plain.url, **case) for case in cases]
        assert set(old).isdisjoint(new)
        assert await asyncio.gather(*(say(client, **case) for case in cases)) == old
        for worker in everyone(fleet)[:-1][::order]:
            await restart([worker], **change)
            await noticed(client)
            answers = await asyncio.gather(*(say(client, **case) for case in cases))
            assert all(said in either for said, *either in zip(answers, old, new, strict=True))
        assert answers == new
        assert not any(worker.dead for worker in everyone(fleet))
        assert (await client.get("/status?data")).json["level"] == "well"


async def test_the_page_and_the_log_name_a_worker_that_differs(caplog):
    async with serving(decoders=2) as (client, fleet):
        await say(client)
        await restart([odd := fleet.decoders[1]], vision="new")
        await noticed(client)
        odd.requests.clear()
        loaded = odd.stats.embeddings_loaded
        for seed in range(12):
            await say(client, seed=seed)
        status = (await client.get("/status?data")).json
    assert {part["type"] for record in odd.requests for part in parts_of(record)} == {"image_url"}
    assert odd.stats.embeddings_loaded == loaded
    assert (status["level"], f"differ: {odd.url} differs" in status["summary"]) == (
        "degraded",
        True,
    )
    assert [row["revision"] for row in status["workers"]] == ["verified", "verified", "differs"]
    assert f"{odd.url} shares no request" in caplog.text


async def test_a_change_without_a_sign_is_found_by_the_next_probe(monkeypatch):
    monkeypatch.setattr(survey, "RENEW_SECONDS", 0.2)
    async with serving({"probes": {"interval": 0.1}}, prefills=1) as (client, fleet):
        old = await say(client)
        for worker in everyone(fleet):
            worker.model.vision = "new"
        await restart([fleet.plain])

        async def is_new():
            return await say(client) != old and parts_of(fleet.prefills[0].requests[-1])[0].get(
                "image_embeds"
            )

        await until(is_new)
        await assert_plain(client, fleet)


async def test_noise_renames_nothing_however_often_the_workers_are_probed(monkeypatch, caplog):
    monkeypatch.setattr(survey, "RENEW_SECONDS", 0)
    caplog.set_level(logging.WARNING)
    async with serving({"probes": {"interval": 0.02}}, prefills=1, noise=0.05) as (client, fleet):

        async def is_probed_often():
            await say(client, size=64)
            return sum(each.path == "/version" for each in fleet.encoders[0].probes) > 30

        await until(is_probed_often, 60)
        assert (len(uuids(fleet)), consumers_encodes(fleet), caplog.text) == (1, 0, "")


async def test_an_idle_or_plain_fleet_is_left_alone(monkeypatch):
    monkeypatch.setattr(survey, "RENEW_SECONDS", 0)
    async with rig({"probes": {"interval": 0.02}}) as (_, fleet):
        await until(lambda: sum(each.path == "/health" for each in fleet.decoders[0].probes) > 10)
        assert sum(each.path == "/version" for each in fleet.decoders[0].probes) == 1
    async with rig(encoders=0, decoders=2) as (client, fleet):
        await say(client)
        assert {each.path for each in fleet.decoders[0].probes} <= {"/health", "/metrics"}


async def test_a_name_stays_taken_when_its_stored_picture_is_lost():
    async with serving() as (client, fleet):
        await say(client)
        for name in [name for name in fleet.store.embeddings._entries if PROBES in name]:
            fleet.store.embeddings.pop(name)
        await restart(everyone(fleet), vision="new")
        await noticed(client)
        await assert_plain(client, fleet)
        await restart(everyone(fleet))
        async with proxy_of(fleet) as restarted:
            await assert_plain(restarted, fleet)


async def test_an_adapter_that_is_loaded_again_gets_new_embeddings():
    async with serving({"auth": {"admin_key": "a"}}) as (client, fleet):
        for weights, encoded in (("one", 2), ("two", 4), ("one", 4)):
            adapter = {"lora_name": "x", "lora_path": "/x", "weights": weights}
            path = "/v1/load_lora_adapter"
            await restart([fleet.plain])
            for url in (fleet.plain.url + path, f"{path}?encoders=true"):
                assert (await client.post(adapter, url, {"X-API-Key": "a"})).status == 200
            await assert_plain(client, fleet, model="x")
            names = [name for name in fleet.store.embeddings._entries if PROBES not in name]
            assert (len(names), consumers_encodes(fleet)) == (encoded, 0)


async def test_an_adapter_that_is_loaded_on_the_workers_after_a_restart_does_too():
    async with serving() as (client, fleet):
        for weights in ("one", "two"):
            await restart(everyone(fleet))
            await noticed(client)
            for worker in everyone(fleet):
                worker.model.adapters["x"] = ("/x", weights)
            await assert_plain(client, fleet, model="x")


@pytest.mark.parametrize("fault", [{"hang": True}, {"status": 503}, {"drop": True}])
@pytest.mark.parametrize("stage", ["encoders", "prefills", "decoders"])
async def test_a_worker_that_cannot_be_probed_shares_nothing(monkeypatch, stage, fault):
    for module in (survey, surveyor):
        monkeypatch.setattr(module, "WAIT_SECONDS", 0.3)
    async with SimulatedFleet(prefills=1) as fleet:
        (odd,) = getattr(fleet, stage)
        odd.inject(Fault(only=PROBES, **fault), times=None)
        if stage != "decoders":
            odd.model.vision = "new"
        async with proxy_of(fleet) as client:
            await assert_plain(client, fleet)
            assert not calls(fleet.encoders)
            assert stage == "encoders" or not calls(fleet.prefills)


async def test_workers_whose_key_we_lack_go_by_their_signals():
    async with serving(api_key="k") as (client, fleet):
        key = {"Authorization": "Bearer k"}
        assert (await client.post(chat(image()), headers=key)).status == 200
        status = (await client.get("/status?data")).json
        assert {row["revision"] for row in status["workers"]} == {"unverified"}
        await restart(everyone(fleet), max_pixels=224 * 224)
        await noticed(client)
        assert (await client.post(chat(image()), headers=key)).status == 200
        assert (len(uuids(fleet)), consumers_encodes(fleet)) == (2, 0)


async def test_a_mismatch_with_no_safe_route_is_a_503_that_says_so():
    async with SimulatedFleet(engine="sglang", prefills=1) as fleet:
        fleet.decoders[0].model.path = "/models/other"
        async with proxy_of(fleet) as client:
            reply = await client.post(chat())
    assert (reply.status, "different weights" in reply.error["message"]) == (503, True)


async def test_a_retry_starts_over_on_another_revision_but_a_resume_does_not():
    settings = {"fleets": {"sim": {"resume_streams": True, "decode": {"policy": "affinity"}}}}
    async with SimulatedFleet(decoders=2) as fleet:
        await restart([fleet.decoders[1]], language="new")
        async with proxy_of(fleet, **settings) as client:
            await say(client)
            (first,) = [worker for worker in fleet.decoders if worker.requests]
            (other,) = set(fleet.decoders) - {first}
            first.inject(Fault(status=503))
            assert await say(client) == await say(client, url=other.url)
            await until(lambda: not client.proxy._server.runtime.fleets.pools()[1].has_backoffs)
            first.inject(Fault(drop=True, after_tokens=3), times=None)
            asked = len(other.requests)
            assert (await client.post(body_for(CHAT, stream=True))).error["code"] == 502
            assert len(other.requests) == asked


async def test_an_embedding_that_has_killed_a_consumer_is_not_sent_again():
    async with SimulatedFleet() as fleet:
        publish = fleet.store.embeddings.put
        fleet.store.embeddings.put = lambda name, entry: publish(name, entry | {"tokens": 1})
        async with proxy_of(fleet, probes={"interval": 0.1}) as client:
            await until(lambda: fleet.decoders[0].dead)
            await probed(client.proxy)
            await restart(fleet.decoders)
            await noticed(client)
            await until(lambda: client.proxy._server.runtime.fleets.pools()[1].up)
            await assert_plain(client, fleet)
            assert not fleet.decoders[0].dead


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "GIF", "WEBP", "BMP", "TIFF", "AVIF"])
def test_a_picture_that_carries_its_name_has_the_same_pixels(kind):
    for width in (30, 31, 32, 33):
        Image.effect_noise((width, 32), 50).convert("RGB").save(file := io.BytesIO(), kind)
        media = Media("", "image", "image_url", {})
        media.data, media.is_named_in_file = base64.b64encode(file.getvalue()), True
        named = media.as_base64("ab" * 32)
        data = base64.b64decode(named.data + named.suffix.encode(), validate=True)
        assert data.startswith(file.getvalue())
        assert data.endswith(b"ab" * 32)
        assert Image.open(io.BytesIO(data)).tobytes() == Image.open(file).tobytes()


@pytest.mark.parametrize(("before", "after"), [(1280, 1250), (1250, 1280)])
async def test_a_small_change_of_max_pixels_is_noticed(before, after):
    body = chat({"type": "image_url", "image_url": {"url": picture(0, 1600, 1200)}})
    async with serving() as (client, fleet):
        for tokens in (before, after):
            await restart(everyone(fleet), max_pixels=tokens * 28 * 28)
            await noticed(client)
            await assert_right(client, fleet, body)


async def test_a_quick_restart_of_an_idle_fleet_is_noticed(monkeypatch):
    monkeypatch.setattr("epd_proxy.fleet.polls._IDLE_POLL_SECONDS", 1e9)
    async with serving({"probes": {"interval": 600}}) as (client, fleet):
        await say(client)
        before = len(probes := fleet.encoders[0].probes)
        # By then the request's own connections have expired.
        await until(lambda: sum(each.path == "/health" for each in probes[before:]) >= 2)
        await restart(everyone(fleet), vision="new")
        await assert_plain(client, fleet)


async def test_workers_without_a_start_time_are_believed_while_their_alarms_are_true(monkeypatch):
    for module in ("fleet.polls", "revisions.probe"):
        monkeypatch.setattr(f"epd_proxy.{module}.read_start_time", lambda text: None)
    async with serving() as (client, fleet):
        for number in range(6):
            await restart(everyone(fleet), vision=f"v{number}")
            await assert_plain(client, fleet)
            await probed(client.proxy)


async def test_doubt_about_one_worker_does_not_mix_others_that_are_known_to_differ():
    async with SimulatedFleet(engine="sglang", prefills=1, decoders=2) as fleet:
        await restart(fleet.decoders, path="/models/other", language="new")
        async with proxy_of(fleet) as client:
            assert (await client.post(chat())).status == 503
            await fleet.decoders[1].stop()
            assert {(await client.post(chat())).status for _ in range(4)} == {503}


async def test_a_passing_failure_does_not_let_other_weights_in():
    async with SimulatedFleet(decoders=2) as fleet:
        await restart([odd := fleet.decoders[1]], vision="new")
        odd.inject(Fault(only=PROBES))
        odd.inject(Fault(only=PROBES, status=500), times=4)
        async with proxy_of(fleet) as client:
            await probed(client.proxy)
            status = (await client.get("/status?data")).json
    assert [row["revision"] for row in status["workers"]] == ["verified", "verified", "differs"]


async def test_a_resume_waits_for_the_probe_of_a_worker_that_has_just_restarted():
    settings = {"fleets": {"sim": {"resume_streams": True}}}
    async with serving(settings, decoders=2) as (client, fleet):
        expected = await say(client, url=fleet.plain.url)
        for worker in fleet.decoders:
            worker.inject(Fault(hang=True, after_tokens=3))
        stream = client.start(body_for(CHAT, stream=True))
        await until(lambda: any(each.reply for each in client.proxy._server.runtime.driver.running))
        first, other = sorted(fleet.decoders, key=lambda worker: not worker.requests)
        other.heal()
        other.inject(Fault(only=PROBES, delay=0.3))
        await restart([other])
        await first.stop()
        assert (await stream).text.startswith(expected)


async def test_media_skips_the_prefill_pool_where_videos_are_pruned(monkeypatch):
    async def with_manifest(probe, worker, path):
        manifest = b'{"manifest": {"flags": {"video_pruning_rate": 0.5}}}'
        return manifest if path.endswith("fingerprint") else await get(probe, worker, path)

    get = Probe._get
    monkeypatch.setattr(Probe, "_get", with_manifest)
    async with rig(prefills=1) as (client, fleet):
        await assert_right(client, fleet, chat(image()))
        assert calls(fleet.prefills) == []
        await assert_right(client, fleet, chat())
        assert len(calls(fleet.prefills)) == 1
