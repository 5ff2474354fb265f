"""Paths, headers and encodings that one vLLM server takes."""

import gzip
import json
import random
import zlib
from contextlib import asynccontextmanager

import pytest
from aiohttp import web

from epd_proxy.errors import ConfigError
from tests.support import (
    CHAT,
    DONE,
    calls,
    chat,
    configured,
    fleet_of,
    image,
    proxy_for,
    rig,
    scripted,
    token,
)

URL = "http://127.0.0.1:9/a.png"
LINK = {"type": "image_url", "image_url": {"url": URL}}
EMBEDS = {"type": "image_embeds", "image_embeds": {"image_grid_thw": [1, 2, 2]}, "uuid": "a"}


@asynccontextmanager
async def before(handler):
    async with scripted(handler) as url, proxy_for(fleet_of(decode=url)) as client:
        yield client


async def echo(request):
    return web.json_response(
        {"path": request.path, "body": (await request.content.read()).decode()}
    )


def carrying(part):
    """Each route, with `part` where it takes media."""
    messages = chat(part)["messages"]
    content = {"content": [part]}
    return {
        "/classify": {"messages": messages},
        "/pooling": {"messages": messages},
        "/invocations": {"documents": [content]},
        "/v2/embed": {"inputs": [content]},
        "/cohere/v2/chat": {"messages": messages},
        "/cohere/v2/chat/render": {"messages": messages},
        "/v1/chat/completions/batch": {"messages": [messages, messages]},
        "/v1/chat/completions/render": {"messages": messages},
        "/v1/chat/completions/derender": {"chat_request": {"messages": messages}},
        "/v1/decisions": {"input": messages},
    }.items()


@pytest.mark.parametrize(("path", "body"), carrying(image(uuid="my-own")))
@pytest.mark.parametrize("slash", ["", "/"])
async def test_a_route_is_served_without_what_clients_may_not_set(path, body, slash):
    async with before(echo) as client:
        reply = await client.post({**body, "kv_transfer_params": {"my-own": 1}}, path + slash)
    assert reply.json["path"] == path
    assert image()["image_url"]["url"] in reply.json["body"]
    assert "my-own" not in reply.json["body"]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        *carrying(LINK),
        *carrying(EMBEDS),
        *(("/v1/systemone", {key: [URL]}) for key in ("images", "audio", "videos")),
        ("/v2/embed", {"images": [URL]}),
        ("/pooling", {"data": {"data": URL}}),
        ("/invocations", {"prompt_embeds": "AAAA"}),
    ],
)
async def test_no_route_gets_round_the_url_policy_or_takes_embeddings(path, body):
    async with before(echo) as client:
        assert (await client.post(body, path)).status == 400


@pytest.mark.parametrize("method", ["GET", "POST", "HEAD"])
async def test_ping(method):
    async with before(echo) as client:
        assert (await client.request(method, "/ping")).status == 200


async def test_embeddings_as_bytes_keep_the_header_that_explains_them():
    async def worker(request):
        return web.Response(body=b"\0\xff", headers={"metadata": '{"a": 1}', "X-Other": "b"})

    async with before(worker) as client:
        reply = await client.post({"input": "a", "encoding_format": "bytes"}, "/v1/embeddings")
    assert (reply.raw, reply.headers["metadata"]) == (b"\0\xff", '{"a": 1}')
    assert "X-Other" not in reply.headers


@pytest.mark.parametrize("coding", [web.ContentCoding.gzip, web.ContentCoding.deflate])
@pytest.mark.parametrize(
    ("status", "kind", "body"),
    [
        (200, "application/json", b'{"choices":[],"a":"%b"}' % (b"x" * 2**20)),
        (200, "text/event-stream", token("a") * 3000 + DONE),
        (400, "application/json", b'{"error":{"message":"Too long"}}'),
    ],
    ids=["whole", "stream", "error"],
)
async def test_a_compressed_reply_is_readable(coding, status, kind, body):
    async def worker(request):
        response = web.StreamResponse(status=status, headers={"Content-Type": kind})
        response.enable_compression(coding)
        await response.prepare(request)
        await response.write(body)
        return response

    async with before(worker) as client:
        for _ in range(2):
            reply = await client.post(chat())
            assert reply.raw == body if status == 200 else "Too long" in reply.error["message"]


WHOLE = gzip.compress(b'{"choices":[]}', mtime=0)


@pytest.mark.parametrize(
    ("coding", "body", "status"),
    [
        ("GZIP", WHOLE, 200),
        ("identity", b'{"choices":[]}', 200),
        ("gzip", WHOLE[:-9], 502),
        ("gzip", WHOLE * 2, 502),
        ("br", b"????", 502),
    ],
)
async def test_a_reply_that_cannot_be_unpacked_whole_is_never_passed_on(coding, body, status):
    async def worker(request):
        return web.Response(body=body, headers={"Content-Encoding": coding})

    async with before(worker) as client:
        assert (await client.post(chat())).status == status


