"""Calls to encoders. They belong to no request, so that several can wait on one (single-flight)."""

import random
from collections.abc import Callable, Mapping, Sequence
from time import monotonic

from epd_proxy.connectors.base import EmbeddingConnector
from epd_proxy.fleet.calls import Call, Calls
from epd_proxy.fleet.failures import Cause, WorkerError
from epd_proxy.fleet.scheduler import Lease
from epd_proxy.fleet.transport.http import Response
from epd_proxy.pipeline.reuse import ItemKey, Renames, ReplyCache
from epd_proxy.store.keeper import Keeper
from epd_proxy.telemetry.recorder import Trace
from epd_proxy.wire.body import Buffer
from epd_proxy.wire.encoder import (
    ENCODER_PATH,
    UNENCODED,
    Encoding,
    UnreadableReplyError,
    read_reply,
)

# A note on an encoder that was started with use_audio_in_video. It gives a video and its sound one
# name, so it is sent no more videos.
ADDS_TRACKS = "adds_tracks"

Outcome = list[Encoding] | BaseException
Waiter = Callable[["EncoderCall", Outcome], None]


class EncodeStage:
    """What the requests of one process share in the encode stage."""

    def __init__(
        self,
        calls: Calls,
        connectors: Sequence[EmbeddingConnector],
        cache: ReplyCache,
        keeper: Keeper,
    ) -> None:
        self.calls = calls
        self.connectors = connectors
        self.cache = cache
        self.keeper = keeper
        self.renames = Renames()
        # The items that are being encoded now, each with its call and its place in that call.
        self.in_progress: dict[ItemKey, tuple[EncoderCall, int]] = {}
        self.running = 0


class EncoderCall:
    """One call to one encoder, for one or more items of one modality.

    It runs on the connection's callbacks, with no task, and ends early when its last waiter leaves.
    """

    __slots__ = (
        *("_call", "_modality", "_response", "_shared", "keys", "lease", "uuids", "waiters"),
    )
    _response: Response

    def __init__(self, shared: EncodeStage, lease: Lease, modality: str, waiter: Waiter) -> None:
        self.lease = lease
        self.waiters = [waiter]
        self.uuids: list[str] = []  # As the encoder is sent them.
        self.keys: list[ItemKey | None] = []  # None for an item that cannot be used again.
        self._shared = shared
        self._modality = modality
        self._call: Call | None = None

    def start(
        self,
        headers: Mapping[str, str],
        body: list[Buffer],
        index: int,
        seconds: float,
        trace: Trace,
        is_push: bool,
    ) -> None:
        """`index` is the place of its first item in the request."""
        shared = self._shared
        call = self._call = Call(shared.calls, self.lease, seconds, trace)
        call.is_single_use, call.items = is_push, len(self.uuids)
        shared.running += 1
        child_id = f"{trace.request_id}:{index}:{random.getrandbits(24):06x}"
        endpoint = call.worker.endpoints[ENCODER_PATH]
        self._response = call.start(endpoint, {**headers, "X-Request-Id": child_id}, body)
        self._response.when_ended(self._ended)
        for place, key in enumerate(self.keys):
            if key is not None and key not in shared.in_progress:
                shared.in_progress[key] = (self, place)

    def leave(self, waiter: Waiter) -> None:
        self.waiters.remove(waiter)
        if not self.waiters:
            self._finish(ConnectionAbortedError())

    def _ended(self) -> None:
        outcome: Outcome
        try:
            outcome, worker = self._read(), self.lease.worker
            for key, encoding in zip(self.keys, outcome, strict=True):
                if encoding is UNENCODED:
                    worker.notes[ADDS_TRACKS] = True
                elif key is not None:
                    self._shared.cache.put(key, encoding, worker)
        except Exception as error:  # Even a fault of our own must reach the waiters.
            outcome = self._finish(error) or error
            if isinstance(outcome, WorkerError):
                outcome.drop_frames()
        else:
            if self.lease.work is not None:
                self.lease.work.answered(monotonic())
            self._finish(None)
            worker.health.failed_requests = 0
        waiters, self.waiters = self.waiters, []
        for waiter in waiters:
            waiter(self, outcome)

    def _read(self) -> list[Encoding]:
        assert self._call is not None
        response, reply = self._response, self._response.body()
        if not 200 <= response.status < 300:
            raise self._call.refusal_in(response, reply)
        try:
            return read_reply(reply, self._modality, self.uuids)
        except UnreadableReplyError as error:
            raise self._call.failure(Cause.FAILED, f"sent an unusable reply ({error})") from None

    def _finish(self, error: BaseException | None) -> BaseException | None:
        self.lease.release()
        if self._call is None:
            return error
        in_progress = self._shared.in_progress
        for key in self.keys:
            if key is not None and (found := in_progress.get(key)) and found[0] is self:
                del in_progress[key]
        self._shared.running -= 1
        return self._call.end(error)
