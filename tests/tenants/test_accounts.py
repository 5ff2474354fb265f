"""Keys, quotas, usage and isolation, as a client meets them."""

import hashlib
import json
import logging
import re

import pytest
from aiohttp import web

from epd_proxy import ConfigError
from epd_proxy.testing import Fault, picture
from epd_proxy.wire.apis import APIS
from tests.proxy.test_telemetry import scrape
from tests.streams import BODIES
from tests.support import (
    CHAT,
    calls,
    chat,
    configured,
    fleet_of,
    image,
    merged,
    parts_of,
    proxy_for,
    rig,
    scripted,
    until,
)
from tests.tenants.teams import key, teams

HASH = "sha256:" + hashlib.sha256(b"secret-b").hexdigest()
ROOMY = {"tokens_per_minute": 10**6}


def logged(caplog):
    return [json.loads(r.message) for r in caplog.records if r.name.endswith("requests")]


async def test_keys_name_their_tenant_and_stay_out_of_logs_and_labels(caplog):
    caplog.set_level(logging.INFO)
    settings = teams(b={"keys": HASH}) | {"log_requests": True}
    settings["auth"]["api_keys"] = "secret-old"
    async with rig(settings) as (client, fleet):
        offered = [key("a"), {"x-api-key": "secret-b"}, key("old"), {"x-api-key": HASH}, {}]
        statuses = [(await client.post(chat(), headers=each)).status for each in offered]
        assert statuses == [200, 200, 200, 401, 401]
        assert [line["tenant"] for line in logged(caplog)] == ["a", "b", "", None, None]
        assert "secret" not in caplog.text + (await scrape(client)).text
        assert "secret" not in repr(client.proxy._control.membership)
        assert not any("Authorization" in record.headers for record in calls(fleet.decoders))


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (teams(b={"keys": "secret-a"}), "tenants.a and tenants.b have the same key"),
        (teams() | {"auth": {"api_keys": HASH}}, "auth.api_keys and tenants.b have the same key"),
        (teams(a={"keys": HASH[:-1]}), r"tenants.a.keys\[0\]: expected sha256: and 64"),
        (teams(a={"keys": []}), "tenants.a.keys: needs at least one"),
        (teams(a={"models": []}), "tenants.a.models: needs at least one"),
        (teams(a={"weight": 0}), "tenants.a.weight"),
        (teams(a={"tokens_per_min": 1}), "did you mean tokens_per_minute"),
        ({"tenants": {'a"\n': {"keys": "k"}}}, "a tenant's name is up to 64"),
        ({"state": {"url": "valkey:6379"}}, "state.url: expected a URL like redis://"),
        (
            {"state": {"url": "redis://:secret@h?protocol=9"}},
            "state.url: the options that it takes",
        ),
        ({"state": {"url": "rediss://:secret@h?ssl_x=1"}}, "state.url: redis-py does not take"),
    ],
)
def test_mistakes_in_the_configuration(settings, words):
    with pytest.raises(ConfigError, match=words) as caught:
        configured(settings | fleet_of(decode="http://127.0.0.1:1"))
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize("path", [CHAT, "/v1/messages"])
async def test_requests_a_minute(path):
    async with rig(settings := teams(a={"requests_per_minute": 2})) as (client, _):
        body = BODIES[path](None)
        replies = [await client.post(body, path, key(name)) for name in "aab"]
        assert [r.headers.get("x-ratelimit-remaining-requests") for r in replies] == [
            "1",
            "0",
            None,
        ]
        await client.proxy.reload(configured(merged(client.settings, settings)))
        refusal = await client.post(body, path, key("a"))
        assert (refusal.status, refusal.headers["x-ratelimit-limit-requests"]) == (429, "2")
        assert refusal.error["type"] == ("RateLimitError" if path == CHAT else "rate_limit_error")
        assert 30 < int(refusal.headers["Retry-After"]) <= 61
        assert re.fullmatch(r"\d+s", refusal.headers["x-ratelimit-reset-requests"])
        total = await scrape(client)
        assert total("epd_quota_refusals_total", tenant="a", quota="requests_per_minute") == 1
        assert total("epd_quota_used_ratio", tenant="a") == 1


