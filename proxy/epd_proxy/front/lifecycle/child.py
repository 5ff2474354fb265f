"""One serving process under the supervisor. It drains when the supervisor lets go, or dies."""

import asyncio
import signal
import socket
import sys
from collections.abc import Collection
from functools import partial
from typing import Any

import uvloop

from epd_proxy.errors import ProxyError, StateError
from epd_proxy.fleet.membership import Change, Membership
from epd_proxy.front.lifecycle.channel import Channel
from epd_proxy.front.lifecycle.process import prepare_process
from epd_proxy.front.server import Server
from epd_proxy.telemetry.metrics import Series
from epd_proxy.telemetry.snapshots import Snapshot
from epd_proxy.telemetry.status.requests import Query, Summary

_ANSWER_SECONDS, _SWAP_SECONDS = 60, 1


class _Supervisor:
    """The owner of this process's server."""

    def __init__(self, channel: Channel) -> None:
        self._ask = partial(channel.ask, _ANSWER_SECONDS)
        self._channel = channel

    async def change(self, change: Change) -> bool:
        return bool(await self._ask("change", change))

    async def metrics(self) -> Series:
        return dict(await self._ask("metrics"))

    async def status(self) -> dict[str, Any]:
        return dict(await self._ask("status"))

    async def requests(self, query: Query) -> list[Summary]:
        return list(await self._ask("requests", query))

    async def swap(self, name: str, report: bytes, forget: Collection[str]) -> dict[str, bytes]:
        try:
            return dict(await self._channel.ask(_SWAP_SECONDS, "swap", name, report, forget))
        except ProxyError:
            raise StateError from None


class _Child:
    """The supervisor calls its methods, but for `run`."""

    def __init__(self, channel: Channel, listener: socket.socket) -> None:
        self._channel = channel
        self._listener = listener
        self._server: Server | None = None
        self._turn = asyncio.Lock()

    async def run(self) -> None:
        try:
            await self._channel.serve(self)
            if self._server is not None:
                await self._server.drain()
        finally:
            if self._server is not None:
                await self._server.close()

    async def ping(self) -> bool:
        return True

    async def snapshot(self, is_watched: bool) -> Snapshot:
        return self._server.runtime.snapshot(is_watched) if self._server else Snapshot()

    async def requests(self, query: Query) -> list[Summary]:
        return self._server.runtime.observer.requests(query) if self._server else []

    async def apply(self, membership: Membership) -> None:
        async with self._turn:
            if self._server is None:
                self._server = Server(membership, _Supervisor(self._channel), has_siblings=True)
                await self._server.start(self._listener)
            else:
                await self._server.apply(membership)


async def _main(listener: int, channel: int) -> None:
    await _Child(
        await Channel.open(socket.socket(fileno=channel)), socket.socket(fileno=listener)
    ).run()


if __name__ == "__main__":
    # systemd and `pkill` signal every process at once; it is the supervisor that acts on it.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    prepare_process()
    uvloop.run(_main(*map(int, sys.argv[1:])))
