"""Serves a chat from SGLang's /generate."""

import logging
from collections.abc import Mapping

from epd_proxy.errors import ProxyError
from epd_proxy.fleet.calls import Call
from epd_proxy.pipeline.links.base import Reply, Sink, Stream
from epd_proxy.pipeline.links.http import HttpLink
from epd_proxy.wire import sse
from epd_proxy.wire.apis import APIS
from epd_proxy.wire.body import Buffer
from epd_proxy.wire.replies import loads_object
from epd_proxy.wire.sglang.chat import ChatAnswer
from epd_proxy.wire.sglang.handoff import CHAT, GENERATE, ServerFacts, read_facts

log = logging.getLogger(__name__)

_DONE = b"[DONE]"
_NO_DEFAULTS = (
    "chats with media will not get the sampling defaults of generation_config.json; "
    "give the server those values in --preferred-sampling-params"
)
_FACTS = "server_facts"


async def facts_of(call: Call, headers: Mapping[str, str]) -> ServerFacts:
    worker = call.worker
    if (facts := worker.notes.get(_FACTS)) is None:
        infos = [
            loads_object(await (await call.send(worker.endpoints[path], headers, None)).read())
            for path in ("/model_info", "/server_info")
        ]
        facts = worker.notes[_FACTS] = read_facts(*infos)
        if facts.hides_defaults:
            log.warning("%s: %s", worker, _NO_DEFAULTS)
    return facts


class ChatLink(HttpLink):
    def __init__(self, answer: ChatAnswer) -> None:
        super().__init__(APIS[GENERATE])
        self._answer = answer

    async def decode(self, call: Call, headers: Mapping[str, str], body: list[Buffer]) -> Reply:
        # The server that tokenized may have other flags than this one.
        self._answer.is_incremental = (await facts_of(call, headers)).streams_increments
        reply = await super().decode(call, headers, body)
        if reply.stream is None:
            reply.body = self._answer.whole(loads_object(reply.body))
        else:
            reply.stream = _ChatStream(reply.stream, self._answer)
        return reply


class _ChatStream:
    """Rewrites /generate's stream as a chat's on its way to the client."""

    def __init__(self, stream: Stream, answer: ChatAnswer) -> None:
        self.error_status: int | None = None
        self._stream = stream
        self._answer = answer
        self._buffered = bytearray()  # A very large event comes in pieces.

    async def relay(self, sink: Sink, idle_seconds: float) -> bytes:
        self._sink = sink
        return self._rewritten(await self._stream.relay(self, idle_seconds))

    def write(self, data: bytes) -> bool:
        return not (events := self._rewritten(data)) or self._sink.write(events)

    async def drain(self) -> None:
        await self._sink.drain()

    def close(self) -> None:
        self._stream.close()

    def _rewritten(self, data: bytes) -> bytes:
        self._buffered += data
        if not self._buffered.endswith(b"\n\n"):
            return b""
        payloads, self._buffered = sse.payloads(bytes(self._buffered)), bytearray()
        return b"".join(map(self._events, payloads))

    def _events(self, payload: bytes) -> bytes:
        if self.error_status:
            return b""
        if payload == _DONE:
            return b"data: %b\n\n" % _DONE
        if status := APIS[GENERATE].error_status(event := loads_object(payload)):
            self.error_status = status
            return APIS[CHAT].error_events(ProxyError(status, "The decode worker gave up"))
        return self._answer.events(event)
