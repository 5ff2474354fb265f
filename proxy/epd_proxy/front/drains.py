"""/drain: a worker takes no more requests, and the caller may wait until it has none."""

import asyncio
from time import monotonic

from epd_proxy.cluster.reports import Reports
from epd_proxy.errors import ProxyError, bad_request
from epd_proxy.fleet.fleets import Fleets
from epd_proxy.fleet.health import GONE
from epd_proxy.fleet.membership import Drain
from epd_proxy.pipeline.runtime import Runtime
from epd_proxy.wire.body import Json

_MOST_WAIT_SECONDS = 3600
_LOOK_SECONDS = 0.05
_ABSENT_SECONDS = 30


def read_wait(text: str) -> float:
    if (
        not text.isascii()
        or not text.isdecimal()
        or len(text) > 4
        or int(text) > _MOST_WAIT_SECONDS
    ):
        raise bad_request("wait", f"expected whole seconds, up to {_MOST_WAIT_SECONDS}")
    return int(text)


def check_known(fleets: Fleets, url: str) -> None:
    """A mistyped address would otherwise be reported as empty."""
    if all(worker.url != url for worker in fleets.with_departed(monotonic())):
        raise ProxyError(404, "url: no worker has this address; see /status", "url")


async def until_empty(runtime: Runtime, peers: Reports | None, url: str, seconds: float) -> Json:
    """Waits up to `seconds`. In the result, `requests` is null until all peers have reported."""

    def load_of_all() -> int | None:
        own, others = runtime.draining().get(url), peers.load_on(url) if peers else 0
        return None if own is None or others is None else own + others

    give_up_at = monotonic() + seconds
    while (load := load_of_all()) != 0 and monotonic() < give_up_at:
        await asyncio.sleep(_LOOK_SECONDS)
    return {"url": url, "draining": url in runtime.draining(), "requests": load, "empty": load == 0}


class DrainExpiry:
    """Ends a drain when its worker has gone, so that the next process at that address is used."""

    def __init__(self) -> None:
        self._absent_since: dict[str, float] = {}
        self._were_out: set[str] = set()

    def due(self, drained: frozenset[str], fleets: Fleets, now: float) -> list[Drain]:
        absent = drained - {worker.url for worker in fleets.with_departed(now)}
        self._absent_since = {url: self._absent_since.get(url, now) for url in absent}
        ended = {url for url, since in self._absent_since.items() if now - since > _ABSENT_SECONDS}
        present = set()
        for worker in (each for each in fleets.workers() if each.url in drained):
            health = worker.health
            if health.is_up or health.reason not in GONE:
                present.add(worker.url)
            elif health.since > (worker.left_at or now):
                ended.add(worker.url)
        # A worker that was already dead or removed when it was drained has now come back.
        ended |= self._were_out & present
        self._were_out = set(drained - present)
        return [Drain(url, is_on=False) for url in ended]
