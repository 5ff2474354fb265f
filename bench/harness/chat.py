"""A chat client that reports how a request ended instead of raising."""

import time
from dataclasses import dataclass
from typing import Any

import aiohttp
import msgspec

from .processes import BenchError

Json = dict[str, Any]
CHAT = "/v1/chat/completions"


@dataclass
class Reply:
    text: str = ""
    #: "done", "error event", "status N", "timed out", "cut off" or "hung up".
    end: str = "cut off"
    detail: str = ""
    ttft: float | None = None


def media(url: str) -> Json:
    kind = "video_url" if url.startswith("data:video") else "image_url"
    return {"type": kind, kind: {"url": url}}


def user(text: str, *urls: str) -> Json:
    return {"role": "user", "content": [*map(media, urls), {"type": "text", "text": text}]}


def client(silence: float = 120) -> aiohttp.ClientSession:
    # Idle connections go well before a server would close them, so that race loses no request.
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
        timeout=aiohttp.ClientTimeout(sock_connect=silence, sock_read=silence),
    )


async def ask(
    session: aiohttp.ClientSession, url: str, body: Json, reply: Reply | None = None
) -> Reply:
    """A caller that may cancel this passes `reply`, to keep what had arrived by then."""
    reply = reply or Reply()
    data = aiohttp.BytesPayload(msgspec.json.encode(body), content_type="application/json")
    start = time.monotonic()
    try:
        async with session.post(url + CHAT, data=data) as response:
            if response.status != 200:
                reply.end, reply.detail = f"status {response.status}", await response.text()
            elif not body.get("stream"):
                reply.text = (await response.json())["choices"][0]["message"]["content"]
                reply.end = "done"
            else:
                async for line in response.content:
                    if line.startswith(b"data:") and line.endswith(b"\n"):
                        _take(line[5:].strip(), reply, start)
    except TimeoutError:
        reply.end = "timed out"
    except aiohttp.ClientError as error:
        reply.end, reply.detail = "cut off", repr(error)
    return reply


def _take(data: bytes, reply: Reply, start: float) -> None:
    if data == b"[DONE]":
        if reply.end != "error event":
            reply.end = "done"
        return
    event = msgspec.json.decode(data)
    if "error" in event:
        reply.end, reply.detail = "error event", data.decode()
    for choice in event.get("choices", ()):
        text = choice["delta"].get("content") or ""
        reply.text += text
        if reply.ttft is None and (text or choice.get("finish_reason")):
            reply.ttft = time.monotonic() - start


async def answer(session: aiohttp.ClientSession, url: str, body: Json) -> Reply:
    """For requests that have no excuse to fail."""
    reply = await ask(session, url, body)
    if reply.end != "done":
        raise BenchError(f"A request to {url} failed: {reply.end} {reply.detail[:500]}")
    return reply


async def get(session: aiohttp.ClientSession, url: str) -> Json:
    async with session.get(url) as response:
        return dict(await response.json())
