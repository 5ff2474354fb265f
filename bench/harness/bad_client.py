"""A client whose requests fail, stall, come in bursts, or are as costly as the limits allow."""

import asyncio
import contextlib
import itertools
import random
from collections import Counter
from typing import Any

import aiohttp
import orjson
from yarl import URL

from epd_proxy.loadgen.workload import user

from .costly import CHAT, MAKERS, Costly
from .pictures import stand_in

BURST = 200
# The proxy still searches a body of this size for media on its event loop.
COSTLY_BYTES = 3900 * 1024
_PICTURES = [stand_in(random.Random(n), 56, 56, 4096) for n in range(2)]
_FAILS, _STALLS = "a question that fails", "a question that takes for ever"
#: Every worker gets these faults. Encoders see no text, so the faults also match the pictures.
FAULTS: list[dict[str, Any]] = [
    *({"status": 500, "only": text} for text in (_FAILS, _PICTURES[0][-64:])),
    *({"hang": True, "only": text} for text in (_STALLS, _PICTURES[1][-64:])),
]


class BadClient:
    def __init__(self, url: str, session: aiohttp.ClientSession) -> None:
        self.url, self.session = url, session
        self.statuses: Counter[str] = Counter()
        self._kinds = itertools.cycle(MAKERS.values())

    async def fail(self) -> None:
        await self._send_all("failing", _FAILS, _PICTURES[0], BURST // 4)

    async def burst(self) -> None:
        await self._send_all("past the time-outs", _STALLS, _PICTURES[1], BURST)

    async def send_costly(self) -> None:
        await self._send("costly", await asyncio.to_thread(next(self._kinds), COSTLY_BYTES))

    async def stall_uploads(self, seconds: float) -> None:
        """Opens uploads that each announce the largest body, and send one byte of it."""
        head = f"POST {CHAT} HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer bad\r\n"
        with contextlib.ExitStack() as connections:
            for _ in range(12):
                _, writer = await asyncio.open_connection(URL(self.url).host, URL(self.url).port)
                connections.callback(writer.close)
                writer.write(f"{head}Content-Length: {128 * 2**20}\r\n\r\n{{".encode())
                self.statuses["stalled uploads"] += 1
            await asyncio.sleep(seconds)

    async def _send_all(self, name: str, text: str, picture: str, count: int) -> None:
        messages = itertools.islice(itertools.cycle([user(text), user("?", picture)]), count)
        bodies = (orjson.dumps({"model": "m", "messages": [each]}) for each in messages)
        await asyncio.gather(*(self._send(name, Costly(body)) for body in bodies))

    async def _send(self, name: str, request: Costly) -> None:
        headers = {"Authorization": "Bearer bad", **(request.headers or {})}
        body = aiohttp.BytesPayload(request.body)
        try:
            async with self.session.post(
                self.url + request.path, data=body, headers=headers
            ) as got:
                await got.read()
                self.statuses[f"{name}, {got.status}"] += 1
        except (aiohttp.ClientError, TimeoutError):
            self.statuses[f"{name}, no answer"] += 1
