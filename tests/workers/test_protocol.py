"""What each worker says when it is asked directly."""

import asyncio
import os
import threading

import pytest
import torch
from safetensors.torch import load_file, save_file

from epd_proxy.errors import ProxyError
from epd_proxy.workers.decoder import Generation, Text
from epd_proxy.workers.store import Store
from tests.support import CHAT, audio, chat, data_url, until
from tests.workers.rig import answer, fleet, greedy, noise, part, saved, worker

FILE = "encoder_cache.safetensors"


def embeds(grid=(1, 4, 6), uuid="a", key="image_grid_thw"):
    return {"type": "image_embeds", "image_embeds": {key: grid}, "uuid": uuid}


def by_url(url):
    return {"type": "image_url", "image_url": {"url": url}}


@pytest.fixture
async def client(workers):
    async with fleet(workers) as client:
        client.encode = lambda body: client.post(body, client.encoder + CHAT)
        client.decode = lambda body: client.post(body, client.decoder + CHAT)
        assert (await client.encode(chat(part(noise(1), uuid="a")))).status == 200
        yield client


async def test_a_large_token_is_served(client):
    headers = {"Authorization": "Bearer " + "c" * 12_000}
    assert (await client.get(client.decoder + "/v1/models", headers=headers)).status == 200


async def test_the_encoder_publishes_in_the_layout_of_vllm(client, store):
    first, second = part(noise(1), uuid="a"), part(noise(2, (56, 56)), uuid="b")
    entries = (await client.encode(chat(first, second, first))).json["ec_transfer_params"]
    assert entries == {
        f"uuid:{uuid}": {"modality": "image", "item_indices": at, "metadata": {"image_grid_thw": g}}
        for uuid, at, g in (("a", [0, 2], [1, 4, 6]), ("b", [1], [1, 4, 4]))
    }
    assert load_file(store / "uuid:a" / FILE)["ec_cache"].shape == (6, 64)


async def test_a_worker_names_its_weights(client, qwen):
    [card] = (await client.get(f"{client.encoder}/v1/models")).json["data"]
    assert (card["id"], card["root"]) == ("m", str(qwen))


@pytest.mark.parametrize("damage", [os.remove, lambda file: os.truncate(file, 200)])
async def test_a_lost_embedding_is_a_500_until_it_is_published_again(client, store, damage):
    expected = answer(await client.decode(greedy(embeds())))
    damage(store / "uuid:a" / FILE)
    for stream in (False, True):
        assert (await client.decode(greedy(embeds(), stream=stream))).status == 500
    await client.encode(chat(part(noise(1), uuid="a")))
    assert answer(await client.decode(greedy(embeds(saved(torch.tensor([1, 4, 6])))))) == expected


async def test_an_entry_made_with_other_settings_is_replaced(client, qwen, store):
    other = worker("encode", qwen, store, mm_processor_kwargs={"do_normalize": False})
    before = load_file(store / "uuid:a" / FILE)["ec_cache"].clone()
    async with other.serving("127.0.0.1", 0) as url:
        await client.post(chat(part(noise(1), uuid="a")), url + CHAT)
    assert not torch.equal(load_file(store / "uuid:a" / FILE)["ec_cache"], before)


async def test_bad_requests_to_the_decoder(client, store):
    (store / "uuid:narrow").mkdir(exist_ok=True)
    save_file({"ec_cache": torch.zeros(6, 32)}, store / "uuid:narrow" / FILE)
    cases = [
        (greedy(embeds([1, 4, 8])), "6 stored rows for 8 placeholders"),
        (greedy(embeds([1, 2, 2])), "6 stored rows for 1 placeholders"),
        (greedy(embeds([1, 6, 4])), "not that of the stored embedding"),
        (greedy(embeds(uuid="narrow")), "hidden size 64"),
        (greedy(embeds(), text="<|image_pad|>"), "2 image placeholders for 1 items"),
        (greedy(text="<|video_pad|>"), "1 video placeholders for 0 items"),
        (greedy(embeds([1, 2**40, 2**40])), "context"),
        (greedy(embeds([1, 4.0, 6])), "3 integers"),
        (greedy(embeds([4, 6])), "3 integers"),
        (greedy(embeds([1, -4, -6])), "3 integers"),
        (greedy(embeds([1, 3, 8])), "multiples of 2"),
        (greedy(embeds([[1, 4, 6]])), "flat array"),
        (greedy(embeds([True, 4, 6])), "flat array"),
        (greedy(embeds([1, 2**70, 6])), "flat array"),
        (greedy(embeds([1, float("nan"), 6])), "invalid request"),
        (greedy(embeds(saved(torch.tensor([1, torch.inf, 6])))), "finite"),
        (greedy(embeds(saved(torch.tensor([[1, 4, 6]])))), "flat array"),
        (greedy(embeds(saved(torch.ones(1).expand(10**9)))), "not a dense tensor"),
        (greedy(embeds("%%%")), "not a dense tensor"),
        (greedy(embeds(key="pixel_values")), "exactly image_grid_thw"),
        (greedy(embeds(uuid=None)), "needs the uuid"),
        (greedy(embeds(uuid="../a")), "a uuid is"),
        (greedy(*[embeds()] * 4), "at most 3 image"),
        (greedy(audio()), "audio is not supported"),
        (greedy(text="x" * 3000), "exceeds the context"),
        (greedy(max_tokens=5000), "has room for"),
        (greedy(temperature=-1), "temperature"),
        (greedy(n=2), "$.n"),
        (greedy(max_tokens="4"), "$.max_tokens: Input should be a valid integer"),
        (greedy(stop=["a"] * 17), "$.stop: List should have at most 16"),
        (greedy(1), "$.messages[0].content[0]: "),
        (b"[]", "Invalid value at $: "),
        (greedy(tools=[{}]), "tools"),
        (greedy({"type": "text", "text": 1}), "not a text"),
        ({"messages": [{"role": "secret"}]}, "Invalid value"),
        (b"[" * 100_000, "invalid request"),
        (b'{"messages": "\xff"}', "invalid request"),
    ]
    for body, expected in cases:
        reply = await client.decode(body)
        assert (reply.status, expected in reply.error["message"]) == (400, True), reply.raw
    assert (await client.decode(greedy(model="other"))).status == 404
    assert (await client.decode(greedy(embeds()))).status == 200


