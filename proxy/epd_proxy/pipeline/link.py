"""How prefill and decode workers are spoken to: in the protocol that the client came by."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from epd_proxy.fleet.hop import Hop
from epd_proxy.wire.body import Buffer, Json


class Sink(Protocol):
    def write(self, data: bytes) -> bool:
        """Take `data` at once, and say whether there is room for more."""

    async def drain(self) -> None:
        """Wait for room."""


class Stream(Protocol):
    """The decoder's output from its start. Must be closed; holds nothing of the request."""

    async def relay(self, sink: Sink) -> bytes:
        """Write it all, and return its last bytes. Raises TimeoutError if the client stalls."""

    def close(self) -> None: ...


@dataclass(slots=True)
class Reply:
    status: int
    content_type: str
    body: bytes = b""
    stream: Stream | None = None
    on_close: Callable[[], None] | None = None

    def close(self) -> None:
        if self.stream is not None:
            self.stream.close()
        if self.on_close is not None:
            self.on_close()


class Link(Protocol):
    async def prefill(self, hop: Hop, headers: dict[str, str], body: list[Buffer]) -> Json | None:
        """The KV parameters of the reply, if it has any."""

    async def decode(self, hop: Hop, headers: dict[str, str], body: list[Buffer]) -> Reply:
        """Returns at the first token."""
