"""The ZMQ control sockets of a Mooncake consumer. Only this module needs pyzmq."""

import asyncio

import orjson
import zmq
import zmq.asyncio

from .connectors import push_key
from .job import Json
from .store import Store


class ControlSockets:
    """One REP socket for each replica. A port of 0 asks for a free one."""

    def __init__(self, store: Store, engine_id: str, host: str, ports: list[int]) -> None:
        self._store = store
        self._engine_id = engine_id
        self._context = zmq.asyncio.Context()
        self._sockets = [self._context.socket(zmq.REP) for _ in ports]
        self.ports: list[int] = []
        try:
            for rank, socket in enumerate(self._sockets):
                socket.bind(f"tcp://{host}:{ports[rank] or '*'}")
                address = socket.getsockopt_string(zmq.LAST_ENDPOINT)
                self.ports.append(int(address.rpartition(":")[2]))
                store.receivers.put(address, {"owner": engine_id, "rank": rank})
        except zmq.ZMQError as error:
            self._context.destroy(linger=0)
            raise OSError(error.errno, str(error)) from None
        self._tasks = [asyncio.create_task(self._serve(rank)) for rank in range(len(ports))]

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)
        self._context.destroy(linger=0)

    async def _serve(self, rank: int) -> None:
        socket = self._sockets[rank]
        while True:
            frames = await socket.recv_multipart()
            try:
                reply = {"ok": True, "result": self._answer(orjson.loads(frames[0]), rank)}
            except (ValueError, KeyError, TypeError) as error:
                reply = {"ok": False, "error": repr(error)}
            await socket.send(orjson.dumps(reply))

    def _answer(self, request: Json, rank: int) -> Json:
        if request["op"] == "peers":
            return {"ports": [self.ports[rank]]}
        if request["op"] == "cancel":
            key = push_key(self._engine_id, rank, request["transfer_id"])
            self._store.pushes.put(key, {"cancelled": True})
            return {"cancelled": True}
        raise ValueError("unknown op")
