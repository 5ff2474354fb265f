"""What every stage knows about the request that it works on."""

from collections.abc import Callable
from dataclasses import dataclass, field

from epd_proxy.config import Config
from epd_proxy.fleet.fleets import Fleet
from epd_proxy.fleet.hop import Hop
from epd_proxy.fleet.pool import Pool
from epd_proxy.fleet.worker import Lease, Worker
from epd_proxy.pipeline.shared import Shared
from epd_proxy.wire.request import Request


@dataclass(slots=True)
class Caller:
    """The client, whatever protocol it came by."""

    request_id: str
    authorization: str | None
    headers: dict[str, str]  # passed on to every hop
    content_type: str
    hold_bytes: Callable[[int], None]  # raises if the request may not hold this many
    # Called when a decoder has accepted a stream, which may yet be slow to begin.
    on_accepted: Callable[[], None]


@dataclass(slots=True)
class Context:
    shared: Shared
    config: Config
    fleet: Fleet
    request: Request
    caller: Caller
    headers: dict[str, str]
    unreachable: set[Worker] = field(default_factory=set)
    failed: set[Worker] = field(default_factory=set)
    retries: int = 0

    @property
    def metadata_format(self) -> str:
        return self.fleet.config.metadata_format if self.request.api.takes_metadata else "raw"

    def candidates(self, pool: Pool) -> list[Worker]:
        return pool.candidates(self.unreachable, self.failed)

    def has_other_than(self, worker: Worker) -> bool:
        """Whether the worker's pool has one that this request has not failed on."""
        tried = {worker, *self.unreachable, *self.failed}
        return any(other not in tried for other in worker.pool.up)

    def hop(self, lease: Lease) -> Hop:
        seconds: float = getattr(self.config.timeouts, lease.worker.pool.stage)
        return Hop(self.shared.transport, lease, seconds)
