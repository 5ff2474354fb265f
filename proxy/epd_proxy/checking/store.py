"""Whether the embeddings in the store come from today's weights, and the proxy can see them."""

import asyncio
import os
from pathlib import Path

from epd_proxy.checking.samples import Tint
from epd_proxy.checking.trials import Route, Trials, Verdict
from epd_proxy.config.schema import Store
from epd_proxy.store.entries import mark_used

_NOISE = 1e-3


async def try_staleness(trials: Trials, route: Route) -> Verdict:
    """Every check leaves one and the same picture in the store, under the name of its content.

    If that embedding gives another answer than a new one does, it is from other weights.
    """
    picture = trials.sample(Tint.GREEN, is_new=False)
    for _ in range(2):  # Other traffic in a batch can move an answer a little.
        kept = await trials.send(route, "raw", picture, by_content=True)
        new, again = [await trials.send(route, "raw", picture, os.urandom(16).hex()) for _ in "12"]
        if error := kept.error or new.error or again.error:
            return Verdict("FAIL", error.message, "See the workers' logs.")
        if kept.distance(new) <= max(10 * new.distance(again), _NOISE):
            return Verdict("ok", "agrees with what an earlier check stored, if there was one")
    advice = "Give the workers a new, empty shared_storage_path, and change cache_epoch."
    return Verdict("FAIL", "the store holds embeddings from other weights", advice)


async def try_mount(trials: Trials, route: Route, store: Store) -> Verdict:
    encoded = await trials.send(route, "raw", trials.sample(), only_encode=True)
    try:
        found = [
            await asyncio.to_thread(mark_used, Path(store.path), name)
            for name in encoded.identifiers
        ]
    except OSError as error:
        advice = "Run the proxy as a user that may write the workers' files."
        return Verdict("FAIL", f"store.path cannot be used: {error.strerror or error}", advice)
    if not (found and all(found)):
        advice = "Mount the workers' shared_storage_path there."
        return Verdict("FAIL", "store.path lacks what the encoder has just written", advice)
    return Verdict("ok", "store.path is the workers' folder")
