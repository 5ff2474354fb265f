"""The fields that join a request's prefill to its decode."""

import os
import secrets
from typing import NamedTuple

from epd_proxy.wire.body import Json, loads_object
from epd_proxy.wire.request import Leg


class Pairing(NamedTuple):
    leg: Leg
    to_prefill: Json
    to_decode: Json | None  # None if it comes from prefill's reply; else both start together


# The decoder pulls the blocks once prefill has said where they are.
NIXL = Pairing(
    Leg.PREFILL,
    {
        "kv_transfer_params": {
            "do_remote_decode": True,
            "do_remote_prefill": False,
            **dict.fromkeys(("remote_engine_id", "remote_block_ids", "remote_host", "remote_port")),
        }
    },
    None,
)


def read_handoff(reply: bytes) -> Json | None:
    """The parameters that let one decoder, once, pull the prefilled blocks."""
    params = loads_object(reply).get("kv_transfer_params")
    return params if isinstance(params, dict) and params else None


def mooncake_pairing(bootstrap_url: str, engine_id: str) -> Pairing:
    shared = {"transfer_id": f"xfer-{os.urandom(16).hex()}"}
    to_prefill = {"do_remote_decode": True, "do_remote_prefill": False, **shared}
    to_decode = {
        "do_remote_decode": False,
        "do_remote_prefill": True,
        **shared,
        "remote_bootstrap_addr": bootstrap_url,
        "remote_engine_id": engine_id,
    }
    return Pairing(
        Leg.PREFILL_TO_LENGTH, {"kv_transfer_params": to_prefill}, {"kv_transfer_params": to_decode}
    )


def read_engine_ids(reply: bytes) -> dict[int, str]:
    """Mooncake's bootstrap server names the engine of each data-parallel rank."""
    return {
        int(rank): str(entry["engine_id"])
        for rank, entry in loads_object(reply).items()
        if rank.isdecimal() and isinstance(entry, dict) and "engine_id" in entry
    }


def sglang_pairing(host: str, port: int) -> Pairing:
    # Well below 2**63, since a batch counts upward from its room.
    fields = {
        "bootstrap_host": host,
        "bootstrap_port": port,
        "bootstrap_room": secrets.randbits(62),
    }
    return Pairing(Leg.WHOLE, fields, fields)
