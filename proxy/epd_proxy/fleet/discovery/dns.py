"""Worker entries like dns+http://name:port, which stand for every address of that name."""

import asyncio
import logging
import re
from collections.abc import Iterable, Iterator

from yarl import URL

from epd_proxy.config.schema import DNS_PREFIX, Config, WorkerConfig
from epd_proxy.fleet import resolver

log = logging.getLogger(__name__)

_LOOKUP_SECONDS = 5


class Discovery:
    def __init__(self) -> None:
        self.addresses: dict[str, list[str]] = {}
        self._failing: set[str] = set()
        # A look-up cannot be cancelled, so a slow one is waited for again rather than repeated.
        self._running: dict[str, asyncio.Task[list[str]]] = {}

    def expand(self, entries: Iterable[WorkerConfig]) -> Iterator[WorkerConfig]:
        for entry in entries:
            if not entry.url.startswith(DNS_PREFIX):
                yield entry
                continue
            url = _plain(entry)
            for address in self.addresses.get(url.host or "", ()):
                # Other addresses of the entry that use the same name follow it to this machine.
                literal = f"[{address}]" if ":" in address else address
                named = re.compile(rf"(^|//){re.escape(url.host or '')}(?=:)")
                found = {
                    "url": str(url.with_host(address)),
                    "ec_zmq_addrs": tuple(
                        named.sub(rf"\g<1>{literal}", a) for a in entry.ec_zmq_addrs
                    ),
                    "grpc_url": entry.grpc_url and named.sub(literal, entry.grpc_url),
                }
                yield entry.model_copy(update=found)

    async def refresh(self, config: Config) -> bool:
        """Look up every name in `config`, and say whether any list changed."""
        entries = (each for each in config.worker_entries() if each.url.startswith(DNS_PREFIX))
        hosts = {_plain(entry).host or "" for entry in entries}
        found = dict(zip(hosts, await asyncio.gather(*map(self._look_up, hosts)), strict=True))
        before, self.addresses = self.addresses, found
        self._failing &= hosts
        for host in self._running.keys() - hosts:
            self._running.pop(host).cancel()
        return found != before

    def close(self) -> None:
        for task in self._running.values():
            task.cancel()

    async def _look_up(self, host: str) -> list[str]:
        task = self._running.pop(host, None) or asyncio.create_task(resolver.resolve(host))
        self._running[host] = task
        try:
            await asyncio.wait([task], timeout=_LOOKUP_SECONDS)
            if not task.done():
                raise TimeoutError
            addresses = sorted(self._running.pop(host).result())
        except (OSError, UnicodeError) as error:
            if host not in self._failing:
                log.warning("cannot resolve %s, so its last addresses stay: %r", host, error)
            self._failing.add(host)
            return self.addresses.get(host, [])
        self._failing.discard(host)
        return addresses


def _plain(entry: WorkerConfig) -> URL:
    return URL(entry.url.removeprefix(DNS_PREFIX))
