"""The bytes of replies and the life of connections, as a client's own parser sees them."""

import asyncio
import json
from contextlib import asynccontextmanager
from email.utils import parsedate_to_datetime

import h11
import pytest
from aiohttp import web

from epd_proxy import Proxy
from tests.support import (
    CHAT,
    DONE,
    Client,
    chat,
    configured,
    fleet_of,
    open_stream,
    proxy_for,
    scripted,
    token,
    until,
)

WHOLE, STREAM = b'{"choices":[]}', token("a") + token("b") + DONE


async def decoder(request):
    if not (await request.json()).get("stream"):
        return web.Response(body=WHOLE, content_type="application/json")
    response = await open_stream(request)
    await response.write(token("a"))
    await response.write(token("b") + DONE)
    return response


def message(*, stream=False, version="1.1", headers=""):
    body = json.dumps(chat(stream=stream))
    head = f"POST {CHAT} HTTP/{version}\r\nHost: x\r\nContent-Length: {len(body)}\r\n{headers}"
    return f"{head}\r\n{body}".encode()


async def read_replies(reader, count):
    """The headers and body of each reply, read by a strict parser that is not the server's."""
    replies, unread = [], b""
    for _ in range(count):
        parser, body = h11.Connection(h11.CLIENT), b""
        parser.send(h11.Request(method="POST", target="/", headers=[("Host", "x")]))
        if unread:
            parser.receive_data(unread)
        while not isinstance(event := parser.next_event(), h11.EndOfMessage):
            if event is h11.NEED_DATA:
                parser.receive_data(await reader.read(65536))
            elif isinstance(event, h11.Response):
                assert event.status_code == 200
                headers = {name.decode(): value.decode() for name, value in event.headers}
            else:
                body += event.data
        replies.append((headers, body))
        unread = parser.trailing_data[0]
    assert not unread
    return replies


@asynccontextmanager
async def connected(handler=decoder, **settings):
    async with scripted(handler) as url, proxy_for(fleet_of(decode=url) | settings) as client:
        reader, writer = await client.connect()
        yield reader, writer
        writer.close()


async def test_pipelined_replies_of_both_kinds_share_a_connection():
    async with connected() as (reader, writer):
        kinds = [False, True, True, False]
        writer.write(b"".join(message(stream=stream) for stream in kinds))
        replies = await read_replies(reader, len(kinds))
        assert [body for _, body in replies] == [STREAM if stream else WHOLE for stream in kinds]
        assert all(parsedate_to_datetime(headers["date"]) for headers, _ in replies)


@pytest.mark.parametrize(
    ("version", "asked", "stream", "told"),
    [
        ("1.1", "Connection: close\r\n", False, "close"),
        ("1.1", "Connection: close\r\n", True, "close"),
        ("1.0", "", False, "close"),
        ("1.0", "", True, "close"),
        ("1.0", "Connection: keep-alive\r\n", False, "keep-alive"),
        ("1.0", "Connection: keep-alive\r\n", True, "close"),
    ],
)
async def test_a_connection_does_as_its_reply_says(version, asked, stream, told):
    async with connected() as (reader, writer):
        writer.write(message(stream=stream, version=version, headers=asked))
        ((headers, body),) = await read_replies(reader, 1)
        assert (headers["connection"], body) == (told, STREAM if stream else WHOLE)
        assert ("transfer-encoding" in headers) == (stream and version == "1.1")
        if told == "close":
            assert await reader.read() == b""
        else:
            writer.write(message())
            assert (await read_replies(reader, 1))[0][1] == WHOLE


@pytest.mark.parametrize("stream", [False, True])
async def test_a_reply_during_a_drain_is_its_connections_last(stream):
    arrived, go_on = asyncio.Event(), asyncio.Event()

    async def slow(request):
        arrived.set()
        await go_on.wait()
        return await decoder(request)

    async def is_refused():
        try:
            (await client.connect())[1].close()
        except ConnectionError:
            return True
        return False

    async with scripted(slow) as url:
        proxy = Proxy(configured(fleet_of(decode=url)))
        client = Client(None, (await proxy.__aenter__()).url)
        reader, writer = await client.connect()
        writer.write(message(stream=stream))
        await arrived.wait()
        draining = asyncio.create_task(proxy.__aexit__(None))
        await until(is_refused)
        go_on.set()
        ((headers, body),) = await read_replies(reader, 1)
        await draining
        writer.close()
        assert (headers["connection"], body) == ("close", STREAM if stream else WHOLE)


async def test_a_whole_reply_after_the_commitment_to_a_stream_is_an_error_event():
    commented, calls = asyncio.Event(), []

    async def fickle(request):
        calls.append(request)
        if len(calls) > 1:
            return web.Response(body=WHOLE, content_type="application/json")
        response = await open_stream(request)
        await commented.wait()
        return response

    async with connected(fickle, timeouts={"stream_heartbeat": 0.02}) as (reader, writer):
        writer.write(message(stream=True, headers="Connection: close\r\n"))
        await reader.readuntil(b": keep-alive")
        commented.set()
        rest = await reader.read()
        assert b"did not stream" in rest
        assert b"HTTP/1.1" not in rest
        assert rest.endswith(b"[DONE]\n\n\r\n0\r\n\r\n")


@asynccontextmanager
async def worker_that_sends(*parts, between):
    """The URL of a server that answers a request for a stream with exactly these bytes."""

    async def serve(reader, writer):
        await reader.readuntil(b"true}")
        for part in parts:
            writer.write(part)
            await between.wait()
        writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"


def chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


async def test_a_stream_is_scrubbed_and_relayed_up_to_a_fault_in_its_framing():
    head = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream;\tcharset=utf-8\r\n"
    head += b"Transfer-Encoding: chunked\r\n\r\n"
    second = chunk(b'data: {"kv_transfer_params":{"host":"w"}}\n\n') + b"garbage"
    go_on = asyncio.Event()
    async with (
        worker_that_sends(head + chunk(token("a")), second, between=go_on) as url,
        proxy_for(fleet_of(decode=url) | {"probes": {"interval": 0}}) as client,
        client.session.post(client.url + CHAT, json=chat(stream=True)) as response,
    ):
        assert await response.content.readuntil(b"\n\n") == token("a")
        go_on.set()
        scrubbed, error, *_ = (await response.read()).split(b"\n\n")
    assert scrubbed == b'data: {"kv_transfer_params":null}'
    assert json.loads(error[6:])["error"]["code"] == 502


@pytest.mark.parametrize(("status", "length"), [(202, "0"), (204, None)])
async def test_other_successes_keep_their_status(status, length):
    async def terse(request):
        return web.Response(status=status)

    async with scripted(terse) as url, proxy_for(fleet_of(decode=url)) as client:
        reply = await client.post(chat())
    assert (reply.status, reply.headers.get("Content-Length")) == (status, length)
