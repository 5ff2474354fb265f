"""What every stage knows about the request that it works on."""

from collections.abc import Callable

from msgspec import Struct, field

from epd_proxy.config import Config
from epd_proxy.config.schema import Stage
from epd_proxy.fleet.fleets import Fleet
from epd_proxy.fleet.hop import Hop
from epd_proxy.fleet.pool import Pool
from epd_proxy.fleet.worker import Lease, Worker
from epd_proxy.pipeline.budget import RetryBudget
from epd_proxy.pipeline.link import Link
from epd_proxy.pipeline.shared import Shared
from epd_proxy.telemetry.trace import Trace
from epd_proxy.wire.request import Request


class Caller(Struct):
    """The client, whatever protocol it came by."""

    trace: Trace
    authorization: str | None
    headers: dict[str, str]  # passed on to every hop
    link: Link
    hold_bytes: Callable[[int], None]  # raises if the request may not hold this many


class Context(Struct):
    shared: Shared
    config: Config
    fleet: Fleet
    budget: RetryBudget
    request: Request
    caller: Caller
    headers: dict[str, str]
    unreachable: set[Worker] = field(default_factory=set)
    failed: set[Worker] = field(default_factory=set)
    # By stage, or one bad worker in each pool would use them all up.
    retries: dict[Stage, int] = field(default_factory=dict)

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
        return Hop(self.shared.transport, lease, seconds, self.caller.trace)
