"""What every link offers the driver."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from epd_proxy.fleet.calls import Call
from epd_proxy.wire.body import Buffer, Json
from epd_proxy.wire.layout import LayoutReply, LayoutRequest


class Sink(Protocol):
    """The client's end of a stream."""

    def write(self, data: bytes) -> bool:
        """Take `data` at once, and say whether there is room for more."""

    async def drain(self) -> None:
        """Wait for room."""


class Stream(Protocol):
    """The decoder's output from its start. It must be closed, and must not refer to the request."""

    error_status: int | None  # Set if the worker sent an error event, which was passed on.

    async def relay(self, sink: Sink, idle_seconds: float) -> bytes:
        """Writes the stream to `sink`, except for its last bytes, which are returned.

        Raises WorkerError if the stream breaks, and TimeoutError if the client stops reading.
        """

    def close(self) -> None: ...


@dataclass(slots=True)
class Reply:
    """A decoder's answer: a whole body, or a stream whose first token has arrived."""

    status: int
    content_type: str
    body: bytes
    stream: Stream | None
    headers: str = ""  # Header lines from the worker that the client needs too.
    is_empty: bool = False  # Whether the answer ended with no output.


class Link(Protocol):
    async def lay_out(
        self, call: Call, headers: Mapping[str, str], ask: LayoutRequest
    ) -> LayoutReply:
        """Have an encoder encode media, and say where it stands in the prompt."""

    async def prefill(
        self, call: Call, headers: Mapping[str, str], body: list[Buffer]
    ) -> Json | None:
        """Prefills, and returns the reply's KV transfer parameters if it has any."""

    async def decode(self, call: Call, headers: Mapping[str, str], body: list[Buffer]) -> Reply:
        """Returns at the first token."""
