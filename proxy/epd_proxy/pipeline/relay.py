"""A decoder's reply: held until its first token, and from then on passed along as it comes."""

import asyncio
from dataclasses import dataclass
from typing import Protocol

from epd_proxy.errors import ProxyError
from epd_proxy.fleet.health import Strike
from epd_proxy.fleet.hop import Cause, Hop, connection_failed, worker_failed
from epd_proxy.fleet.transport import Response, SilenceError, TransportError
from epd_proxy.fleet.worker import Lease, Worker
from epd_proxy.wire import sse
from epd_proxy.wire.apis import Api
from epd_proxy.wire.body import loads_object


class Sink(Protocol):
    def write(self, data: bytes) -> bool:
        """Take `data` at once, and say whether there is room for more."""

    async def drain(self) -> None:
        """Wait for room."""


class Stream:
    """Owns the decoder's response and lease. Must be closed; holds nothing of the request."""

    def __init__(
        self, response: Response, framer: sse.Framer, lease: Lease, api: Api, idle_seconds: float
    ) -> None:
        self._response = response
        self._framer = framer
        self._lease = lease
        self._api = api
        self._idle_seconds = idle_seconds

    async def relay(self, first: bytes, sink: Sink) -> bytes:
        """Write the stream, and return its last bytes: an error event if it broke.

        Raises TimeoutError if it is the client that stalls.
        """
        worker, framer = self._lease.worker, self._framer

        def deliver(chunk: bytes) -> bool:
            events = framer.feed(chunk)
            return not events or sink.write(sse.scrub_events(events))

        sink.write(sse.scrub_events(first))
        try:
            while not await self._response.forward(deliver, self._idle_seconds):
                async with asyncio.timeout(self._idle_seconds):
                    await sink.drain()
        except TransportError as error:
            return self._ending(connection_failed(worker, error))
        except SilenceError:
            worker.pool.strike(worker, Strike.TIMEOUT)
            return self._ending(worker_failed(worker, Cause.TIMEOUT, "fell silent", 504))
        return sse.scrub_events(framer.flush())

    def close(self) -> None:
        self._response.close()
        self._lease.release()

    def _ending(self, error: ProxyError) -> bytes:
        return (b"\n\n" if self._framer.mid_event else b"") + self._api.error_events(error)


@dataclass(slots=True)
class Reply:
    status: int
    content_type: str
    body: bytes  # of a stream: everything through its first token
    stream: Stream | None = None


async def until_first_token(
    hop: Hop, response: Response, framer: sse.Framer, api: Api, worker: Worker
) -> bytes:
    """vLLM sends a role chunk before it knows that it can serve the request, under status 200."""
    held = bytearray()
    while len(held) < sse.MAX_HELD_BYTES:
        chunk = await response.chunk()
        events = framer.feed(chunk) if chunk else framer.flush()
        held += events
        for payload in sse.payloads(events):
            event = loads_object(payload)
            if status := api.error_status(event):
                raise hop.refusal(status, event)
            if not api.is_preamble(event):
                return bytes(held)
        if not chunk:
            raise worker_failed(worker, Cause.BROKEN, "ended its stream before the first token")
    return bytes(held)
