"""All that changes a scheduler, apart from a request's joining or leaving the head of its queue."""

from collections.abc import Mapping
from dataclasses import dataclass

from epd_proxy.config.schema import Objective
from epd_proxy.scheduling.engines import Engine, EnginePool, Work
from epd_proxy.scheduling.jobs import Job
from epd_proxy.scheduling.memory import Memory
from epd_proxy.scheduling.news import News
from epd_proxy.tenants.directory import Tenant
from epd_proxy.wire.gauges import Gauges


@dataclass(slots=True)
class Started:
    """It must follow the choice at once, or other requests would choose on stale figures."""

    work: Work
    at: float


@dataclass(slots=True)
class Answered:
    """A call has given its first token, or its whole reply."""

    work: Work
    at: float
    tokens: tuple[int, int] = (0, 0)  # Of the prompt and the answer, if the reply says.


@dataclass(slots=True)
class Ended:
    work: Work
    at: float
    is_whole: bool = False  # Whether a decoder has given all of its answer.


@dataclass(slots=True)
class Measured:
    engine: Engine
    gauges: Gauges | None  # None if it has no metrics.
    asked_at: float
    at: float
    open: int  # Our calls there when it was asked.
    is_only_traffic: bool = True  # Whether no probe has moved its counters since the last reading.


@dataclass(slots=True)
class Restarted:
    engine: Engine


@dataclass(slots=True)
class PoolChanged:
    pool: EnginePool
    policy: str
    weights: Mapping[Engine, float]  # Of the engines that are in service.


@dataclass(slots=True)
class Configured:
    objective: Objective
    queue_seconds: float
    has_rivals: bool  # Whether several tenants share the fleet.
    reads_metrics: bool


@dataclass(slots=True)
class Charged:
    """A tenant's request took this much more work than it was charged for in the queue."""

    tenant: Tenant
    tokens: float


@dataclass(slots=True)
class Left:
    """A request no longer waits, as when its client has hung up."""

    job: Job


@dataclass(slots=True)
class Heard:
    sender: str
    news: News
    at: float
    tenants: Mapping[str, Tenant]  # Ours, by name.


@dataclass(slots=True)
class Recalled:
    """We are starting, and another process has told us what it knows."""

    memory: Memory


Event = (
    Started | Answered | Ended | Measured | Restarted | PoolChanged | Configured | Charged | Left
) | (Heard | Recalled)
