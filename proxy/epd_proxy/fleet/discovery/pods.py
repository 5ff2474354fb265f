"""Which workers the pods of a `pods` entry are. It has no I/O."""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple

from pydantic import ValidationError

from epd_proxy.config.engines import ENGINES
from epd_proxy.config.loading import describe, require_mooncake_extra
from epd_proxy.config.schema import FleetConfig, PoolConfig, WorkerConfig
from epd_proxy.errors import ConfigError

MOST_PODS = 10_000  # For each entry.
ANNOTATION_PREFIX = "epd-proxy/"
# Each with the worker's key that it sets.
_ANNOTATIONS = {
    "port": "url",
    "weight": "weight",
    "dp-size": "dp_size",
    "bootstrap-port": "bootstrap_port",
    "grpc-port": "grpc_url",
    "ec-zmq-ports": "ec_zmq_addrs",
}


class Pod(NamedTuple):
    """All that matters of a pod, so that other changes to it cost nothing."""

    name: str
    ip: str | None  # None unless it is running.
    is_ready: bool
    is_deleted: bool
    annotations: tuple[tuple[str, str], ...] = ()  # Ours, without their prefix.


class Found(NamedTuple):
    workers: tuple[WorkerConfig, ...] = ()
    pods: int = 0  # This counts those that are not ready too.
    problems: tuple[str, ...] = ()


Listings = Mapping[WorkerConfig, Found]  # By entry.


def workers_among(pods: Iterable[Pod], entry: WorkerConfig, engine: str) -> Found:
    workers: dict[str, WorkerConfig] = {}
    problems, count = [], 0
    # A new pod may have been given the address of one that is going, and then it counts.
    for pod in sorted(pods, key=lambda each: (not each.is_deleted, each.name)):
        count += 1
        if pod.ip and (pod.is_ready or pod.is_deleted):
            if isinstance(worker := _worker(pod, entry, engine), str):
                problems.append(f"Pod {pod.name} gets no requests: {worker}")
            else:
                workers[worker.url] = worker
    return Found(tuple(workers.values()), count, tuple(problems))


def with_pods(fleet: FleetConfig, listings: Listings) -> FleetConfig:
    update: dict[str, PoolConfig | None] = {}
    for stage, pool in fleet.pools().items():
        if found := [listings.get(entry, Found()) for entry in pool.workers if entry.pods]:
            listed = [entry for entry in pool.workers if not entry.pods]
            by_url = {w.url: w for w in (*(w for each in found for w in each.workers), *listed)}
            pool = pool.model_copy(update={"workers": tuple(by_url.values())})
            # A stage that may be bypassed and has no pods is no stage, so one file fits any layout.
            is_absent = not (pool.workers or any(each.pods for each in found))
            update[stage] = None if is_absent and getattr(pool, "bypass", "") == "auto" else pool
    return fleet.model_copy(update=update) if update else fleet


@lru_cache(2 * MOST_PODS)
def _worker(pod: Pod, entry: WorkerConfig, engine: str) -> WorkerConfig | str:
    """Or what is wrong with its annotations."""
    assert entry.pods is not None
    given, host = dict(pod.annotations), f"[{pod.ip}]" if ":" in (pod.ip or "") else pod.ip
    if unknown := sorted(given.keys() - _ANNOTATIONS.keys()):
        return f"{ANNOTATION_PREFIX}{unknown[0]}: expected one of {', '.join(_ANNOTATIONS)}"
    fields = entry.model_dump() | {"url": f"http://{host}:{entry.pods.port}"}
    fields["drain"] = entry.drain or pod.is_deleted
    for name, text in given.items():
        key, values = _ANNOTATIONS[name], [each.strip() for each in text.split(",")]
        if "port" in name and not all(map(_is_port, values)):
            return f"{ANNOTATION_PREFIX}{name}: expected a port from 1 to 65535"
        fields[key] = {
            "url": f"http://{host}:{text.strip()}",
            "grpc_url": f"{host}:{text.strip()}",
            "ec_zmq_addrs": [f"tcp://{host}:{port}" for port in values],
        }.get(key, text.strip())
    try:
        worker = WorkerConfig.model_validate(fields)
        if worker.ec_zmq_addrs:
            require_mooncake_extra()
    except ValidationError as error:
        problem = error.errors()[0]
        key = str(next(iter(problem["loc"]), "ec_zmq_addrs"))
        name = next(name for name, own in _ANNOTATIONS.items() if own == key)
        return f"{ANNOTATION_PREFIX}{name}: {describe(problem)}"
    except ConfigError as error:
        return str(error)
    if ENGINES[engine].picks_own_ranks and (worker.dp_size > 1 or worker.ec_zmq_addrs):
        return f"dp-size and ec-zmq-ports are for vLLM, and not for {ENGINES[engine].title}"
    return worker


def _is_port(text: str) -> bool:
    return text.isascii() and text.isdecimal() and len(text) <= 5 and 0 < int(text) <= 65535
