"""`ECMooncakeConnector`: the encoder pushes each embedding to the consumer that will use it."""

import asyncio
import logging
import os
from collections.abc import Iterable, Sequence
from typing import Any

from epd_proxy.config.schema import Cache
from epd_proxy.connectors.base import EmbeddingConnector, Push, Reuse
from epd_proxy.fleet.leases import Target
from epd_proxy.fleet.worker import WorkerState
from epd_proxy.wire.body import Json
from epd_proxy.wire.encoder import Feature
from epd_proxy.wire.media import Media
from epd_proxy.wire.rewrite import Rewrite

log = logging.getLogger(__name__)

_MAX_PENDING_PER_CONSUMER = 65_536
_ANSWER_SECONDS = 3


class MooncakePush(EmbeddingConnector):
    def __init__(self) -> None:
        self._canceller = _Canceller()

    def push_to(self, consumer: Target) -> Push | None:
        addresses = consumer.worker.config.ec_zmq_addrs
        if not addresses:
            return None
        # With no dp_size there is one address, whichever rank the KV connector has pinned.
        return _Transfers(addresses[(consumer.rank or 0) % len(addresses)], self._canceller)

    def reuse(self, feature: Feature, encoder: WorkerState, settings: Cache) -> Reuse | None:
        return (0, True) if "transfer_id" in feature.entry else None

    def pending_work(self) -> int:
        return self._canceller.pending

    async def close(self) -> None:
        await self._canceller.close()


class _Transfers(Push):
    """Every feature has a transfer id, which the encoder and the consumer are both told."""

    def __init__(self, destination: str, canceller: "_Canceller") -> None:
        self.destination = destination
        self._canceller = canceller
        self._unclaimed: dict[Media, list[str]] = {}

    def encoder_fields(self, items: Sequence[Media], has_track: bool) -> Json:
        for media in items:
            count = 2 if has_track and media.modality == "video" else 1
            self._unclaimed[media] = [os.urandom(16).hex() for _ in range(count)]
        ids = [{"transfer_id": id_} for media in items for id_ in self._unclaimed[media]]
        return {"ec_transfer_params": {"consumer_zmq": self.destination, "ec_items": ids}}

    def announce(self, rewrite: Rewrite) -> None:
        # A consumer that is given any handle waits for a push of every item.
        if any(_misses_its_push(rewrite, media) for media in rewrite.encodings):
            rewrite.handles = {}
            return
        items = iter(rewrite.handles["ec_transfer_params"]["ec_items"])
        for media, encoding in rewrite.encodings.items():
            ids = self._unclaimed[media]
            for feature, item in zip(encoding.features, items, strict=False):
                if feature.position < len(ids):
                    item["transfer_id"] = ids[feature.position]

    def claimed(self, rewrite: Rewrite) -> None:
        for media, encoding in rewrite.encodings.items() if rewrite.handles else ():
            used, ids = {f.position for f in encoding.features}, self._unclaimed.get(media, [])
            self._unclaimed[media] = [id_ for at, id_ in enumerate(ids) if at not in used]

    def cancel(self, items: Iterable[Media]) -> None:
        ids = [id_ for media in items for id_ in self._unclaimed.pop(media, ())]
        self._canceller.abandon(self.destination, ids)


def _misses_its_push(rewrite: Rewrite, media: Media) -> bool:
    encoding, is_raw = rewrite.encodings[media], media not in rewrite.embeds_parts
    return not encoding.features or (is_raw and rewrite.raw_uuid(media) != encoding.uuid)


class _Canceller:
    """Cancels pushes that no request will claim, since each takes consumer memory for 300 s.

    There is one task per consumer, so that a dead one holds up no other's cancellations.
    """

    def __init__(self) -> None:
        self._queues: dict[str, list[str]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._context: Any = None

    @property
    def pending(self) -> int:
        return len(self._tasks)

    def abandon(self, address: str, transfer_ids: list[str]) -> None:
        """Queues the cancellations. If one is lost, the consumer's own timer frees the memory."""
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


CONNECTOR = MooncakePush
