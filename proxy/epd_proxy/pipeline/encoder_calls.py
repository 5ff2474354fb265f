"""Calls to encoders. They belong to no request, so that several can wait on one (single-flight)."""

import asyncio
import random
from collections.abc import Callable, Mapping, Sequence

from epd_proxy.connectors.base import EmbeddingConnector
from epd_proxy.fleet.calls import Call, Calls
from epd_proxy.fleet.failures import Cause, NoWorkerError, WorkerError
from epd_proxy.fleet.leases import Lease
from epd_proxy.fleet.pool import Pool, pinned_encoder
from epd_proxy.fleet.transport.http import Response
from epd_proxy.fleet.worker import WorkerState
from epd_proxy.pipeline.links.base import Link
from epd_proxy.pipeline.reuse import ItemKey, Renames, ReplyCache
from epd_proxy.scheduling.engines import Engine, Work
from epd_proxy.store.manager import StoreManager
from epd_proxy.telemetry.trace import Trace
from epd_proxy.wire.body import Buffer
from epd_proxy.wire.cost import encoding_cost
from epd_proxy.wire.encoder import (
    ENCODER_PATH,
    UNENCODED,
    Encoding,
    UnreadableReplyError,
    encodings_in,
    read_reply,
)
from epd_proxy.wire.layout import Layout, LayoutReply, LayoutRequest
from epd_proxy.wire.media import Media
from epd_proxy.wire.prefix import USUAL_TOKENS

# The key in `notes` for an encoder that runs with use_audio_in_video. It gives a video and its
# sound one name, so it is sent no more videos.
ADDS_TRACKS = "adds_tracks"
# The key in `notes` for each modality's marker token, where expansion only repeats that token.
MARKERS = "markers"

Outcome = list[Encoding] | BaseException
Waiter = Callable[["EncoderCall", Outcome], None]


def encoder_work(
    pool: Pool,
    workers: list[WorkerState],
    items: Sequence[Media],
    planned: dict[Engine, float],
    is_pinned: bool = False,
) -> Work:
    """Chooses the encoder for items that go together. A pinned item ignores the load."""
    if not workers:
        raise NoWorkerError(pool.stage)
    first, tokens = items[0], 0.0
    engines = [pinned_encoder(workers, first.uuid)] if is_pinned else pool.engines_among(workers)
    if pool.needs_estimates or len(pool.engines) > 1:
        for media in items:
            tokens += encoding_cost(media) * USUAL_TOKENS[2]
    is_picture = len(items) == 1 and first.modality == "image"
    scheduler = pool.dispatcher.scheduler
    return scheduler.choose_encoder(engines, first.uuid, tokens, is_picture, planned)


class EncodeStage:
    """What the requests of one process share in the encode stage."""

    def __init__(
        self,
        calls: Calls,
        connectors: Sequence[EmbeddingConnector],
        cache: ReplyCache,
        stores: StoreManager,
    ) -> None:
        self.calls = calls
        self.connectors = connectors
        self.cache = cache
        self.stores = stores
        self.renames = Renames()
        # The items that are being encoded now, each with its call and its place in that call.
        self.in_progress: dict[ItemKey, tuple[EncoderCall, int]] = {}
        self.running = 0


class EncoderCall:
    """One call to one encoder, for one or more items of one modality.

    It runs on the connection's callbacks, with no task, and ends early when its last waiter leaves.
    """

    __slots__ = (
        *("_call", "_lease", "_modality", "_pool", "_response", "_shared"),
        *("keys", "uuids", "waiters", "work", "worker"),
    )
    _response: Response

    def __init__(
        self, shared: EncodeStage, pool: Pool, work: Work, modality: str, waiter: Waiter
    ) -> None:
        self.work = work  # Further items may join it, until the call starts.
        self.worker: WorkerState = work.engine.worker
        self.waiters = [waiter]
        self.uuids: list[str] = []  # The uuids that the encoder is sent.
        self.keys: list[ItemKey | None] = []  # None for an item that cannot be used again.
        self._shared = shared
        self._pool = pool
        self._modality = modality
        self._lease: Lease | None = None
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
        """Sends the call. `index` is the position of its first item in the request."""
        call, headers = self._begin(headers, index, seconds, trace, is_push)
        self._response = call.start(call.worker.endpoints[ENCODER_PATH], headers, body)
        self._response.when_ended(self._ended)

    def _begin(
        self, headers: Mapping[str, str], index: int, seconds: float, trace: Trace, is_push: bool
    ) -> tuple[Call, Mapping[str, str]]:
        shared, self._lease = self._shared, Lease(self._pool, self.work)
        call = self._call = Call(shared.calls, self._lease, seconds, trace)
        call.is_single_use, call.items = is_push, len(self.uuids)
        shared.running += 1
        for place, key in enumerate(self.keys):
            if key is not None and key not in shared.in_progress:
                shared.in_progress[key] = (self, place)
        child_id = f"{trace.request_id}:{index}:{random.getrandbits(24).to_bytes(3).hex()}"
        return call, {**headers, "X-Request-Id": child_id}

    def leave(self, waiter: Waiter) -> None:
        self.waiters.remove(waiter)
        if not self.waiters:
            self._finish(ConnectionAbortedError())

    def _ended(self) -> None:
        outcome: Outcome
        try:
            outcome, worker = self._read(), self.worker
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
            assert self._lease is not None
            self._lease.answered()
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
        if self._lease is not None:
            self._lease.release()
        if self._call is None:
            return error
        in_progress = self._shared.in_progress
        for key in self.keys:
            if key is not None and (found := in_progress.get(key)) and found[0] is self:
                del in_progress[key]
        self._shared.running -= 1
        return self._call.end(error)


class LayoutCall(EncoderCall):
    """A call on a token route, which also says where its items stand in the prompt."""

    __slots__ = ("_ask", "_task", "layout")
    _task: asyncio.Task[LayoutReply] | None

    def __init__(
        self, shared: EncodeStage, pool: Pool, work: Work, modality: str, waiter: Waiter
    ) -> None:
        super().__init__(shared, pool, work, modality, waiter)
        self._task = None
        self.layout: Layout | None = None  # Set once the call has laid out a whole prompt.

    def ask(
        self,
        link: Link,
        headers: Mapping[str, str],
        ask: LayoutRequest,
        seconds: float,
        trace: Trace,
    ) -> None:
        index, is_push = next(iter(ask.items)).index, "ec_transfer_params" in ask.fields
        call, headers = self._begin(headers, index, seconds, trace, is_push)
        self._ask, self._task = ask, asyncio.create_task(link.lay_out(call, headers, ask))
        self._task.add_done_callback(self._task_ended)

    def _task_ended(self, task: asyncio.Task[LayoutReply]) -> None:
        if self.waiters:
            self._ended()
        elif not task.cancelled():
            task.exception()  # Nobody waits any more, so this only silences asyncio's warning.

    def _read(self) -> list[Encoding]:
        assert self._task is not None
        laid, markers = self._task.result(), self.worker.notes.setdefault(MARKERS, {})
        encodings = encodings_in(laid, self._ask)
        for media, encoding in zip(self._ask.items, encodings, strict=True):
            if encoding.expansion is not None and encoding.expansion.is_plain():
                markers[media.modality] = encoding.expansion.marker[0]
        self.layout = None if self._ask.is_fragment else laid.layout
        return encodings

    def _finish(self, error: BaseException | None) -> BaseException | None:
        if self._task is not None:
            self._task.cancel()
            self._task = None
            del self._ask  # Frees the media.
        return super()._finish(error)
