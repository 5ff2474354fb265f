"""How prefill and decode workers are spoken to: in the protocol that the client came by."""

from typing import Protocol

from msgspec import Struct

from epd_proxy.fleet.hop import Hop, HopError
from epd_proxy.fleet.worker import Lease
from epd_proxy.telemetry.trace import Trace
from epd_proxy.wire.body import Buffer, Json


class Sink(Protocol):
    def write(self, data: bytes) -> bool:
        """Take `data` at once, and say whether there is room for more."""

    async def drain(self) -> None:
        """Wait for room."""


class Stream(Protocol):
    """The decoder's output from its start. Must be closed; holds nothing of the request."""

    error_status: int | None  # of an error event from the worker, which was passed on

    async def relay(self, sink: Sink) -> bytes:
        """Write it all, and return its last bytes.

        Raises ProxyError if it breaks, and TimeoutError if the client stalls.
        """

    def close(self) -> None: ...


class Reply(Struct):
    status: int
    content_type: str
    body: bytes = b""
    stream: Stream | None = None
    lease: Lease | None = None  # the decoder's, until the reply is closed

    async def relay(self, stream: Stream, sink: Sink, trace: Trace) -> bytes:
        try:
            last = await stream.relay(sink)
        except HopError as failure:
            trace.stream_failed(failure.worker.labels, failure.cause.name.lower())
            raise
        if stream.error_status and self.lease is not None:
            self.status = stream.error_status
            trace.stream_failed(self.lease.worker.labels, "failed")
        return last

    def delivered(self) -> None:
        if self.lease is not None and self.status < 400:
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
