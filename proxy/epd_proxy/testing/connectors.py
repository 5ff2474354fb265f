"""The EC connectors, which carry an embedding from an encoder to a consumer.

The consumer is the worker that loads embeddings: prefill, or decode if there is no prefill pool.
"""

import asyncio
import secrets
import time

from .errors import transfer_failed
from .job import PROBE_PREFIX, Feature, Json
from .store import Store

PUSH_SECONDS = 300.0
PUSH_WAIT_SECONDS = 0.2  # vLLM waits 60 s for a push, which would make tests slow.
_HIDDEN_SIZE = 2048


def _embedding(feature: Feature) -> Json:
    return {
        "content": feature.content,
        "tokens": feature.tokens,
        "noise_seed": secrets.randbits(32),
    }


class SharedStorage:
    """Embeddings go into a folder that every worker sees. The other connectors subclass this."""

    def __init__(self, store: Store, engine_id: str) -> None:
        self._store = store
        self._engine_id = engine_id

    def publish(self, feature: Feature) -> None:
        """The engine calls this after each real encode, but not on a hit in its own cache."""
        if len(feature.identifier.encode(errors="replace")) > 255:
            raise OSError("file name too long")
        entry = _embedding(feature) | {"is_probe": PROBE_PREFIX in feature.identifier}
        self._store.embeddings.put(feature.identifier, entry)

    def hand_over(self, feature: Feature, index: int, params: Json) -> Json | None:
        """Returns the handle for the encoder's reply, or None if the embedding is gone."""
        return {}

    async def load(self, identifiers: list[str], params: Json, rank: int) -> dict[str, Json]:
        """Returns the embeddings that this consumer can find, and leaves out the others."""
        return {name: found for name in identifiers if (found := self._find(name, params))}

    def _find(self, identifier: str, params: Json) -> Json | None:
        return self._store.embeddings.get(identifier)


class Pull(SharedStorage):
    """The consumer reads from the memory of the encoder that the handle names."""

    def __init__(self, store: Store, engine_id: str) -> None:
        super().__init__(store, engine_id)
        self._port = 1024 + secrets.randbelow(64_000)  # Nothing listens on this port.

    def publish(self, feature: Feature) -> None:
        entry = {**_embedding(feature), "owner": self._engine_id, "handle": self._handle(feature)}
        entry["is_probe"] = PROBE_PREFIX in feature.identifier
        self._store.embeddings.put(f"{self._port}/{feature.identifier}", entry)

    def hand_over(self, feature: Feature, index: int, params: Json) -> Json | None:
        stored = self._store.embeddings.get(f"{self._port}/{feature.identifier}")
        return self._handle(feature) if stored else None

    def _handle(self, feature: Feature) -> Json:
        return {
            "peer_host": "127.0.0.1",
            "peer_port": self._port,
            "size_bytes": feature.tokens * _HIDDEN_SIZE * 2,
            "shape": [feature.tokens, _HIDDEN_SIZE],
        }

    def _find(self, identifier: str, params: Json) -> Json | None:
        if not isinstance(handle := params.get(identifier), dict):
            return None
        entry = self._store.embeddings.get(f"{handle.get('peer_port')}/{identifier}")
        if entry and self._store.is_live(entry) and entry["handle"].items() <= handle.items():
            return entry
        return None


class Mooncake(SharedStorage):
    """The encoder pushes to one replica of one consumer, once for each transfer id."""

    def publish(self, feature: Feature) -> None:
        """Stores nothing, because `hand_over` pushes on every request, even after a cache hit."""

    def hand_over(self, feature: Feature, index: int, params: Json) -> Json | None:
        items = _items(params)
        named = [item for item in items if item.get("mm_hash") == feature.identifier]
        placed = [
            item
            for item in items[index : index + 1]
            if item.get("mm_hash") in (None, feature.identifier)
        ]
        if not (matches := placed or named):
            return {}
        transfer_id = matches[0].get("transfer_id")
        if receiver := self._store.receivers.get(str(params.get("consumer_zmq"))):
            key = push_key(receiver["owner"], receiver["rank"], transfer_id)
            if not self._store.pushes.get(key):  # The router may have cancelled it already.
                push = {"identifier": feature.identifier, "expires": time.time() + PUSH_SECONDS}
                self._store.pushes.put(key, {**_embedding(feature), **receiver, **push})
        return {"transfer_id": transfer_id}

    async def load(self, identifiers: list[str], params: Json, rank: int) -> dict[str, Json]:
        if not params:
            return {}
        for wait in (0, PUSH_WAIT_SECONDS):
            await asyncio.sleep(wait)
            arrived = self._arrived(set(identifiers), params, rank)
            found = {push["identifier"]: push for push in arrived.values()}
            if found.keys() == set(identifiers):
                for key in arrived:
                    self._store.pushes.pop(key)
                return found
        raise transfer_failed()

    def _arrived(self, identifiers: set[str], params: Json, rank: int) -> dict[str, Json]:
        arrived = {}
        for item in _items(params):
            key = push_key(self._engine_id, rank, item.get("transfer_id"))
            push = self._store.pushes.get(key)
            if push and not push.get("cancelled") and self._store.is_live(push):
                name = push["identifier"]
                if name == item.get("mm_hash") and name in identifiers:
                    arrived[key] = push
        return arrived


def push_key(engine_id: str, rank: int, transfer_id: object) -> str:
    return f"{engine_id}/{rank}/{transfer_id}"


def _items(params: Json) -> list[Json]:
    items = params.get("ec_items")
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []


class EncoderHandoff(SharedStorage):
    """SGLang's encoders deliver once for each request, through `sglang.py`, and keep nothing."""

    def publish(self, feature: Feature) -> None:
        """Stores nothing."""


BY_NAME = {
    "shared_storage": SharedStorage,
    "pull": Pull,
    "mooncake": Mooncake,
    "encoder_handoff": EncoderHandoff,
}
