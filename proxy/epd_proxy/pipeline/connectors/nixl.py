"""`NixlConnector`: prefill's reply says where the KV cache is, and the decoder pulls it once."""

from collections.abc import Callable

from epd_proxy.fleet.calls import Call
from epd_proxy.fleet.scheduler import Lease
from epd_proxy.pipeline.connectors.base import KvConnector, Pairing
from epd_proxy.wire.request import Output

_TO_PREFILL = {
    "do_remote_decode": True,
    "do_remote_prefill": False,
    **dict.fromkeys(("remote_engine_id", "remote_block_ids", "remote_host", "remote_port")),
}
_PAIRING = Pairing(Output.ONE_TOKEN, {"kv_transfer_params": _TO_PREFILL}, None)


class Nixl(KvConnector):
    async def pair(self, prefiller: Lease, call: Callable[[Lease], Call]) -> Pairing:
        return _PAIRING


CONNECTOR = Nixl
