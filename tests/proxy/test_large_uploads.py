"""Bodies that arrive in many reads, on both event loops."""

import asyncio
import contextlib
import gzip
import json
import random
import tracemalloc

import pytest
from aiohttp import web

from tests.support import CHAT, chat, fleet_of, proxy_for, scripted, until


@contextlib.asynccontextmanager
async def recording(**settings):
    """A client, and the bodies that have reached the worker."""
    seen = []

    async def decoder(request):
        seen.append(await request.content.read())
        return web.json_response({"end": True})

    async with scripted(decoder) as url, proxy_for(fleet_of(decode=url) | settings) as client:
        yield client, seen


def body_of(size, seed=0):
    return json.dumps(chat(text=random.Random(seed).randbytes(size // 2).hex())).encode()


def message(body):
    head = b"POST %b HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n"
    return head % (CHAT.encode(), len(body)) + body


@pytest.mark.parametrize("seed", range(4))
def test_pipelined_bodies_arrive_whole_wherever_they_are_cut(run, seed):
    rng = random.Random(seed)
    sizes = [10, 200_000, 262_000, 300_000, 530_000, 1_500_000, 5_000_000]
    bodies = [body_of(size, rng.random()) for size in rng.choices(sizes, k=12)]
    sent = b"".join(map(message, bodies))
    cuts = sorted(rng.sample(range(len(sent)), seed * 10))

    async def check():
        async with recording() as (client, seen):
            reader, writer = await client.connect()
            for start, end in zip([0, *cuts], [*cuts, len(sent)], strict=True):
                writer.write(sent[start:end])
                await writer.drain()
                await asyncio.sleep(0.002)
            for _ in bodies:
                assert (await reader.readuntil(b"true}")).startswith(b"HTTP/1.1 200")
            writer.close()
        assert [body == copy for body, copy in zip(bodies, seen, strict=True)] == [True] * 12

    run(check())


def test_a_hang_up_halfway_frees_everything(run):
    async def check():
        async with recording() as (client, seen):
            _, writer = await client.connect()
            writer.write(message(body_of(4_000_000))[:2_000_000])
            await writer.drain()

            async def is_admitted():
                return (await client.load())["in_flight"]

            await until(is_admitted)
            writer.close()
            await client.settle()
            assert b'status="499"' in (await client.get("/metrics")).raw
        assert not any(seen)  # Only the worker's metrics may have been asked for.

    run(check())


@pytest.mark.parametrize("setting", ["upload", "upload_idle"])
def test_the_rest_of_an_upload_that_timed_out_is_never_taken_for_a_request(run, setting):
    hidden = message(body_of(10))
    sent = message(bytes(1_000_000) + hidden * 5000)

    async def check():
        async with recording(timeouts={setting: 0.3}) as (client, seen):
            reader, writer = await client.connect()
            writer.write(sent[: -len(hidden) * 5000])
            refusal = await reader.readuntil(b"}}")
            writer.write(hidden * 5000)
            assert await reader.read() == b""
            writer.close()
        assert refusal.startswith(b"HTTP/1.1 408")
        assert f"(timeouts.{setting})".encode() in refusal
        assert not seen

    run(check())


def test_a_steady_upload_may_outlast_the_idle_limit(run):
    body = body_of(2_500_000)

    async def check():
        async with recording(timeouts={"upload_idle": 2}) as (client, seen):
            reader, writer = await client.connect()
            sent = message(body)
            for start in range(0, len(sent), 100_000):
                writer.write(sent[start : start + 100_000])
                await asyncio.sleep(0.1)
            assert await reader.readline() == b"HTTP/1.1 200 OK\r\n"
            writer.close()
        assert seen == [body]

    run(check())


async def test_a_body_shorter_than_announced_reaches_the_worker_with_nothing_added():
    """The body is stored rather than compressed, so it leaves the end of its buffer unfilled."""
    body = body_of(600_000)
    packed = gzip.compress(body, compresslevel=0)
    async with recording() as (client, seen):
        await client.post(packed, headers={"Content-Encoding": "gzip"})
    assert len(packed) > len(body)
    assert seen == [body]


async def test_a_trailer_of_one_request_cannot_move_the_end_of_the_next():
    small, large = body_of(10), body_of(2_000_000)
    first = b"POST %b HTTP/1.1\r\nHost: x\r\nTransfer-Encoding: chunked\r\n\r\n" % CHAT.encode()
    first += b"%x\r\n%b\r\n0\r\nContent-Encoding: gzip\r\nA: b\r\n\r\n" % (len(small), small)
    packed = gzip.compress(large, compresslevel=0)
    async with recording() as (client, seen):
        reader, writer = await client.connect()
        writer.write(first + message(packed))
        await reader.readuntil(b"true}")
        reply = await reader.readuntil(b"}")
        writer.close()
    # aiohttp may inflate the body or not, but the worker never gets half of each form.
    assert seen == [small, large] or (seen == [small] and reply.startswith(b"HTTP/1.1 400"))


async def test_a_body_in_tiny_chunks_takes_little_more_than_its_size():
    body = body_of(100_000)
    chunks = [b"2\r\n%b\r\n" % body[at : at + 2].ljust(2) for at in range(0, len(body), 2)]
    async with recording() as (client, seen):
        reader, writer = await client.connect()
        writer.write(b"POST %b HTTP/1.1\r\nHost: x\r\n" % CHAT.encode())
        writer.write(b"Transfer-Encoding: chunked\r\n\r\n")
        tracemalloc.start()
        for at in range(0, len(chunks), 500):
            writer.write(b"".join(chunks[at : at + 500]))
            await asyncio.sleep(0.005)
        writer.write(b"0\r\n\r\n")
        await reader.readuntil(b"true}")
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        writer.close()
    assert seen[0].strip() == body
    assert peak < 30 * len(body)


async def test_uploads_that_pause_keep_no_more_room_than_they_are_counted_for():
    """The allocator would keep the pages of unused room, so the process would grow."""
    body, start = body_of(4_000_000), 100_000
    sent = message(body)
    limits = {"max_body_bytes": 2**22, "max_held_bytes": 2**25}
    async with recording(limits=limits) as (client, seen):

        async def are_counted_as_they_came():
            load = await client.load()
            return load["in_flight"] == len(lines) and load["held_bytes"] <= len(lines) * 2 * start

        lines = [await client.connect() for _ in range(10)]
        tracemalloc.start()
        for _, writer in lines:
            writer.write(sent[:start])
        await until(are_counted_as_they_came)
        allocated, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        for reader, writer in lines:
            writer.write(sent[start:])
            assert await reader.readline() == b"HTTP/1.1 200 OK\r\n"
            writer.close()
    assert allocated < len(body)
    assert [each == body for each in seen] == [True] * len(lines)
