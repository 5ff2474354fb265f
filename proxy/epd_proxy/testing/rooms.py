"""Hand-offs whose halves run together: they meet in a room that both requests name."""

import asyncio
import time

from .errors import transfer_failed
from .job import Json
from .leases import LEASE_SECONDS
from .store import Store

_POLL_SECONDS = 0.005  # The other half may be in another process.


def leave(store: Store, room: str, engine_id: str, kept: Json) -> None:
    store.leases.put(room, {**kept, "owner": engine_id, "expires": time.time() + LEASE_SECONDS})


async def wait_until_taken(store: Store, room: str) -> None:
    try:
        while lease := store.leases.get(room):
            if not store.holds(lease):
                raise transfer_failed()
            await asyncio.sleep(_POLL_SECONDS)
    finally:
        store.leases.pop(room)


async def take(store: Store, room: str) -> Json:
    give_up_at = time.monotonic() + LEASE_SECONDS
    while not (lease := store.leases.pop(room)) and time.monotonic() < give_up_at:
        await asyncio.sleep(_POLL_SECONDS)
    if not lease or not store.holds(lease):
        raise transfer_failed()
    return lease


def mooncake_room(params: Json) -> str:
    keys = ("remote_bootstrap_addr", "remote_engine_id", "transfer_id")
    return "/".join(str(params.get(key)) for key in keys)
