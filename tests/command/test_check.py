"""`epd-proxy check`, on simulated fleets that are set up rightly and wrongly."""

import asyncio
import json
import re
from contextlib import AsyncExitStack

import pytest
from aiohttp import web

from epd_proxy.cli import main
from epd_proxy.testing import Fault, SimulatedFleet
from tests.support import client_of, fleet_of, merged, scripted


@pytest.fixture
def check(tmp_path, capsys, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)

    async def run(settings, *flags):
        (tmp_path / "p.yaml").write_text(json.dumps(settings))
        status = await asyncio.to_thread(main, ["check", "-c", f"{tmp_path}/p.yaml", *flags])
        return status, " ".join(" ".join(capsys.readouterr()).split())

    return run


async def test_a_file_alone(check):
    assert await check(fleet_of(decode="http://d")) == (
        0,
        "The configuration is valid. Fleet f: 1 decode",
    )
    assert (await check({"fleet": {}}))[0] == 2


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"prefills": 2}, "takes json, base64, raw"),
        ({"connector": "mooncake"}, "takes json, base64, raw"),
        ({"connector": "pull", "forms": ("base64",)}, "takes base64, raw"),
        ({"forms": ()}, "takes raw; uses the stored embedding"),
        ({"metadata": False}, "(the model has no metadata); uses the stored embedding"),
    ],
)
async def test_a_sound_fleet(check, options, expected):
    async with SimulatedFleet(encoders=2, decoders=2, **options) as fleet:
        status, output = await check(fleet.config(), "--live")
        assert (status, output.count(expected)) == (0, 3), output
        assert all(len(w.requests) for w in fleet.encoders + fleet.prefills + fleet.decoders)


@pytest.mark.parametrize(
    ("ours", "theirs", "expected"),
    [
        ({}, {}, "does not find the embedding Give both the same shared_storage_path"),
        ({"metadata": False}, {"metadata": False}, "encodes raw media a second time"),
        ({}, {"model": "other"}, "serves other, not m"),
        ({}, {"api_key": "k"}, "api_key"),
    ],
)
async def test_an_encoder_that_does_not_belong(check, ours, theirs, expected):
    async with SimulatedFleet(**ours) as fleet, SimulatedFleet(**theirs) as other:
        pools = fleet_of(encode=other.encoders[0].url, decode=fleet.decoders[0].url)
        status, output = await check(pools, "--live")
        assert (status, expected in output) == (1, True), output


def in_front_of(worker, cards=({"id": "m"},), change=lambda body: body):
    """A worker with another list of models. `change` alters a body, or returns a refusal."""

    async def answer(request):
        if request.method == "GET":
            return web.json_response({"data": cards})
        if isinstance(body := change(await request.json()), str):
            return web.json_response({"error": {"message": body}}, status=400)
        async with client_of(worker.url) as client:
            reply = await client.post(body)
        return web.json_response(reply.json, status=reply.status)

    return scripted(answer)


@pytest.mark.parametrize(
    ("is_shared", "expected"),
    [(True, "takes sound, but no pictures; uses the"), (False, "encodes raw media a second time")],
)
async def test_a_model_for_sound_alone(check, is_shared, expected):
    def refuse_pictures(body):
        return "At most 0 image(s)" if "image_url" in str(body) else body

    async with SimulatedFleet() as fleet, SimulatedFleet() as other:
        encoder = (fleet if is_shared else other).encoders[0]
        async with in_front_of(encoder, change=refuse_pictures) as url:
            pools = fleet_of(encode=url, decode=fleet.decoders[0].url)
            status, output = await check(pools, "--live")
    assert (status, expected in output) == (int(not is_shared), True), output


@pytest.mark.parametrize("stage", ["encode", "prefill", "decode"])
async def test_a_dp_size_that_is_too_large(check, stage):
    async with SimulatedFleet(prefills=1, dp_size=2) as fleet:
        config = fleet.config()
        pool = config["fleets"]["sim"][stage]
        (worker,) = getattr(
            fleet, {"encode": "encoders", "prefill": "prefills"}.get(stage, "decoders")
        )
        pool["workers"] = [{"url": worker.url, "dp_size": 3}]
        status, output = await check(config, "--live")
    assert (status, output.count("FAIL")) == (1, 1), output
    assert f"{worker.url} dp_size 3 is too large" in output


@pytest.mark.parametrize(
    ("card", "options", "models", "expected"),
    [
        ({"parent": "m"}, {}, [], "a works on the embeddings of m"),
        ({"parent": "m"}, {}, ["a", "m"], "a works on the embeddings of m"),
        ({"parent": "m"}, {"tower": 1}, [], "--enable-tower-connector-lora"),
        ({}, {}, [], "one --served-model-name"),
    ],
)
async def test_a_name_that_the_encoder_lacks(check, card, options, models, expected):
    def as_base(body):  # Options change an embedding's name, as an adapter for the tower does.
        renamed = {"mm_processor_kwargs": options} if options and body["model"] == "a" else {}
        return {**body, **renamed, "model": "m"}

    cards = [{"id": "m"}, {"id": "a", **card}]
    async with SimulatedFleet() as fleet, in_front_of(fleet.decoders[0], cards, as_base) as url:
        pools = fleet_of(encode=fleet.encoders[0].url, decode=url)
        pools["fleets"]["f"] |= {"models": models} if models else {}
        status, output = await check(pools, "--live")
    assert (status, expected in output) == (int("works" not in expected), True), output


def listing(data):
    async def answer(request):
        return web.json_response({"data": data})

    return scripted(answer, refuses_probes=False)


