"""Answering one request over HTTP, streamed or not, with the fault that was drawn for it."""

import asyncio
import json
import socket
import struct
import time
from contextlib import suppress
from dataclasses import replace
from typing import Any

import msgspec
from aiohttp import web

from .chat import Chat
from .engine import Engine, pause
from .errors import WorkerError
from .job import Prompt
from .options import Fault, Settings


def reset(transport: asyncio.Transport | None) -> None:
    """End a connection as a crash would: with a reset, not an orderly close."""
    if transport is not None and not transport.is_closing():
        with suppress(OSError):
            linger = struct.pack("ii", 1, 0)
            sock = transport.get_extra_info("socket")
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
        transport.abort()


def parse_json(raw: bytes) -> Any:
    try:
        with suppress(ValueError):
            return msgspec.json.decode(raw)
        return json.loads(raw)  # As lenient as vLLM: NaN, a byte order mark, half a surrogate.
    except (ValueError, RecursionError):
        raise WorkerError("The body is not JSON.") from None


class Exchange:
    def __init__(self, request: web.Request, request_id: str, fault: Fault) -> None:
        self.stream: web.StreamResponse | None = None
        self.dropped = False
        self._request = request
        self._id = request_id
        self._fault = fault

    async def suffer(self, streamed: bool = False) -> None:
        """Apply the fault, except for what must wait until the stream has begun."""
        fault = self._fault
        await pause(fault.delay)
        if fault.status is not None:
            raise WorkerError(fault.message, fault.status)
        if streamed and fault.stream_error and fault.after_tokens is None:
            self._fault = replace(fault, after_tokens=0)
        elif not streamed or fault.after_tokens is None:
            await self._strike()

    async def generate(
        self, dialect: type[Chat], raw: bytes, engine: Engine, settings: Settings
    ) -> web.StreamResponse:
        body = parse_json(raw)
        if not isinstance(body, dict):
            raise WorkerError("The body must be an object.")
        try:
            await self.suffer(streamed=bool(body.get("stream")))
            api = dialect(body, self._id, settings.model)
            rank = engine.rank(self._request.headers.get("X-data-parallel-rank"))
            prompt = await engine.admit(api.job)
            pace = settings.timing.decode_token
            if api.job.stream:
                return await self._stream(api, engine, prompt, rank, pace)
            async with engine.run(api.job, prompt, rank) as result:
                await pause(pace * len(result.choices[0]))
            engine.check_alive()
            reply = msgspec.json.encode(api.whole(result))
            return web.Response(body=reply, content_type="application/json")
        finally:
            engine.release(body.get("kv_transfer_params"))

    async def _stream(
        self, api: Chat, engine: Engine, prompt: Prompt, rank: int, pace: float
    ) -> web.StreamResponse:
        headers = {"Content-Type": "text/event-stream; charset=utf-8", "X-Request-Id": self._id}
        self.stream = stream = web.StreamResponse(headers=headers)
        await stream.prepare(self._request)
        opening = api.opening()
        try:
            async with engine.run(api.job, prompt, rank) as result:
                await stream.write(opening)
                opening = b""
                began = time.monotonic()
                cut = self._fault.after_tokens
                for position in range(len(result.choices[0][:cut])):
                    # Paced from the start, so that the timer's coarseness does not add up.
                    await asyncio.sleep(max(0, began + pace * (position + 1) - time.monotonic()))
                    engine.check_alive()
                    await stream.write(api.token(result, position))
                await self._strike()
            await stream.write(api.closing(result))
        except WorkerError as error:
            await stream.write(opening + api.failure(error))
        return stream

    async def _strike(self) -> None:
        fault = self._fault
        if fault.drop and self._request.transport:
            self.dropped = True
            self._request.transport.close()  # Not a reset, which could discard the tokens sent.
        if fault.drop or fault.hang:
            await asyncio.Event().wait()  # Until the connection's end cancels the handler.
        if fault.stream_error:
            raise WorkerError(fault.message, 500)
