"""The prefill and decode workers of one request, chosen before any work is done."""

from epd_proxy.fleet.pool import Pool
from epd_proxy.fleet.worker import Lease, Worker
from epd_proxy.pipeline.context import Context


class Route:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._leases: dict[Pool, Lease] = {}
        self._key: str | None = None
        self.prefiller: Worker | None = None  # the last that was asked to prefill

    def lease(self, pool: Pool, *, follow_conversation: bool) -> Lease:
        """The same worker on every try, until it is dropped."""
        if pool not in self._leases:
            key = self._conversation if follow_conversation else None
            candidates = self._context.candidates(pool)
            # It has the prompt cached, and changing just one worker shows whose fault it was.
            again = [self.prefiller] if self.prefiller and self.prefiller in candidates else None
            self._leases[pool] = pool.lease(again or candidates, key)
        return self._leases[pool]

    def drop(self, worker: Worker) -> None:
        if (lease := self._leases.pop(worker.pool, None)) is not None:
            lease.release()

    def hand_over(self, pool: Pool) -> Lease:
        """Leave the release to the caller."""
        return self._leases.pop(pool)

    def close(self) -> None:
        for lease in self._leases.values():
            lease.release()
        self._leases.clear()

    def _conversation(self) -> str | None:
        if self._key is None:
            session = self._context.caller.headers.get("X-Session-ID")
            self._key = self._context.request.conversation_key(session)
        return self._key
