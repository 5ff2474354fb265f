"""Asks an engine whether it has stopped, for an API whose replies do not say so."""

import asyncio
import contextlib

from epd_proxy.fleet.transport.errors import LocalError, ResolverError, TransportError
from epd_proxy.fleet.transport.http import Transport
from epd_proxy.fleet.worker import WorkerState
from epd_proxy.wire.replies import loads_object

_ANSWER_SECONDS = 2
_LACKS_ROUTE = "lacks_engine_probe"
_BUSY_REASONS = ("probe_timeout", "probe_failed")


async def has_stopped(transport: Transport, worker: WorkerState, path: str | None) -> bool:
    """Whether the engine is paused or shutting down, either of which aborts all requests."""
    if path is None or _LACKS_ROUTE in worker.notes:
        return False
    response = transport.start(worker.endpoints[path], worker.authorization, None)
    try:
        with contextlib.closing(response):
            async with asyncio.timeout(_ANSWER_SECONDS):
                await response.changed()
                reply = await response.read()
    except (TimeoutError, LocalError, ResolverError):
        return False
    except TransportError:
        return True
    if response.status == 404:
        worker.notes[_LACKS_ROUTE] = True
    return response.status == 503 and loads_object(reply).get("reason") not in _BUSY_REASONS
