"""One serving process under the supervisor. It drains when the supervisor's channel closes."""

import asyncio
import signal
import socket
import sys

import uvloop

from epd_proxy.cluster.bus import Bus
from epd_proxy.cluster.hub import Pair
from epd_proxy.fleet.membership import Membership
from epd_proxy.front.lifecycle import channel
from epd_proxy.front.lifecycle.process import prepare_process
from epd_proxy.front.server import Server


async def _main(name: str, listener: socket.socket, *ends: socket.socket) -> None:
    private, pair = [await Pair.open(end) for end in ends]
    bus, turn = Bus(name, pair.send), asyncio.Lock()
    pair.dropped = bus.dropped
    server: Server | None = None
    hearing: list[asyncio.Task[None]] = []

    async def apply(membership: Membership) -> None:
        nonlocal server
        async with turn:
            if server is None:
                server = Server(membership, bus, membership.config.processes)
                hearing.append(asyncio.create_task(pair.pass_on(bus.receive)))
                await server.start(listener)
            else:
                await server.apply(membership)

    try:
        await channel.follow(private, apply)
        if server is not None:
            await server.drain()
    finally:
        if server is not None:
            await server.close()
        for task in hearing:
            task.cancel()


if __name__ == "__main__":
    # systemd and `pkill` signal every process at once, but only the supervisor should react.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    prepare_process()
    uvloop.run(_main(sys.argv[1], *(socket.socket(fileno=int(each)) for each in sys.argv[2:])))
