"""When a request may come in: limits on running requests, and on the bytes that they buffer."""

import asyncio
import contextlib
from bisect import insort
from collections.abc import Callable, Iterator
from functools import partial
from time import monotonic

from epd_proxy.config.schema import Config
from epd_proxy.errors import at_capacity
from epd_proxy.scheduling.shares import PATIENCE_PART, Shares, most_over_share
from epd_proxy.tenants.directory import Tenant

_READ_AHEAD_BYTES = 256 * 1024  # The server has read this much of a body that is still waiting.
# However low the limit is, this many bytes may wait, or be taken by a lone request.
_ALWAYS_ALLOWED_BYTES = 32 * 2**20
_UNCOUNTED_BYTES = 16 * 1024  # Any request takes about this much, which `max_in_flight` bounds.
_UPLOAD_GRACE_SECONDS = 0.25
_PACE_SECONDS = 0.5
_IN_THE_WAY_SECONDS = 10  # How long an upload may take while another client waits for memory.
_STALLED_SECONDS = 10


class Slot:
    """A request's place among those that run, and the memory that it is counted for.

    Releasing it twice is safe.
    """

    __slots__ = (
        *("_admission", "arrived", "client", "fell_behind", "is_taken", "priority"),
        *("resume_bytes", "size", "tenant"),
    )
    arrived: int  # The body's bytes that have arrived, during the upload.
    fell_behind: Callable[[], None]  # Called when a slow upload loses its reservation.
    priority: int  # The client's own priority, while the request waits.

    def __init__(
        self, admission: "Admission", client: Callable[[], int], size: int, tenant: Tenant
    ) -> None:
        self._admission = admission
        self.tenant = tenant
        self.client = client
        self.size = size
        self.resume_bytes = 0  # The part of `size` that is kept only for a resume.
        self.is_taken = False

    def grow_to(self, size: int, *, is_parsed: bool = False) -> None:
        """Reserves more bytes or raises 429. Waiting instead could deadlock two uploads."""
        if size <= self.size + is_parsed * _UNCOUNTED_BYTES:
            return
        admission, most = self._admission, self._admission.max_buffered_bytes
        if is_parsed:
            # Admission counted only the body's size, so parsing may go somewhat over the limit.
            is_alone = admission.buffered_bytes == self.size
            most = max(2 * most, _ALWAYS_ALLOWED_BYTES) if is_alone else most + most // 4
        excess = admission.buffered_bytes + size - self.size - most
        if excess > 0 and excess > admission.spare_bytes(self.tenant):
            raise at_capacity("limits.max_held_bytes")
        admission.buffered_bytes += size - self.size
        self.size = size

    def grow_by(self, size: int) -> None:
        self.grow_to(self.size + size)

    @contextlib.contextmanager
    def uploading(self, fell_behind: Callable[[], None]) -> Iterator[None]:
        self.fell_behind = fell_behind
        self.arrived, self._admission.uploads[self] = 0, (monotonic() + _UPLOAD_GRACE_SECONDS, 0)
        try:
            yield
        finally:
            self._admission.uploads.pop(self, None)
            del self.fell_behind  # The callback refers to the body.

    def keep(self, size: int) -> bool:
        """Resizes the slot for a resume. False if resumes would take over half of the limit."""
        admission, most = self._admission, self._admission.max_buffered_bytes
        kept = admission.resume_bytes - self.resume_bytes
        buffered = admission.buffered_bytes - self.size
        if kept + size > most // 2 or (size > self.size and buffered + size > most):
            return False
        is_smaller, self.resume_bytes, self.size = size < self.size, size, size
        admission.resume_bytes, admission.buffered_bytes = kept + size, buffered + size
        if is_smaller and admission.waiting:
            admission.admit_waiting()
        return True

    def shrink_to(self, size: int) -> None:
        if self.is_taken and size < self.size:
            admission = self._admission
            admission.resume_bytes -= self.resume_bytes
            self.resume_bytes = 0
            admission.buffered_bytes -= self.size - size
            self.size = size
            if admission.waiting:
                admission.admit_waiting()

    def release(self) -> None:
        if self.is_taken:
            admission, self.is_taken = self._admission, False
            del self.client  # This method of the exchange would form a cycle with the slot.
            admission.in_flight -= 1
            admission.slots.discard(self)
            admission.buffered_bytes -= self.size
            admission.resume_bytes -= self.resume_bytes
            if admission.waiting:
                admission.admit_waiting()


def _priority(slot: Slot) -> int:
    return slot.priority


