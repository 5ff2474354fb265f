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
    """The models of every fleet that answers."""
    fleets = list(shared.fleets)
    answers = await asyncio.gather(*(_models(shared, f, authorization) for f in fleets))
    errors = [answer for answer in answers if isinstance(answer, ProxyError)]
    if len(errors) == len(answers):
        raise errors[0]
    return [model for answer in answers if isinstance(answer, list) for model in answer]


async def _models(
    shared: Shared, fleet: Fleet, authorization: str | None
) -> list[Json] | ProxyError:
    for worker in fleet.decode.up:
        try:
            async with Hop(shared.transport, Lease(worker, 0, None), _MODELS_SECONDS) as hop:
                response = await hop.send("/v1/models", fleet.authorization(authorization), None)
                models = loads_object(await response.read()).get("data")
        except HopError as failure:
            if failure.cause is Cause.REJECTED:
                return failure
            continue
        return [
            model
            for model in (models if isinstance(models, list) else ())
            if isinstance(model, dict) and shared.fleets.routes_to(str(model.get("id")), fleet.name)
        ]
    return NoWorkerError("decode")


async def profile(shared: Shared, path: str, body: bytes) -> Json:
    """Send `body` to every worker. The result has a list per stage, with null for a refusal."""
    key = os.environ.get("OPENAI_API_KEY")
    workers = shared.fleets.workers()
    results = await asyncio.gather(
        *(
            _profile(shared, worker, path, fleet.authorization(key and f"Bearer {key}"), [body])
            for fleet, worker in workers
        )
    )
    if all(result is None for result in results):
        raise ProxyError(503, "No worker has profiling enabled")
    by_stage: dict[str, list[Any]] = {stage: [] for stage in STAGES}
    for (_, worker), result in zip(workers, results, strict=True):
        by_stage[worker.pool.stage].append(result)
    return {stage: found or None for stage, found in by_stage.items()}


async def _profile(
    shared: Shared, worker: Worker, path: str, headers: dict[str, str], body: list[Buffer]
) -> Json | None:
    try:
        async with asyncio.timeout(_PROFILE_SECONDS if worker.health.is_up else _MODELS_SECONDS):
            response = await shared.transport.send(worker.endpoint(path), headers, body, fresh=True)
            try:
                return loads_object(await response.read()) if response.status < 300 else None
            finally:
                response.close()
    except (TransportError, TimeoutError):
        return None
