"""The gRPC port of vLLM's Rust frontend. This and `grpc_messages` need the `grpc` extra."""

import asyncio
import json
from base64 import b64decode
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any

import grpc
from google.protobuf.json_format import MessageToDict
from multidict import CIMultiDict

from . import layouts
from .engine import Engine
from .errors import WorkerError
from .exchange import BaseExchange, finish, reset
from .grpc_messages import GenerateRequest, GenerateResponse
from .job import Job, Json, Media, Prompt, Result
from .options import Fault, Settings
from .records import Record
from .tokens import prompt_length

_MODALITIES = {1: "image", 2: "video", 3: "audio"}
_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    404: grpc.StatusCode.NOT_FOUND,
    412: grpc.StatusCode.FAILED_PRECONDITION,
    422: grpc.StatusCode.INVALID_ARGUMENT,
    429: grpc.StatusCode.RESOURCE_EXHAUSTED,
    503: grpc.StatusCode.UNAVAILABLE,
}
_REASONS = {"length": 1, "stop": 2, "abort": 3}
_FLUSH_SECONDS = 0.05


class GrpcPort:
    """Clients connect through a TCP relay, because grpcio itself cannot reset a connection."""

    def __init__(
        self,
        engine: Engine,
        settings: Settings,
        serving: Callable[[Record], AbstractContextManager[Fault]],
    ) -> None:
        self._engine = engine
        self._settings = settings
        self._serving = serving
        # Each client's transport, keyed by the relay's port, which is the peer that grpcio sees.
        self._clients: dict[str, Any] = {}
        self._is_open = True
        methods: dict[str, Any] = {
            name: grpc.unary_stream_rpc_method_handler(partial(self._handle, name))
            for name in ("Generate", "GenerateStream")
        }
        self._server = grpc.aio.server(
            handlers=[grpc.method_handlers_generic_handler("vllm.Inference", methods)],
            options=[
                ("grpc.max_receive_message_length", 32 << 20),
                ("grpc.so_reuseport", 0),
                ("grpc.max_metadata_size", 1 << 16),
                ("grpc.absolute_max_metadata_size", 1 << 16),
            ],
        )

    async def start(self, host: str, port: int) -> int:
        self._inner = host, self._server.add_insecure_port(f"{host}:0")
        await self._server.start()
        self._listener = await asyncio.start_server(self._relay, host, port)
        return int(self._listener.sockets[0].getsockname()[1])

    async def close(self) -> None:
        self._is_open = False
        self._listener.close()
        for transport in self._clients.values():
            reset(transport)
        await self._server.stop(None)

    async def _relay(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError, asyncio.CancelledError):
            replies, requests = await asyncio.open_connection(*self._inner)
            name = str(requests.get_extra_info("sockname")[1])
            self._clients[name] = writer.transport
            await asyncio.gather(_pipe(reader, requests), _pipe(replies, writer))
            del self._clients[name]
        writer.close()

    async def _handle(self, method: str, raw: bytes, call: Any) -> None:
        message = GenerateRequest.FromString(raw)
        record = Record(f"/vllm.Inference/{method}", CIMultiDict(call.invocation_metadata()), raw)
        record.body = MessageToDict(message, preserving_proto_field_name=True)
        client = self._clients.get(call.peer().rpartition(":")[2])
        with self._serving(record) as fault:
            exchange = _Exchange(call, client, fault)
            try:
                key = self._settings.api_key
                if key and record.headers.get("authorization") != f"Bearer {key}":
                    raise WorkerError("Unauthorized", 401)
                await exchange.generate(record, self._engine, self._settings.timing.decode_token)
                record.status = 200
            except WorkerError as error:
                record.status = error.status
                await call.abort(_CODES.get(error.status, grpc.StatusCode.INTERNAL), str(error))
            except (asyncio.CancelledError, grpc.aio.BaseError):
                record.disconnected = self._is_open and not exchange.dropped


