"""A killed encoder and a deleted embedding cost no request."""

import shutil
from pathlib import Path

import openai
import pytest

from tests.interop.parts import image
from tests.interop.rig import ask, kill_while_called, only, setting, through_proxy, user


@only("qwen3")
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("metadata_format", ["json"])
async def test_a_deleted_embedding_is_repaired(proxy, plain, stream):
    store, picture = Path(setting("EPD_STORE_DIR")), image()
    before = set(store.iterdir())
    # The encoder publishes it, and the consumer refuses the request before loading anything.
    with pytest.raises(openai.BadRequestError, match="top_p"):
        await ask(proxy, user(picture), top_p=7)
    (entry,) = set(store.iterdir()) - before
    shutil.rmtree(entry)
    assert await ask(proxy, user(picture), stream=stream) == await ask(plain, user(picture))
    (repaired,) = set(store.iterdir()) - before
    assert repaired.name.startswith(entry.name + "-")


async def test_an_encoder_that_is_killed_under_load(plain):
    """EPD_SPARE_ENCODER_URL names a second encoder on this machine, which this test kills."""
    spare = setting("EPD_SPARE_ENCODER_URL")
    encoders = [*setting("EPD_ENCODER_URLS").split(","), spare]
    pools = {"encode": encoders, "decode": [setting("EPD_PREFILL_DECODE_URL")]}
    chats = [user(image(), image()) for _ in range(16)]
    async with through_proxy(pools) as proxy:
        answers = await kill_while_called(spare, [ask(proxy, messages) for messages in chats])
    assert answers == [await ask(plain, messages) for messages in chats]
