"""Passes frames between one replica's members, and to and from the other replicas."""

import asyncio
import contextlib
import os
import socket
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Self

from epd_proxy.cluster.bus import VERSION, Bus, Reach

MAX_QUEUED_BYTES = 32 * 2**20

Send = Callable[[bytes], object]


class Hub:
    def __init__(self) -> None:
        self.replica = os.urandom(6).hex()
        self.dropped = Counter[str]()
        self.to_replicas: Send | None = None
        self.members: dict[str, Send] = {}

    def new_name(self) -> str:
        return f"{self.replica}.{os.urandom(4).hex()}"

    def attach(self, name: str) -> Bus:
        """Makes the bus of a member that runs in this process."""
        bus = Bus(name, partial(self.relay, name))
        call_soon = asyncio.get_running_loop().call_soon
        self.members[name] = lambda frame: call_soon(bus.receive, frame)
        return bus

    def relay(self, sender: str, frame: bytes) -> None:
        is_echoed = frame[1] == Reach.ECHOED and self.to_replicas is None
        for name, send in self.members.items():
            if name != sender or is_echoed:
                send(frame)
        if frame[1] != Reach.REPLICA and self.to_replicas is not None:
            self.to_replicas(frame)

    def from_replica(self, replica: str, frame: bytes) -> None:
        """Delivers a frame from the state server, which also sends our own frames back."""
        if frame[:2] not in (bytes((VERSION, Reach.CLUSTER)), bytes((VERSION, Reach.ECHOED))):
            self.dropped["malformed"] += 1
        elif replica != self.replica or frame[1] == Reach.ECHOED:
            for send in self.members.values():
                send(frame)


class Pair:
    """Frames over one end of a socket pair."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.dropped = Counter[str]()
        self._reader, self._writer = reader, writer

    @classmethod
    async def open(cls, end: socket.socket) -> Self:
        return cls(*await asyncio.open_unix_connection(sock=end))

    def send(self, frame: bytes) -> None:
        if self._writer.is_closing():
            return
        if self._writer.transport.get_write_buffer_size() > MAX_QUEUED_BYTES:
            self.dropped["overflow"] += 1
        else:
            self._writer.write(len(frame).to_bytes(4) + frame)

    async def pass_on(self, take: Send) -> None:
        """Returns when the other side has gone."""
        with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                size = int.from_bytes(await self._reader.readexactly(4))
                take(await self._reader.readexactly(size))

    def close(self) -> None:
        self._writer.close()
