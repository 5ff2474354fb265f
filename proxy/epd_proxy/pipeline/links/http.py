"""Prefill and decode over HTTP. A stream is held until its first token, then passed along."""

import asyncio
from collections.abc import Mapping

from epd_proxy.fleet.calls import Call
from epd_proxy.fleet.failures import Cause
from epd_proxy.fleet.transport.errors import TransportError
from epd_proxy.fleet.transport.http import Endpoint, Response
from epd_proxy.pipeline.links.base import Reply, Sink
from epd_proxy.wire import sse
from epd_proxy.wire.apis import Api
from epd_proxy.wire.body import Buffer, Json
from epd_proxy.wire.replies import loads_object, scrub_reply, token_counts

_EVENT_STREAM = "text/event-stream"


class HttpLink:
    def __init__(self, api: Api, target: str | None = None) -> None:
        """`target` is the path and query to call, if they differ from one request to the next."""
        self.api = api
        self._target = target

    async def prefill(
        self, call: Call, headers: Mapping[str, str], body: list[Buffer]
    ) -> Json | None:
        response = await call.send(call.worker.endpoints[self.api.path], headers, body)
        reply = await response.read()
        # Some connectors send prefill the client's own request, which may ask for a stream.
        if (response.header(b"content-type") or "").startswith(_EVENT_STREAM):
            for payload in sse.payloads(reply):
                self._event(call, payload)
        self._check_abort(call, whole := loads_object(reply))
        if call.lease.work is not None:
            call.tokens = token_counts(reply)
        params = whole.get("kv_transfer_params")
        return params if isinstance(params, dict) and params else None

    async def decode(
        self,
        call: Call,
        headers: Mapping[str, str],
        body: list[Buffer],
    ) -> Reply:
        worker, target = call.worker, self._target
        to = worker.endpoints[self.api.path] if target is None else Endpoint(worker.url + target)
        response = await call.send(to, headers, body or None)
        # The parser lets no line break through, so this can go into our own reply as it is.
        content_type = response.header(b"content-type") or "application/json"
        if not content_type.startswith(_EVENT_STREAM):
            whole = response.body() if response.has_ended else await response.read()
            if not self.api.is_disaggregated and (metadata := response.header(b"metadata")):
                # Embeddings as bytes, which only this header explains.
                return Reply(
                    response.status, content_type, whole, None, f"metadata: {metadata}\r\n"
                )
            if self.api.abort_hint in whole:
                self._check_abort(call, loads_object(whole))
            return Reply(response.status, content_type, scrub_reply(whole), None)
        framer = sse.Framer()
        first = await self._until_first_token(call, response, framer)
        call.stream_began(response)
        stream = _EventStream(first, response, framer, call, self.api)
        return Reply(response.status, content_type, b"", stream)

    async def _until_first_token(self, call: Call, response: Response, framer: sse.Framer) -> bytes:
        """vLLM sends a role chunk under 200 before it knows that it can serve the request."""
        held = bytearray()
        while len(held) < sse.MAX_HELD_BYTES:
            chunk = await response.chunk()
            events = framer.feed(chunk) if chunk else framer.flush()
            held += events
            for payload in sse.payloads(events):
                if not self.api.is_preamble(self._event(call, payload)):
                    return bytes(held)
            if not chunk:
                raise call.failure(Cause.BROKEN, "ended its stream before the first token")
        return bytes(held)

    def _event(self, call: Call, payload: bytes) -> Json:
        """Raises if the event is an error."""
        event = loads_object(payload)
        if status := self.api.error_status(event):
            raise call.refusal(status, event)
        self._check_abort(call, event)
        return event

    def _check_abort(self, call: Call, reply: Json) -> None:
        """vLLM ends its requests with a 200 when it is paused, put to sleep or shut down."""
        if self.api.is_aborted(reply):
            raise call.aborted()


class _EventStream:
    def __init__(
        self, first: bytes, response: Response, framer: sse.Framer, call: Call, api: Api
    ) -> None:
        self.error_status: int | None = None
        self._first = first
        self._response = response
        self._framer = framer
        self._call = call
        self._api = api

    async def relay(self, sink: Sink, idle_seconds: float) -> bytes:
        framer = self._framer
        held, needs_a_look, write = framer.held, sse.NEEDS_A_LOOK.search, sink.write

        def deliver(chunk: bytes) -> bool:
            # Nearly every token is one whole event, which can be passed on untouched.
            if not held and chunk[-2:] == b"\n\n" and not needs_a_look(chunk):
                return write(chunk)
            events = framer.feed(chunk)
            return not events or write(self._checked(events))

        sink.write(self._checked(self._first))
        self._first = b""
        try:
            while not await self._response.forward(deliver, idle_seconds):
                async with asyncio.timeout(idle_seconds):
                    await sink.drain()
        except TransportError as error:
            if framer.mid_event:
                sink.write(b"\n\n")  # Otherwise our error event would become part of this one.
            raise self._call.stream_broke(error) from None
        return self._checked(framer.flush())

    def close(self) -> None:
        self._call.stream_ended()

    def _checked(self, events: bytes) -> bytes:
        if b'"error":{' in events or b'"error": {' in events:
            statuses = (self._api.error_status(loads_object(each)) for each in sse.payloads(events))
            self.error_status = next(filter(None, statuses), self.error_status)
        return sse.scrub_events(events)
