"""Whether the proxy can see the store that the workers use."""

import asyncio
from pathlib import Path

from epd_proxy.checking.trials import Route, Trials, Verdict
from epd_proxy.config.schema import Store
from epd_proxy.store.entries import mark_used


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