class Admission:
    """Admits requests with tenants taking turns, in strict order so large bodies cannot starve.

    A body's announced size is reserved, so that a burst of uploads waits in turn rather than
    failing halfway. An upload that falls behind loses its reservation, and counts as it arrives.
    """

    def __init__(self, config: Config) -> None:
        self.in_flight = 0
        self.buffered_bytes = self.resume_bytes = 0
        self.slots: set[Slot] = set()  # The taken slots, tracked only if there are several tenants.
        self.waiting: dict[Slot, asyncio.Future[None]] = {}
        self.queues: dict[Tenant, list[Slot]] = {}  # The waiting slots again, in order by tenant.
        self._shares = Shares()
        # For each upload: when its pace was last checked, and its bytes by then.
        self.uploads: dict[Slot, tuple[float, int]] = {}
        self._stalled: dict[int, float] = {}  # Clients that get no reservation, and until when.
        self.configure(config)

    def configure(self, config: Config) -> None:
        limits = config.limits
        self.max_buffered_bytes, self._max_in_flight = limits.max_held_bytes, limits.max_in_flight
        self._max_queue, self._timeouts = limits.max_queue, config.timeouts
        self._has_rivals = config.has_rivals
        self._shares.patience = config.timeouts.queue * PATIENCE_PART
        self.admit_waiting()

    def must_wait(self, size: int) -> bool:
        is_full = self.in_flight >= self._max_in_flight
        return bool(self.waiting) or is_full or self.buffered_bytes + size > self.max_buffered_bytes

    async def admit(
        self, client: Callable[[], int], size: int, tenant: Tenant, priority: int = 0
    ) -> Slot:
        slot = Slot(self, client, size, tenant)
        if not self.waiting and self._take(slot):
            return slot
        admitted = self.waiting[slot] = asyncio.get_running_loop().create_future()
        slot.priority = priority
        insort(self.queues.setdefault(tenant, []), slot, key=_priority)
        self._shares.join(tenant, monotonic())
        self.admit_waiting()
        self._shed(size)
        try:
            async with asyncio.timeout(self._timeouts.queue):
                await admitted
        except BaseException as error:
            if slot in self.waiting:
                self._leave(slot)
            slot.release()  # The request may have been admitted in the same instant.
            self.admit_waiting()
            if isinstance(error, TimeoutError):
                raise at_capacity("timeouts.queue") from None
            raise
        return slot

    def admit_waiting(self) -> None:
        while self.waiting and self._take(slot := self._next()):
            self._shares.charge(slot.tenant, slot.tenant.usual_work, monotonic())
            if not (admitted := self._leave(slot)).done():
                admitted.set_result(None)

    def lacks_bytes(self) -> bool:
        """Whether the next request waits for memory that is only kept for resumes."""
        if not self.waiting or self.in_flight >= self._max_in_flight:
            return False
        return (
            self.buffered_bytes - self.resume_bytes + self._next().size <= self.max_buffered_bytes
        )

    def in_the_way(self) -> tuple[Tenant, bool]:
        """The tenant that is most over its share, and whether another tenant is next in line."""
        waiting, by_bytes = self._next().tenant, self.in_flight < self._max_in_flight
        amounts: dict[Tenant, float] = dict.fromkeys(self.queues, 0)
        for slot in self.slots:
            amounts[slot.tenant] = amounts.get(slot.tenant, 0) + (slot.size if by_bytes else 1)
        tenant = most_over_share(amounts)
        return tenant, tenant is not waiting

    def spare_bytes(self, tenant: Tenant) -> int:
        """The bytes that a light tenant may take beyond a limit which others have filled."""
        spare = self.max_buffered_bytes // 8 * self._has_rivals
        return spare if sum([s.size for s in self.slots if s.tenant is tenant]) <= spare else 0

    def tick(self, now: float) -> None:
        """Takes back the reservations of uploads that are too slow to finish in time."""
        self._stalled = {client: until for client, until in self._stalled.items() if now < until}
        waiting = {slot.client() for slot in self.waiting} if self.uploads else set()
        for slot, (since, arrived) in list(self.uploads.items()):
            seconds = self._timeouts.upload
            if len(waiting) > (slot.client() in waiting):
                seconds = min(seconds, _IN_THE_WAY_SECONDS)
            if arrived and now - since < _PACE_SECONDS:
                continue
            if slot.arrived - arrived >= slot.size * (now - since) / seconds:
                if now - since >= _PACE_SECONDS:
                    self.uploads[slot] = (now, slot.arrived)
            else:
                del self.uploads[slot]
                if self.waiting:
                    self._stalled[slot.client()] = now + _STALLED_SECONDS
                slot.fell_behind()
                slot.shrink_to(slot.arrived)

    def _next(self) -> Slot:
        return self.queues[min(self.queues, key=partial(self._shares.rank, now=monotonic()))][0]

    def _leave(self, slot: Slot) -> asyncio.Future[None]:
        self.queues[slot.tenant].remove(slot)
        if not self.queues[slot.tenant]:
            del self.queues[slot.tenant]
        self._shares.leave(slot.tenant)
        return self.waiting.pop(slot)

    def _shed(self, size: int) -> None:
        """Refuses a request if the queue is too long, now that a body of `size` has joined."""
        limit, others = "limits.max_queue", len(self.waiting) - 1
        if others < self._max_queue:
            read_ahead, limit = others * min(size, _READ_AHEAD_BYTES), "limits.max_held_bytes"
            if read_ahead <= max(self.max_buffered_bytes // 4, _ALWAYS_ALLOWED_BYTES):
                return
        tenant = most_over_share({each: len(queue) for each, queue in self.queues.items()})
        if not (admitted := self._leave(self.queues[tenant][-1])).done():
            admitted.set_exception(at_capacity(limit))

    def _take(self, slot: Slot) -> bool:
        if self._stalled and slot.size > _READ_AHEAD_BYTES and slot.client() in self._stalled:
            slot.size = 0
        excess = self.buffered_bytes + slot.size - self.max_buffered_bytes
        has_room = self.in_flight < self._max_in_flight
        if has_room and (excess <= 0 or excess <= self.spare_bytes(slot.tenant)):
            self.in_flight += 1
            if self._has_rivals:
                self.slots.add(slot)
            self.buffered_bytes += slot.size
            slot.is_taken = True
        return slot.is_taken
