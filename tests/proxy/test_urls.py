"""Media URLs, against a site that each test starts on loopback."""

import asyncio
import base64
import gzip
from contextlib import asynccontextmanager

import pytest
from aiohttp import web
from yarl import URL

from epd_proxy.fleet import resolver
from epd_proxy.testing import picture
from tests.support import calls, chat, image, plain_answer, rig, scripted, until

LOOPBACK = {"media": {"allowed_hosts": ["127.0.0.1"]}}


def png(seed):
    return web.Response(body=base64.b64decode(picture(seed)[22:]), content_type="image/png")


@asynccontextmanager
async def site():
    """Yields its URL and the requests that it has had."""
    seen = []

    async def serve(request):
        seen.append(request)
        match request.path:
            case "/to":
                return web.Response(status=302, headers={"Location": request.query["url"]})
            case "/loop":
                return web.Response(status=307, headers={"Location": "loop"})
            case "/slow":
                await asyncio.sleep(60)
            case "/bomb":
                return web.Response(
                    body=gzip.compress(bytes(2**24)), headers={"Content-Encoding": "gzip"}
                )
            case "/changing":
                return png(len(seen))
            case "/busy" if len(seen) <= int(request.query["times"]):
                return web.Response(status=503)
            case "/cut" if len(seen) <= int(request.query["times"]):
                response = web.StreamResponse(headers={"Content-Length": "9999"})
                await response.prepare(request)
                await response.write(b"half")
                request.transport.close()
                return response
            case "/busy" | "/cut":
                return png(1)
            case "/empty":
                return web.Response()
        return (
            png(int(request.path[1:])) if request.path[1:].isdigit() else web.Response(status=404)
        )

    async with scripted(serve) as url:
        yield url, seen


async def test_a_url_is_downloaded_once_and_is_then_like_inline_media():
    async with site() as (url, seen), rig(LOOPBACK, prefills=1) as (client, fleet):
        part = {"image_url": f"{url}/to?url=/1"}
        reply = await client.post(chat(part, part, image(1)), headers={"Authorization": "Bearer k"})
        assert reply.text == await plain_answer(client, fleet, chat(*[image(1)] * 3))
        assert [request.path for request in seen] == ["/to", "/1"]
        assert "Authorization" not in seen[0].headers
        assert fleet.encoders[0].stats.items_received == 1
        assert not any(
            b"/to?" in r.raw for r in calls(fleet.encoders + fleet.prefills + fleet.decoders)
        )


async def test_a_url_whose_content_changes_gets_a_new_answer():
    async with site() as (url, _), rig(LOOPBACK) as (client, fleet):
        for seed in (1, 2):
            reply = await client.post(chat({"image_url": f"{url}/changing"}))
            assert reply.text == await plain_answer(client, fleet, chat(image(seed)))


async def test_downloads_run_side_by_side_and_end_with_a_hang_up():
    async with site() as (url, seen), rig(LOOPBACK) as (client, _):
        request = client.start(chat(*({"image_url": f"{url}/slow?{n}"} for n in range(5))))
        await until(lambda: len(seen) == 5)
        request.cancel()
        await until(lambda: not any(each.transport for each in seen))


@pytest.mark.parametrize(
    ("path", "named"),
    [
        ("/missing", "status 404"),
        ("/empty", "empty"),
        ("/loop", "redirects"),
        ("/slow", "timeouts.download"),
        ("/bomb", "limits.max_body_bytes"),
        ("/to?url=file:///x", "http"),
    ],
)
async def test_a_failed_download_names_the_item_and_the_cause(path, named):
    settings = {
        "timeouts": {"download": 0.2 if path == "/slow" else 30},
        "limits": {"max_body_bytes": 2**20},
    }
    async with site() as (url, _), rig(LOOPBACK | settings) as (client, fleet):
        reply = await client.post(chat(image(), {"image_url": url + path}))
        assert (reply.status, reply.error["param"]) == (400, "messages[0].content[1]")
        assert named in reply.error["message"]
        assert not calls(fleet.encoders)


@pytest.mark.parametrize("mode", ["fetch", "forward"])
@pytest.mark.parametrize(
    "host", ["127.0.0.1", "localhost", "2130706433", "[::ffff:127.0.0.1]", "a.test"]
)
async def test_loopback_is_refused_by_default(mode, host, monkeypatch):
    async def resolve(name):
        return ["127.0.0.1"]

    monkeypatch.setattr(resolver, "resolve", resolve)
    async with site() as (url, seen), rig({"media": {"urls": mode}}) as (client, fleet):
        part = {"image_url": f"http://{host}:{URL(url).port}/1"}
        for path in ("/v1/chat/completions", "/tokenize"):
            assert "media.allowed_hosts" in (await client.post(chat(part), path)).error["message"]
        assert not seen + calls(fleet.encoders + fleet.decoders)


async def test_the_checked_address_is_the_one_connected_to_and_redirects_are_checked(monkeypatch):
    looked_up = []

    async def resolve(name):
        looked_up.append(name)
        return ["127.0.0.1"]

    monkeypatch.setattr(resolver, "resolve", resolve)
    async with site() as (url, seen), rig({"media": {"allowed_hosts": "*.test"}}) as (client, _):
        named = url.replace("127.0.0.1", "cdn.test")
        assert (await client.post(chat({"image_url": f"{named}/1"}))).status == 200
        assert (looked_up, seen[0].host) == (["cdn.test"], URL(named).authority)
        reply = await client.post(chat({"image_url": f"{named}/to?url={url}/2"}))
        assert "media.allowed_hosts" in reply.error["message"]
        assert [request.path for request in seen] == ["/1", "/to"]


async def test_a_file_url_is_left_to_the_worker():
    async with rig() as (client, fleet):
        await client.post(chat({"image_url": "file:///pictures/a.png"}))
        assert b"file:///pictures/a.png" in fleet.encoders[0].requests[0].raw


@pytest.mark.parametrize(
    ("path", "tries", "status"),
    [
        ("/busy?times=2", 3, 200),
        ("/cut?times=1", 2, 200),
        ("/busy?times=3", 3, 400),
        ("/absent", 1, 400),
    ],
)
async def test_a_passing_failure_of_the_host_is_tried_again(path, tries, status):
    async with site() as (url, seen), rig(LOOPBACK) as (client, fleet):
        reply = await client.post(chat({"image_url": url + path}))
        assert (len(seen), reply.status) == (tries, status)
        if status == 200:
            assert reply.text == await plain_answer(client, fleet, chat(image(1)))
