"""What lets a repeated item skip the encoder. A wrong entry costs one repair and no more."""

import os
import time
from collections import OrderedDict
from typing import Generic, TypeVar

import msgspec

from epd_proxy.config.schema import Cache
from epd_proxy.fleet.worker import Worker
from epd_proxy.wire.encoder import Encoding

K = TypeVar("K")
V = TypeVar("V")

_MAX_RENAMED = 50_000
_SHARED_REPAIR_SECONDS = 5


class ItemKey(msgspec.Struct, frozen=True, gc=False, cache_hash=True):
    name: str  # covers the fleet, model, modality and content
    options: str
    partition: tuple[int, int] | None


class _Entry(msgspec.Struct, gc=False):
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
        if len(self._values) > self._size:
            self._values.popitem(last=False)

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
        seconds, peer = self._config.ttl, None
        for feature in encoding.features:
            if feature.has_handle:
                # Without metadata the peer has evicted it; with a transfer id it was a push.
                if not feature.metadata or "transfer_id" in feature.entry:
                    return
                seconds, peer = self._config.peer_ttl, encoder
                _notice_restart(encoder, feature.entry.get("peer_port"))
        if encoding.features:
            entry = _Entry(encoding, time.monotonic() + seconds, peer, encoder.incarnation)
            self._entries.put(key, entry)

    def drop(self, key: ItemKey) -> None:
        self._entries.drop(key)


def _notice_restart(encoder: Worker, peer_port: object) -> None:
    # An encoder picks a new side-channel port at each start; replicas have one each.
    if encoder.peer_port not in (None, peer_port) and encoder.config.dp_size == 1:
        encoder.assume_restarted()
    encoder.peer_port = peer_port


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
