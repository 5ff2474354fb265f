"""Cancels Mooncake pushes that no request will claim; each holds consumer memory for 300 s."""

import asyncio
import logging
from typing import Any

log = logging.getLogger(__name__)

_MAX_PENDING_PER_CONSUMER = 65_536
_ANSWER_SECONDS = 3


class PushCanceller:
    """One task per consumer, so that a dead one holds up no other's cancellations."""

    def __init__(self) -> None:
        self._queues: dict[str, list[str]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._context: Any = None

    @property
    def pending(self) -> int:
        return len(self._tasks)

    def abandon(self, address: str, transfer_ids: list[str]) -> None:
        """Returns at once. Best effort, since the consumer's own timer frees what this misses."""
        if not transfer_ids:
            return
        if address not in self._queues:
            self._queues[address] = []
            task = asyncio.create_task(self._work_off(address))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        if len(self._queues[address]) < _MAX_PENDING_PER_CONSUMER:
            self._queues[address] += transfer_ids

    async def close(self) -> None:
        await asyncio.gather(*self._tasks)
        if self._context is not None:
            self._context.destroy(linger=0)

    async def _work_off(self, address: str) -> None:
        import zmq

        queue = self._queues[address]
        try:
            # Each tensor-parallel shard has a buffer and a port of its own.
            (peers,) = await self._ask(address, [{"op": "peers"}])
            while queue:
                orders = [{"op": "cancel", "transfer_id": id_, "abandon": True} for id_ in queue]
                queue.clear()
                for port in peers["result"]["ports"]:
                    await self._ask(f"{address.rpartition(':')[0]}:{port}", orders)
        except (TimeoutError, zmq.ZMQError, LookupError, TypeError, ValueError) as error:
            log.warning("could not cancel pushes at %s: %s", address, type(error).__name__)
        finally:
            del self._queues[address]

    async def _ask(self, address: str, messages: list[dict[str, Any]]) -> list[Any]:
        import zmq.asyncio

        self._context = self._context or zmq.asyncio.Context()
        with self._context.socket(zmq.REQ) as socket:
            socket.linger, socket.ipv6 = 0, "[" in address
            socket.connect(address)
            replies = []
            for message in messages:
                async with asyncio.timeout(_ANSWER_SECONDS):
                    await socket.send_json(message)
                    replies.append(await socket.recv_json())
            return replies