async def test_packed_bytes_that_unpack_to_nothing_are_bounded():
    async def empty_blocks():
        for _ in range(100):
            yield b"\0\0\0\xff\xff" * 1000

    async with rig({"limits": {"max_body_bytes": 100_000}}) as (client, _):
        reply = await client.post(gzip.compress(b"") * 2000, CHAT, {"Content-Encoding": "gzip"})
        assert "compressed streams" in reply.error["message"]
        reply = await client.post(empty_blocks(), CHAT, {"Content-Encoding": "deflate"})
        assert reply.status == 413


def bare_deflate(data):
    return zlib.compress(data, wbits=-zlib.MAX_WBITS)


def in_two_members(data):
    return gzip.compress(data[:9]) + gzip.compress(data[9:])


@pytest.mark.parametrize(
    ("coding", "pack"),
    [
        ("gzip", gzip.compress),
        ("GZIP", in_two_members),
        ("deflate", zlib.compress),
        ("deflate", bare_deflate),
    ],
)
async def test_a_compressed_body_is_read_whole_or_refused(coding, pack):
    rng, headers = random.Random(0), {"Content-Encoding": coding}
    async with before(echo) as client:
        for size in (0, 100, 2**19 - 100, 2**19, 2**20 + 3):
            text = "".join(rng.choices(rng.choice(["a", "abcdefgh"]), k=size))
            packed = pack(body := json.dumps(chat(text=text)).encode())
            assert (await client.post(packed, CHAT, headers)).json["body"] == body.decode()
            for damaged in (packed[: rng.randrange(1, len(packed) - 1)], packed + b"??", body):
                assert (await client.post(damaged, CHAT, headers)).status == 400


@pytest.mark.parametrize("coding", ["zstd", "br", "gzip, br"])
@pytest.mark.parametrize(("path", "kind"), [(CHAT, None), ("/v1/messages", "error")])
async def test_another_encoding_is_refused_in_the_apis_own_shape(coding, path, kind):
    async with before(echo) as client:
        reply = await client.post(b"????", path, {"Content-Encoding": coding})
    assert (reply.status, reply.json.get("type")) == (415, kind)
    assert "gzip" in reply.error["message"]


CHUNKED = f"POST {CHAT} HTTP/1.1\r\nHost: x\r\nTransfer-Encoding: chunked\r\n".encode()


@pytest.mark.parametrize(
    ("first", "then"),
    [
        (CHUNKED + b"\r\nzz\r\n", None),
        (CHUNKED + b"Expect: 100-continue\r\n\r\n", b"1\r\n{\r\nzz\r\n"),
        (b"GET / HTTP/1.1\r\nA: %b\r\n\r\n" % (b"a" * 9000), None),
        (b"not HTTP\r\n\r\n", None),
    ],
    ids=["first chunk", "later chunk", "long header", "no request"],
)
async def test_broken_http_is_a_400_in_json(first, then):
    async with before(echo) as client:
        reader, writer = await client.connect()
        writer.write(first)
        if then:
            await reader.readuntil(b"100 Continue\r\n\r\n")
            writer.write(then)
        head = await reader.readuntil(b"\r\n\r\n")
        writer.write_eof()
        assert b" 400 " in head
        assert json.loads(await reader.read())["error"]["message"]
        writer.close()


async def test_idle_connections_last_as_long_as_listen_keep_alive():
    assert configured(fleet_of(decode="http://d")).listen.keep_alive > 600
    async with rig({"listen": {"keep_alive": 0.1}}) as (client, _):
        reader, writer = await client.connect()
        writer.write(b"GET /livez HTTP/1.1\r\nHost: x\r\n\r\n")
        assert b" 200 " in await reader.read()
        writer.close()


async def test_forward_headers_reach_prefill_and_decode_alone():
    headers = {"X-Tenant-Id": "t", "X-Other": "o", "x-claude-code-session-id": "s"}
    async with rig({"forward_headers": ["X-TENANT-id"]}, prefills=1) as (client, fleet):
        await client.post(chat(image()), headers=headers)
    records = calls(fleet.encoders + fleet.prefills + fleet.decoders)
    assert [record.headers.get("X-Tenant-Id") for record in records] == [None, "t", "t"]
    assert not any("X-Other" in record.headers for record in records)
    assert records[-1].headers["X-Session-ID"] == "s"


@pytest.mark.parametrize(
    "name", ["Host", "content-length", "Authorization", "x-data-parallel-rank", "a b", "a:", ""]
)
def test_a_header_that_the_proxy_owns_cannot_be_forwarded(name):
    with pytest.raises(ConfigError, match="forward_headers"):
        configured({**fleet_of(decode="http://d"), "forward_headers": [name]})


@pytest.mark.parametrize("policy", ["least_work", "affinity"])
@pytest.mark.parametrize("headers", [{}, {"x-claude-code-session-id": "s"}])
async def test_a_claude_code_session_stays_on_one_worker(policy, headers):
    async with rig(fleet={"decode": {"policy": policy}}, decoders=4) as (client, fleet):
        for turn in range(8):
            billing = {"type": "text", "text": f"x-anthropic-billing-header: cch={turn};"}
            system = [billing, {"type": "text", "text": "Be careful. " * 200}]
            body = chat(system=system, max_tokens=2)
            assert (await client.post(body, "/v1/messages", headers)).status == 200
        assert max(len(worker.requests) for worker in fleet.decoders) == 8
