"""`MooncakeConnector`: prefill and decode start together, and meet under one transfer id."""

import os
import random
from collections.abc import Callable

from yarl import URL

from epd_proxy.connectors.base import KvConnector, Pairing
from epd_proxy.fleet.calls import Call, worker_failed
from epd_proxy.fleet.failures import Cause, WorkerError
from epd_proxy.fleet.leases import Target
from epd_proxy.fleet.transport.http import Endpoint
from epd_proxy.fleet.worker import WorkerState
from epd_proxy.wire.replies import loads_object
from epd_proxy.wire.request import Output

_ENGINES = "engine_ids"


class Mooncake(KvConnector):
    async def pair(self, prefiller: Target, call: Callable[[Target], Call], name: str) -> Pairing:
        worker = prefiller.worker
        host, port = worker.endpoints[""].origin.host, worker.config.bootstrap_port
        bootstrap = str(URL.build(scheme="http", host=host, port=port))
        if not (engines := worker.notes.get(_ENGINES)):
            engines = worker.notes[_ENGINES] = await _engines(call(prefiller), bootstrap)
        if prefiller.rank is None and engines:  # With no dp_size set, any rank will do.
            prefiller.rank = random.choice(list(engines))
        if prefiller.rank is None or prefiller.rank not in engines:
            what = "has no engine of that rank at its bootstrap_port"
            raise worker_failed(worker, Cause.FAILED, what)
        shared = {"transfer_id": f"xfer-{os.urandom(16).hex()}"}
        to_prefill = {"do_remote_decode": True, "do_remote_prefill": False, **shared}
        to_decode = {
            "do_remote_decode": False,
            "do_remote_prefill": True,
            **shared,
            "remote_bootstrap_addr": bootstrap,
            "remote_engine_id": engines[prefiller.rank],
        }
        # The prefill worker keeps its blocks only if the length limit is what ends the request.
        return Pairing(
            Output.EXACTLY_ONE_TOKEN,
            {"kv_transfer_params": to_prefill},
            {"kv_transfer_params": to_decode},
        )

    def attempt_failed(self, prefiller: WorkerState) -> None:
        prefiller.notes.pop(_ENGINES, None)  # The worker may have restarted with new engines.


async def _engines(call: Call, bootstrap: str) -> dict[int, str]:
    """Asks the bootstrap server for the engine id of each data-parallel rank."""
    try:
        with call:
            reply = await (await call.send(Endpoint(f"{bootstrap}/query"), {}, None)).read()
    except WorkerError as error:
        if error.cause is Cause.TIMEOUT:  # No request is to blame, so it is worth a retry.
            error.cause = Cause.BROKEN
        if error.cause is not Cause.REJECTED:
            raise
        return {}  # A 404 here is no fault of the client's.
    return {
        int(rank): str(entry["engine_id"])
        for rank, entry in loads_object(reply).items()
        if rank.isdecimal() and isinstance(entry, dict) and "engine_id" in entry
    }


CONNECTOR = Mooncake
