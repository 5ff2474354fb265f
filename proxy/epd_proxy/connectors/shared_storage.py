"""`ECExampleConnector`: encoders write embeddings to a folder that every consumer can read."""

from epd_proxy.config.schema import Cache
from epd_proxy.connectors.base import EmbeddingConnector, Reuse
from epd_proxy.fleet.worker import WorkerState
from epd_proxy.wire.encoder import Feature


class SharedStorage(EmbeddingConnector):
    def reuse(self, feature: Feature, encoder: WorkerState, settings: Cache) -> Reuse | None:
        if not feature.metadata and "peer_port" in encoder.notes:
            return None  # This is how a pull connector says that it cannot serve the item.
        # The identifier alone finds the file, so the reply needs no handle.
        return None if feature.has_handle else (settings.ttl, False)


CONNECTOR = SharedStorage
