"""Who may come in, and when: API keys, and bounds on requests and on the bytes that they hold."""

import asyncio
import contextlib
import hmac
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from time import monotonic

from epd_proxy.config.schema import Auth, Config
from epd_proxy.errors import ProxyError, at_capacity

_READ_AHEAD_BYTES = 256 * 1024  # The server has read this much of a body that is still waiting.
# Under a very low limit, this much may still wait, or be taken by a lone request.
_ALWAYS_ALLOWED_BYTES = 32 * 2**20
_UNCOUNTED_BYTES = 16 * 1024  # Any request takes about this much, and `max_in_flight` bounds that.
_UPLOAD_GRACE_SECONDS = 0.25
_PACE_SECONDS = 0.5
_IN_THE_WAY_SECONDS = 10  # How long an upload may take while another client waits for its room.
_STALLED_SECONDS = 10


def authenticate(auth: Auth, headers: Mapping[str, str]) -> str | None:
    """The client's key as an Authorization value. Raises 401 if keys are set and it has none."""
    if not auth.api_keys:
        key = headers.get("x-api-key")
        return headers.get("authorization") or (f"Bearer {key}" if key else None)
    if key := matching_key(headers, auth.api_keys):
        return f"Bearer {key}"
    raise ProxyError(401, "Send a valid API key, as a bearer token or in x-api-key")


def matching_key(headers: Mapping[str, str], keys: Iterable[str]) -> str | None:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    offered = [token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
    # Every pair is compared, so that timing shows nothing about which came close.
    matches = [
        key
        for key in keys
        for text in offered
        if hmac.compare_digest(key.encode(), text.encode("utf-8", "replace"))
    ]
    return matches[0] if matches else None


class Slot:
    """A request's place among those that run, and the memory that it is counted for.

    Releasing it twice is safe.
    """

    __slots__ = ("_admission", "arrived", "client", "is_taken", "kept", "size")
    arrived: int  # The bytes of its body that have come, while more are awaited.

    def __init__(self, admission: "Admission", client: Callable[[], int], size: int) -> None:
        self._admission = admission
        self.client = client
        self.size = size
        self.kept = 0  # The part of its size that is only for resuming its stream.
        self.is_taken = False

    def grow_to(self, size: int, *, is_parsed: bool = False) -> None:
        """Hold more bytes, or raise 429. Waiting could leave two bodies waiting for each other."""
        if size <= self.size + is_parsed * _UNCOUNTED_BYTES:
            return
        admission, most = self._admission, self._admission.max_held_bytes
        if is_parsed:
            # Admission went by the body's size, so there is some room for what parsing adds.
            is_alone = admission.held_bytes == self.size
            most = max(2 * most, _ALWAYS_ALLOWED_BYTES) if is_alone else most + most // 4
        if admission.held_bytes + size - self.size > most:
            raise at_capacity("limits.max_held_bytes")
        admission.held_bytes += size - self.size
        self.size = size

    def grow_by(self, size: int) -> None:
        self.grow_to(self.size + size)

    @contextlib.contextmanager
    def uploading(self) -> Iterator[None]:
        self.arrived, self._admission.uploads[self] = 0, (monotonic() + _UPLOAD_GRACE_SECONDS, 0)
        try:
            yield
        finally:
            self._admission.uploads.pop(self, None)

    def keep(self, size: int) -> bool:
        """Hold just this much for a resume, if all such bytes stay within half of the limit."""
        admission, most = self._admission, self._admission.max_held_bytes
        kept, held = admission.kept_bytes - self.kept, admission.held_bytes - self.size
        if kept + size > most // 2 or (size > self.size and held + size > most):
            return False
        is_smaller, self.kept, self.size = size < self.size, size, size
        admission.kept_bytes, admission.held_bytes = kept + size, held + size
        if is_smaller and admission.waiting:
            admission.admit_waiting()
        return True

    def shrink_to(self, size: int) -> None:
        if self.is_taken and size < self.size:
            admission = self._admission
            admission.kept_bytes, self.kept = admission.kept_bytes - self.kept, 0
            admission.held_bytes -= self.size - size
            self.size = size
            if admission.waiting:
                admission.admit_waiting()

    def release(self) -> None:
        if self.is_taken:
            admission, self.is_taken = self._admission, False
            del self.client  # It is a method of the exchange, which refers back to this slot.
            admission.in_flight -= 1
            admission.held_bytes -= self.size
            admission.kept_bytes -= self.kept
            if admission.waiting:
                admission.admit_waiting()


class Admission:
    """First come, first served, so that small bodies cannot starve a large one.

    A body's announced size is set aside for it, so that a burst of uploads waits in turn rather
    than failing halfway. An upload that falls behind loses that, and counts only as it arrives.
    """

    def __init__(self, config: Config) -> None:
        self.in_flight = 0
        self.held_bytes = self.kept_bytes = 0
        self.waiting: OrderedDict[Slot, asyncio.Future[None]] = OrderedDict()
        self.uploads: dict[
            Slot, tuple[float, int]
        ] = {}  # Each with a moment, and its bytes by then.
        self._stalled: dict[int, float] = {}  # Until then, nothing is set aside for these clients.
        self.configure(config)

    def configure(self, config: Config) -> None:
        limits = config.limits
        self.max_held_bytes, self._max_in_flight = limits.max_held_bytes, limits.max_in_flight
        self._max_queue, self._timeouts = limits.max_queue, config.timeouts
        self.admit_waiting()

    async def admit(self, client: Callable[[], int], size: int) -> Slot:
        slot = Slot(self, client, size)
        if not self.waiting and self._take(slot):
            return slot
        if len(self.waiting) >= self._max_queue:
            raise at_capacity("limits.max_queue")
        read_ahead = len(self.waiting) * min(size, _READ_AHEAD_BYTES)
        if read_ahead > max(self.max_held_bytes // 4, _ALWAYS_ALLOWED_BYTES):
            raise at_capacity("limits.max_held_bytes")
        admitted = self.waiting[slot] = asyncio.get_running_loop().create_future()
        try:
            async with asyncio.timeout(self._timeouts.queue):
                await admitted
        except BaseException as error:
            self.waiting.pop(slot, None)
            slot.release()  # Its turn may have come in the same instant.
            self.admit_waiting()
            if isinstance(error, TimeoutError):
                raise at_capacity("timeouts.queue") from None
            raise
        return slot

    def admit_waiting(self) -> None:
        while self.waiting and self._take(next(iter(self.waiting))):
            _, admitted = self.waiting.popitem(last=False)
            if not admitted.done():
                admitted.set_result(None)

    def lacks_bytes(self) -> bool:
        """Whether the next request waits for memory that is only kept for resumes."""
        if not self.waiting or self.in_flight >= self._max_in_flight:
            return False
        size = next(iter(self.waiting)).size
        return self.held_bytes - self.kept_bytes + size <= self.max_held_bytes

    def tick(self, now: float) -> None:
        """Take back what was set aside for uploads that are too slow at their present pace."""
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
                slot.shrink_to(slot.arrived)

    def _take(self, slot: Slot) -> bool:
        if self._stalled and slot.size > _READ_AHEAD_BYTES and slot.client() in self._stalled:
            slot.size = 0
        has_bytes = self.held_bytes + slot.size <= self.max_held_bytes
        if has_bytes and self.in_flight < self._max_in_flight:
            self.in_flight += 1
            self.held_bytes += slot.size
            slot.is_taken = True
        return slot.is_taken
