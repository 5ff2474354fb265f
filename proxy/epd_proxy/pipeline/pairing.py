"""Prefill and decode that run at the same time, as SGLang and vLLM's Mooncake connector need."""

import asyncio
import random
from collections.abc import Coroutine
from typing import Any

from yarl import URL

from epd_proxy.fleet.hop import Cause, HopError, worker_failed
from epd_proxy.fleet.transport import Endpoint
from epd_proxy.fleet.worker import Lease
from epd_proxy.pipeline.context import Context
from epd_proxy.pipeline.link import Reply
from epd_proxy.wire.prefill import NIXL, Pairing, mooncake_pairing, read_engine_ids, sglang_pairing


async def pair(context: Context, prefiller: Lease) -> Pairing:
    settings, worker = context.fleet.config, prefiller.worker
    if settings.engine == "vllm" and settings.kv_connector == "nixl":
        return NIXL
    host, port = worker.endpoint("").origin.host, worker.config.bootstrap_port
    if settings.engine == "sglang":
        return sglang_pairing(host, port)
    bootstrap = str(URL.build(scheme="http", host=host, port=port))
    if not (engine_ids := worker.engine_ids):
        try:
            with context.hop(prefiller) as hop:
                response = await hop.send(Endpoint(f"{bootstrap}/query"), {}, None)
                engine_ids = worker.engine_ids = read_engine_ids(await response.read())
        except HopError as error:
            if error.cause is not Cause.REJECTED:  # a 404 here is no fault of the client's
                raise
    if prefiller.rank is None and engine_ids:  # with no dp_size given, any of those it has
        prefiller.pin(random.choice(list(engine_ids)))
    if prefiller.rank not in engine_ids:
        worker.engine_ids = {}
        raise worker_failed(
            worker, Cause.FAILED, "has no engine of that rank at its bootstrap_port"
        )
    return mooncake_pairing(bootstrap, engine_ids[prefiller.rank])


async def together(
    prefill: Coroutine[Any, Any, object], decode: Coroutine[Any, Any, Reply]
) -> Reply:
    """If either fails both are dropped, since the other would wait for it for minutes."""
    decoding = None
    try:
        async with asyncio.TaskGroup() as halves:
            halves.create_task(prefill)
            decoding = halves.create_task(decode)
    except BaseException as error:
        if decoding is not None and not decoding.cancelled() and not decoding.exception():
            decoding.result().close()
        if isinstance(error, ExceptionGroup):
            raise error.exceptions[0] from None
        raise
    return decoding.result()
