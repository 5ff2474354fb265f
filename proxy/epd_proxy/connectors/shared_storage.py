"""`ECExampleConnector`: encoders write embeddings to a folder that every consumer can read."""

from epd_proxy.config.schema import Cache
from epd_proxy.connectors.base import EmbeddingConnector, Reuse
from epd_proxy.fleet.worker import WorkerState
from epd_proxy.wire.encoder import Feature


class SharedStorage(EmbeddingConnector):
    def reuse(self, feature: Feature, encoder: WorkerState, settings: Cache) -> Reuse | None:
        # In vLLM 0.35, a pull connector that cannot serve an item only leaves its handle out.
        if feature.is_unavailable() or "peer_port" in encoder.notes:
            return None
        # The identifier alone finds the file, so the reply needs no handle.
        return None if feature.has_handle else (settings.ttl, False)


CONNECTOR = SharedStorage
