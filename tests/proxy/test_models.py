"""Adapters and stored responses, which only some workers have."""

import asyncio
import json
from contextlib import AsyncExitStack, asynccontextmanager

import pytest
from aiohttp import web

from tests.support import CHAT, chat, image, merged, proxy_for, scripted

RESPONSES = "/v1/responses"
LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"


class Worker:
    """A worker that serves `base` and its adapters, stores responses, and answers its own name."""

    def __init__(self, name, base, adapters):
        self.name, self.base, self.adapters = name, base, set(adapters)
        self.asked, self.stored, self.listings, self.key = [], set(), 0, None

    async def __call__(self, request):
        path = request.path
        if self.key not in (None, request.headers.get("Authorization")):
            return web.json_response({"error": "Unauthorized"}, status=401)
        if path == "/v1/models":
            self.listings += 1
            adapters = [{"id": name, "parent": self.base} for name in sorted(self.adapters)]
            return web.json_response({"data": [{"id": self.base}, *adapters]})
        if path.startswith(f"{RESPONSES}/"):
            self.asked.append(f"{request.method} {request.raw_path}")
            return self.answer(path.split("/")[3] in self.stored)
        if request.method == "GET":
            return web.Response(status=404)
        body = await request.json()
        if path in (LOAD, UNLOAD):
            is_new = body["lora_name"] not in self.adapters
            self.adapters ^= {body["lora_name"]} if is_new == (path == LOAD) else set()
            return self.answer(is_new == (path == LOAD))
        self.asked.append(body.get("model"))
        if body.get("model") not in (self.base, *self.adapters):
            return self.answer(False)
        if path == RESPONSES:
            self.stored.add(body.get("request_id"))
            is_known = body.get("previous_response_id") in (None, *self.stored)
            return self.answer(is_known, id=body.get("request_id"))
        entry = {"item_indices": [0], "metadata": {"image_grid_thw": [1, 2, 2]}}
        return self.answer(True, ec_transfer_params={"x": entry}, kv_transfer_params={"a": 1})

    def answer(self, is_found, **fields):
        if not is_found:
            return web.json_response({"error": {"message": "It does not exist."}}, status=404)
        return web.json_response({"by": self.name, **fields})


@asynccontextmanager
async def fleets(settings=None, **layouts):
    """Each layout is a fleet for the model of its name. "d1+a" is a decoder with the adapter a."""
    config, workers = {}, {}
    async with AsyncExitStack() as stack:
        for base, layout in layouts.items():
            config[base] = {"models": [base]} if len(layouts) > 1 else {}
            for name, *adapters in (each.split("+") for each in layout.split()):
                workers[name] = Worker(name, base, adapters)
                stage = {"e": "encode", "p": "prefill", "d": "decode"}[name[0]]
                server = workers[name].server = await stack.enter_async_context(AsyncExitStack())
                url = await server.enter_async_context(scripted(workers[name]))
                config[base].setdefault(stage, {"workers": []})["workers"].append(url)
        whole = merged({"fleets": config}, settings or {})
        client = await stack.enter_async_context(proxy_for(whole))
        client.settings = whole
        yield client, workers


async def served_by(client, model, times=12):
    replies = [await client.post(chat(text=f"No. {n}", model=model)) for n in range(times)]
    return {reply.json["by"] if reply.status == 200 else reply.status for reply in replies}


async def listed(client):
    return sorted(card["id"] for card in (await client.get("/v1/models")).json["data"])


async def test_an_adapter_goes_to_those_that_have_it_and_the_union_is_listed():
    async with fleets(m="d1 d2+a d3+b") as (client, workers):
        assert await served_by(client, "a") == {"d2"}
        assert await served_by(client, "b") == {"d3"}
        assert await served_by(client, "m", 60) == {"d1", "d2", "d3"}
        assert (workers["d1"].asked + workers["d3"].asked).count("a") <= 1
        assert await listed(client) == ["a", "b", "m"]


async def test_an_adapter_that_moves_is_found_again():
    async with fleets(m="d1+a d2") as (client, workers):
        assert await listed(client) == ["a", "m"]
        workers["d1"].adapters, workers["d2"].adapters = set(), {"a"}
        assert await served_by(client, "a") == {"d2"}


@pytest.mark.parametrize(("encoder", "expected"), [("e1", ["m"]), ("e1+a", ["a", "m"])])
async def test_encoders_are_asked_for_an_adapter_only_if_they_have_it(encoder, expected):
    async with fleets(m=f"{encoder} d1+a") as (client, workers):
        await listed(client)
        for model in "am":
            assert (await client.post(chat(image(), model=model))).status == 200
        assert workers["e1"].asked == expected
        assert workers["d1"].asked == ["a", "m"]


