"""Runs the proxy and a simulated fleet in a child process, so they do not disturb the timing."""

import asyncio
import sys
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any

import uvloop

from epd_proxy.config.schema import STAGES
from epd_proxy.errors import ConfigError

#: Round figures for a 7B vision-language model on one data-centre GPU. They are assumptions, fixed
#: before the first run: do not tune them to a target.
LATENCY_MODEL: dict[str, Any] = {
    "encode_item": 0.005,
    "encode_megapixel": 0.06,
    "receive_megabyte": 0.03,
    "prefill_token": 0.0001,
    "decode_token": 0.015,
    "encoder_slots": 1,
    "consumer_slots": 4,
    "encoder_cache_items": 128,
    "prefix_cache_tokens": 131_072,
}
_START_TIMEOUT = 60


@asynccontextmanager
async def simulated_url(pools: Mapping[str, int]) -> AsyncIterator[str]:
    pipe, sizes = asyncio.subprocess.PIPE, (str(pools[stage]) for stage in STAGES)
    # The child gets its own POSIX process group, so that Ctrl-C reaches only the parent.
    child = await asyncio.create_subprocess_exec(
        sys.executable, "-m", __name__, *sizes, stdin=pipe, stdout=pipe, start_new_session=True
    )
    assert child.stdout
    try:
        line = b""
        with suppress(TimeoutError):
            line = await asyncio.wait_for(child.stdout.readline(), _START_TIMEOUT)
        if not line:
            raise ConfigError("the simulated fleet did not start")
        yield line.decode().strip()
    finally:
        with suppress(ProcessLookupError):
            child.kill()
        await asyncio.wait_for(child.wait(), _START_TIMEOUT)


async def _serve(encoders: int, prefills: int, decoders: int) -> None:
    # Imported here, since only the child needs them.
    from epd_proxy import Proxy, load_config
    from epd_proxy.testing import SimulatedFleet, Timing

    timing = Timing(**LATENCY_MODEL)
    async with SimulatedFleet(encoders, prefills, decoders, timing=timing) as fleet:
        config = load_config({"listen": {"host": "127.0.0.1", "port": 0}, **fleet.config()})
        async with Proxy(config) as proxy:
            print(proxy.url, flush=True)
            await asyncio.to_thread(sys.stdin.read)  # This returns when the parent exits or dies.


if __name__ == "__main__":
    uvloop.run(_serve(*map(int, sys.argv[1:])))
