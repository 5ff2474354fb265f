"""A worker's HTTP server. The model runs on a separate thread, so /health always answers."""

import asyncio
import contextlib
import logging
import os
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

import orjson
from aiohttp import web

from epd_proxy.config.schema import MAX_HEADER_BYTES
from epd_proxy.errors import ConfigError, ProxyError, bad_request
from epd_proxy.wire.body import Json
from epd_proxy.workers import chat, tokens
from epd_proxy.workers.decoder import Generation
from epd_proxy.workers.encoder import Encoder
from epd_proxy.workers.model import Model
from epd_proxy.workers.options import Options
from epd_proxy.workers.replies import Reply, error_body
from epd_proxy.workers.store import Store

_log = logging.getLogger(__name__)
_T = TypeVar("_T")
_Answer = Callable[[web.Request, web.StreamResponse], Awaitable[web.StreamResponse]]
_MAX_BODY_BYTES = 128 * 2**20
_MAX_GENERATIONS = 4  # Each generation keeps a KV cache in memory.
_WRITE_SECONDS = 30
_SHUTDOWN_SECONDS = 5


class Worker:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._name = options.served_model_name or options.model
        try:
            self._store = Store(options.store, options.store_bytes)
        except OSError as error:
            raise ConfigError(f"--store {options.store}: {error.strerror}") from None
        try:
            self.model = Model(options)
        except Exception as error:  # The hub, safetensors and Transformers raise many kinds.
            cause = str(error).strip().partition("\n")[0] or type(error).__name__
            raise ConfigError(f"cannot load {options.model}: {cause}") from error
        is_encoder = options.role == "encode"
        self._encoder = Encoder(self.model, self._store, options) if is_encoder else None
        self._requests = 0

    @contextlib.asynccontextmanager
    async def serving(self, host: str, port: int) -> AsyncIterator[str]:
        """Serves until the block ends, and yields the worker's URL."""
        self._thread = ThreadPoolExecutor(1, "model")
        self._generations = asyncio.Semaphore(_MAX_GENERATIONS)
        app = web.Application(client_max_size=_MAX_BODY_BYTES)
        app.router.add_get("/health", self._health)
        app.router.add_get("/v1/models", self._models)
        app.router.add_post("/v1/chat/completions", partial(self._limited, self._answer))
        for path, convert in tokens.ROUTES.items():
            app.router.add_post(path, partial(self._limited, partial(self._convert, convert)))
        app.router.add_route("*", "/{path:.*}", self._unknown)
        runner = web.AppRunner(
            app,
            handler_cancellation=True,
            access_log=None,
            shutdown_timeout=_SHUTDOWN_SECONDS,
            max_field_size=MAX_HEADER_BYTES,
            max_line_size=MAX_HEADER_BYTES,
        )
        await runner.setup()
        try:
            try:
                await web.TCPSite(runner, host, port).start()
            except OSError as error:
                number = error.errno or 0
                cause = os.strerror(number) if number > 0 else error.strerror
                raise ConfigError(f"cannot listen on {host}:{port}: {cause}") from None
            yield f"http://{f'[{host}]' if ':' in host else host}:{runner.addresses[0][1]}"
        finally:
            await runner.cleanup()
            self._thread.shutdown(wait=False, cancel_futures=True)

    async def _health(self, _: web.Request) -> web.Response:
        return web.Response()

    async def _models(self, _: web.Request) -> web.Response:
        card = {"id": self._name, "object": "model", "created": 0, "owned_by": "epd-proxy"}
        # The proxy compares `root` to see whether workers run the same weights.
        card |= {"root": self._options.model, "max_model_len": self.model.context}
        return _json({"object": "list", "data": [card]})

    async def _unknown(self, _: web.Request) -> web.Response:
        return _error_response(
            ProxyError(404, "the built-in workers generate only on /v1/chat/completions")
        )

    async def _limited(self, answer: _Answer, http: web.Request) -> web.StreamResponse:
        if self._requests >= self._options.max_requests:
            return _error_response(ProxyError(503, "the worker's queue is full"))
        self._requests += 1
        stream = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        try:
            async with asyncio.timeout(self._options.request_timeout):
                return await answer(http, stream)
        except ConnectionError:
            return stream
        except Exception as error:
            if not stream.prepared:
                return _error_response(_explain(error))
            with contextlib.suppress(ConnectionError, TimeoutError):
                await _send(stream, error_body(_explain(error)))
                await _send(stream, None)
            return stream
        finally:
            self._requests -= 1

    async def _convert(
        self, convert: Callable[[Model, bytes], Json], http: web.Request, _: web.StreamResponse
    ) -> web.StreamResponse:
        return _json(await self._compute(convert, self.model, await http.read()))

    async def _answer(self, http: web.Request, stream: web.StreamResponse) -> web.StreamResponse:
        request = await self._compute(chat.parse, await http.read())
        if request.chat.model not in (None, self._name):
            raise ProxyError(404, f"this worker serves only the model {self._name}", "model")
        self.model.check_items(item.modality for item in request.items)
        reply = Reply(request.chat, self._name, http.headers.get("X-Request-Id"))
        if self._encoder:
            entries = await self._encode(self._encoder, request)
            return _json(reply.whole([], 0) | {"ec_transfer_params": entries})
        async with self._generations:
            generation = await self._compute(Generation, self.model, self._store, request)
            steps = [await self._compute(generation.step)]
            if request.chat.stream:
                # The 200 goes out after the first token, so earlier failures keep their status.
                await stream.prepare(http)
            while True:
                if request.chat.stream:
                    prompt_ids = generation.prompt_ids if len(steps) == 1 else None
                    await _send(stream, reply.chunk(steps[-1], prompt_ids))
                if steps[-1].finish_reason:
                    break
                steps.append(await self._compute(generation.step))
        if not request.chat.stream:
            return _json(reply.whole(steps, generation.prompt_tokens))
        if request.chat.stream_options and request.chat.stream_options.include_usage:
            await _send(stream, reply.usage_chunk(generation.prompt_tokens, len(steps)))
        await _send(stream, None)
        return stream

    async def _encode(self, encoder: Encoder, request: chat.Request) -> Json:
        if request.chat.stream:
            raise bad_request("stream", "an encoder does not stream")
        entries: Json = {}
        for index, item in enumerate(request.items):
            if item.identifier not in entries:
                metadata = await self._compute(encoder.encode, item, set(entries))
                entry = {"modality": item.modality, "item_indices": [], "metadata": metadata}
                entries[item.identifier] = entry
            entries[item.identifier]["item_indices"].append(index)
        return entries

    async def _compute(self, function: Callable[..., _T], *arguments: Any) -> _T:
        """Runs one step, such as one item or one token, on the model's thread.

        Short steps let requests take turns, and let a cancelled request stop early.
        """
        return await asyncio.get_running_loop().run_in_executor(self._thread, function, *arguments)


def _explain(error: Exception) -> ProxyError:
    if isinstance(error, ProxyError):
        return error
    if isinstance(error, web.HTTPRequestEntityTooLarge):
        return ProxyError(413, f"the body is larger than {_MAX_BODY_BYTES} bytes")
    if isinstance(error, web.RequestPayloadError):
        return ProxyError(400, "the body cannot be read")
    if isinstance(error, TimeoutError):
        return ProxyError(504, "the request took too long")
    # Only the type and the stack are logged, because the exception's text may quote the prompt.
    frames = "".join(traceback.format_tb(error.__traceback__))
    _log.error("a request failed with %s\n%s", type(error).__name__, frames)
    return ProxyError(500, "the worker failed on this request")


def _json(body: Json, status: int = 200) -> web.Response:
    return web.Response(body=orjson.dumps(body), status=status, content_type="application/json")


def _error_response(error: ProxyError) -> web.Response:
    return _json(error_body(error), error.status)


async def _send(stream: web.StreamResponse, event: Json | None) -> None:
    async with asyncio.timeout(_WRITE_SECONDS):
        data = b"[DONE]" if event is None else orjson.dumps(event)
        await stream.write(b"data: %b\n\n" % data)
