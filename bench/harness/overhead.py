"""A closed loop of requests against zero-latency workers, with new media in every one.

`epd-proxy bench` would cost more CPU per request than the proxies that this measures.
"""

import asyncio
import json
import os
import platform
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import aiohttp

from . import workers
from .pictures import Pictures
from .processes import BenchError, Server, serve

KIB, MIB = 1 << 10, 1 << 20
#: CPU time advances in ticks of 10 ms, so a shorter sample than this is mostly rounding.
MIN_SAMPLE_S = 0.3


@dataclass(frozen=True)
class Workload:
    name: str
    requests: int  # The number for each proxy in each round.
    concurrency: int = 8
    images: int = 0
    image_bytes: int = 4 * KIB
    tokens: int = 0  # The length of a streamed answer, or 0 for no stream.

    @cached_property
    def pictures(self) -> Pictures:
        return Pictures(self.image_bytes)

    def body(self) -> bytes:
        options = {"model": "m", "stream": bool(self.tokens), "max_tokens": self.tokens or 8}
        pieces = [json.dumps(options)[:-1].encode(), b',"messages":[{"role":"user","content":[']
        for _ in range(self.images):
            pieces += [b'{"type":"image_url","image_url":{"url":"', *self.pictures.new(), b'"}},']
        return b"".join([*pieces, b'{"type":"text","text":"Describe what you see."}]}]}'])

    def accepts(self, reply: bytes, rewritten: bool) -> bool:
        if self.tokens:
            return reply == b"".join(workers.events(self.tokens))
        try:
            text: str = json.loads(reply)["choices"][0]["message"]["content"]
        except (ValueError, LookupError, TypeError):
            return False
        return text == workers.answer(self.images if rewritten else 0)


@contextmanager
def canned_workers() -> Iterator[tuple[Server, Server]]:
    """An encoder and a decoder."""
    with ExitStack() as stack:
        encoder, decoder = (
            stack.enter_context(serve(role, partial(workers.command, role)))
            for role in ("encode", "decode")
        )
        yield encoder, decoder


def pool(server: Server, size: int) -> list[str]:
    """The URLs of that many workers, which are one process under several prefixes."""
    return [server.url] if size == 1 else [f"{server.url}/w{n}" for n in range(size)]


async def drive(
    proxy: Server, workload: Workload, requests: int, rewritten: bool = True
) -> list[float]:
    """Send requests over kept-alive connections, checking every reply. Returns their seconds."""
    remaining, seconds = iter(range(requests)), []

    async def user(session: aiohttp.ClientSession) -> None:
        for _ in remaining:
            body = aiohttp.BytesPayload(workload.body(), content_type="application/json")
            start = time.perf_counter()
            async with session.post("/v1/chat/completions", data=body) as response:
                reply = await response.read()
            seconds.append(time.perf_counter() - start)
            if response.status != 200 or not workload.accepts(reply, rewritten):
                raise BenchError(f"status {response.status}, wrong reply {reply[:500]!r}")

    try:
        async with (
            aiohttp.ClientSession(proxy.url, timeout=aiohttp.ClientTimeout(total=60)) as session,
            asyncio.TaskGroup() as users,
        ):
            for _ in range(workload.concurrency):
                users.create_task(user(session))
    except ExceptionGroup as group:
        raise BenchError(f"{proxy.name} failed {workload.name}: {group.exceptions[0]!r}") from None
    return seconds


async def cpu_per_request(
    proxy: Server, workload: Workload, requests: int, rewritten: bool = True
) -> float:
    """The proxy's CPU time per request in microseconds, after a warm-up."""
    await drive(proxy, workload, max(2 * workload.concurrency, requests // 4), rewritten)
    start, sent, used = proxy.cpu_seconds(), 0, 0.0
    while used < MIN_SAMPLE_S:
        await drive(proxy, workload, requests, rewritten)
        sent, used = sent + requests, proxy.cpu_seconds() - start
    return used / sent * 1e6


def machine() -> dict[str, Any]:
    return {
        "platform": platform.platform(),
        "cores": os.cpu_count(),
        "python": platform.python_version(),
    }
