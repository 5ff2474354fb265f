"""Calls that go to workers outside the request path: model lists, adapters and profiling."""

import asyncio
import os
from typing import Any

from epd_proxy.config.schema import STAGES
from epd_proxy.errors import ProxyError
from epd_proxy.fleet.calls import Call, Calls
from epd_proxy.fleet.failures import Cause, NoWorkerError, WorkerError
from epd_proxy.fleet.fleets import Fleets
from epd_proxy.fleet.leases import Target
from epd_proxy.fleet.pool import Pool
from epd_proxy.fleet.transport.errors import TransportError
from epd_proxy.fleet.worker import WorkerState
from epd_proxy.wire.body import Json
from epd_proxy.wire.replies import loads_object

_ANSWER_SECONDS = 10
ADAPTER_SECONDS = 300
_PROFILE_SECONDS = 1800  # A profiler writes its whole trace before it answers a stop.


async def get(calls: Calls, pool: Pool, worker: WorkerState, path: str, key: str | None) -> Json:
    """`key` is an Authorization value. Raises WorkerError."""
    with Call(calls, Target(pool, worker), _ANSWER_SECONDS, None) as call:
        response = await call.send(worker.endpoints[path], _headers(key), None)
        return loads_object(await response.read())


async def ask_fleets(calls: Calls, fleets: Fleets, path: str, key: str | None) -> dict[str, Json]:
    """GET `path` from a decode worker of every fleet. Raises only if no fleet answers."""
    pools = [fleet.decode for fleet in fleets]
    results = await asyncio.gather(*(_ask(calls, pool, path, key) for pool in pools))
    answers = {p.fleet: r for p, r in zip(pools, results, strict=True) if isinstance(r, dict)}
    if not answers and isinstance(results[0], ProxyError):
        raise results[0]
    return answers


async def _ask(calls: Calls, pool: Pool, path: str, key: str | None) -> Json | ProxyError:
    for worker in pool.up:
        try:
            if path == "/version" != pool.engine.version_path:
                info = await get(calls, pool, worker, pool.engine.version_path, key)
                return {"version": info.get("version")}  # The rest is only for operators.
            return await get(calls, pool, worker, path, key)
        except WorkerError as failure:
            if failure.cause is Cause.REJECTED:
                return failure
    return NoWorkerError(pool.stage)


def _headers(key: str | None) -> dict[str, str]:
    return {"Authorization": key} if key else {}


def probe_id() -> str:
    """A unique id for a request that the proxy makes itself."""
    return f"epd-probe-{os.urandom(16).hex()}"


def key_from_environment() -> str | None:
    """The Authorization value for calls that no client made, as in vLLM's example proxy."""
    key = os.environ.get("OPENAI_API_KEY")
    return f"Bearer {key}" if key else None


async def change_adapter(
    calls: Calls, pools: list[Pool], path: str, body: bytes
) -> list[tuple[WorkerState, ProxyError | None]]:
    """Load or unload an adapter on every worker of these pools. Returns each one's failure."""

    async def change(pool: Pool, worker: WorkerState) -> tuple[WorkerState, ProxyError | None]:
        try:
            with Call(calls, Target(pool, worker), ADAPTER_SECONDS, None) as call:
                call.is_single_use = True
                headers = _headers(key_from_environment())
                await (await call.send(worker.endpoints[path], headers, [body])).read()
        except ProxyError as error:
            return worker, error
        return worker, None

    return await asyncio.gather(*(change(p, w) for p in pools for w in p.workers.values()))


async def profile(calls: Calls, fleets: Fleets, path: str, body: bytes) -> Json:
    """Send `body` to every worker. The result has a list per stage, with null for a refusal."""
    workers = fleets.workers()
    results = await asyncio.gather(*(_profile(calls, worker, path, body) for worker in workers))
    if all(result is None for result in results):
        raise ProxyError(503, "No worker has profiling enabled")
    by_stage: dict[str, list[Any]] = {stage: [] for stage in STAGES}
    for worker, result in zip(workers, results, strict=True):
        by_stage[worker.stage].append(result)
    return {stage: found or None for stage, found in by_stage.items()}


async def _profile(calls: Calls, worker: WorkerState, path: str, body: bytes) -> Json | None:
    headers = worker.authorization or _headers(key_from_environment())
    try:
        async with asyncio.timeout(_PROFILE_SECONDS if worker.health.is_up else _ANSWER_SECONDS):
            response = await calls.transport.send(
                worker.endpoints[path], headers, [body], fresh=True
            )
            try:
                return loads_object(await response.read()) if response.status < 300 else None
            finally:
                response.close()
    except (TransportError, TimeoutError):
        return None
