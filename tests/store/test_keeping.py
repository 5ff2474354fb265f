"""A proxy with store.path, in front of workers whose embeddings are mirrored in that folder."""

import os
import shutil
import threading
from contextlib import asynccontextmanager

import pytest

from epd_proxy.store import manager
from epd_proxy.store.entries import FILE_NAME
from epd_proxy.testing import Fault
from tests.store.test_cleaner import DAY, left, put
from tests.support import assert_right, calls, chat, image, parts_of, rig, until


@asynccontextmanager
async def mounted(folder, store=None, **fleet_settings):
    settings = {"store": {"path": str(folder), **(store or {})}, **fleet_settings}
    async with rig(fleet=settings) as (client, fleet):
        publish = fleet.store.embeddings.put

        def publish_as_a_file(name, embedding):
            publish(name, embedding)
            if not embedding["is_probe"]:
                put(folder, name, 0)

        fleet.store.embeddings.put = publish_as_a_file
        yield client, fleet


@pytest.mark.parametrize("metadata_format", ["auto", "raw"])
async def test_a_deleted_entry_is_published_again_before_a_consumer_needs_it(
    tmp_path, metadata_format
):
    async with mounted(tmp_path, metadata_format=metadata_format) as (client, fleet):
        await assert_right(client, fleet, chat(image(1), image(2)))
        lost = f"uuid:{parts_of(fleet.decoders[0].requests[0])[0]['uuid']}"
        shutil.rmtree(tmp_path / lost)
        fleet.store.embeddings.pop(lost)
        await assert_right(client, fleet, chat(image(1), image(2)))
        asked = len(calls(fleet.encoders))
        await assert_right(client, fleet, chat(image(1), image(2)))
        assert len(calls(fleet.encoders)) == asked
        assert fleet.encoders[0].stats.encodes == 3
        assert [record.status for record in calls(fleet.decoders)] == [200] * 3
        assert fleet.decoders[0].stats.encodes == 0


async def test_a_reused_embedding_is_marked(tmp_path):
    async with mounted(tmp_path) as (client, fleet):
        await client.post(chat(image()))
        (file,) = tmp_path.glob(f"*/{FILE_NAME}")
        old = put(tmp_path, file.parent.name).stat().st_mtime
        await client.post(chat(image()))
        assert len(calls(fleet.encoders)) == 1
        assert file.stat().st_mtime > old + DAY / 2


async def test_the_folder_is_kept_small_and_its_size_is_shown(tmp_path):
    for days, name in enumerate("abc", 1):
        put(tmp_path, name, days * DAY)
    async with mounted(tmp_path, {"max_bytes": 250}) as (client, _):

        async def is_shown():
            return b'epd_store_bytes{fleet="sim"} 200' in (await client.get("/metrics")).raw

        await until(is_shown)
        assert b'epd_store_entries{fleet="sim"} 2' in (await client.get("/metrics")).raw
    assert left(tmp_path) == "ab"


@pytest.mark.parametrize("name", ["absent", "."])
async def test_a_path_that_is_not_the_workers_fails_no_request(tmp_path, name, caplog):
    async with rig(fleet={"store": {"path": str(tmp_path / name)}}) as (client, fleet):
        await assert_right(client, fleet, chat(image()))
        asked = len(calls(fleet.encoders))
        for seed in (0, 1):
            await assert_right(client, fleet, chat(image(seed)))
        assert len(calls(fleet.encoders)) == asked + 1
        assert fleet.decoders[0].stats.encodes == 0
    assert len([text for text in caplog.messages if text.startswith("the store")]) == 1


async def test_a_mount_that_hangs_fails_no_request_and_is_left_alone(tmp_path, monkeypatch):
    release, asked = threading.Event(), []
    monkeypatch.setattr(manager, "mark_used", lambda *args: asked.append(args) or release.wait())
    monkeypatch.setattr(manager, "_PAUSE_SECONDS", 600)
    try:
        async with mounted(tmp_path) as (client, fleet):
            for seed in range(3):
                await assert_right(client, fleet, chat(image(seed)))
    finally:
        release.set()
    assert len(asked) == 1


@pytest.mark.parametrize("after_tokens", [None, 1], ids=["waiting", "streaming"])
async def test_an_embedding_stays_while_a_request_depends_on_it(
    tmp_path, monkeypatch, after_tokens
):
    monkeypatch.setattr("epd_proxy.store.cleaner.PASS_SECONDS", 0)
    monkeypatch.setattr("epd_proxy.store.cleaner._BUSY_PART", 1)
    monkeypatch.setattr("epd_proxy.pipeline.runtime._CLEAN_SECONDS", 0.02)

    async def a_pass():
        put(tmp_path, "unused", DAY)
        await until(lambda: "unused" not in left(tmp_path))

    async with mounted(tmp_path, {"max_bytes": 1}) as (client, fleet):
        fleet.decoders[0].inject(Fault(hang=True, after_tokens=after_tokens))
        running = client.start(chat(image(), stream=True))
        await until(lambda: fleet.decoders[0].active)
        (file,) = tmp_path.glob(f"*/{FILE_NAME}")
        await a_pass()  # A pass that began before the request knows nothing of it.
        os.utime(file, (0, 0))
        await a_pass()
        assert file.exists()
        monkeypatch.setattr(manager, "RENEW_SECONDS", 0)
        await until(lambda: file.stat().st_mtime > 0)  # Other replicas' cleaners see this.
        running.cancel()
        await client.settle()
        await a_pass()
        os.utime(file, (0, 0))
        await until(lambda: not file.exists())
