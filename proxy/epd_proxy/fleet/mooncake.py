"""Cancels Mooncake pushes that no request will claim; each holds consumer memory for 300 s."""

import asyncio
import logging
from typing import Any

log = logging.getLogger(__name__)

_MAX_PENDING = 4096
_MAX_SOCKETS = 32
_DEADLINE_SECONDS = 10


class PushCanceller:
    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[None]] = set()
        self._sockets = asyncio.Semaphore(_MAX_SOCKETS)
        self._context: Any = None

    @property
    def pending(self) -> int:
        return len(self._tasks)

    def abandon(self, address: str, transfer_ids: list[str]) -> None:
        """Returns at once. Best effort, since the consumer's own timer frees what this misses."""
        if transfer_ids and len(self._tasks) < _MAX_PENDING:
            task = asyncio.create_task(self._cancel(address, transfer_ids))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def close(self) -> None:
        await asyncio.gather(*self._tasks)
        if self._context is not None:
            self._context.destroy(linger=0)

    async def _cancel(self, address: str, transfer_ids: list[str]) -> None:
        import zmq

        orders = [{"op": "cancel", "transfer_id": id_, "abandon": True} for id_ in transfer_ids]
        try:
            async with asyncio.timeout(_DEADLINE_SECONDS), self._sockets:
                # Each tensor-parallel shard has a buffer and a port of its own.
                (peers,) = await self._ask(address, [{"op": "peers"}])
                for port in peers["result"]["ports"]:
                    await self._ask(f"{address.rpartition(':')[0]}:{port}", orders)
        except (TimeoutError, zmq.ZMQError, LookupError, TypeError, ValueError) as error:
            log.warning("could not cancel pushes at %s: %s", address, type(error).__name__)

    async def _ask(self, address: str, messages: list[dict[str, Any]]) -> list[Any]:
        import zmq.asyncio

        self._context = self._context or zmq.asyncio.Context()
        with self._context.socket(zmq.REQ) as socket:
            socket.linger, socket.ipv6 = 0, "[" in address
            socket.connect(address)
            replies = []
            for message in messages:
                await socket.send_json(message)
                replies.append(await socket.recv_json())
            return replies
