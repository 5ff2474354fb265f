"""KV transfer with NIXL: a prefill worker holds its KV cache until one decoder claims it."""

import secrets
import time

from .errors import transfer_failed
from .job import Json
from .store import Store

LEASE_SECONDS = 30.0
_ADDRESS = ("remote_engine_id", "remote_block_ids", "remote_host", "remote_port")
_PULL_ONLY = (
    "remote_blocks_expiry_time",
    "remote_lease_extension",
    "remote_registration_generation",
)


def grant(
    store: Store, engine_id: str, kv_cache: Json, tokens: int, cached: int, pushed_as: str | None
) -> Json:
    """Holds the KV cache for a decoder, and returns the `kv_transfer_params` that claim it.

    With NIXL push, the decoder instead finds the KV cache by the transfer_id of both requests.
    """
    expires = time.time() + LEASE_SECONDS
    name = f"prefill-{secrets.token_hex(8)}"
    params = {
        "do_remote_prefill": True,
        "do_remote_decode": False,
        "remote_block_ids": [list(range(1, 2 + tokens // 128))],
        "remote_engine_id": engine_id,
        "remote_request_id": name,
        "remote_host": "127.0.0.1",
        "remote_port": 5600,
        "tp_size": 1,
        "dcp_size": 1,
        "pp_size": 1,
        "remote_num_tokens": tokens,
        "remote_blocks_expiry_time": expires,
        "remote_lease_extension": 20,
        "remote_registration_generation": 1,
        "transfer_mode": "pull",
        "remote_prefill_cached_tokens": cached,
    }
    if pushed_as is not None:
        name = push_room(engine_id, pushed_as)
        params = {key: params[key] for key in params if key not in _PULL_ONLY}
        params["transfer_mode"] = "push"
    address = [params[key] for key in _ADDRESS]
    store.leases.put(name, {**kv_cache, "owner": engine_id, "expires": expires, "address": address})
    return params


def push_room(engine_id: object, transfer_id: str) -> str:
    return f"{engine_id}/{transfer_id}"


def claim(store: Store, params: Json) -> Json:
    lease = release(store, params)
    if not lease or not store.is_live(lease) or lease["address"] != list(map(params.get, _ADDRESS)):
        raise transfer_failed()
    return lease


def release(store: Store, params: Json) -> Json | None:
    name = params.get("remote_request_id")
    return store.leases.pop(name) if isinstance(name, str) else None
