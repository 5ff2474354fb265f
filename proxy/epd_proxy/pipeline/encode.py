"""The encode stage: every item from the cache, from a call in progress, or from a new call."""

import asyncio
import os

from msgspec import Struct, field, structs

from epd_proxy.fleet.hop import Cause, HopError
from epd_proxy.fleet.pool import Pool
from epd_proxy.fleet.worker import Lease, Worker
from epd_proxy.pipeline.context import Context
from epd_proxy.pipeline.encoder_call import EncoderCall
from epd_proxy.pipeline.flights import Flight, Outcome, Seat
from epd_proxy.pipeline.reuse import ItemKey
from epd_proxy.wire.cost import encoding_cost
from epd_proxy.wire.encoder import Encoding, loads_audio_track
from epd_proxy.wire.media import Media


class _Item(Struct, eq=False):
    """One occurrence of a media item."""

    media: Media
    key: ItemKey
    encoding: Encoding | None = None
    flight: Flight | None = None
    transfer_ids: list[str] = field(default_factory=list)
    may_join: bool = True  # other requests' flights


class _Booking(Struct):
    """This request's part in a flight."""

    is_own: bool
    retries_before: int
    seats: list[tuple[_Item, int]] = field(default_factory=list)


class Encodes:
    """Lasts through a request's retries, so that one failed item does not redo its siblings."""

    def __init__(self, context: Context, pool: Pool) -> None:
        self._context = context
        self._pool = pool
        self._shared = shared = context.shared
        settings, request = context.fleet.config.encode, context.request
        self._batch_limit = settings.max_batch_images if settings else 0
        options = request.options_digest()
        current_name, partitions = shared.renames.current, request.partitions
        self._items = [
            _Item(media, ItemKey(current_name(media.uuid), options, partitions.get(media)))
            for media in request.media
        ]
        self._bookings: dict[Flight, _Booking] = {}
        self._failures: list[tuple[Exception, _Booking]] = []
        self._wake: asyncio.Future[None] | None = None
        self._push_to: str | None = None
        self._pushes_offered = False
        self.relies_on_others = False  # on a cached reply, or on another request's call
        self.failure_is_new = True  # the failed call began after the last retry was counted

    async def run(self, push_to: str | None) -> dict[Media, Encoding]:
        """Raises the first failure; calls for other items go on until `discard`."""
        if push_to != self._push_to or self._pushes_offered:
            self.discard()  # a push serves one try on one replica
            self._push_to = push_to
        while True:
            if self._failures:
                failure, booking = self._failures.pop(0)
                retries = self._context.retries.get("encode", 0)
                self.failure_is_new = booking.retries_before == retries
                raise failure.copy() if isinstance(failure, HopError) else failure
            self._dispatch()
            if not self._bookings:
                self._pushes_offered = push_to is not None
                return {item.media: item.encoding for item in self._items if item.encoding}
            self._wake = asyncio.get_running_loop().create_future()
            await self._wake  # every flight has a deadline

    def transfer_ids(self) -> dict[Media, list[str]]:
        return {item.media: item.transfer_ids for item in self._items} if self._push_to else {}

    def pushes_claimed(self) -> None:
        for item in self._items if self._push_to else ():
            used = {feature.position for feature in item.encoding.features} if item.encoding else ()
            item.transfer_ids = [id_ for i, id_ in enumerate(item.transfer_ids) if i not in used]

    def rename(self) -> None:
        """Encode again under new names. The consumer does not say which embedding it lacks."""
        self.forget()
        for item in self._items:
            if not item.media.is_reference and self._context.request.api.takes_uuid:
                name = self._shared.renames.propose(item.media.uuid, item.key.name)
                item.key = structs.replace(item.key, name=name)
        self.discard()

    def keep_names(self) -> None:
        for item in self._items:
            if item.media.has_stable_uuid:
                self._shared.renames.confirm(item.media.uuid, item.key.name)

    def forget(self) -> None:
        for item in self._items:
            self._shared.replies.drop(item.key)

    def discard(self) -> None:
        """Leave the calls in progress, and give up what no consumer has claimed."""
        for flight in self._bookings:
            self._shared.flights.leave(flight, self._landed)
        self._bookings.clear()
        self._failures.clear()
        self._reset(self._items)
        self._pushes_offered = False

    def _reset(self, items: list[_Item]) -> None:
        if self._push_to:
            abandoned = [id_ for item in items for id_ in item.transfer_ids]
            self._shared.pushes.abandon(self._push_to, abandoned)
        for item in items:
            item.encoding, item.flight, item.transfer_ids = None, None, []

    def _dispatch(self) -> None:
        batches: dict[Worker, Flight] = {}
        calls: dict[Flight, list[_Item]] = {}
        own: dict[ItemKey, Seat] = {}
        candidates = self._context.candidates(self._pool)
        for item in self._items:
            if item.encoding or item.flight or (not self._push_to and self._reuse(item, own)):
                continue
            lease = self._lease(item.media, candidates)
            flight = self._flight_for(item.media, lease.worker, batches)
            seat = (flight, len(flight.leases))
            flight.leases.append(lease)
            calls.setdefault(flight, []).append(item)
            self._book(item, seat, is_own=True)
            self._note(item, "encoded", lease.worker.url)
            if not self._push_to:
                own[item.key] = seat
                self._shared.flights.offer(item.key, seat)
        for flight, items in calls.items():
            self._shared.flights.start(flight, self._prepare_call(flight.leases[0], items).send)

    def _reuse(self, item: _Item, own: dict[ItemKey, Seat]) -> bool:
        if seat := own.get(item.key):
            self._book(item, seat, is_own=True)
            self._note(item, "repeated")
            return True
        if encoding := self._shared.replies.get(item.key):
            item.encoding = encoding
            self._note(item, "cached")
        elif item.may_join and (seat := self._shared.flights.find(item.key)):
            self._book(item, seat, is_own=False)
            self._note(item, "shared")
        else:
            return False
        self.relies_on_others = True
        return True

    def _lease(self, media: Media, candidates: list[Worker]) -> Lease:
        cost = encoding_cost(media) if len(self._pool.workers) > 1 else 1
        # A later part with only the client's uuid must find the encoder that saw the media.
        is_pinned = media.client_uuid is not None
        return self._pool.lease(candidates, lambda: media.uuid, cost, never_spill=is_pinned)

    def _flight_for(self, media: Media, worker: Worker, batches: dict[Worker, Flight]) -> Flight:
        # Positions in a reply follow part order only within a modality, and a bare uuid may miss.
        if media.modality != "image" or media.is_reference:
            return Flight()
        if worker not in batches or len(batches[worker].leases) == self._batch_limit:
            batches[worker] = Flight()
        return batches[worker]

    def _book(self, item: _Item, seat: Seat, *, is_own: bool) -> None:
        flight, index = seat
        item.flight = flight
        if flight not in self._bookings:
            retries = self._context.retries.get("encode", 0)
            self._bookings[flight] = _Booking(is_own, retries)
            flight.waiters.add(self._landed)
        self._bookings[flight].seats.append((item, index))

    def _note(self, item: _Item, outcome: str, encoder: str | None = None) -> None:
        media = item.media
        self._context.caller.trace.items[media.where] = (outcome, encoder, len(media.data or b""))

    def _prepare_call(self, lease: Lease, items: list[_Item]) -> EncoderCall:
        if self._push_to:
            has_track = loads_audio_track(self._context.request.encoder_fields)
            for item in items:
                count = 2 if has_track and item.media.modality == "video" else 1
                item.transfer_ids = [os.urandom(16).hex() for _ in range(count)]
        return EncoderCall(
            self._context,
            lease,
            {item.media: item.key for item in items},
            self._push_to,
            [id_ for item in items for id_ in item.transfer_ids],
        )

    def _landed(self, flight: Flight, outcome: Outcome) -> None:
        booking = self._bookings.pop(flight)
        items = [item for item, _ in booking.seats]
        if isinstance(outcome, list):
            for item, index in booking.seats:
                item.encoding, item.flight = outcome[index], None
        else:
            self._reset(items)
            if booking.is_own:
                self._failures.append((outcome, booking))
            else:
                # Another request's item or key may be to blame, so ask for ourselves.
                for item in items:
                    item.may_join = False
                if isinstance(outcome, HopError) and outcome.cause is not Cause.REJECTED:
                    self._context.failed.add(outcome.worker)
        is_settled = not self._bookings or not isinstance(outcome, list)
        if is_settled and self._wake is not None and not self._wake.done():
            self._wake.set_result(None)
