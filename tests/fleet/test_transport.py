"""Our HTTP client, against servers that send exactly the bytes that a test chooses."""

import asyncio
import socket
from contextlib import asynccontextmanager

import pytest

from epd_proxy.config.schema import Timeouts
from epd_proxy.fleet.transport.errors import TransportError
from epd_proxy.fleet.transport.http import Endpoint, Transport
from tests.support import until

SIZED = b"HTTP/1.1 200 OK\r\nContent-Length: 5\r\nX-A: b\r\n\r\nhello"
CHUNKED = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\nX-A: b\r\n\r\n"
CHUNKED += b"2;x=y\r\nhe\r\n3\r\nllo\r\n0\r\nX-A: c\r\n\r\n"
FRAMINGS = {
    "sized": SIZED,
    "chunked": CHUNKED,
    "until close": b"HTTP/1.0 200 OK\r\nx-a: b\r\n\r\nhello",
    "after 100": b"HTTP/1.1 100 Continue\r\nContent-Length: 0\r\n\r\n" + SIZED,
}


@asynccontextmanager
async def talking_to(serve, host="127.0.0.1", **timeouts):
    """Yields `send(pieces)`, which has the server's connections as an attribute."""
    connections = []

    async def accept(reader, writer):
        connections.append(writer)
        try:
            await serve(reader, writer)
        except (asyncio.IncompleteReadError, ConnectionError):
            pass
        finally:
            writer.close()

    server = await asyncio.start_server(accept, host, 0)
    name = f"[{host}]" if ":" in host else host
    endpoint = Endpoint(f"http://{name}:{server.sockets[0].getsockname()[1]}/x")
    transport = Transport(Timeouts(**timeouts))

    async def send(*pieces, headers=None):
        return await transport.send(endpoint, headers or {}, pieces)

    send.connections = connections
    try:
        yield send
    finally:
        transport.close()
        server.close()


async def read_request(reader):
    head = await reader.readuntil(b"\r\n\r\n")
    return await reader.readexactly(int(head.split(b"Content-Length: ")[1].split()[0]))


async def echo(reader, writer):
    while True:
        body = await read_request(reader)
        writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))


@pytest.mark.parametrize("reply", FRAMINGS.values(), ids=FRAMINGS)
def test_every_framing_cut_at_every_byte(run, reply):
    async def serve(reader, writer):
        while True:
            cut = int(await read_request(reader))
            writer.write(reply[:cut])
            await asyncio.sleep(0.002)
            writer.write(reply[cut:])
            if b"HTTP/1.0" in reply:
                return

    async def check():
        async with talking_to(serve) as send:
            for cut in range(len(reply)):
                response = await send(b"%d" % cut)
                assert (response.status, await response.read()) == (200, b"hello")
                assert response.header(b"x-a") == "b"

    run(check())


@pytest.mark.parametrize("reply", [SIZED, CHUNKED, b"not http at all"])
def test_a_reply_that_ends_at_any_byte_is_an_error(run, reply):
    async def serve(reader, writer):
        writer.write(reply[: int(await read_request(reader))])

    async def check():
        async with talking_to(serve) as send:
            for cut in range(len(reply)):
                with pytest.raises(TransportError):
                    await (await send(b"%d" % cut)).read()

    run(check())


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


@pytest.mark.parametrize(
    "host",
    ["127.0.0.1", pytest.param("::1", marks=pytest.mark.skipif(not has_ipv6(), reason="no IPv6"))],
)
def test_large_and_small_bodies_share_one_connection(run, host):
    pieces = [b"a", memoryview(bytes(range(256)) * 40_000)[1:], b"", b"z"]

    async def check():
        async with talking_to(echo, host, worker_keep_alive=60) as send:
            for body in ([b"small"], pieces, [b"again"]):
                assert await (await send(*body)).read() == b"".join(body)
            assert len(send.connections) == 1

    run(check())


def test_a_kept_connection_that_the_worker_closes_is_replaced(run):
    handled = []

    async def serve(reader, writer):
        handled.append(await read_request(reader))
        writer.write(SIZED)
        await read_request(reader)

    async def check():
        async with talking_to(serve) as send:
            for body in (b"1", b"2", b"3"):
                assert await (await send(body)).read() == b"hello"

    run(check())
    assert handled == [b"1", b"2", b"3"]


def test_a_new_connection_that_closes_is_not_tried_again(run):
    async def check():
        async with talking_to(lambda reader, _: read_request(reader)) as send:
            with pytest.raises(TransportError) as caught:
                await send(b"1")
            assert caught.value.delivered
            assert len(send.connections) == 1

    run(check())


def test_a_reply_to_an_unfinished_upload_is_read_and_ends_the_connection(run):
    async def serve(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 413 Too Large\r\nContent-Length: 2\r\n\r\nno")
        await asyncio.sleep(60)

    async def check():
        async with talking_to(serve) as send:
            for _ in range(2):
                response = await send(bytes(64 * 2**20))
                assert (response.status, await response.read()) == (413, b"no")
            assert len(send.connections) == 2

    run(check())


@pytest.mark.parametrize("extra", [b"HTTP/1.1 200 OK\r\nContent-Length: 1\r\n\r\nx", b"HT"])
def test_bytes_after_a_reply_never_reach_the_next_request(run, extra):
    async def serve(reader, writer):
        while True:
            await read_request(reader)
            writer.write(SIZED + extra)

    async def check():
        async with talking_to(serve) as send:
            assert [await (await send(b"1")).read() for _ in range(2)] == [b"hello"] * 2
            assert len(send.connections) == 2

    run(check())


@pytest.mark.parametrize("seconds", [0, 0.05])
def test_idle_connections_are_closed(run, seconds):
    async def check():
        async with talking_to(echo, worker_keep_alive=seconds) as send:
            await (await send(b"1")).read()
            await until(send.connections[0].is_closing)

    run(check())


def test_a_header_cannot_hold_a_second_one(run):
    async def check():
        async with talking_to(echo) as send:
            with pytest.raises(ValueError, match="line break"):
                await send(b"", headers={"A": "b\r\nX-data-parallel-rank: 1"})

    run(check())
