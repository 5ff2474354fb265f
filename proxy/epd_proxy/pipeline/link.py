"""How prefill and decode workers are spoken to: in the protocol that the client came by."""

from dataclasses import dataclass
from typing import Protocol

from epd_proxy.fleet.hop import Hop
from epd_proxy.fleet.worker import Lease
from epd_proxy.wire.body import Buffer, Json


class Sink(Protocol):
    def write(self, data: bytes) -> bool:
        """Take `data` at once, and say whether there is room for more."""

    async def drain(self) -> None:
        """Wait for room."""


class Stream(Protocol):
    """The decoder's output from its start. Must be closed; holds nothing of the request."""

    async def relay(self, sink: Sink) -> bytes:
        """Write it all, and return its last bytes.

        Raises ProxyError if it breaks, and TimeoutError if the client stalls.
        """

    def close(self) -> None: ...


@dataclass(slots=True)
class Reply:
    status: int
    content_type: str
    body: bytes = b""
    stream: Stream | None = None
    lease: Lease | None = None  # the decoder's, until the reply is closed

    def delivered(self) -> None:
        if self.lease is not None:
            self.lease.worker.health.work_succeeded()

    def close(self) -> None:
        if self.stream is not None:
            self.stream.close()
        if self.lease is not None:
            self.lease.release()


class Link(Protocol):
    async def prefill(self, hop: Hop, headers: dict[str, str], body: list[Buffer]) -> Json | None:
        """The KV parameters of the reply, if it has any."""

    async def decode(self, hop: Hop, headers: dict[str, str], body: list[Buffer]) -> Reply:
        """Returns at the first token."""