async def test_bad_requests_to_the_encoder(client):
    cut_short = part(noise(5))["image_url"]["url"][:1002]
    for sent, expected in [
        (by_url(data_url("image/png", b"text")), "not a readable"),
        (by_url(cut_short), "not a readable"),
        (by_url(client.url), "media.urls: fetch"),
        (by_url(None), "holds no media"),
        (part(noise(1, (900, 1))), "of this shape"),
        (part(noise(1), uuid="x" * 300), "a uuid is"),
        (embeds(), "takes media"),
    ]:
        reply = await client.encode(chat(sent))
        assert (reply.status, expected in reply.error["message"]) == (400, True), reply.raw


async def test_a_seed_repeats_a_sample(client):
    async def sample(seed):
        body = greedy(temperature=2, top_p=0.95, top_k=100, seed=seed, top_logprobs=2)
        return answer(await client.decode(body))["tokens"]

    assert await sample(1) == await sample(1) != await sample(2)


def test_text_holds_back_half_characters_and_stop_strings(workers):
    tokenizer = workers[1].model.processor.tokenizer
    tokens, text = tokenizer.encode("é EN ENDx"), Text(tokenizer, ["END"])
    pieces = [text.advance(tokens[:end], is_last=False) for end in range(1, len(tokens))]
    assert ("".join(pieces), text.has_stopped) == ("é EN ", True)


async def test_a_busy_worker_is_healthy_bounded_and_drops_a_client_that_left(
    client, qwen, store, monkeypatch
):
    steps, go_on, step = [], threading.Event(), Generation.step

    def blocked(self):
        steps.append(self)
        go_on.wait(60)
        return step(self)

    monkeypatch.setattr(Generation, "step", blocked)
    async with worker("decode", qwen, store, max_requests=1).serving("127.0.0.1", 0) as url:

        async def has_room():
            return (await client.post(greedy(max_tokens=1), url + CHAT)).status == 200

        leaving = client.start(greedy(max_tokens=2000, ignore_eos=True), path=url + CHAT)
        await until(lambda: steps)
        assert (await client.get(f"{url}/health")).status == 200
        assert (await client.post(greedy(), url + CHAT)).status == 503
        leaving.cancel()
        await asyncio.gather(leaving, return_exceptions=True)
        go_on.set()
        await until(has_room)
    assert steps.count(steps[0]) < 2000


async def test_a_failure_in_a_stream_is_an_event_and_stays_out_of_the_log(
    client, monkeypatch, caplog
):
    steps, step = [], Generation.step

    def failing(self):
        steps.append(self)
        return step(self) if len(steps) < 3 else {}["PRIVATE".lower()]

    monkeypatch.setattr(Generation, "step", failing)
    reply = await client.decode(greedy(stream=True, ignore_eos=True))
    assert (len(reply.events), reply.error["code"]) == (3, 500)
    assert "KeyError" in caplog.text
    assert "private" not in caplog.text


def test_the_store_drops_the_least_recently_used(tmp_path):
    store, rows = Store(tmp_path, 10_000), torch.zeros(1000)
    for age, name in enumerate("ab"):
        store.publish(name, rows, {}, "maker", [])
        os.utime(tmp_path / name / FILE, (age, age))
    store.read("a")
    store.publish("c", rows, {}, "maker", [])
    with pytest.raises(ProxyError, match="--store-mib"):
        store.publish("d", rows, {}, "maker", keep=["a", "c"])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "c"]
