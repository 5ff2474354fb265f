"""What the request path asks of a connector."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

from epd_proxy.config.schema import Cache
from epd_proxy.fleet.calls import Call
from epd_proxy.fleet.leases import Target
from epd_proxy.fleet.worker import WorkerState
from epd_proxy.wire.body import Json
from epd_proxy.wire.encoder import Feature
from epd_proxy.wire.media import Media
from epd_proxy.wire.request import Output
from epd_proxy.wire.rewrite import Rewrite

# For how many seconds an encoder's reply can be reused, and whether it dies with the encoder.
Reuse = tuple[float, bool]


class Connector:
    """A process has one instance of each connector."""

    def pending_work(self) -> int:
        """How many of the connector's own tasks are still running."""
        return 0

    async def close(self) -> None:
        """Waits for the connector's tasks to finish."""


class Push(Protocol):
    """The embeddings that encoders send to one consumer for one attempt."""

    destination: str

    def encoder_fields(self, items: Sequence[Media], has_track: bool) -> Json:
        """What to add to an encoder call. With `has_track`, a video's sound is encoded too."""

    def announce(self, rewrite: Rewrite) -> None:
        """Put what the consumer must know into `rewrite.handles`."""

    def claimed(self, rewrite: Rewrite) -> None:
        """The consumer has accepted the request, and so has taken what was announced."""

    def cancel(self, items: Iterable[Media]) -> None:
        """Give up whatever the consumer has not taken of these items."""


class EmbeddingConnector(Connector):
    """How an embedding gets from an encoder to the consumer, the worker that reads the prompt."""

    def push_to(self, consumer: Target) -> Push | None:
        """A push, if encoders must be told about this consumer before they encode."""
        return None

    def reuse(self, feature: Feature, encoder: WorkerState, settings: Cache) -> Reuse | None:
        """How long the feature can be reused, or None if it is not this connector's."""
        raise NotImplementedError


class Pairing(NamedTuple):
    """The fields that join one prefill call to its decode call."""

    output: Output  # How much the prefill worker generates.
    to_prefill: Json
    # None if these fields come from prefill's reply. Otherwise both calls start together.
    to_decode: Json | None
    when_queued: "Pairing | None" = None  # A safer pairing, for when decoders have a queue.
    shared: Mapping[str, object] = {}  # Fields that the decoder needs beside prefill's reply.


class KvConnector(Connector):
    """How a prompt's KV cache gets from a prefill worker to a decoder: the hand-off."""

    async def pair(self, prefiller: Target, call: Callable[[Target], Call], name: str) -> Pairing:
        """`call` begins a call to the prefill worker, for a connector that must ask it first.

        `name` is the request id that both workers get.
        """
        raise NotImplementedError

    def prefilled(self, call: Call, pairing: Pairing, params: Json | None) -> None:
        """Checks the prefill worker's reply. Raises WorkerError if the pairing cannot work."""

    def attempt_failed(self, prefiller: WorkerState) -> None:
        """Called when an attempt that used this prefill worker has failed, at any stage."""
