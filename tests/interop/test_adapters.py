"""LoRA adapters and stored responses. Workers have the adapter `a`, and store responses."""

import asyncio
from pathlib import Path

import openai
import pytest

from tests.interop.parts import image, picture_url
from tests.interop.rig import MODEL, ask, only, setting, through_proxy, user
from tests.interop.test_apis import post

pytestmark = only("qwen3")


def entries():
    return set(Path(setting("EPD_STORE_DIR")).iterdir())


@pytest.mark.parametrize("stream", [False, True])
async def test_an_adapter_shares_the_base_models_embedding(proxy, plain, stream):
    messages, before = user(image()), entries()
    adapted = await ask(proxy, messages, stream=stream, model="a")
    assert adapted == await ask(plain, messages, model="a")
    assert await ask(proxy, messages) == await ask(plain, messages) != adapted
    assert len(entries() - before) == 1
    assert [model.id async for model in proxy.models.list()] == [MODEL, "a"]


async def test_loading_and_unloading_reach_every_consumer(proxy, plain):
    adapter, messages = {"lora_name": "b", "lora_path": setting("EPD_ADAPTER_DIR")}, user(image())
    await plain.post("/load_lora_adapter", cast_to=str, body=adapter)
    try:
        assert (await post(proxy, "/v1/load_lora_adapter", adapter))[0] == 200
        assert await ask(proxy, messages, model="b") == await ask(plain, messages, model="b")
    finally:
        await plain.post("/unload_lora_adapter", cast_to=str, body=adapter)
        status, _ = await post(proxy, "/v1/unload_lora_adapter", adapter)
    assert status == 200
    with pytest.raises(openai.NotFoundError):
        await ask(proxy, messages, model="b")


def turn(url):
    shown = {"type": "input_image", "detail": "auto", "image_url": url}
    content = [shown, {"type": "input_text", "text": "And this?"}]
    options = {"temperature": 0, "max_output_tokens": 12}
    return {"model": MODEL, "input": [{"role": "user", "content": content}], **options}


async def test_a_conversation_of_stored_responses_moves_between_replicas(proxy, pools, plain):
    async with through_proxy(pools) as replica:
        ours = theirs = None
        for api in (proxy, replica, proxy):
            asked = turn(picture_url())
            ours = await api.responses.create(**asked, previous_response_id=ours and ours.id)
            theirs = await plain.responses.create(
                **asked, previous_response_id=theirs and theirs.id
            )
            assert ours.output_text == theirs.output_text
            assert ours.usage.input_tokens == theirs.usage.input_tokens
        assert (await replica.responses.retrieve(ours.id)).output_text == theirs.output_text
        with pytest.raises(openai.NotFoundError):
            await replica.responses.retrieve("resp_1")


async def test_background_responses(proxy, plain):
    asked = turn(picture_url())
    right = (await plain.responses.create(**asked)).output_text
    response = await proxy.responses.create(**asked, background=True)
    async with asyncio.timeout(60):
        while response.status in ("queued", "in_progress"):
            await asyncio.sleep(0.05)
            response = await proxy.responses.retrieve(response.id)
    assert response.output_text == right

    events = [e async for e in await proxy.responses.create(**asked, background=True, stream=True)]
    again = await proxy.responses.retrieve(events[0].response.id, stream=True, starting_after=2)
    assert [event async for event in again] == events[3:]

    long = asked | {"max_output_tokens": 900, "extra_body": {"ignore_eos": True}}
    response = await proxy.responses.create(**long, background=True)
    assert (await proxy.responses.cancel(response.id)).status == "cancelled"
    assert (await proxy.responses.retrieve(response.id)).status == "cancelled"