async def test_the_first_request_for_an_adapter_survives_the_encoders_404():
    async with fleets(m="e1 p1+a d1+a") as (client, workers):
        assert (await client.post(chat(image(), model="a"))).status == 200
        assert [worker.asked for worker in workers.values()] == [["a", "m"], ["a"], ["a"]]


async def test_an_adapter_that_no_prefill_worker_has_is_the_decoders_alone():
    async with fleets(m="p1 d1+a") as (client, workers):
        assert await served_by(client, "a") == {"d1"}
        assert workers["p1"].asked == ["a"]


async def test_an_adapter_belongs_to_its_base_models_fleet():
    async with fleets(m="d1", n="d2+a") as (client, _):
        assert await served_by(client, "a") == {"d2"}
        assert await served_by(client, "b", 2) == {404}
        assert await listed(client) == ["a", "m", "n"]


async def test_unknown_models_share_one_question_and_one_model_needs_none():
    async with fleets(m="d1 d2") as (client, workers):
        assert await served_by(client, "m", 40) == {"d1", "d2"}
        assert workers["d1"].listings == 0
        replies = await asyncio.gather(*(client.post(chat(model=f"x{n}")) for n in range(100)))
        assert {reply.status for reply in replies} == {404}
        assert workers["d1"].listings < 50
        assert await served_by(client, "m", 40) == {"d1", "d2"}


@pytest.mark.parametrize(("query", "encoders"), [("", set()), ("?encoders=true", {"a"})])
async def test_loading_and_unloading_reach_the_pools(query, encoders):
    async with fleets({"auth": {"admin_key": "admin"}}, m="e1 p1 d1 d2") as (client, workers):
        reply = await client.post({"lora_name": "a", "lora_path": "/a"}, LOAD + query, key("admin"))
        assert (reply.status, len(reply.json["workers"])) == (200, 3 + len(encoders))
        assert [worker.adapters for worker in workers.values()] == [encoders, *[{"a"}] * 3]
        assert await listed(client) == ["a", "m"]
        workers["p1"].adapters.clear()
        reply = await client.post({"lora_name": "a"}, UNLOAD, key("admin"))
        failed = [each["stage"] for each in reply.json["workers"] if each["error"]]
        assert (reply.status, failed) == (404, ["prefill"])
        assert await listed(client) == ["m"]


async def test_adapters_are_changed_only_by_an_admin_and_in_one_fleet():
    keys, adapter = {"auth": {"api_keys": ["k"], "admin_key": "admin"}}, {"lora_name": "a"}
    async with fleets(keys, m="d1", n="d2") as (client, workers):
        assert (await client.post(adapter, f"{LOAD}?fleet=n", key("k"))).status in (401, 403)
        assert (await client.post(adapter, LOAD, key("admin"))).error["param"] == "fleet"
        assert (await client.post(adapter, f"{LOAD}?fleet=n", key("admin"))).status == 200
        assert [worker.adapters for worker in workers.values()] == [set(), {"a"}]


@pytest.mark.parametrize("path", [LOAD, UNLOAD])
async def test_without_an_admin_key_nobody_changes_adapters(path):
    async with fleets(m="d1+a") as (client, workers):
        assert (await client.post({"lora_name": "a"}, path)).status == 403
        assert workers["d1"].adapters == {"a"}


async def test_an_adapter_whose_workers_are_down_is_unavailable_and_not_unknown():
    async with fleets({"probes": {"interval": 0.05}}, m="d1+a d2") as (client, workers):
        await listed(client)
        await workers["d1"].server.aclose()
        assert await served_by(client, "a") <= {502, 503}
        assert await served_by(client, "m") == {"d2"}


async def test_a_client_with_a_wrong_key_does_not_hide_adapters_from_the_others():
    async def pester():
        while True:
            await client.post(chat(model="unknown"), CHAT, key("wrong"))

    async with fleets(m="d1 d2 d3", n="d4") as (client, workers):
        for worker in workers.values():
            worker.key = "Bearer right"
        workers["d2"].adapters = {"a"}
        pests = [asyncio.create_task(pester()) for _ in range(8)]
        models = (await client.get("/v1/models", headers=key("right"))).json["data"]
        workers["d3"].adapters = {"b"}
        reply = await client.post(chat(model="b"), CHAT, key("right"))
        for pest in pests:
            pest.cancel()
        await asyncio.wait(pests)
    assert "a" in [card["id"] for card in models]
    assert reply.json["by"] == "d3"


