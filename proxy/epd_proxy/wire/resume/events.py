"""The transcript of a stream of server-sent events."""

import re

import orjson

from epd_proxy.wire import sse
from epd_proxy.wire.apis import Api
from epd_proxy.wire.body import Json
from epd_proxy.wire.replies import loads_object
from epd_proxy.wire.request import JsonRequest
from epd_proxy.wire.resume.stitcher import DivergenceError, ResumePoint
from epd_proxy.wire.resume.token_run import TokenRun
from epd_proxy.wire.resume.transcript import BreakCause, Obstacle, Transcript

DONE = b"data: [DONE]\n\n"
_BATCH_BYTES = 16 * 1024
_MAX_EVENT_BYTES = 32 * 2**20  # The first event has all of the prompt's ids.
_OBJECTS = re.compile(rb"data: ?(\{[^\n]*)")
_IDS = re.compile(rb'"token_ids": ?\[[^\]]*\]')
_PROMPT_IDS = re.compile(rb'"prompt_token_ids": ?\[[^\]]*\]')
# An event that lacks the shape which its API promises raises one of these.
_UNREADABLE = (AttributeError, LookupError, OverflowError, TypeError, ValueError)


class EventTranscript(Transcript):
    """Events with only tokens pass at once, and are parsed later in batches."""

    # Only an event with one of these can end the stream, or come just before its end.
    end_hints: tuple[bytes, ...] = (b'"error"', b"[DONE]")
    hides_ids = False  # Whether we asked for ids that the client did not.
    has_deltas = True  # Whether every event is sure to have only new text.

    def __init__(self, request: JsonRequest) -> None:
        super().__init__()
        self._api: Api = request.api  # The API that the current worker is called with.
        self._unread = bytearray()
        self._run: TokenRun | None = None  # Token events that came after `_unread`.
        self._partial = bytearray()
        # Closing events are withheld: an aborting worker sends them, but the answer will go on.
        self._closings: list[tuple[bytes, Json]] = []
        self._is_quick = False
        if not request.can_hand_off():
            self.give_up(Obstacle.UNSUPPORTED)

    def note(self, event: Json) -> None:
        """Records an event that the client has been sent."""
        raise NotImplementedError

    def translate(self, event: Json) -> list[Json]:
        """Converts an event from the stitcher into events of the client's API."""
        return [event]

    def is_closing(self, event: Json) -> bool:
        return False

    def written(self, event: Json) -> bytes:
        return b"data: %b\n\n" % orjson.dumps(event)

    def take(self, data: bytes) -> bytes:
        if self._run and (shown := self._run.add(data)):
            return shown
        if self._is_quick and data == DONE:  # The stream is complete, so skip the parsing.
            self._run, self._unread, self.is_over = None, bytearray(), True
            return data
        if self._is_quick and data[-2:] == b"\n\n":
            for hint in self.end_hints:
                if data.find(hint) >= 0:
                    break
            else:
                self._keep_unread(data)
                return _without_ids(data) if self.hides_ids else data
        self.settle()
        self._run = None
        self._partial += data
        if data.endswith(sse.BOUNDARIES):
            events, self._partial = sse.split(bytes(self._partial)), bytearray()
            data = b"".join([self._look_at(raw) for raw in events])
        else:
            data = b""
            if len(self._partial) > _MAX_EVENT_BYTES:
                self.break_cause, self._partial = BreakCause.FAILED, bytearray()
        self._is_quick = not (self.stitcher or self.break_cause or self._partial or self._closings)
        if self.hides_ids:
            data = _PROMPT_IDS.sub(b'"prompt_token_ids":null', _without_ids(data))
        return data

    def settle(self) -> None:
        if self._run:
            self._unread += self._run.pop()
        if self._unread and not self.obstacle:
            try:
                self._note_all(bytes(self._unread))
            except _UNREADABLE:
                self.give_up(Obstacle.UNSUPPORTED)
        self._unread.clear()

    def size(self) -> int:
        return super().size() + len(self._unread) + len(self._partial)

    def rejoin(self, point: ResumePoint) -> None:
        super().rejoin(point)
        self._partial, self._closings, self._is_quick = bytearray(), [], False
        self._run = None

    def _keep_unread(self, events: bytes) -> None:
        run = self._run.pop() if self._run else b""
        # If events are never alike, as with log probabilities, this is tried only once a batch.
        if self.has_deltas and (run or not self._unread):
            self._run = TokenRun.like(events, _without_ids if self.hides_ids else None) or self._run
        self._unread += run + events
        if len(self._unread) > _BATCH_BYTES:
            self.settle()

    def _note_all(self, events: bytes) -> None:
        for payload in _OBJECTS.findall(events):
            if event := loads_object(payload):
                self.note(event)
            else:
                self.give_up(Obstacle.UNSUPPORTED)

    def _look_at(self, raw: bytes) -> bytes:
        payloads = sse.payloads(raw)
        if self.break_cause or not payloads:
            return b"" if self.break_cause else raw
        if payloads[0] == b"[DONE]":
            return self._done(raw)
        event = loads_object(payloads[0])
        if status := self._api.error_status(event):
            if self.stitcher or not (self.obstacle or self.is_finished or status < 500):
                self.break_cause = BreakCause.FAILED
                return b""
            self.is_over = True
        elif not event:  # The connection broke in the middle of a very large event.
            return b""
        try:
            return self._fit(event) if self.stitcher else self._pass(raw, event)
        except (DivergenceError, *_UNREADABLE):
            self.break_cause = (
                BreakCause.FAILED
                if self.stitcher and self.stitcher.has_caught_up
                else BreakCause.DIVERGED
            )
        return b""

    def _pass(self, raw: bytes, event: Json) -> bytes:
        self._closings.append((raw, event))
        if self.is_closing(event):
            return b""
        events, self._closings = self._closings, []
        try:
            for _, each in events:
                self.note(each)
        except _UNREADABLE:
            self.give_up(Obstacle.UNSUPPORTED)
        return b"".join([raw for raw, _ in events])

    def _fit(self, event: Json) -> bytes:
        stitcher, written = self.stitcher, b""
        assert stitcher is not None
        had_caught_up, chunks = stitcher.has_caught_up, self._stitch(event)
        if stitcher.has_caught_up and not had_caught_up:
            self._joined(stitcher.point)
        for chunk in chunks:
            for each in self.translate(chunk):
                self.note(each)
                written += self.written(each)
        return written

    def _stitch(self, event: Json) -> list[Json]:
        assert self.stitcher is not None
        return self.stitcher.chunks(event)

    def _done(self, raw: bytes) -> bytes:
        if self.stitcher is None:
            self.is_over = True
            return raw
        if not self.is_finished:
            self.break_cause = BreakCause.FAILED
            return b""
        ending, self.is_over = self.ending(), True
        return raw if ending is None else ending


def _without_ids(events: bytes) -> bytes:
    return _IDS.sub(b'"token_ids":null', events)
