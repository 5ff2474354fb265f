"""Prefill and decode over HTTP. A stream is buffered until its first token, then passed along."""

import asyncio
import re
from collections.abc import Mapping

from epd_proxy.fleet.calls import Call
from epd_proxy.fleet.failures import Cause
from epd_proxy.fleet.transport.errors import TransportError
from epd_proxy.fleet.transport.http import Endpoint, Response
from epd_proxy.pipeline.links.base import Reply, Sink
from epd_proxy.wire import layout, sse
from epd_proxy.wire.apis import Api
from epd_proxy.wire.body import Buffer, Json
from epd_proxy.wire.layout import LayoutReply, LayoutRequest
from epd_proxy.wire.replies import is_cut_short, loads_object, scrub_reply, token_counts

_EVENT_STREAM = "text/event-stream"
# A fixed start halves the time that the search takes.
_NO_TEXT = re.compile(rb't":(?:(?<="content":)|(?<="text":)) ?(?:""|null)').search
_REPLY_ID = re.compile(rb'"(?:request_)?id": ?"([\w.:-]{1,256})"').search


def _note_id(call: Call, reply: bytes) -> None:
    """Records the reply's id, so the status page finds a request by the id that clients keep."""
    if call.trace is not None and not call.trace.reply_id and (found := _REPLY_ID(reply, 0, 512)):
        call.trace.reply_id = found[1].decode()


async def ask_for_layout(call: Call, headers: Mapping[str, str], ask: LayoutRequest) -> LayoutReply:
    response = await call.send(
        call.worker.endpoints[layout.PATH], headers, layout.encoder_body(ask)
    )
    return layout.read_layout(await response.read())


