"""Where a call goes, and the lease that counts it as load there."""

from collections.abc import Sequence
from time import monotonic

from epd_proxy.fleet.pool import Pool
from epd_proxy.fleet.worker import WorkerState
from epd_proxy.scheduling.engines import Engine, Work
from epd_proxy.scheduling.events import Answered, Ended, Started
from epd_proxy.scheduling.jobs import SideCall

Choice = tuple[WorkerState, int | None]  # A worker, and its data-parallel rank if it has several.


class Target:
    """A worker to call without counting any load, as for a probe."""

    __slots__ = ("pool", "rank", "worker")

    def __init__(self, pool: Pool, worker: WorkerState, rank: int | None = None) -> None:
        self.pool, self.worker, self.rank = pool, worker, rank


class Lease(Target):
    """Tells the scheduler when a call starts, answers and ends. Releasing it twice is safe."""

    __slots__ = ("_is_open", "work")

    def __init__(self, pool: Pool, work: Work) -> None:
        self.pool, self.worker, self.rank = pool, work.engine.worker, work.engine.rank
        self.work, self._is_open = work, True
        pool.dispatcher.apply(Started(work, monotonic()))

    def answered(self, tokens: tuple[int, int] = (0, 0)) -> None:
        if self._is_open:
            self.pool.dispatcher.apply(Answered(self.work, monotonic(), tokens))

    def release(self, *, is_whole: bool = False) -> None:
        if self._is_open:
            self._is_open = False
            self.pool.dispatcher.apply(Ended(self.work, monotonic(), is_whole))


def side_lease(pool: Pool, engines: Sequence[Engine]) -> Lease:
    """Leases the least busy engine at once, for a call with no prompt to weigh."""
    plan = pool.dispatcher.scheduler.choose(SideCall(engines), monotonic())
    assert plan is not None
    assert plan.work is not None
    plan.work.is_watched = plan.work.takes_turn = False
    return Lease(pool, plan.work)