def key(name):
    return {"Authorization": f"Bearer {name}"}


async def respond(client, headers=None, **fields):
    return await client.post({"model": "m", "input": "Hello", **fields}, RESPONSES, headers)


async def test_any_replica_finds_a_stored_response_at_the_first_try():
    async with fleets(m="d1 d2 d3", n="d4") as (client, workers):
        made = [(await respond(client, input=f"No. {n}")).json for n in range(30)]
        assert len({each["by"] for each in made}) > 1
        async with proxy_for(client.settings) as replica:
            for each in made:
                path = f"{RESPONSES}/{each['id']}"
                replies = [
                    await replica.get(path),
                    await replica.post(b"", f"{path}/cancel"),
                    await respond(replica, previous_response_id=each["id"]),
                ]
                assert [reply.json["by"] for reply in replies] == [each["by"]] * 3
        assert sum(len(worker.asked) for worker in workers.values()) == 4 * len(made)


@pytest.mark.parametrize("fields", [{}, {"request_id": "mine"}])
async def test_one_key_cannot_reach_anothers_response(fields):
    async with fleets({"auth": {"api_keys": ["a", "b"]}}, m="d1") as (client, workers):
        name = (await respond(client, key("a"), **fields)).json["id"]
        assert (await respond(client, key("b"), request_id=name)).json["id"] != name
        workers["d1"].asked.clear()
        for who, status in (("nobody", 401), ("b", 404), ("a", 200)):
            assert not workers["d1"].asked
            replies = [
                await client.get(f"{RESPONSES}/{name}", headers=key(who)),
                await client.post(b"", f"{RESPONSES}/{name}/cancel", key(who)),
                await respond(client, key(who), previous_response_id=name),
            ]
            assert [reply.status for reply in replies] == [status] * 3


async def test_without_keys_a_clients_own_id_is_kept_and_searched_for():
    async with fleets(m="d1 d2 d3") as (client, _):
        for name in "abcdef":
            made = (await respond(client, input=name, request_id=name)).json
            assert made["id"] == name
            assert (await client.get(f"{RESPONSES}/{name}")).json["by"] == made["by"]
        assert (await client.get(f"{RESPONSES}/absent")).status == 404
        assert await served_by(client, "m", 60) == {"d1", "d2", "d3"}


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        ("a?stream=false&other=1", [f"GET {RESPONSES}/a?stream=false"]),
        ("a%3Fb%0D%0A", [f"GET {RESPONSES}/a%3Fb%0D%0A"]),
        ("..", []),
        ("%2E%2E", []),
        ("..%2F..%2Fsleep", []),
    ],
)
async def test_an_id_cannot_lead_to_another_route(target, expected):
    async with fleets(m="d1") as (client, workers):
        reader, writer = await client.connect()
        writer.write(f"GET {RESPONSES}/{target} HTTP/1.0\r\n\r\n".encode())
        head, _, body = (await reader.read()).partition(b"\r\n\r\n")
        writer.close()
        assert b" 404 " in head
        assert json.loads(body)["error"]
        assert workers["d1"].asked == expected


async def test_the_two_halves_of_each_try_share_an_id_that_no_other_has():
    ids = []

    async def worker(request):
        ids.append(request.headers["X-Request-Id"])
        return web.json_response({"kv_transfer_params": {"a": 1}})

    async with scripted(worker) as p, scripted(worker) as d:
        pools = {"prefill": {"workers": [p]}, "decode": {"workers": [d]}}
        async with proxy_for({"fleets": {"f": pools}}) as client:
            for _ in range(2):
                reply = await client.post(chat(), CHAT, {"X-Request-Id": "same"})
                assert reply.headers["X-Request-Id"] == "same"
    assert ids[0] == ids[1] != ids[2] == ids[3]
    assert all(each.startswith("same-") for each in ids)


@pytest.mark.parametrize("store", [True, False])
async def test_the_two_halves_of_a_response_share_the_id_in_their_bodies(store):
    async with fleets(m="p1 d1 d2") as (client, workers):
        made = [(await respond(client, store=store)).json["id"] for _ in range(4)]
        assert len(set(made)) == 4
        assert (await respond(client, store=store, request_id="mine")).json["id"] == "mine"
        assert workers["p1"].stored == set(made)
