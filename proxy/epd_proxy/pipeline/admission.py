"""Who may come in, and when: API keys, and bounds on requests and on the bytes that they hold."""

import asyncio
import hmac
from collections import OrderedDict
from collections.abc import Iterable, Mapping

from epd_proxy.config.schema import Auth, Config
from epd_proxy.errors import ProxyError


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


def _busy(setting: str) -> ProxyError:
    return ProxyError(429, f"The proxy is at capacity ({setting}); try again", retry_after="1")


class Slot:
    """A request's place among those that run. Releasing it twice is safe."""

    __slots__ = ("_admission", "is_taken", "size")

    def __init__(self, admission: "Admission", size: int) -> None:
        self._admission = admission
        self.size = size
        self.is_taken = False

    def grow_to(self, size: int) -> None:
        """Hold more bytes than were announced, or raise 429.

        It never waits, since two growing bodies could then wait for each other.
        """
        if size > self.size:
            admission = self._admission
            if admission.held_bytes + size - self.size > admission.max_held_bytes:
                raise _busy("limits.max_held_bytes")
            admission.held_bytes += size - self.size
            self.size = size

    def free_body(self) -> None:
        if self.is_taken:
            admission = self._admission
            admission.held_bytes -= self.size
            self.size = 0
            if admission.waiting:
                admission.admit_waiting()

    def release(self) -> None:
        if self.is_taken:
            self._admission.in_flight -= 1
            self.free_body()
            self.is_taken = False


class Admission:
    """First come, first served, so that small bodies cannot starve a large one."""

    def __init__(self, config: Config) -> None:
        self.in_flight = 0
        self.held_bytes = 0
        self.waiting: OrderedDict[Slot, asyncio.Future[None]] = OrderedDict()
        self.configure(config)

    def configure(self, config: Config) -> None:
        limits = config.limits
        self.max_held_bytes, self._max_in_flight = limits.max_held_bytes, limits.max_in_flight
        self._max_queue, self._wait_seconds = limits.max_queue, config.timeouts.queue
        self.admit_waiting()

    async def admit(self, size: int) -> Slot:
        slot = Slot(self, size)
        if not self.waiting and self._take(slot):
            return slot
        if len(self.waiting) >= self._max_queue:
            raise _busy("limits.max_queue")
        admitted = self.waiting[slot] = asyncio.get_running_loop().create_future()
        try:
            async with asyncio.timeout(self._wait_seconds):
                await admitted
        except BaseException as error:
            self.waiting.pop(slot, None)
            slot.release()  # Its turn may have come in the same instant.
            self.admit_waiting()
            if isinstance(error, TimeoutError):
                raise _busy("timeouts.queue") from None
            raise
        return slot

    def admit_waiting(self) -> None:
        while self.waiting and self._take(next(iter(self.waiting))):
            _, admitted = self.waiting.popitem(last=False)
            if not admitted.done():
                admitted.set_result(None)

    def _take(self, slot: Slot) -> bool:
        has_bytes = self.held_bytes + slot.size <= self.max_held_bytes
        if has_bytes and self.in_flight < self._max_in_flight:
            self.in_flight += 1
            self.held_bytes += slot.size
            slot.is_taken = True
        return slot.is_taken