async def test_other_weights_are_found_though_the_first_worker_names_none(check):
    async with AsyncExitStack() as stack:
        urls = [
            await stack.enter_async_context(listing([{"id": "m", "root": root}]))
            for root in (None, "/a/one", "/b/one/", "/a/two")
        ]
        status, output = await check({"fleets": {"f": {"decode": {"workers": urls}}}}, "--live")
    assert (status, output.count("FAIL")) == (1, 1), output
    assert re.search(rf"{urls[3]} it differs from \S+ in the model's path \(/a/two,", output)


@pytest.mark.parametrize("data", [[], 5])
async def test_a_server_that_lists_no_model(check, data):
    async with listing(data) as url:
        status, output = await check(fleet_of(decode=url), "--live")
    assert (status, "lists no model" in output) == (1, True), output


async def test_decoders_are_tried_before_any_encoder_has_registered(check):
    async with SimulatedFleet(encoders=0) as fleet:
        dynamic = {"auth": {"admin_key": "k"}, "fleets": {"sim": {"dynamic_registration": True}}}
        fleet.decoders[0].inject(Fault(status=500))
        status, output = await check(merged(fleet.config(), dynamic), "--live")
    assert (status, "unsure encode" in output, "status 500" in output) == (1, True, True), output


async def test_workers_in_the_wrong_role_or_down(check):
    async with SimulatedFleet(forms=()) as fleet:
        plain, decoder, encoder = fleet.plain.url, fleet.decoders[0].url, fleet.encoders[0]
        fixed = merged(fleet.config(), {"fleets": {"sim": {"metadata_format": "json"}}})
        for settings, expected in (
            (fleet_of(encode=plain, decode=decoder), "publishes nothing"),
            (fleet_of(prefill=plain, decode=decoder), "hands nothing over"),
            (fixed, "refuses json"),
        ):
            status, output = await check(settings, "--live")
            assert (status, expected in output) == (1, True), output
        await encoder.stop()
        assert "could not be reached" in (await check(fleet.config(), "--live"))[1]


@pytest.mark.parametrize(
    ("loads", "expected"),
    [
        (True, "can bypass prefill ok"),
        (False, "can bypass prefill for text; the consumer does not"),
    ],
)
async def test_it_says_which_workers_can_bypass(check, loads, expected):
    auto = {"fleets": {"sim": {"encode": {"bypass": "auto"}, "prefill": {"bypass": "auto"}}}}
    async with SimulatedFleet(prefills=1, decoders=2, decoders_load_embeddings=loads) as fleet:
        status, output = await check(merged(fleet.config(), auto), "--live")
    assert (status, output.count(expected), output.count("can bypass encode")) == (0, 2, 3), output


@pytest.mark.parametrize(
    ("loads", "expected"), [(True, "survives preemption"), (False, "Preempted requests die")]
)
async def test_it_says_whether_decoders_survive_preemption(check, loads, expected):
    async with SimulatedFleet(prefills=1, decoders_load_embeddings=loads) as fleet:
        status, output = await check(fleet.config(), "--live")
    assert (status, expected in output) == (0, True), output


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"vision": "new"}, "in the weights"),
        ({"max_pixels": 100_000}, "in the tokens of a 1024 px picture (121, against 1369)"),
        ({"path": "/models/other"}, "in the model's path (/models/other, against m)"),
    ],
)
@pytest.mark.parametrize("stage", ["encoders", "prefills", "decoders"])
async def test_a_worker_that_differs_is_named_and_gets_no_picture(check, stage, change, expected):
    async with SimulatedFleet(encoders=2, prefills=2, decoders=2) as fleet:
        odd = getattr(fleet, stage)[1]
        vars(odd.model).update(change)
        status, output = await check(fleet.config(), "--live")
    assert (status, output.count("FAIL"), odd.requests) == (1, 1, []), output
    assert re.search(rf"{odd.url} it differs from \S+ {re.escape(expected)}", output), output


async def test_a_store_path_that_is_not_the_workers_is_found(check, tmp_path):
    async with SimulatedFleet() as fleet:
        settings = merged(fleet.config(), {"fleets": {"sim": {"store": {"path": str(tmp_path)}}}})
        status, output = await check(settings, "--live")
    assert (status, "store.path lacks what the encoder" in output) == (1, True), output


@pytest.mark.parametrize("prefills", [0, 1])
@pytest.mark.parametrize("connector", ["shared_storage", "encoder_handoff"])
async def test_sglang_is_sent_a_picture(check, connector, prefills):
    async with SimulatedFleet(engine="sglang", connector=connector, prefills=prefills) as fleet:
        status, output = await check(fleet.config(), "--live")
    assert (status, "takes pictures" in output) == (0, True), output


async def test_sglang_servers_that_wait_for_an_encode_pool(check):
    async with SimulatedFleet(engine="sglang", connector="encoder_handoff") as fleet:
        config = fleet.config()
        del config["fleets"]["sim"]["encode"]
        status, output = await check(config, "--live")
    assert (status, "as the encode pool" in output) == (1, True), output


async def test_keys_tenants_drains_and_weights_are_no_obstacle(check):
    async with SimulatedFleet() as fleet:
        side = fleet.config()["fleets"]["sim"]
        drained = {"decode": {"workers": [{"url": fleet.decoders[0].url, "drain": True}]}}
        fleets = {"old": side | {"weight": 1}, "new": side | drained | {"weight": 0}}
        keys = {"auth": {"api_keys": "k"}, "tenants": {"a": {"keys": "a", "models": "other"}}}
        status, output = await check({"fleets": fleets, **keys}, "--live")
        assert (status, output.count("takes json")) == (0, 2), output
