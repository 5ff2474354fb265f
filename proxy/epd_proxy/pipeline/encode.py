"""The encode stage: every item comes from the cache, a call in progress or a new call."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Mapping
from time import monotonic

from epd_proxy.config.schema import Store
from epd_proxy.connectors.base import Push
from epd_proxy.fleet.calls import Call
from epd_proxy.fleet.failures import Cause, NoWorkerError, WorkerError
from epd_proxy.fleet.fleets import Fleet
from epd_proxy.fleet.leases import Lease
from epd_proxy.fleet.worker import Ability, WorkerState
from epd_proxy.pipeline.encoder_calls import (
    ADDS_TRACKS,
    EncoderCall,
    EncodeStage,
    LayoutCall,
    Outcome,
    encoder_work,
)
from epd_proxy.pipeline.history import History
from epd_proxy.pipeline.layouts import Layouts
from epd_proxy.pipeline.plan import eligible, is_left_out
from epd_proxy.pipeline.reuse import ItemKey
from epd_proxy.revisions.revision import Revision
from epd_proxy.scheduling.engines import Engine
from epd_proxy.telemetry.trace import Trace
from epd_proxy.wire.encoder import (
    UNENCODED,
    Encoding,
    encoder_body,
    encoder_opening,
    loads_audio_track,
)
from epd_proxy.wire.layout import Layout
from epd_proxy.wire.media import Media
from epd_proxy.wire.request import Request
from epd_proxy.wire.rewrite import Encodings

_Items = list[tuple[Media, int]]  # Items of this request, each with its index in a call.


# A lost embedding is encoded again under its own uuid, and then under a new one.
_MOST_REPAIRS = 2


class EncodeJob:
    """Encodes one request's media. It outlasts an attempt, so a retry redoes only failed items."""

    __slots__ = (
        *("_avoided", "_encodings", "_failures", "_fleet", "_headers", "_is_pushed", "_joined"),
        *("_keys", "_may_join", "_pending", "_request", "_seconds", "_shared", "_trace"),
        *("_layouts", "_suspect", "_waiting", "_wake", "has_reused", "is_left_out", "push"),
        *("pull_sources", "stored"),
    )

    def __init__(
        self,
        shared: EncodeStage,
        request: Request,
        fleet: Fleet,
        headers: Mapping[str, str],
        seconds: float,
        trace: Trace,
        revision: Revision | None,
        layouts: Layouts | None,
    ) -> None:
        self.is_left_out = False  # Whether no encoder was of the request's revision.
        self.has_reused = False  # Whether any item came from the cache or another request's call.
        self.push: Push | None = None
        self.stored: set[str] = set()  # The store's entries that the request depends on.
        self.pull_sources: set[WorkerState] = (
            set()
        )  # The encoders that the consumer will pull from.
        self._shared = shared
        self._request = request
        self._fleet = fleet
        self._headers = headers
        self._seconds = seconds
        self._trace = trace
        options, renamed = request.options_digest(), shared.renames.proven
        partitions = request.partitions
        self._keys: dict[Media, ItemKey] = {
            media: (renamed.get(media.uuid) or media.uuid, options, partitions.get(media), revision)
            for media in request.media
        }
        self._layouts = layouts
        # An encoder that refused a layout. If it takes the same media in a chat, it has no route.
        self._suspect: tuple[WorkerState, Ability] | None = None
        if layouts is not None:
            self._key_for_layouts()
        self._pending = list(request.media)  # Items with neither an encoding nor a call.
        self._waiting: dict[EncoderCall, _Items] = {}
        self._encodings: dict[Media, Encoding] = {}
        self._failures: list[BaseException] = []
        self._joined: tuple[EncoderCall, ...] = ()  # The awaited calls that other requests began.
        self._may_join = True
        self._avoided: frozenset[WorkerState] = frozenset()  # These failed a call that we joined.
        self._is_pushed = False
        self._wake: asyncio.Future[None] | None = None

    def begin(self, consumer: Lease | None, history: History) -> None:
        """Start the calls at once, so that the next request's choice sees them."""
        if consumer is not None:
            self._aim_at(consumer)
        if self._pending and not self._failures:
            with contextlib.suppress(NoWorkerError):  # `run` meets the error again, and handles it.
                self._dispatch(history)

    async def run(self, history: History) -> Encodings:
        """The encoding of every item, in order, or none at all if the media should go raw.

        It raises the first failure, while calls for other items go on until `discard`.
        """
        repairs: list[set[str]] = []  # The identifiers that were missing before each repair.
        while True:
            if self._failures:
                raise self._failures.pop(0)
            try:
                if self._pending:
                    self._dispatch(history)
            except NoWorkerError:
                settings, pool = self._fleet.config.encode, self._fleet.pools["encode"]
                self.is_left_out = is_left_out(pool, self._request, history, monotonic())
                if not (self.is_left_out or (settings and settings.may_go_raw)):
                    raise
                self.discard()
                return {}
            if not self._waiting:
                store = self._fleet.config.store
                if store is not None and (lost := await self._lost(store)):
                    names = set[str]().union(*lost.values())
                    if len(repairs) < _MOST_REPAIRS:
                        self._encode_again(list(lost), rename=bool(repairs))
                        repairs.append(names)
                        continue
                    # A new uuid left the identifier as it was.
                    if not names.isdisjoint(repairs[-1]):
                        self.forget(rename=False)
                        return {}
                    self._shared.stores.doubt(store)
                if repairs:
                    self.keep_names()
                self._is_pushed = self.push is not None
                return {media: self._encodings[media] for media in self._keys}
            self._wake = self._shared.calls.loop.create_future()
            await self._wake  # `_call_ended` sets it, and every call has a deadline.

    def layout(self, request: Request, encodings: Encodings) -> Layout | None:
        return self._layouts.layout(request, encodings) if self._layouts and encodings else None

    def unencoded(self) -> set[Media]:
        """The items that an encoder would have to be asked for."""
        cached, running = self._shared.cache.entries, self._shared.in_progress
        return {
            m for m in self._pending if (key := self._keys[m]) not in cached and key not in running
        }

    def attach(self, call: Call) -> None:
        """Tell a call to the consumer what its embeddings depend on."""
        call.pulls_from = self.pull_sources
        call.is_single_use |= self.push is not None

    def forget(self, *, rename: bool) -> None:
        """Drops every encoding, since a consumer does not say which embedding it lacks."""
        self._encode_again(list(self._keys), rename=rename)
        self.discard()

    async def mark_raw(self) -> None:
        """Marks raw media's store entries as used, since a consumer loads those too."""
        if (store := self._fleet.config.store) is not None:
            names = {f"uuid:{media.uuid}" for media in self._keys if media.shows_uuid}
            self.stored |= names
            await self._shared.stores.missing(store, names)

    def keep_names(self) -> None:
        """Lets later requests use the new uuids, now that they have worked."""
        for media, (name, *_) in self._keys.items():
            if media.has_stable_uuid:
                self._shared.renames.confirm(media.uuid, name)

    def discard(self) -> None:
        """Leave the calls in progress, and give up what no consumer has taken."""
        for call in self._waiting:
            call.leave(self._call_ended)
        if self.push is not None:
            self.push.cancel(self._keys)
        self._waiting, self._encodings, self._failures, self._joined = {}, {}, [], ()
        self._pending, self._is_pushed = list(self._keys), False
        self.pull_sources.clear()

    async def _lost(self, store: Store) -> dict[Media, set[str]]:
        """The items with embeddings that are not in the store. The others are marked as used."""
        names = {
            media: {each.identifier for each in encoding.features if not each.has_handle}
            for media, encoding in self._encodings.items()
        }
        self.stored.update(needed := set[str]().union(*names.values()))
        missing = await self._shared.stores.missing(store, needed)
        lost = {media: own & missing for media, own in names.items() if not media.is_reference}
        return {media: own for media, own in lost.items() if own}

    def _encode_again(self, items: list[Media], *, rename: bool) -> None:
        for media in items:
            self._shared.cache.drop(key := self._keys[media])
            if rename and not media.is_reference:
                self._keys[media] = (self._shared.renames.propose(media.uuid, key[0]), *key[1:])
        self._pending = items

    def _aim_at(self, consumer: Lease) -> None:
        """Prepares pushes to this consumer. Earlier pushes are void, so encoding starts over."""
        push = None
        for connector in self._shared.connectors:
            push = push or connector.push_to(consumer)
        if self._is_pushed or (push and push.destination) != (self.push and self.push.destination):
            self.discard()
            self.push = push

    def _dispatch(self, history: History) -> None:
        """Find each pending item a reply or a call, and then start the new calls."""
        pool, notes, shared = self._fleet.pools["encode"], self._trace.items, self._shared
        workers = eligible(pool, self._request, history, monotonic())
        if self._avoided:
            workers = [worker for worker in workers if worker not in self._avoided] or workers
        if (layouts := self._layouts) is not None:
            layouts.whole = None
            if not (able := layouts.able(workers)) and workers:
                self._do_without_layout()
            elif layouts.can_split():
                workers = able
            else:
                self._dispatch_whole(able)
                return
        kind = EncoderCall if self._layouts is None else LayoutCall
        settings = self._fleet.config.encode
        limit = settings.max_batch_images if settings else 0
        new: dict[EncoderCall, list[Media]] = {}
        batches: dict[Engine, EncoderCall] = {}
        sent: dict[ItemKey, tuple[EncoderCall, int]] = {}
        planned: dict[Engine, float] = {}
        has_metadata = self._layouts is not None or (
            self._request.api.takes_metadata and self._fleet.config.metadata_format != "raw"
        )
        for media in self._pending:
            if not (has_metadata or media.shows_uuid):
                # Workers would name the item by its content alone, which ignores the weights.
                self._encodings[media] = UNENCODED
                continue
            key, size = self._keys[media], len(media.data or b"")
            is_known = key in sent or key in shared.cache.entries or key in shared.in_progress
            if is_known and self.push is None and (how := self._reuse(media, key, sent)):
                notes[media.where] = (how, None, size)
                continue
            # A later part with only the client's uuid must find the encoder that saw the media.
            work = encoder_work(pool, workers, [media], planned, media.client_uuid is not None)
            worker = work.engine.worker
            if media.modality == "video" and ADDS_TRACKS in worker.notes and not media.is_reference:
                self._encodings[media] = UNENCODED
                planned[work.engine] -= work.seconds
                continue
            # Only pictures are batched, since a reply's positions follow the parts only within a
            # modality. A bare uuid goes alone, since the encoder may not have it.
            may_batch = media.modality == "image" and (size or media.url)
            call = batches.get(work.engine) if may_batch else None
            if call is not None and len(new[call]) != limit:
                call.work.join(work)
            else:
                call = kind(shared, pool, work, media.modality, self._call_ended)
                new[call], self._waiting[call] = [], []
                if may_batch:
                    batches[work.engine] = call
            place = len(new[call])
            sent[key] = (call, place)
            new[call].append(media)
            self._waiting[call].append((media, place))
            notes[media.where] = ("encoded", worker.url, size)
        self._pending = []
        if new:
            self._start(new)

    def _dispatch_whole(self, workers: list[WorkerState]) -> None:
        """One call lays out the whole prompt, unless every item is known from an earlier one."""
        pool, items, notes = self._fleet.pools["encode"], list(self._keys), self._trace.items
        cached = [self._shared.cache.get(key) for key in self._keys.values()]
        if self.push is None and all(each and each[0].expansion for each in cached):
            for media in items:
                self._reuse(media, self._keys[media], {})
                notes[media.where] = ("cached", None, len(media.data or b""))
            self._pending = []
            return
        work = encoder_work(pool, workers, items, {})
        call = LayoutCall(self._shared, pool, work, "", self._call_ended)
        worker, self._pending = call.worker, []
        self._waiting[call] = [(media, place) for place, media in enumerate(items)]
        notes |= {media.where: ("encoded", worker.url, len(media.data or b"")) for media in items}
        self._start({call: items})

    def _key_for_layouts(self) -> None:
        """Adds each item's number to its cache key, since some models expand markers with it."""
        numbers: Counter[str] = Counter()
        for media, (uuid, _, partition, revision) in self._keys.items():
            numbers[media.modality] += 1
            options = self._request.options_digest()
            if self._layouts is not None:
                options += f" layout {numbers[media.modality]}"
            self._keys[media] = (uuid, options, partition, revision)

    def _do_without_layout(self) -> None:
        self.discard()
        self._layouts = None
        self._key_for_layouts()

    def _reuse(
        self, media: Media, key: ItemKey, sent: Mapping[ItemKey, tuple[EncoderCall, int]]
    ) -> str | None:
        """Serves the item without a new call, if possible. Returns how, for the request log."""
        if key in sent:
            call, place = sent[key]
            self._waiting[call].append((media, place))
            return "repeated"
        if (cached := self._shared.cache.get(key)) is not None:
            (self._encodings[media], source), self.has_reused = cached, True
            if source is not None:
                self.pull_sources.add(source)
            return "cached"
        if not self._may_join or key not in self._shared.in_progress:
            return None
        call, place = self._shared.in_progress[key]
        if call not in self._waiting:
            self._waiting[call], self._joined = [], (*self._joined, call)
            call.waiters.append(self._call_ended)
        self._waiting[call].append((media, place))
        self.has_reused = True
        return "shared"

    def _start(self, calls: Mapping[EncoderCall, list[Media]]) -> None:
        request, push = self._request, self.push
        usual = encoder_opening(request.encoder_fields, None)
        for call, items in calls.items():
            for media in items:
                key = self._keys[media]
                call.uuids.append(key[0])
                call.keys.append(key if media.has_stable_uuid and push is None else None)
            opening, partition, added = usual, key[2], {}
            if push is not None or partition is not None:
                fields = request.encoder_fields
                added = push.encoder_fields(items, loads_audio_track(fields)) if push else {}
                opening = encoder_opening({**fields, **added}, partition)
            if isinstance(call, LayoutCall) and (layouts := self._layouts):
                ask = layouts.ask(dict(zip(items, call.uuids, strict=True)), added)
                call.ask(layouts.link, self._headers, ask, self._seconds, self._trace)
                continue
            body = encoder_body(opening, items, call.uuids)
            call.start(
                self._headers, body, items[0].index, self._seconds, self._trace, push is not None
            )

    def _call_ended(self, call: EncoderCall, outcome: Outcome) -> None:
        items, worker, layouts = self._waiting.pop(call), call.worker, self._layouts
        is_own = call not in self._joined
        if isinstance(outcome, list):
            for media, place in items:
                self._encodings[media] = outcome[place]
            if layouts is not None and is_own:
                layouts.take(call)
            elif self._suspect is not None and self._suspect[0] is worker and is_own:
                worker.proved_unable(self._suspect[1], monotonic())
            features = outcome[0].features
            if features and features[0].has_handle and self.push is None:
                self.pull_sources.add(worker)
            if self._waiting:
                return
        elif layouts is not None and layouts.needs_whole_prompt(worker, outcome):
            self.discard()
        elif layouts is not None and layouts.is_refusal(worker, outcome):
            self._suspect = layouts.suspect(outcome) if is_own else None
            self._do_without_layout()
        else:
            self._call_failed(call, [media for media, _ in items], outcome)
        if self._wake is not None and not self._wake.done():
            self._wake.set_result(None)

    def _call_failed(self, call: EncoderCall, items: list[Media], error: BaseException) -> None:
        self._pending += items
        if self.push is not None:
            self.push.cancel(items)
        if call not in self._joined:
            self._failures.append(error)
            return
        # The other request's item or key may be to blame, so this request makes its own call.
        self._may_join = False
        if isinstance(error, WorkerError) and error.cause is not Cause.REJECTED:
            self._avoided |= {error.worker}
