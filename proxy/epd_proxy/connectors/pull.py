"""`ECCPUConnector` and its kin: the consumer pulls each embedding from the encoder's memory."""

from epd_proxy.config.schema import Cache
from epd_proxy.connectors.base import EmbeddingConnector, Reuse
from epd_proxy.fleet.worker import WorkerState
from epd_proxy.wire.encoder import Feature


class Pull(EmbeddingConnector):
    def reuse(self, feature: Feature, encoder: WorkerState, settings: Cache) -> Reuse | None:
        if not feature.has_handle:  # The encoder has evicted the embedding already.
            return 0, True
        # An encoder picks a new port at each start, so with one rank a new port means a restart.
        port = feature.entry.get("peer_port")
        if encoder.notes.get("peer_port") not in (None, port) and encoder.config.dp_size == 1:
            encoder.assume_restarted()
        encoder.notes["peer_port"] = port
        return settings.peer_ttl, True


CONNECTOR = Pull
