"""Downloads media from the URLs that clients give, under the address policy."""

import asyncio
import contextlib
import io
import ipaddress
import socket
from collections.abc import Callable
from contextvars import ContextVar

import aiohttp
from aiohttp.abc import AbstractResolver, ResolveResult
from yarl import URL

from epd_proxy.fleet import resolver
from epd_proxy.fleet.limiter import ClientLimiter
from epd_proxy.wire.addresses import HostRules, RefusedUrlError, literal_address, parse_url

_MAX_REDIRECTS = 5
_MAX_AT_ONCE = 512  # This bounds downloads and DNS look-ups separately.
_MAX_PER_CLIENT = 128
_PAUSES_SECONDS = (0.1, 0.4)  # Before the second try and the third.
_PASSING = (aiohttp.ClientConnectionError, aiohttp.ClientPayloadError)
_REDIRECTS = frozenset({301, 302, 303, 307, 308})

# aiohttp does not tell a resolver which request it works for, so the rules travel here.
_asked_for: ContextVar[tuple[HostRules, int]] = ContextVar("asked_for")


class _PassingError(RefusedUrlError):
    """A transient failure, after which another try may succeed."""


class _CheckingResolver(AbstractResolver):
    """Gives the connector only addresses that have passed the policy."""

    def __init__(self) -> None:
        self._limiter = ClientLimiter(_MAX_AT_ONCE, _MAX_PER_CLIENT)
        self._running: set[asyncio.Task[object]] = set()

    async def checked_addresses(self, host: str, rules: HostRules, client: int) -> list[str]:
        has_begun = False

        async def look_up() -> list[str] | Exception:
            nonlocal has_begun
            async with self._limiter.taken_by(client):
                has_begun = True
                try:
                    return await resolver.resolve(host)
                except (OSError, UnicodeError) as error:
                    return error

        task = asyncio.create_task(look_up())
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        try:
            # A look-up's thread cannot be stopped, so it keeps its slot if the request ends first.
            addresses = await asyncio.shield(task)
        finally:
            if not has_begun:
                task.cancel()
        if isinstance(addresses, Exception):
            raise addresses
        for address in addresses:
            rules.check_address(host, ipaddress.ip_address(address.partition("%")[0]))
        return addresses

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
            for address in await self.checked_addresses(host, *_asked_for.get())
        ]

    async def close(self) -> None:
        for task in self._running:
            task.cancel()


class Downloader:
    def __init__(self) -> None:
        self._resolver = _CheckingResolver()
        self._limiter = ClientLimiter(_MAX_AT_ONCE, _MAX_PER_CLIENT)
        # No connection or DNS answer is kept, so that every request and redirect is checked afresh.
        connector = aiohttp.TCPConnector(
            resolver=self._resolver, use_dns_cache=False, force_close=True, limit=0
        )
        self._session = aiohttp.ClientSession(
            connector=connector,
            timeout=aiohttp.ClientTimeout(total=None),  # The caller sets the deadline.
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"User-Agent": "epd-proxy"},
        )

    async def check_for_forwarding(self, text: str, rules: HostRules, client: int) -> None:
        """Checks a URL that a worker will download, as far as the proxy can."""
        host = parse_url(text).raw_host or ""
        rules.check_name(host)
        if literal_address(host) is None:
            try:
                await self._resolver.checked_addresses(host, rules, client)
            except (OSError, UnicodeError):
                rules.check_unresolved(host)  # The workers' resolver may know a name ours does not.

    async def get(
        self, text: str, rules: HostRules, client: int, on_bytes: Callable[[int], None]
    ) -> tuple[str, bytes]:
        """The content type and the content. `on_bytes` may raise. Raises RefusedUrlError."""
        _asked_for.set((rules, client))
        arrived = counted = 0

        def count(size: int) -> None:
            """Counts each byte once, even if a retry downloads it again."""
            nonlocal arrived, counted
            if (arrived := arrived + size) > counted:
                on_bytes(arrived - counted)
                counted = arrived

        for pause in _PAUSES_SECONDS:
            with contextlib.suppress(_PassingError):
                return await self._try(text, rules, client, count)
            arrived = 0
            await asyncio.sleep(pause)
        return await self._try(text, rules, client, count)

    async def _try(
        self, text: str, rules: HostRules, client: int, on_bytes: Callable[[int], None]
    ) -> tuple[str, bytes]:
        try:
            for _ in range(_MAX_REDIRECTS + 1):
                url = parse_url(text)
                rules.check_name(url.raw_host or "")
                async with (
                    self._limiter.taken_by(client),
                    self._session.get(url, allow_redirects=False) as response,
                ):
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
            is_passing = isinstance(error, _PASSING) and not isinstance(
                error, aiohttp.ClientSSLError
            )
            kind = _PassingError if is_passing else RefusedUrlError
            raise kind(f"the download failed: {_cause(error)}") from None
        raise RefusedUrlError(f"the download took more than {_MAX_REDIRECTS} redirects")

    async def close(self) -> None:
        await self._session.close()
        await self._resolver.close()


async def _content(response: aiohttp.ClientResponse, on_bytes: Callable[[int], None]) -> bytes:
    if response.status != 200:
        is_passing = response.status in (408, 429) or response.status >= 500
        kind = _PassingError if is_passing else RefusedUrlError
        raise kind(f"the download failed with status {response.status}")
    content = io.BytesIO()
    async for chunk in response.content.iter_any():
        on_bytes(len(chunk))
        content.write(chunk)
        # A compressed reply could otherwise be unpacked without ever yielding.
        await asyncio.sleep(0)
    return content.getvalue()


def _cause(error: Exception) -> str:
    if isinstance(error, aiohttp.ClientConnectorDNSError):
        return "the host's name did not resolve"
    if isinstance(error, aiohttp.ClientSSLError):
        return "TLS could not be verified"
    return "no connection" if isinstance(error, aiohttp.ClientConnectorError) else "a broken reply"
