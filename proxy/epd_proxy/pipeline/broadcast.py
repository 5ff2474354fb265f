"""Calls that go to workers outside the request path: model lists and profiling."""

import asyncio
import os
from typing import Any

from epd_proxy.config.schema import STAGES
from epd_proxy.errors import ProxyError
from epd_proxy.fleet.fleets import Fleet
from epd_proxy.fleet.hop import Cause, Hop, HopError
from epd_proxy.fleet.pool import NoWorkerError
from epd_proxy.fleet.transport import TransportError
from epd_proxy.fleet.worker import Lease, Worker
from epd_proxy.pipeline.shared import Shared
from epd_proxy.wire.body import Buffer, Json, loads_object

_MODELS_SECONDS = 10
_PROFILE_SECONDS = 1800  # stopping a profiler writes its whole trace


async def list_models(shared: Shared, authorization: str | None) -> list[Json]:
    answers = await ask_fleets(shared, "/v1/models", authorization)
    return [
        model
        for name, answer in answers.items()
        if isinstance(answer.get("data"), list)
        for model in answer["data"]
        if isinstance(model, dict) and shared.fleets.routes_to(str(model.get("id")), name)
    ]


async def ask_fleets(shared: Shared, path: str, authorization: str | None) -> dict[str, Json]:
    """GET `path` from a decode worker of every fleet. Raises only if no fleet answers."""
    fleets = list(shared.fleets)
    results = await asyncio.gather(*(_ask(shared, fleet, path, authorization) for fleet in fleets))
    answers = {f.name: r for f, r in zip(fleets, results, strict=True) if isinstance(r, dict)}
    if not answers and isinstance(results[0], ProxyError):
        raise results[0]
    return answers


async def _ask(
    shared: Shared, fleet: Fleet, path: str, authorization: str | None
) -> Json | ProxyError:
    for worker in fleet.decode.up:
        try:
            with Hop(shared.transport, Lease(worker, 0, None), _MODELS_SECONDS) as hop:
                response = await hop.send(path, _headers(authorization), None)
                return loads_object(await response.read())
        except HopError as failure:
            if failure.cause is Cause.REJECTED:
                return failure
    return NoWorkerError("decode")


def _headers(authorization: str | None) -> dict[str, str]:
    return {"Authorization": authorization} if authorization else {}


async def profile(shared: Shared, path: str, body: bytes) -> Json:
    """Send `body` to every worker. The result has a list per stage, with null for a refusal."""
    key, workers = os.environ.get("OPENAI_API_KEY"), shared.fleets.workers()
    headers = _headers(key and f"Bearer {key}")
    results = await asyncio.gather(*(_profile(shared, w, path, headers, [body]) for w in workers))
    if all(result is None for result in results):
        raise ProxyError(503, "No worker has profiling enabled")
    by_stage: dict[str, list[Any]] = {stage: [] for stage in STAGES}
    for worker, result in zip(workers, results, strict=True):
        by_stage[worker.pool.stage].append(result)
    return {stage: found or None for stage, found in by_stage.items()}


async def _profile(
    shared: Shared, worker: Worker, path: str, headers: dict[str, str], body: list[Buffer]
) -> Json | None:
    try:
        async with asyncio.timeout(_PROFILE_SECONDS if worker.health.is_up else _MODELS_SECONDS):
            response = await shared.transport.send(
                worker.endpoint(path), worker.with_key(headers), body, fresh=True
            )
            try:
                return loads_object(await response.read()) if response.status < 300 else None
            finally:
                response.close()
    except (TransportError, TimeoutError):
        return None