async def _pipe(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with suppress(OSError):
        while (data := await reader.read(1 << 20)) and not writer.is_closing():
            writer.write(data)
            await writer.drain()
    writer.close()


class _Exchange(BaseExchange):
    def __init__(self, call: Any, client: asyncio.Transport | None, fault: Fault) -> None:
        super().__init__(fault)
        self._call = call
        self._client = client

    async def generate(self, record: Record, engine: Engine, pace: float) -> None:
        is_stream = record.path.endswith("Stream")
        try:
            await self.apply_fault(is_stream)
            job = _job(record.body)
            rank = engine.rank(record.headers.get("x-data-parallel-rank"))
            prompt = await engine.admit(job)
            opening = {"prompt_info": _prompt_info(record.body, prompt)}
            if is_stream:
                await self._write(**opening)
            async with engine.run(job, prompt, rank) as result:
                if self._fault.after_tokens:
                    result = self._unless_aborted(result)
                if is_stream:
                    async for position in self._paced(result, engine, pace):
                        await self._write(outputs=_output(result, position, position + 1))
                else:
                    await finish(result, pace)
                    engine.check_alive()
                    await self._write(**opening, outputs=_output(result, 0, len(result.choices[0])))
        finally:
            engine.release(_params(record.body, "kv_transfer_params"))

    async def _write(self, **fields: object) -> None:
        await self._call.write(GenerateResponse(**fields).SerializeToString())

    async def _disconnect(self) -> None:
        await asyncio.sleep(_FLUSH_SECONDS)  # Lets the relay pass on the tokens that it holds.
        if self._client is not None:
            self._client.close()


def _job(body: Json) -> Job:
    items, ids = body.get("media", ()), body.get("token_ids", {}).get("ids", [])
    if "token_ids" not in body and (items or "text" not in body):
        raise WorkerError("The request needs a prompt, and with media one of token ids.")
    if body.get("sampling", {}).get("num_sequences", 0) > 1:
        raise WorkerError("num_sequences must be 1.")
    if items and all("features" in item for item in items):
        parts = layouts.with_spans(ids, list(map(_span, items)))
    elif body.get("text"):
        parts = [body["text"]]
    else:
        parts = layouts.with_media(ids, list(map(_media, items)))
    stopping, kv = body.get("stopping", {}), body.get("kv", {})
    return Job(
        parts,
        model=body.get("model"),
        request_id=body.get("request_id", ""),
        max_tokens=stopping.get("max_new_tokens") or None,
        min_tokens=stopping.get("min_new_tokens", 0),
        stops=[*stopping.get("stop_strings", ()), *stopping.get("stop_token_ids", ())],
        cache_salt=kv.get("cache_salt"),
        io_options=_restore_integers(body.get("media_io_kwargs", {})),
        ec_params=_params(body, "ec_transfer_params"),
        kv_params=_params(body, "kv_transfer_params"),
    )


def _params(body: Json, key: str) -> Any:
    """A client can send transfer params in three fields, and the engine takes any of them."""
    kv, extra = body.get("kv", {}), json.loads(body.get("extra_args_json", "{}"))
    return (
        json.loads(kv.get(f"{key}_json", "{}"))
        or _restore_integers(kv.get(key))
        or extra.get(key, {})
    )


def _span(item: Json) -> layouts.Span:
    given, modality = item["features"], _MODALITIES.get(item.get("modality", 0), "")
    offset, length = (int(given.get(key, 0)) for key in ("offset", "length"))
    metadata = b64decode(given.get("kwargs", ""))
    return layouts.Span(modality, given.get("identifier", ""), offset, length, metadata)


def _prompt_info(body: Json, prompt: Prompt) -> Json:
    info: Json = {"num_prompt_tokens": prompt_length(prompt)}
    if body.get("response", {}).get("prompt_media") and body.get("media"):
        info["token_ids"], spans = layouts.lay_out(body["token_ids"].get("ids", []), prompt)
        numbers = {name: number for number, name in _MODALITIES.items()}
        info["media"] = [
            {
                "modality": numbers[span.modality],
                "features": {
                    "kwargs": span.metadata,
                    "identifier": span.identifier,
                    "offset": span.offset,
                    "length": span.length,
                },
            }
            for span in spans
        ]
    return info


def _media(item: Json) -> Media:
    inline = item.get("raw_bytes") and f"data:;base64,{item['raw_bytes']}"
    url = item.get("url") or item.get("data_uri") or inline
    if item.get("modality") not in _MODALITIES or not url:
        raise WorkerError("A media item needs a modality, and a url, data_uri or raw_bytes.")
    return Media(_MODALITIES[item["modality"]], item.get("uuid") or None, url)


def _restore_integers(value: Any) -> Any:
    """Turns whole floats back into integers, because a protobuf Struct holds only doubles."""
    if isinstance(value, dict):
        return {key: _restore_integers(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_restore_integers, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _output(result: Result, start: int, end: int) -> Json:
    text = "".join(result.delta(0, position) for position in range(start, end))
    output: Json = {"text": text, "num_tokens": end - start, "token_ids": result.ids(0)[start:end]}
    if end == len(result.choices[0]):
        finish = {"num_output_tokens": end, "finish_reason": _REASONS[result.finish_reason]}
        output["finish_info"] = finish
        for key, params in (("kv", result.kv_params), ("ec", result.ec_params)):
            if params:
                output["finish_info"] |= {
                    f"{key}_transfer_params": params,
                    f"{key}_transfer_params_json": json.dumps(params),
                }
    return output
