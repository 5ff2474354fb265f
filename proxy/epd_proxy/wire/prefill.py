"""The KV hand-off from prefill to decode, over NIXL."""

from epd_proxy.wire.body import Json, loads_object

HOLD_FOR_DECODE: Json = {
    "do_remote_decode": True,
    "do_remote_prefill": False,
    "remote_engine_id": None,
    "remote_block_ids": None,
    "remote_host": None,
    "remote_port": None,
}


def read_handoff(reply: bytes) -> Json | None:
    """The parameters that let one decoder, once, pull the prefilled blocks."""
    params = loads_object(reply).get("kv_transfer_params")
    return params if isinstance(params, dict) and params else None
