"""The cache that lets a repeated item skip the encoder. A stale entry costs only one repair."""

import os
from collections import OrderedDict
from collections.abc import Callable, Sequence
from time import monotonic

from epd_proxy.config.schema import Cache
from epd_proxy.connectors.base import EmbeddingConnector
from epd_proxy.fleet.worker import WorkerState
from epd_proxy.revisions.revision import Revision
from epd_proxy.wire.encoder import Encoding, pack, unpack

# An item's uuid, a digest of the request's options, a video's place in per-video options, and the
# request's revision. Where there is no store, two revisions may have one name.
ItemKey = tuple[str, str, tuple[int, int] | None, Revision | None]
# The reply, its expiry, and the encoder and its incarnation if the embedding dies with them.
_Entry = tuple[str, float, WorkerState | None, int]

_MAX_RENAMED = 50_000
_SHARED_REPAIR_SECONDS = 5


class ReplyCache:
    """Encoders' replies. The least recently used one is dropped first."""

    def __init__(self, settings: Cache, connectors: Sequence[EmbeddingConnector]) -> None:
        self.entries: OrderedDict[ItemKey, _Entry] = OrderedDict()
        self.on_put: Callable[[ItemKey, Encoding, WorkerState], object] | None = None
        self._connectors = connectors
        self.configure(settings)

    def configure(self, settings: Cache) -> None:
        self._settings, self._size = settings, settings.max_items
        while len(self.entries) > self._size:
            self.entries.popitem(last=False)

    def get(self, key: ItemKey) -> tuple[Encoding, WorkerState | None] | None:
        """The reply, and the encoder that has its embedding unless a store does."""
        if key not in self.entries:
            return None
        packed, expires_at, source, incarnation = self.entries[key]
        is_lost = source is not None and (source.incarnation != incarnation or source.is_draining)
        if is_lost or monotonic() >= expires_at:
            del self.entries[key]
            return None
        self.entries.move_to_end(key)
        return unpack(packed), source

    def put(self, key: ItemKey, encoding: Encoding, encoder: WorkerState) -> None:
        if self.keep(key, encoding, encoder) and self.on_put is not None:
            self.on_put(key, encoding, encoder)

    def keep(self, key: ItemKey, encoding: Encoding, encoder: WorkerState) -> bool:
        """Caches the reply for as long as its connector allows. Returns whether it did."""
        seconds, is_on_encoder = 0.0, False
        for feature in encoding.features:
            for connector in self._connectors:
                if (reuse := connector.reuse(feature, encoder, self._settings)) is not None:
                    seconds, is_on_encoder = reuse
                    break
            if not seconds:
                break
        if seconds:
            entries, source = self.entries, encoder if is_on_encoder else None
            try:
                entries[key] = (pack(encoding), monotonic() + seconds, source, encoder.incarnation)
            except TypeError:  # The reply has half a surrogate pair, a huge number or deep nesting.
                return False
            if len(entries) > self._size:
                entries.popitem(last=False)
        return bool(seconds)

    def drop(self, key: ItemKey) -> None:
        self.entries.pop(key, None)


class Renames:
    """New uuids for lost embeddings, since an encoder never publishes one uuid twice."""

    def __init__(self) -> None:
        self.proven: OrderedDict[str, str] = OrderedDict()  # The uuid to use, by original uuid.
        self._proposed: OrderedDict[str, tuple[str, float]] = OrderedDict()

    def propose(self, uuid: str, lost_name: str) -> str:
        """A new uuid. Requests that lose one embedding together get the same, and share a call."""
        now = monotonic()
        name, until = self._proposed.get(lost_name) or ("", 0)
        if now >= until:
            name = f"{uuid}-{os.urandom(4).hex()}"
            self._proposed[lost_name] = (name, now + _SHARED_REPAIR_SECONDS)
            if len(self._proposed) > _MAX_RENAMED:
                self._proposed.popitem(last=False)
        return name

    def confirm(self, uuid: str, name: str) -> None:
        self.proven[uuid] = name
        if len(self.proven) > _MAX_RENAMED:
            self.proven.popitem(last=False)
