"""What lets a repeated item skip the encoder. A wrong entry costs one repair and no more."""

import os
import time
from collections import OrderedDict
from typing import Generic, NamedTuple, TypeVar

from epd_proxy.config.schema import Cache
from epd_proxy.fleet.worker import Worker
from epd_proxy.wire.encoder import Encoding

K = TypeVar("K")
V = TypeVar("V")

_MAX_RENAMED = 50_000
_SHARED_REPAIR_SECONDS = 5


class ItemKey(NamedTuple):
    name: str  # covers the fleet, model, modality and content
    options: str
    partition: tuple[int, ...]


class _Entry(NamedTuple):
    encoding: Encoding
    expires: float
    peer: Worker | None  # the encoder that holds the embedding, unless a store does
    incarnation: int


class _Lru(Generic[K, V]):
    def __init__(self, size: int) -> None:
        self._size = size
        self._values: OrderedDict[K, V] = OrderedDict()

    def get(self, key: K) -> V | None:
        if (value := self._values.get(key)) is not None:
            self._values.move_to_end(key)
        return value

    def put(self, key: K, value: V) -> None:
        self._values[key] = value
        self._values.move_to_end(key)
        self.resize(self._size)

    def drop(self, key: K) -> None:
        self._values.pop(key, None)

    def resize(self, size: int) -> None:
        self._size = size
        while len(self._values) > size:
            self._values.popitem(last=False)


class ReplyCache:
    def __init__(self, config: Cache) -> None:
        self._entries: _Lru[ItemKey, _Entry] = _Lru(config.max_items)
        self._config = config

    def configure(self, config: Cache) -> None:
        self._config = config
        self._entries.resize(config.max_items)

    def get(self, key: ItemKey) -> Encoding | None:
        entry = self._entries.get(key)
        if entry is None:
            return None
        peer_is_gone = entry.peer is not None and entry.peer.incarnation != entry.incarnation
        if peer_is_gone or time.monotonic() >= entry.expires:
            self._entries.drop(key)
            return None
        return entry.encoding

    def put(self, key: ItemKey, encoding: Encoding, encoder: Worker) -> None:
        """The reply shows the connector: no handle means shared storage."""
        handles = [feature.entry for feature in encoding.features if feature.has_handle]
        if not encoding.features or any("transfer_id" in handle for handle in handles):
            return
        if handles:
            _notice_restart(encoder, (handles[0].get("peer_host"), handles[0].get("peer_port")))
            if not encoding.has_metadata:  # which there means that the entry was evicted
                return
        seconds = self._config.peer_ttl if handles else self._config.ttl
        peer = encoder if handles else None
        entry = _Entry(encoding, time.monotonic() + seconds, peer, encoder.incarnation)
        self._entries.put(key, entry)

    def drop(self, key: ItemKey) -> None:
        self._entries.drop(key)


def _notice_restart(encoder: Worker, peer_address: object) -> None:
    # An encoder picks a new side-channel port at each start; replicas have one each.
    if encoder.peer_address not in (None, peer_address) and encoder.config.dp_size == 1:
        encoder.assume_restarted()
    encoder.peer_address = peer_address


class Renames:
    """New names for lost embeddings: an encoder never republishes a name that it knows."""

    def __init__(self) -> None:
        self._proven: _Lru[str, str] = _Lru(_MAX_RENAMED)
        self._proposed: _Lru[str, tuple[str, float]] = _Lru(_MAX_RENAMED)

    def current(self, uuid: str) -> str:
        return self._proven.get(uuid) or uuid

    def propose(self, uuid: str, lost_name: str) -> str:
        """Requests that lose one embedding together get one name, and so one encoder call."""
        now = time.monotonic()
        name, until = self._proposed.get(lost_name) or ("", 0)
        if now >= until:
            name = f"{uuid}-{os.urandom(4).hex()}"
            self._proposed.put(lost_name, (name, now + _SHARED_REPAIR_SECONDS))
        return name

    def confirm(self, uuid: str, name: str) -> None:
        self._proven.put(uuid, name)
