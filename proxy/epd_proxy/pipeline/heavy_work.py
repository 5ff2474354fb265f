"""Parses large bodies beside the event loop, one at a time, with clients taking turns."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import ParamSpec, TypeVar

from epd_proxy.fleet.limiter import ClientLimiter

P = ParamSpec("P")
T = TypeVar("T")

_FREE_SECONDS = 0.05


class HeavyWork:
    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "parser")
        self._limiter = ClientLimiter(1, 1)
        self._rests_until = 0.0

    async def run(self, client: int, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        def timed() -> T:
            time.sleep(max(self._rests_until - time.monotonic(), 0))
            began_at = time.thread_time()
            try:
                return work(*args, **kwargs)
            finally:
                # This thread competes with the event loop for the GIL, so after a costly body it
                # rests for as long as it worked.
                took = time.thread_time() - began_at
                self._rests_until = time.monotonic() + took if took > _FREE_SECONDS else 0

        async with self._limiter.taken_by(client):
            return await asyncio.get_running_loop().run_in_executor(self._thread, timed)

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)
