"""KV transfer with SGLang, Mooncake or NIXL push, where prefill and decode run at the same time.

Both requests carry the same key: SGLang's bootstrap room, or Mooncake's address and transfer id.
The prefill worker puts its KV cache under that key, and the decoder waits for it there.
"""

import asyncio
import time

from .errors import transfer_failed
from .job import Json
from .leases import LEASE_SECONDS
from .store import Store

POLL_SECONDS = 0.005  # The other worker may be in another process, so this polls.


def put(store: Store, room: str, engine_id: str, kv_cache: Json) -> None:
    store.leases.put(room, {**kv_cache, "owner": engine_id, "expires": time.time() + LEASE_SECONDS})


async def wait_until_taken(store: Store, room: str) -> None:
    try:
        while lease := store.leases.get(room):
            if not store.is_live(lease):
                raise transfer_failed()
            await asyncio.sleep(POLL_SECONDS)
    finally:
        store.leases.pop(room)


async def take(store: Store, room: str) -> Json:
    give_up_at = time.monotonic() + LEASE_SECONDS
    while not (lease := store.leases.pop(room)) and time.monotonic() < give_up_at:
        await asyncio.sleep(POLL_SECONDS)
    if not lease or not store.is_live(lease):
        raise transfer_failed()
    return lease


def mooncake_room(params: Json) -> str:
    keys = ("remote_bootstrap_addr", "remote_engine_id", "transfer_id")
    return "/".join(str(params.get(key)) for key in keys)
