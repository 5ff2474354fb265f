"""Calls to workers' gRPC servers, as bytes in and out. Only gRPC users import this."""

import asyncio
import math
from collections.abc import Mapping
from pathlib import Path
from time import monotonic
from typing import Any

import grpc

from epd_proxy.config import Config
from epd_proxy.fleet.transport.errors import TransportError

_READY = grpc.ChannelConnectivity.READY
_OPTIONS = [
    ("grpc.max_receive_message_length", 2**30),
    ("grpc.enable_retries", 0),
    ("grpc.enable_http_proxy", 0),
    # A new channel must not inherit the backoff of one that failed.
    ("grpc.use_local_subchannel_pool", 1),
]
_MAX_CHANNELS = 4096


class GrpcStatusError(Exception):
    def __init__(self, code: grpc.StatusCode, details: str) -> None:
        super().__init__(details)
        self.code = code


class GrpcCall:
    """One RPC, which must be closed. Closing it before its end aborts the work."""

    def __init__(self, channel: grpc.aio.Channel, call: Any) -> None:
        self._channel = channel
        self._call = call
        self._failure: TransportError | None = None
        self.received_at, self.awaited_since = 0.0, math.inf
        self.pieces = self.status = 0

    async def read(self) -> bytes | None:
        """The next message; None at the end."""
        task = asyncio.current_task()
        cancels = task.cancelling() if task else 0
        self.awaited_since = monotonic()
        try:
            message = await self._call.read()
        except asyncio.CancelledError:
            # gRPC reports our own `fail` in the same way as a cancelled task.
            if self._failure is None or (task and task.cancelling() > cancels):
                raise
            raise self._failure from None
        except grpc.aio.AioRpcError as error:
            # A worker's own refusal has the same status as a lost connection.
            if error.code() is grpc.StatusCode.UNAVAILABLE and self._channel.get_state() != _READY:
                raise TransportError("connection closed") from None
            raise GrpcStatusError(error.code(), error.details() or "") from None
        self.received_at, self.pieces = monotonic(), self.pieces + 1
        self.awaited_since = math.inf
        return message if isinstance(message, bytes) else None

    def fail(self, failure: TransportError) -> None:
        self._failure = failure
        self._call.cancel()

    def close(self) -> None:
        self._failure = None  # The failure's traceback refers back to this object.
        self._call.cancel()


class GrpcClient:
    def __init__(self) -> None:
        # A channel that is dropped from here closes when its last call has ended.
        self._channels: dict[tuple[str, bool, str | None], grpc.aio.Channel] = {}

    async def call(
        self,
        target: tuple[str, bool],
        path: str,
        headers: Mapping[str, str],
        body: bytes,
        config: Config,
    ) -> GrpcCall:
        """`target` is host:port and whether it has TLS. Unary calls are read as streams too."""
        channel = await self._connected(target, config)
        metadata = tuple(
            (name.lower(), value)
            for name, value in headers.items()
            if value.isascii() and value.isprintable()
        )
        method: Any = channel.unary_stream(path)
        return GrpcCall(channel, method(body, metadata=metadata))

    async def close(self) -> None:
        for channel in self._channels.values():
            await channel.close(None)

    async def _connected(self, target: tuple[str, bool], config: Config) -> grpc.aio.Channel:
        key = (*target, config.tls.worker_ca_file)
        if key not in self._channels:
            if len(self._channels) >= _MAX_CHANNELS:
                del self._channels[next(iter(self._channels))]
            self._channels[key] = _open(*key)
        channel = self._channels[key]
        try:
            async with asyncio.timeout(config.timeouts.connect):
                while (state := channel.get_state(try_to_connect=True)) != _READY:
                    if state is grpc.ChannelConnectivity.TRANSIENT_FAILURE:
                        raise ConnectionRefusedError
                    await channel.wait_for_state_change(state)
        except OSError as error:
            self._channels.pop(key, None)
            raise TransportError(type(error).__name__, delivered=False) from None
        return channel


def _open(address: str, is_tls: bool, ca_file: str | None) -> grpc.aio.Channel:
    if not is_tls:
        return grpc.aio.insecure_channel(address, _OPTIONS)
    roots = Path(ca_file).read_bytes() if ca_file else None
    return grpc.aio.secure_channel(address, grpc.ssl_channel_credentials(roots), _OPTIONS)
