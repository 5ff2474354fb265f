"""One worker of any stage, and a request's claim on it."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from epd_proxy.config.schema import WorkerConfig
from epd_proxy.fleet.deadlines import Deadlines
from epd_proxy.fleet.forms import FormMemory
from epd_proxy.fleet.health import Health
from epd_proxy.fleet.transport import Endpoint

if TYPE_CHECKING:
    from epd_proxy.fleet.pool import Pool


class Worker:
    def __init__(self, pool: "Pool", config: WorkerConfig) -> None:
        self.pool = pool
        self.config = config
        self.url = config.url
        self.labels = (pool.fleet, pool.stage, config.url)
        self.authorization: str | None = None  # kept here, so that a reload changes both at once
        self.health = Health()
        self.forms = FormMemory()
        self.load = 0  # pending work: pixels or items on an encoder, requests elsewhere
        self.rank_loads: dict[int, int] = {}
        # Goes up when the process may have been replaced, which voids the handles it gave out.
        self.incarnation = 0
        self.peer_port: object = None
        self.engine_ids: dict[int, str] = {}  # by rank, for Mooncake's KV hand-off
        self.deadlines = Deadlines()
        self._endpoints: dict[str, Endpoint] = {}

    def endpoint(self, path: str) -> Endpoint:
        """`path` is one of our own routes, never a client's text, which bounds the table."""
        if path not in self._endpoints:
            self._endpoints[path] = Endpoint(self.url + path)
        return self._endpoints[path]

    def with_key(self, headers: Mapping[str, str]) -> Mapping[str, str]:
        return {**headers, "Authorization": self.authorization} if self.authorization else headers

    def assume_restarted(self) -> None:
        self.incarnation += 1
        self.engine_ids = {}
        self.forms.forget_acceptance()


class Lease:
    """Counts as load from the moment of the choice until `release`, which may be repeated."""

    def __init__(self, worker: Worker, cost: int, rank: int | None) -> None:
        self.worker = worker
        self.rank = rank
        addresses = worker.config.ec_zmq_addrs
        self.push_address = addresses[rank or 0] if addresses else None
        self._cost = cost
        worker.load += cost
        if rank is not None:
            self._count_rank(rank, cost)

    def pin(self, rank: int) -> None:
        """For a lease that has no rank yet."""
        self.rank = rank
        self._count_rank(rank, self._cost)

    def release(self) -> None:
        self.worker.load -= self._cost
        if self.rank is not None:
            self._count_rank(self.rank, -self._cost)
        self._cost = 0

    def _count_rank(self, rank: int, cost: int) -> None:
        loads = self.worker.rank_loads
        loads[rank] = loads.get(rank, 0) + cost
