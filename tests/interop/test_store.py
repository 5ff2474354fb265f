"""The consumer uses the encoder's embedding, and does not encode a second time."""

import os
from contextlib import asynccontextmanager
from pathlib import Path

import aiohttp
import pytest
from aiohttp import web

from epd_proxy.store.entries import FILE_NAME, delete_if_unused
from tests.interop.parts import image, photograph
from tests.interop.rig import FORMATS, KIND, ask, is_probe, serving, setting, through_proxy, user


def zero(file):
    """Blank a safetensors file's values, keeping its header."""
    data = file.read_bytes()
    values = 8 + int.from_bytes(data[:8], "little")
    file.write_bytes(data[:values].ljust(len(data), b"\0"))


@asynccontextmanager
async def tapped(pools, on_part):
    """The same pools, with `on_part` called on the first part just before the consumer gets it."""
    role = "prefill" if "prefill" in pools else "decode"
    [consumer] = pools[role]

    async def relay(request):
        body = await request.json() if request.can_read_body else None
        if body and not is_probe(request):
            on_part(body["messages"][0]["content"][0])
        async with aiohttp.request(request.method, consumer + request.path, json=body) as reply:
            data = await reply.read()
        return web.Response(status=reply.status, body=data, content_type=reply.content_type)

    async with serving(relay) as url:
        yield pools | {role: [url]}


@pytest.mark.parametrize("metadata_format", FORMATS)
async def test_zeroing_the_stored_embedding_changes_the_answer(pools, plain, metadata_format):
    store, messages = Path(setting("EPD_STORE_DIR")), user(photograph())

    def zero_embedding(part):
        zero(store / f"uuid:{part['uuid']}" / "encoder_cache.safetensors")

    async def answer(on_part):
        async with tapped(pools, on_part) as taps, through_proxy(taps, metadata_format) as proxy:
            return await ask(proxy, messages)

    parts = []
    expected = await ask(plain, messages)
    assert await answer(parts.append) == expected
    assert await answer(zero_embedding) != expected

    # Equal answers would also come from a proxy that fell back to raw media for no reason.
    if KIND != "qwen3" or metadata_format == "raw":
        assert parts[-1]["type"] == "image_url"
    else:
        [part] = parts
        grid = part["image_embeds"]["image_grid_thw"]
        assert isinstance(grid, str if metadata_format == "base64" else list)


@pytest.mark.parametrize("metadata_format", FORMATS)
async def test_with_store_path_a_deleted_entry_is_published_again(pools, plain, metadata_format):
    store, messages = Path(setting("EPD_STORE_DIR")), user(image())
    async with through_proxy(pools, metadata_format, store={"path": str(store)}) as proxy:
        before, right = set(store.iterdir()), await ask(plain, messages)
        assert await ask(proxy, messages) == right
        (entry,) = (each for each in set(store.iterdir()) - before if each.is_dir())
        os.utime(entry / FILE_NAME, (0, 0))
        assert delete_if_unused(store, entry.name, 1)
        assert await ask(proxy, messages) == right
    assert len([each for each in set(store.iterdir()) - before if each.is_dir()]) == 1
