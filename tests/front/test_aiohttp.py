"""What `front/reply_writer.py` needs from aiohttp beyond its documentation.

If one of these fails on a new aiohttp, that module must change before the version cap is raised.
"""

import asyncio
import re
import tomllib
from contextlib import asynccontextmanager
from pathlib import Path

import aiohttp
from aiohttp import web

from epd_proxy.front.reply_writer import ReplyWriter, has_bad_framing
from tests.support import until

ROOT = Path(__file__).parents[2]
GET = b"GET / HTTP/1.1\r\nHost: x\r\n\r\n"


@asynccontextmanager
async def connected_to(handler):
    runner = web.ServerRunner(web.Server(handler), shutdown_timeout=0.1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    reader, writer = await asyncio.open_connection(*runner.addresses[0])
    try:
        yield reader, writer
    finally:
        writer.close()
        await runner.cleanup()


async def test_aiohttp_adds_nothing_to_our_reply_and_keeps_or_closes_as_told():
    is_last = iter([False, True])

    async def handler(request):
        writer = ReplyWriter(request, False)
        writer.write(b"ours;")
        return writer.response(next(is_last))

    async with connected_to(handler) as (reader, writer):
        writer.write(GET * 3)
        assert await reader.read() == b"ours;ours;"


async def test_a_client_that_does_not_read_is_noticed_and_can_be_waited_for():
    written, seen = asyncio.Queue(), []

    async def handler(request):
        writer, size = ReplyWriter(request, True), 2**16
        while writer.write(bytes(2**16)):
            size += 2**16
        written.put_nowait(size)
        await writer.drain()
        seen.append("room")
        return writer.response(True)

    async with connected_to(handler) as (reader, writer):
        writer.write(GET)
        size = await written.get()
        assert seen == []
        assert len(await reader.read()) == size
        assert seen == ["room"]


async def test_a_wrong_chunk_size_shows_while_the_body_is_being_read():
    reading = asyncio.Queue()

    async def handler(request):
        reading.put_nowait(request)
        await asyncio.Event().wait()

    async with connected_to(handler) as (_, writer):
        writer.write(b"POST / HTTP/1.1\r\nHost: x\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n")
        request = await reading.get()
        assert not has_bad_framing(request)
        writer.write(b"zz\r\n")
        await until(lambda: has_bad_framing(request))


def test_only_the_tested_minor_release_is_allowed():
    major, minor = map(int, aiohttp.__version__.split(".")[:2])
    needs = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert f"aiohttp>={major}.{minor},<{major}.{minor + 1}" in needs


def test_no_other_module_reaches_into_aiohttp():
    internals = re.compile(
        r"(request|_http)\.(protocol|writer)\b|server\.connections\b|content\.total_"
    )
    # The simulator may share no code with the proxy, so it drops its own connections.
    files = [file for file in (ROOT / "proxy").rglob("*.py") if "testing" not in file.parts]
    users = [file.name for file in files if internals.search(file.read_text())]
    assert users == ["reply_writer.py"]
