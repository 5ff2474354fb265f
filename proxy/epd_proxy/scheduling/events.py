"""The events that change a scheduler. Otherwise, only its own choices and `tick` do."""

from collections.abc import Mapping

from msgspec import Struct

from epd_proxy.config.schema import Objective
from epd_proxy.scheduling.engines import Engine, EnginePool, Work
from epd_proxy.scheduling.jobs import Job
from epd_proxy.scheduling.memory import Memory
from epd_proxy.scheduling.news import News
from epd_proxy.tenants.directory import Tenant
from epd_proxy.wire.gauges import Gauges


class Started(Struct):
    """Must follow the choice at once, or other requests would choose on stale figures."""

    work: Work
    at: float


class Answered(Struct):
    """A call has given its first token, or its whole reply."""

    work: Work
    at: float
    tokens: tuple[int, int] = (0, 0)  # The prompt's and the answer's, if the reply says.


class Ended(Struct):
    work: Work
    at: float
    is_whole: bool = False  # Whether a decoder has given all of its answer.


class Measured(Struct):
    engine: Engine
    gauges: Gauges | None  # None if the engine has no metrics.
    asked_at: float
    at: float
    open: int  # Our open calls on the engine when we asked for its metrics.
    is_only_traffic: bool = True  # False if a probe has moved the counters since the last reading.


class Restarted(Struct):
    engine: Engine


class PoolChanged(Struct):
    pool: EnginePool
    policy: str
    weights: Mapping[Engine, float]  # The engines that are in service, with their weights.


class Configured(Struct):
    objective: Objective
    queue_seconds: float
    has_rivals: bool  # Whether several tenants share the fleet.
    reads_metrics: bool


class Charged(Struct):
    """A tenant's request took this much more work than it was charged for in the queue."""

    tenant: Tenant
    tokens: float


class Left(Struct):
    """A request has left the queue, as when its client hangs up."""

    job: Job


class Heard(Struct):
    sender: str
    news: News
    at: float
    tenants: Mapping[str, Tenant]  # Our own tenants, by name.


class Recalled(Struct):
    """This process is starting, and another has sent what it has learned."""

    memory: Memory


Event = (
    Started | Answered | Ended | Measured | Restarted | PoolChanged | Configured | Charged | Left
) | (Heard | Recalled)