@pytest.mark.parametrize("quota", [{"max_in_flight": 1}, {"tokens_per_minute": 1000}])
async def test_what_a_running_request_holds_is_given_back(quota):
    async with rig(teams(a=quota)) as (client, fleet):
        fleet.decoders[0].inject(Fault(hang=True))
        running = client.start(chat(max_tokens=600), headers=key("a"))
        await until(lambda: fleet.decoders[0].active)
        refusal = await client.post(chat(max_tokens=600), headers=key("a"))
        assert (refusal.status, refusal.headers["Retry-After"]) == (429, "1")
        assert next(iter(quota)) in refusal.error["message"]
        running.cancel()
        await client.settle()
        assert (await client.post(chat(max_tokens=600), headers=key("a"))).status == 200


async def test_tokens_are_settled_from_usage_and_a_failure_costs_none():
    async with rig(teams(a={"tokens_per_minute": 1000})) as (client, fleet):
        used = (await client.post(chat(image(), max_tokens=500), headers=key("a"))).json["usage"]
        fleet.decoders[0].inject(Fault(status=400))
        await client.post(chat(), headers=key("a"))
        left = (await client.post(b"{", headers=key("a"))).headers["x-ratelimit-remaining-tokens"]
        assert int(left) == 1000 - used["total_tokens"]


async def test_a_tenant_sees_and_uses_only_its_models():
    async with rig(teams(a={"models": "m"}, b={"models": "other"})) as (client, fleet):
        asked = [("a", {}), ("b", {}), ("b", {"model": None}), ("a", {"lora_path": "other"})]
        follows = {"input": "And?", "previous_response_id": "resp_1"}
        assert (await client.post(follows, "/v1/responses", key("a"))).status == 403
        replies = [await client.post(chat(**fields), headers=key(n)) for n, fields in asked]
        assert [reply.status for reply in replies] == [200, 403, 403, 403]
        assert (replies[1].error["param"], len(fleet.decoders[0].requests)) == ("model", 1)
        listed = [(await client.get("/v1/models", headers=key(n))).json["data"] for n in "ab"]
        assert list(map(len, listed)) == [1, 0]


def without_ids(reply):
    events = re.sub(rb'"(\w*id|created\w*)": ?("[^"]*"|\d+)', b'"":0', reply.raw)
    return [json.loads(each) for each in re.findall(rb"data: (\{.*)", events)]


async def test_usage_is_counted_on_every_api_and_shown_only_to_those_who_asked():
    async with rig(teams(b=ROOMY), prefills=1) as (client, fleet):
        expected = {"prompt": 0, "output": 0}
        for path, make in BODIES.items():
            whole = make(picture()) | {"stream": False, "stream_options": None}
            usage = (await client.post(whole, fleet.plain.url + path)).json["usage"]
            for options in (None, {"include_usage": True}, {"continuous_usage_stats": True}):
                body = make(picture()) | {"stream_options": options}
                plain = await client.post(body, fleet.plain.url + path)
                for name in "ab":
                    ours = await client.post(body, path, key(name))
                    assert without_ids(ours) == without_ids(plain), (path, options, name)
            for name in "ab":
                await client.post(whole, path, key(name))
            expected["prompt"] += 4 * usage.get("prompt_tokens", usage.get("input_tokens"))
            expected["output"] += 4 * usage.get("completion_tokens", usage.get("output_tokens"))
        await client.settle()
        total = await scrape(client)
        for name in "ab":
            counted = {
                k: total("epd_tokens_total", tenant=name, fleet="sim", kind=k) for k in expected
            }
            assert counted == expected
            assert total("epd_tenant_media_total", tenant=name, modality="image") == 16


async def test_only_routes_that_run_the_model_are_counted():
    async with rig(teams()) as (client, _):
        body = {"model": "m", "input": "Some words"}
        usage = (await client.post(body, "/v1/embeddings", key("a"))).json["usage"]
        await client.post({"model": "m", "prompt": "Some words"}, "/tokenize", key("a"))
        assert (await scrape(client))("epd_tokens_total") == usage["prompt_tokens"]


