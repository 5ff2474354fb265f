"""Chooses a worker from a pool, and counts the load that the choice puts on it.

Choosing changes nothing. A `Lease` makes the choice count, and must follow it with no `await` in
between, or other requests would choose on figures that are out of date.
"""

import math
from collections.abc import Callable, Collection, Hashable
from hashlib import blake2b

from epd_proxy.fleet.failures import NoWorkerError
from epd_proxy.fleet.policies import POLICIES, Job
from epd_proxy.fleet.policies.affinity import LOAD_BOUND
from epd_proxy.fleet.policies.base import GOLDEN_RATIO
from epd_proxy.fleet.policies.least_work import Demand, Offer, Task, best_offer
from epd_proxy.fleet.pool import Pool, engines_of
from epd_proxy.fleet.work.rank import Work
from epd_proxy.fleet.worker import WorkerState

Choice = tuple[WorkerState, int | None]  # A worker, and its data-parallel rank if it has several.

# An engine batches a few requests at no cost, while moving one away loses its cached prefix.
_SLACK_REQUESTS = 4


def candidates(
    pool: Pool,
    excluded: Collection[WorkerState],
    failed: Collection[WorkerState],
    subjects: Collection[Hashable],
    now: float,
    model: str | None = None,
    among: Collection[WorkerState] | None = None,
) -> list[WorkerState]:
    """The workers that may take a request. `subjects` are what a worker could refuse about it.

    One that has failed this request, or is backed off, is taken only if there is no other.
    """
    workers = [worker for worker in pool.up if worker not in excluded] if excluded else pool.up
    workers = pool.serving(workers, model)
    if among is not None:
        workers = [worker for worker in workers if worker in among]
    if pool.has_backoffs:
        workers = [w for w in workers if not w.health.is_backed_off(subjects, now)] or workers
    if failed:
        workers = [worker for worker in workers if worker not in failed] or workers
    return workers


def choose(pool: Pool, workers: list[WorkerState], key: Callable[[], int | None] | None) -> Choice:
    """A prefill or decode worker. `key` gives the conversation, if the choice should follow it."""
    if not workers:
        raise NoWorkerError(pool.stage)
    if len(workers) == 1 and workers[0].config.dp_size == 1:
        return workers[0], None
    policy = POLICIES[pool.policy]
    job = Job(
        key() if key and policy.USES_KEY else None, 1, pool.turn, _SLACK_REQUESTS, pool.is_weighted
    )
    worker = policy.pick(workers, job)
    return worker, _rank(worker, job) if worker.config.dp_size > 1 else None


def offer(pool: Pool, workers: list[WorkerState], demand: Demand, task: Task, now: float) -> Offer:
    """The same choice in a pool that is tracked, with what it would cost."""
    if pool.policy != "least_work":
        key = demand.request.conversation_key if task.prefills else None
        return assess(pool, choose(pool, workers, key), pool.policy, demand, task, now)
    if not workers:
        raise NoWorkerError(pool.stage)
    engines = pool.engines if workers is pool.up else engines_of(workers)
    return best_offer(pool, engines, demand, task, now)


def assess(
    pool: Pool, choice: Choice, reason: str, demand: Demand, task: Task, now: float
) -> Offer:
    """What a choice would cost that was made for another reason."""
    made = best_offer(
        pool, [(choice[0], (choice[1] or 0) % len(choice[0].ranks))], demand, task, now
    )
    made.reason = reason
    return made


def choose_encoder(
    pool: Pool, workers: list[WorkerState], uuid: str, cost: int, is_pinned: bool
) -> WorkerState:
    """An item that is pinned always goes to the same encoder, whatever the policy and load."""
    if len(workers) == 1:
        return workers[0]
    if not workers:
        raise NoWorkerError(pool.stage)
    if is_pinned:
        return max(workers, key=lambda worker: _pinned_score(uuid, worker))
    job = Job(int(uuid[:16], 16), cost, pool.turn, 1, pool.is_weighted)
    return POLICIES[pool.policy].pick(workers, job)


def encoder_rank(worker: WorkerState, uuid: str, cost: int, is_pinned: bool) -> int:
    """Each rank has a cache of its own, so an item stays with one unless that is busier."""
    return _rank(worker, Job(int(uuid[:16], 16), cost, 0, math.inf if is_pinned else 1, False))


def _pinned_score(uuid: str, worker: WorkerState) -> float:
    """This hash must not change between releases, since only that encoder knows the uuid."""
    draw = blake2b(f"{uuid} {worker.url}".encode(), digest_size=6).digest()
    return -worker.config.weight / math.log((int.from_bytes(draw) + 0.5) / 2**48)


def _rank(worker: WorkerState, job: Job) -> int:
    """Each rank has a prefix cache of its own, so keys and the load bound apply here too."""
    size, loads = worker.config.dp_size, worker.rank_loads
    if job.key is not None:
        favourite = (job.key >> 32) % size
        load = loads.get(favourite, 0)
        if load < job.slack or load + job.cost <= LOAD_BOUND * (worker.load + job.cost) / size:
            return favourite
    # Under round_robin, `turn % size` could be the same whenever this worker's turn comes.
    start = int(job.turn * GOLDEN_RATIO % 1 * size)
    return min(range(size), key=lambda rank: (loads.get(rank, 0), (rank - start) % size))


class Lease:
    """Work that counts as a worker's load until it is released. Releasing it twice is safe."""

    __slots__ = ("cost", "pool", "rank", "work", "worker")

    def __init__(self, pool: Pool, worker: WorkerState, rank: int | None, cost: int) -> None:
        self.pool = pool
        self.worker = worker
        self.rank = rank
        self.cost = cost
        self.work: Work | None = None  # Its estimate, in a pool that is tracked.
        worker.load += cost
        if rank is not None:
            self._count_rank(rank, cost)

    def add(self, cost: int) -> None:
        self.cost += cost
        self.worker.load += cost
        if self.rank is not None:
            self._count_rank(self.rank, cost)

    def track(self, tokens: float, media: float, now: float) -> Work:
        """It has that many tokens to prefill, and that many tokens of media to encode."""
        ranks = self.worker.ranks
        self.work = Work(ranks[self.rank or 0], self.pool.rates, tokens, media, now)
        return self.work

    def pin(self, rank: int) -> None:
        """Give a rank to a lease that has none yet."""
        self.rank = rank
        self._count_rank(rank, self.cost)

    def release(self) -> None:
        self.worker.load -= self.cost
        if self.rank is not None:
            self._count_rank(self.rank, -self.cost)
        self.cost = 0
        if self.work is not None:
            self.work.end()
            self.work = None

    def _count_rank(self, rank: int, cost: int) -> None:
        loads = self.worker.rank_loads
        loads[rank] = loads.get(rank, 0) + cost
