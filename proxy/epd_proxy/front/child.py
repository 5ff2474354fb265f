"""One serving process under the supervisor. It drains when the supervisor lets go, or dies."""

import asyncio
import itertools
import signal
import socket
import sys

import uvloop

from epd_proxy.errors import ProxyError
from epd_proxy.fleet.roster import Change
from epd_proxy.front.channel import Answer, Applied, Ask, Channel, Publish
from epd_proxy.front.process import prepare_process
from epd_proxy.front.server import Server

_ANSWER_SECONDS = 60


class _Child:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._numbers = itertools.count()
        self._asked: dict[int, asyncio.Future[Answer]] = {}

    async def run(self, listener: socket.socket) -> None:
        first = await self._channel.receive()
        if not isinstance(first, Publish):
            return
        server = Server(first.roster, self._change)
        try:
            await server.start(listener)
            self._channel.send(Applied(first.version))
            while (message := await self._channel.receive()) is not None:
                if isinstance(message, Publish):
                    await server.apply(message.roster)
                    self._channel.send(Applied(message.version))
                elif isinstance(message, Answer):
                    asked = self._asked.get(message.number)
                    if asked is not None and not asked.done():
                        asked.set_result(message)
            await server.drain()
        finally:
            await server.close()

    async def _change(self, change: Change) -> bool:
        number = next(self._numbers)
        asked = self._asked[number] = asyncio.Future[Answer]()
        self._channel.send(Ask(number, change))
        try:
            answer = await asyncio.wait_for(asked, _ANSWER_SECONDS)
        except TimeoutError:
            raise ProxyError(503, "The supervising process did not answer") from None
        finally:
            del self._asked[number]
        if answer.refusal:
            raise ProxyError(*answer.refusal)
        return answer.is_news


async def _main(listener: int, channel: int) -> None:
    child = _Child(await Channel.open(socket.socket(fileno=channel)))
    await child.run(socket.socket(fileno=listener))


if __name__ == "__main__":
    # systemd and `pkill` signal every process at once; it is the supervisor that acts on it.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    prepare_process()
    uvloop.run(_main(*map(int, sys.argv[1:])))
