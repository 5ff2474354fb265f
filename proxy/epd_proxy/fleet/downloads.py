"""Downloads media from the URLs that clients give, under the address policy."""

import asyncio
import ipaddress
import socket
from collections.abc import Callable

import aiohttp
from aiohttp.abc import AbstractResolver, ResolveResult
from yarl import URL

from epd_proxy.fleet import discovery
from epd_proxy.wire.addresses import HostRules, RefusedUrlError, literal_address, parse_url

_MAX_REDIRECTS = 5
_MAX_CONNECTIONS = 512
_REDIRECTS = frozenset({301, 302, 303, 307, 308})


async def checked_addresses(host: str, rules: HostRules) -> list[str]:
    addresses = await discovery.resolve(host)
    for address in addresses:
        rules.check_address(host, ipaddress.ip_address(address.partition("%")[0]))
    return addresses


async def check_for_forwarding(text: str, rules: HostRules) -> None:
    """All that can be checked when it is a worker that will download."""
    host = parse_url(text).raw_host or ""
    rules.check_name(host)
    if literal_address(host) is None:
        try:
            await checked_addresses(host, rules)
        except (OSError, UnicodeError):
            # The workers' resolver may know a name that ours does not.
            rules.check_unresolved(host)


class _CheckingResolver(AbstractResolver):
    """The addresses that it has checked are the only ones that the connector gets."""

    def __init__(self, rules: Callable[[], HostRules]) -> None:
        self._rules = rules

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_UNSPEC
    ) -> list[ResolveResult]:
        return [
            ResolveResult(
                hostname=host,
                host=address,
                port=port,
                family=socket.AF_INET6 if ":" in address else socket.AF_INET,
                proto=0,
                flags=socket.AI_NUMERICHOST,
            )
            for address in await checked_addresses(host, self._rules())
        ]

    async def close(self) -> None:
        pass


class Downloader:
    def __init__(self, rules: Callable[[], HostRules]) -> None:
        self._rules = rules
        # No connection or DNS answer is kept, so that every request and redirect is checked afresh.
        connector = aiohttp.TCPConnector(
            resolver=_CheckingResolver(rules),
            use_dns_cache=False,
            force_close=True,
            limit=_MAX_CONNECTIONS,
        )
        self._session = aiohttp.ClientSession(
            connector=connector,
            timeout=aiohttp.ClientTimeout(total=None),  # The caller sets the deadline.
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"User-Agent": "epd-proxy"},
        )

    async def get(self, text: str, on_bytes: Callable[[int], None]) -> tuple[str, bytes]:
        """The content type and the content. `on_bytes` may raise. Raises RefusedUrlError."""
        try:
            for _ in range(_MAX_REDIRECTS + 1):
                url = parse_url(text)
                self._rules().check_name(url.raw_host or "")
                async with self._session.get(url, allow_redirects=False) as response:
                    location = response.headers.get("Location")
                    if response.status not in _REDIRECTS or not location:
                        return response.content_type, await _content(response, on_bytes)
                text = str(url.join(URL(location, encoded=location.isascii())))
        except (
            aiohttp.ClientError,
            aiohttp.http.HttpProcessingError,
            OSError,
            ValueError,
        ) as error:
            raise RefusedUrlError(f"the download failed: {_cause(error)}") from None
        raise RefusedUrlError(f"the download took more than {_MAX_REDIRECTS} redirects")

    async def close(self) -> None:
        await self._session.close()


async def _content(response: aiohttp.ClientResponse, on_bytes: Callable[[int], None]) -> bytes:
    if response.status != 200:
        raise RefusedUrlError(f"the download failed with status {response.status}")
    chunks = []
    async for chunk in response.content.iter_any():
        on_bytes(len(chunk))
        chunks.append(chunk)
        # A compressed reply could otherwise be unpacked without ever yielding.
        await asyncio.sleep(0)
    return b"".join(chunks)


def _cause(error: Exception) -> str:
    if isinstance(error, aiohttp.ClientConnectorDNSError):
        return "the host's name did not resolve"
    if isinstance(error, aiohttp.ClientSSLError):
        return "TLS could not be verified"
    return "no connection" if isinstance(error, aiohttp.ClientConnectorError) else "a broken reply"
