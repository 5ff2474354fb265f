"""Messages between the supervisor and a serving process, over a socket pair of their own."""

import asyncio
import pickle
import socket
from dataclasses import dataclass
from typing import Self

from epd_proxy.fleet.roster import Change, Roster


@dataclass
class Publish:
    version: int
    roster: Roster


@dataclass
class Applied:
    version: int


@dataclass
class Ask:
    number: int
    change: Change


@dataclass
class Answer:
    number: int
    is_news: bool
    refusal: tuple[int, str, str | None] | None  # the arguments of a ProxyError


Message = Publish | Applied | Ask | Answer


class Channel:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    @classmethod
    async def open(cls, end: socket.socket) -> Self:
        return cls(*await asyncio.open_unix_connection(sock=end))

    def send(self, message: Message) -> None:
        if not self._writer.is_closing():
            data = pickle.dumps(message)
            self._writer.write(len(data).to_bytes(4) + data)

    async def receive(self) -> Message | None:
        """None once the other side has gone."""
        try:
            size = int.from_bytes(await self._reader.readexactly(4))
            message: Message = pickle.loads(await self._reader.readexactly(size))
        except (asyncio.IncompleteReadError, ConnectionError):
            return None
        return message

    def close(self) -> None:
        self._writer.close()
