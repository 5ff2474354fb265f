"""Answers one HTTP request, streamed or not, and applies the fault that was injected for it."""

import asyncio
import socket
import struct
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import replace

from aiohttp import web

from . import sglang
from .codec import dump_json, parse_json
from .dialects import Dialect
from .engine import Engine, pause
from .errors import WorkerError
from .job import Job, Prompt, Result
from .options import Fault, Settings
from .store import Store
from .tokens import prompt_length, tokenize


def reset(transport: asyncio.Transport | None) -> None:
    """Ends a connection with a TCP reset, as a crash would."""
    if transport is not None and not transport.is_closing():
        with suppress(OSError):
            linger = struct.pack("ii", 1, 0)
            sock = transport.get_extra_info("socket")
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
        transport.abort()


@asynccontextmanager
async def _run(
    engine: Engine, jobs: list[Job], prompts: list[Prompt], rank: int
) -> AsyncIterator[Result]:
    """Runs the prompts in turn and merges their results.

    The request holds one slot at a time, so two requests cannot deadlock over the free slots.
    """
    choices: list[str] = []
    for job, prompt in zip(jobs[:-1], prompts, strict=False):
        async with engine.run(job, prompt, rank) as result:
            choices += result.choices
    async with engine.run(jobs[-1], prompts[-1], rank) as result:
        length = sum(map(prompt_length, prompts))
        yield replace(result, choices=choices + result.choices, prompt_tokens=length)


async def finish(result: Result, pace: float) -> None:
    """Waits for an answer's last token."""
    length = len(result.choices[0])
    await (
        pause(pace * length) if result.wait_for_tokens is None else result.wait_for_tokens(length)
    )


class BaseExchange(ABC):
    """Applies a fault to one request. HTTP and gRPC share this."""

    def __init__(self, fault: Fault) -> None:
        self.dropped = False
        self._fault = fault

    async def apply_fault(self, streamed: bool = False) -> None:
        """Applies the fault, except for the parts that must wait until the stream has begun."""
        fault = self._fault
        await pause(fault.delay)
        if fault.status is not None:
            raise WorkerError(fault.message, fault.status)
        if streamed and fault.stream_error and fault.after_tokens is None:
            self._fault = replace(fault, after_tokens=0)
        elif not streamed or fault.after_tokens is None:
            await self._drop_hang_or_fail()

    def _unless_aborted(self, result: Result) -> Result:
        if not self._fault.abort:
            return result
        choices = [choice[: self._fault.after_tokens or 0] for choice in result.choices]
        return Result(choices, result.prompt_tokens, "abort", withheld=result.withheld)

    async def _paced(self, result: Result, engine: Engine, pace: float) -> AsyncIterator[int]:
        """Yields the position of each token of a stream at the time when it is due."""
        began = time.monotonic()
        for position in range(len(result.choices[0][: self._fault.after_tokens])):
            if result.wait_for_tokens is not None:
                await result.wait_for_tokens(position + 1)
            else:  # Each deadline counts from the start, so that late wake-ups do not add up.
                await asyncio.sleep(max(0, began + pace * (position + 1) - time.monotonic()))
            engine.check_alive()
            yield position
        await self._drop_hang_or_fail()

    async def _drop_hang_or_fail(self) -> None:
        fault = self._fault
        if fault.drop:
            await self._drop()
        if fault.hang:
            await asyncio.Event().wait()
        if fault.stream_error:
            raise WorkerError(fault.message, 500)

    async def _drop(self) -> None:
        self.dropped = True
        await self._disconnect()
        await asyncio.Event().wait()  # The server cancels this when the connection closes.

    @abstractmethod
    async def _disconnect(self) -> None: ...


class Exchange(BaseExchange):
    def __init__(self, request: web.Request, request_id: str, fault: Fault) -> None:
        super().__init__(fault)
        self.stream: web.StreamResponse | None = None
        self._request = request
        self._id = request_id

    async def generate(
        self, dialect: type[Dialect], raw: bytes, engine: Engine, settings: Settings, store: Store
    ) -> web.StreamResponse:
        body = parse_json(raw)
        if not isinstance(body, dict):
            raise WorkerError("The body must be an object.")
        try:
            await self.apply_fault(streamed=bool(body.get("stream")))
            if settings.engine == "sglang":
                body = await sglang.admitted(body, engine.role, settings, store)
            api = dialect(body, self._id, settings.model)
            api.jobs = [replace(job, request_id=self._id) for job in api.jobs]
            rank = engine.rank(self._request.headers.get("X-data-parallel-rank"))
            prompts = [await engine.admit(job) for job in api.jobs]
            api.admitted(prompts[0])
            if body.get("return_token_ids"):
                api.prompt_ids = tokenize(prompts[0])
            pace = settings.timing.decode_token * self._fault.slowdown
            if api.jobs[0].stream:
                return await self._stream(api, engine, prompts, rank, pace)
            async with _run(engine, api.jobs, prompts, rank) as result:
                result = self._unless_aborted(result)
                await finish(result, pace)
            engine.check_alive()
            reply = api.whole(result)
            if settings.engine == "sglang":
                reply = sglang.as_sglang_reply(self._request.path, reply)
            return web.Response(body=dump_json(reply), content_type="application/json")
        finally:
            engine.release(body.get("kv_transfer_params"))

    async def _stream(
        self, api: Dialect, engine: Engine, prompts: list[Prompt], rank: int, pace: float
    ) -> web.StreamResponse:
        headers = {"Content-Type": "text/event-stream; charset=utf-8", "X-Request-Id": self._id}
        self.stream = stream = web.StreamResponse(headers=headers)
        await stream.prepare(self._request)
        opening = api.opening(sum(map(prompt_length, prompts)))
        try:
            async with _run(engine, api.jobs, prompts, rank) as result:
                result = self._unless_aborted(result)
                await stream.write(opening)
                opening = b""
                async for position in self._paced(result, engine, pace):
                    await stream.write(api.token(result, position))
            await stream.write(api.closing(result))
        except WorkerError as error:
            ending = api.failure(error)
            await stream.write(opening + (ending or b""))
            if ending is None:
                await self._drop()
        return stream

    async def _disconnect(self) -> None:
        if self._request.transport:
            # A reset could discard tokens that were already sent, so this closes normally.
            self._request.transport.close()
