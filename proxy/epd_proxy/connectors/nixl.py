"""NIXL: prefill's reply says where the KV cache is, and one decoder may take it from there.

With `NixlPushConnector`, the decoder needs only the prefill engine's address. Once a reply has
shown that, both start together, and the decoder reads its request while the prompt is computed.
"""

import os
from collections.abc import Callable

from epd_proxy.connectors.base import KvConnector, Pairing
from epd_proxy.fleet.calls import Call, worker_failed
from epd_proxy.fleet.failures import Cause
from epd_proxy.fleet.leases import Target
from epd_proxy.wire.body import Json
from epd_proxy.wire.request import Output

_TO_PREFILL = {
    "do_remote_decode": True,
    "do_remote_prefill": False,
    **dict.fromkeys(("remote_engine_id", "remote_block_ids", "remote_host", "remote_port")),
}
_ADDRESS_KEYS = (
    *("do_remote_prefill", "do_remote_decode", "remote_engine_id", "remote_host", "remote_port"),
    *("tp_size", "dcp_size", "pp_size", "transfer_mode"),
)
_ADDRESSES = "push_addresses"


class Nixl(KvConnector):
    async def pair(self, prefiller: Target, call: Callable[[Target], Call], name: str) -> Pairing:
        # From vLLM 0.36 on, a push is paired by this id. Earlier releases use the request id.
        shared = {"transfer_id": os.urandom(16).hex()}
        in_turn = Pairing(
            Output.ONE_TOKEN, {"kv_transfer_params": _TO_PREFILL | shared}, None, None, shared
        )
        if (address := prefiller.worker.notes.get(_ADDRESSES, {}).get(prefiller.rank)) is None:
            return in_turn
        to_decode = {"kv_transfer_params": {**address, **shared, "remote_request_id": name}}
        # A queued decoder can renew the cache's lease only with the id from prefill's reply.
        return in_turn._replace(to_decode=to_decode, when_queued=in_turn)

    def prefilled(self, call: Call, pairing: Pairing, params: Json | None) -> None:
        worker, params = call.worker, params or {}
        if pairing.to_decode is None and params.get("transfer_mode") != "push":
            return
        address = {key: params[key] for key in _ADDRESS_KEYS if key in params}
        told = pairing.to_decode["kv_transfer_params"] if pairing.to_decode else address
        if not (address and address.items() <= told.items()):
            # The worker has restarted or its ranks take turns, so the decoder would wait in vain.
            worker.notes[_ADDRESSES] = {call.target.rank: None}
            error = worker_failed(worker, Cause.BROKEN, "is another engine than before")
            error.is_blameless = True
            raise error
        # Without `dp_size` we do not choose the rank, and each has an address of its own.
        if call.target.rank is not None or "_dp" not in str(params.get("remote_engine_id")):
            worker.notes.setdefault(_ADDRESSES, {}).setdefault(call.target.rank, address)


CONNECTOR = Nixl
