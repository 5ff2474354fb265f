"""One serving process under the supervisor. It drains when the supervisor lets go, or dies."""

import asyncio
import signal
import socket
import sys
from collections.abc import Collection

import uvloop

from epd_proxy.errors import ProxyError, StateError
from epd_proxy.fleet.membership import Change, Membership
from epd_proxy.front.lifecycle.channel import PING, SNAPSHOT, Channel, Posting
from epd_proxy.front.lifecycle.process import prepare_process
from epd_proxy.front.server import Server
from epd_proxy.telemetry.snapshots import Snapshot

_ANSWER_SECONDS, _SWAP_SECONDS = 60, 1


class _Child:
    def __init__(self, channel: Channel, listener: socket.socket) -> None:
        self._channel = channel
        self._listener = listener
        self._server: Server | None = None
        self._turn = asyncio.Lock()

    async def run(self) -> None:
        try:
            await self._channel.serve(self._answer)
            if self._server is not None:
                await self._server.drain()
        finally:
            if self._server is not None:
                await self._server.close()

    async def change(self, change: Change) -> bool:
        return bool(await self._channel.ask(change, _ANSWER_SECONDS))

    async def snapshot(self) -> Snapshot:
        snapshot: Snapshot = await self._channel.ask(SNAPSHOT, _ANSWER_SECONDS)
        return snapshot

    async def swap(self, name: str, report: bytes, forget: Collection[str]) -> dict[str, bytes]:
        try:
            return dict(await self._channel.ask(Posting(name, report, forget), _SWAP_SECONDS))
        except ProxyError:
            raise StateError from None

    async def _answer(self, question: object) -> Snapshot | None:
        if question == PING:
            return None
        if not isinstance(question, Membership):
            return self._server.runtime.snapshot() if self._server else Snapshot({}, [])
        async with self._turn:
            if self._server is None:
                self._server = Server(question, self, has_siblings=True)
                await self._server.start(self._listener)
            else:
                await self._server.apply(question)
        return None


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