class HttpLink:
    def __init__(self, api: Api, target: str | None = None) -> None:
        """`target` is the path and query to call, if they differ from one request to the next."""
        self.api = api
        self._target = target

    async def lay_out(
        self, call: Call, headers: Mapping[str, str], ask: LayoutRequest
    ) -> LayoutReply:
        return await ask_for_layout(call, headers, ask)

    async def prefill(
        self, call: Call, headers: Mapping[str, str], body: list[Buffer]
    ) -> Json | None:
        response = await call.send(call.worker.endpoints[self.api.path], headers, body)
        reply = await response.read()
        # Some connectors send prefill the client's own request, which may ask for a stream.
        if (response.header(b"content-type") or "").startswith(_EVENT_STREAM):
            for payload in sse.payloads(reply):
                self._event(call, payload)
        elif is_cut_short(reply, ""):
            raise call.failure(Cause.BROKEN, "sent an empty reply")
        self._check_abort(call, whole := loads_object(reply))
        call.tokens = token_counts(reply)
        params = whole.get("kv_transfer_params")
        return params if isinstance(params, dict) and params else None

    async def decode(self, call: Call, headers: Mapping[str, str], body: list[Buffer]) -> Reply:
        worker, target = call.worker, self._target
        to = worker.endpoints[self.api.path] if target is None else Endpoint(worker.url + target)
        response = await call.send(to, headers, body or None)
        # The parser lets no line break through, so this can go into our own reply as it is.
        content_type = response.header(b"content-type") or "application/json"
        if not content_type.startswith(_EVENT_STREAM):
            whole = response.body() if response.has_ended else await response.read()
            _note_id(call, whole)
            if not self.api.is_disaggregated and (metadata := response.header(b"metadata")):
                # These are embeddings as bytes, which only this header describes.
                return Reply(
                    response.status, content_type, whole, None, f"metadata: {metadata}\r\n"
                )
            # The transcript of silence is rightly empty, if it is asked for as text.
            is_text = self.api.is_multipart and content_type.startswith("text/")
            if response.status == 200 and not is_text and is_cut_short(whole, content_type):
                raise call.failure(Cause.BROKEN, "sent an empty or incomplete reply")
            if self.api.abort_hint in whole:
                self._check_abort(call, reply := loads_object(whole))
                if self.api.may_be_aborted(reply):
                    await call.check_not_stopped()
            is_empty = bool(_NO_TEXT(whole, 0, 1024)) and self.api.is_empty(loads_object(whole))
            return Reply(response.status, content_type, scrub_reply(whole), None, "", is_empty)
        framer = sse.Framer()
        first, is_empty = await self._until_first_token(call, response, framer)
        _note_id(call, first)
        call.stream_began(response)
        stream = _EventStream(first, response, framer, call, self.api)
        return Reply(response.status, content_type, b"", stream, "", is_empty)

    async def _until_first_token(
        self, call: Call, response: Response, framer: sse.Framer
    ) -> tuple[bytes, bool]:
        """Reads past the role chunk, which vLLM sends before it knows that it can serve a request.

        Returns the events so far, and whether the answer is empty.
        """
        buffered = bytearray()
        while len(buffered) < sse.MAX_BUFFERED_BYTES:
            chunk = await response.chunk()
            events = framer.feed(chunk) if chunk else framer.flush()
            buffered += events
            for payload in sse.payloads(events):
                if payload.strip() == b"[DONE]" and not self.api.is_multipart:
                    chunk = b""
                elif not self.api.is_preamble(event := self._event(call, payload)):
                    return bytes(buffered), self.api.is_empty(event)
            if not chunk:
                raise call.failure(Cause.BROKEN, "ended its stream before the first token")
        return bytes(buffered), False

    def _event(self, call: Call, payload: bytes) -> Json:
        """Parses an event, and raises if it is an error or an abort."""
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
    """`relay` raises unless the stream ends properly, so half an answer never looks whole."""

    def __init__(
        self, first: bytes, response: Response, framer: sse.Framer, call: Call, api: Api
    ) -> None:
        self.error_status: int | None = None
        self._first = first
        self._response = response
        self._framer = framer
        self._call = call
        self._api = api
        self._has_ended = self._is_aborted = False
        self._ending: bytes | None = None  # Kept back until we know that the worker did not abort.

    async def relay(self, sink: Sink, idle_seconds: float) -> bytes:
        framer, call, (hint, other_hint) = self._framer, self._call, self._api.ending_hints
        buffered, write = framer.buffered, sink.write

        def deliver(chunk: bytes) -> bool:
            # Nearly every token is one whole event, which can be passed on untouched.
            # These searches are quicker with `rfind` than with `in` or a regular expression.
            if (
                chunk[-2:] == b"\n\n"
                and chunk.rfind(hint) == chunk.rfind(other_hint) == -1
                and chunk.rfind(b'"error"') == chunk.rfind(b'_transfer_params"') == -1
                and not (buffered or self._has_ended)
            ):
                return write(chunk)
            events = self._checked(framer.feed(chunk))
            return (not events or write(events)) and not self._is_aborted

        sink.write(self._checked(self._first))
        self._first = b""
        try:
            while not (self._is_aborted or await self._response.forward(deliver, idle_seconds)):
                async with asyncio.timeout(idle_seconds):
                    await sink.drain()
        except TransportError as error:
            if not self._has_ended or framer.mid_event:
                self._end_event(sink)
                raise call.stream_broke(error) from None
        last = self._checked(framer.flush())
        if self._is_aborted:
            raise call.aborted()
        if not (self._has_ended or self.error_status) and self._api.must_end:
            self._end_event(sink)
            raise call.failure(Cause.BROKEN, "ended its stream early")
        if self._ending is not None:
            await call.check_not_stopped()
        return (self._ending or b"") + last

    def close(self) -> None:
        self._call.stream_ended()

    def _end_event(self, sink: Sink) -> None:
        if self._framer.mid_event:
            sink.write(b"\n\n")  # Otherwise our error event would become part of this one.

    def _checked(self, events: bytes) -> bytes:
        """Scrubs the events and watches for their end. Returns what the client gets now."""
        api, events = self._api, sse.scrub_events(events)
        if self._is_aborted:
            return b""
        if self._ending is not None:
            self._ending += events[: sse.MAX_BUFFERED_BYTES - len(self._ending)]
            return b""
        if b'"error":{' in events or b'"error": {' in events or b'"type":"error"' in events:
            statuses = (api.error_status(loads_object(each)) for each in sse.payloads(events))
            self.error_status = next(filter(None, statuses), self.error_status)
        if self.error_status or not any(hint in events for hint in api.ending_hints):
            return events
        at = 0
        for raw in (*sse.split(events), None):
            raw = events[at:] if raw is None else raw
            payload = b"".join(sse.payloads(raw))
            event = loads_object(payload) if payload and payload != b"[DONE]" else {}
            # An event that is too large to buffer comes in pieces, and is known by its start.
            is_piece = self._framer.mid_event and any(map(raw[:256].count, api.ending_hints))
            if status := api.error_status(event):
                self.error_status = status
                break
            if api.is_aborted(event):
                self._is_aborted = True
                return events[:at]
            if is_piece or api.is_last(payload, event):
                self._has_ended = True
                if api.may_be_aborted(event):
                    self._ending = events[at:]
                    return events[:at]
            at += len(raw)
        return events
