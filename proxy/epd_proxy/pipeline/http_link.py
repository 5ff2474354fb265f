"""Prefill and decode over HTTP. A stream is held until its first token, then passed along."""

import asyncio
from collections.abc import Callable

from epd_proxy.fleet.hop import Cause, Hop, fell_silent, stream_broke, worker_failed
from epd_proxy.fleet.transport import Response, SilenceError, TransportError
from epd_proxy.fleet.worker import Worker
from epd_proxy.pipeline.link import Reply, Sink
from epd_proxy.wire import sse
from epd_proxy.wire.apis import Api
from epd_proxy.wire.body import Buffer, Json, loads_object
from epd_proxy.wire.prefill import read_handoff
from epd_proxy.wire.scrub import scrub_reply

_EVENT_STREAM = "text/event-stream"


class HttpLink:
    def __init__(self, api: Api, idle_seconds: float, on_accepted: Callable[[], None]) -> None:
        """`on_accepted` hears that a decoder has accepted a stream, which may be slow to begin."""
        self._api = api
        self._idle_seconds = idle_seconds
        self._on_accepted = on_accepted

    async def prefill(self, hop: Hop, headers: dict[str, str], body: list[Buffer]) -> Json | None:
        response = await hop.send(self._api.path, headers, body)
        reply = await response.read()
        if _content_type(response).startswith(_EVENT_STREAM):  # SGLang's halves are alike
            for payload in sse.payloads(reply):
                self._check(hop, payload)
        return read_handoff(reply)

    async def decode(self, hop: Hop, headers: dict[str, str], body: list[Buffer]) -> Reply:
        response = await hop.send(self._api.path, headers, body)
        content_type = _content_type(response)
        if not content_type.startswith(_EVENT_STREAM):
            return Reply(response.status, content_type, scrub_reply(await response.read()))
        self._on_accepted()
        framer = sse.Framer()
        first = await self._until_first_token(hop, response, framer)
        hop.keep()
        stream = _EventStream(first, response, framer, hop.worker, self._api, self._idle_seconds)
        return Reply(response.status, content_type, stream=stream)

    async def _until_first_token(self, hop: Hop, response: Response, framer: sse.Framer) -> bytes:
        """vLLM sends a role chunk under 200 before it knows that it can serve the request."""
        held = bytearray()
        while len(held) < sse.MAX_HELD_BYTES:
            chunk = await response.chunk()
            events = framer.feed(chunk) if chunk else framer.flush()
            held += events
            for payload in sse.payloads(events):
                if not self._api.is_preamble(self._check(hop, payload)):
                    return bytes(held)
            if not chunk:
                what = "ended its stream before the first token"
                raise worker_failed(hop.worker, Cause.BROKEN, what)
        return bytes(held)

    def _check(self, hop: Hop, payload: bytes) -> Json:
        event = loads_object(payload)
        if status := self._api.error_status(event):
            raise hop.refusal(status, event)
        return event


def _content_type(response: Response) -> str:
    # The parser lets no line break through, so it can go into our own head as it is.
    return response.header(b"content-type") or "application/json"


class _EventStream:
    def __init__(
        self,
        first: bytes,
        response: Response,
        framer: sse.Framer,
        worker: Worker,
        api: Api,
        idle_seconds: float,
    ) -> None:
        self._first = first
        self._response = response
        self._framer = framer
        self._worker = worker
        self._api = api
        self.error_status: int | None = None
        self._idle_seconds = idle_seconds

    async def relay(self, sink: Sink) -> bytes:
        framer = self._framer
        held, needs_a_look, write = framer.held, sse.NEEDS_A_LOOK.search, sink.write

        def deliver(chunk: bytes) -> bool:
            if not held and chunk[-2:] == b"\n\n" and not needs_a_look(chunk):
                return write(chunk)  # nearly every token
            events = framer.feed(chunk)
            return not events or write(self._checked(events))

        sink.write(self._checked(self._first))
        self._first = b""
        try:
            while not await self._response.forward(deliver, self._idle_seconds):
                async with asyncio.timeout(self._idle_seconds):
                    await sink.drain()
        except (TransportError, SilenceError) as error:
            if framer.mid_event:
                sink.write(b"\n\n")  # or the error event would become part of it
            blame = stream_broke if isinstance(error, TransportError) else fell_silent
            raise blame(self._worker) from None
        return self._checked(framer.flush())

    def close(self) -> None:
        self._response.close()

    def _checked(self, events: bytes) -> bytes:
        if b'"error":{' in events or b'"error": {' in events:
            statuses = (self._api.error_status(loads_object(each)) for each in sse.payloads(events))
            self.error_status = next(filter(None, statuses), self.error_status)
        return sse.scrub_events(events)