@pytest.mark.parametrize("quota", [{}, ROOMY])
async def test_a_resumed_stream_is_counted_as_one(quota):
    async with rig(teams(a=quota), {"resume_streams": True}) as (client, fleet):
        whole = (await client.post(chat(max_tokens=16), fleet.plain.url + CHAT)).json
        fleet.decoders[0].inject(Fault(drop=True, after_tokens=3))
        reply = await client.post(chat(stream=True, max_tokens=16), headers=key("a"))
        assert reply.text == whole["choices"][0]["message"]["content"]
        assert b"usage" not in reply.raw
        await client.settle()
        total = await scrape(client)
        assert total("epd_resumes_total") > 0
        assert total("epd_tokens_total") == whole["usage"]["total_tokens"]


async def test_the_log_shows_what_repeats_and_nothing_of_it(caplog):
    caplog.set_level(logging.INFO, "epd_proxy.requests")
    for _ in range(2):
        async with rig({"log_requests": True}) as (client, fleet):
            for text in ("One?", "Another?"):
                await client.post(chat(image(size=512), text="word " * 200 + text))
    first, second, restarted, _ = logged(caplog)
    assert first["inputs"] == second["inputs"] != restarted["inputs"]
    assert first["inputs"][0]["pixels"] == 512 * 512
    shared = [[name for name, _ in line["prefix"][:-1]] for line in (first, second)]
    assert shared[0] == shared[1] != []
    assert second["prefix"][-1][0] != first["prefix"][-1][0] != restarted["prefix"][-1][0]
    assert parts_of(fleet.decoders[0].requests[0])[0]["uuid"][:12] not in caplog.text
    assert [(c["stage"], c["outcome"]) for c in first["calls"]] == [
        ("encode", "ok"),
        ("decode", "ok"),
    ]


@pytest.mark.parametrize(
    ("path", "body", "limit"),
    [
        (CHAT, {"max_tokens": 40, "sampling_params": {"max_tokens": 1}, "max_new_tokens": 1}, 40),
        (CHAT, {"max_tokens": 1, "max_completion_tokens": "40", "n": 2.0}, 80),
        (CHAT, {"max_tokens": [], "max_output_tokens": 1}, None),
        ("/v1/completions", {"prompt": ["a", "b", "c"]}, 48),
        ("/v1/completions", {"prompt": [1, 2], "max_tokens": None}, None),
        ("/v1/responses", {"max_output_tokens": 40, "max_tokens": 1}, 40),
        ("/inference/v1/generate", {"sampling_params": {"max_tokens": 40}, "max_tokens": 1}, 40),
        ("/generate", {"text": ["a", "b"], "sampling_params": {"max_new_tokens": 40}}, 80),
        ("/generate", {"text": ["a", "b"], "sampling_params": [{"max_new_tokens": 4}, 5]}, 4),
        ("/v1/chat/completions/batch", {"messages": [[], []], "max_tokens": 40}, 80),
    ],
)
def test_a_reservation_goes_by_the_limit_that_workers_read(path, body, limit):
    assert APIS[path].output_limit(body) == limit


@pytest.mark.parametrize(
    ("path", "body", "output"),
    [
        ("/v1/responses", {"input": "x" * 400, "background": True, "max_output_tokens": 50}, 50),
        ("/invocations", chat(text="x" * 400, max_tokens=50), 50),
        ("/v1/embeddings", {"input": "x" * 400}, 0),
    ],
)
async def test_a_reply_without_usage_is_charged_its_estimate(path, body, output):
    async def worker(request):
        return web.json_response({"status": "queued"})

    async with scripted(worker) as url, proxy_for(fleet_of(decode=url) | teams()) as client:
        assert (await client.post(body, path, key("a"))).status == 200
        total = await scrape(client)
        assert total("epd_tokens_total", kind="prompt") >= 100
        assert total("epd_tokens_total", kind="output") == output


async def test_a_lone_tenants_priority_reaches_the_workers():
    async with rig({"tenants": {"a": teams()["tenants"]["a"]}}) as (client, fleet):
        await client.post(chat(priority=-1), headers=key("a"))
        assert fleet.decoders[0].requests[0].body["priority"] == -1
