"""Which media URLs and addresses may be contacted. Pure functions: nothing here resolves a name."""

import functools
import ipaddress
import re
import socket
from collections.abc import Iterable
from ipaddress import IPv4Address, IPv6Address

from yarl import URL

Address = IPv4Address | IPv6Address

_NAME = re.compile(r"[a-z0-9_-]+(\.[a-z0-9_-]+)*")
# Link-local ranges, and the metadata services of clouds that lie outside them.
_NEVER = tuple(
    map(
        ipaddress.ip_network,
        (
            *("169.254.0.0/16", "fe80::/10", "100.100.100.200", "192.0.0.192", "168.63.129.16"),
            *("fd00:ec2::/32", "fd20:ce::254", "fd00:c1::a9fe:a9fe", "fd00:42::42"),
        ),
    )
)
_NEVER_NAMES = frozenset({"metadata.google.internal", "metadata.goog"})
# IPv6 ranges whose last 32 bits are an IPv4 address: compatible, mapped, translated and NAT64.
_CARRY_IPV4 = tuple(
    map(ipaddress.ip_network, ("::/96", "::ffff:0:0/96", "::ffff:0:0:0/96", "64:ff9b::/96"))
)
# Not public, whatever `is_global` says in some releases of Python.
_NOT_PUBLIC = tuple(map(ipaddress.ip_network, ("192.0.0.0/24", "fec0::/10", "64:ff9b:1::/48")))
_SETTING = "media.allowed_hosts"


class RefusedUrlError(Exception):
    """The message names the cause, and never the URL or the address."""


def parse_url(text: str) -> URL:
    """Parses an http(s) URL and normalises its host, so we check the host that we call."""
    # Parsers disagree about where the host of such a URL is.
    if re.search(r"[\x00-\x1f\x7f]|^[^?#]*\\", text):
        raise RefusedUrlError("the URL holds a backslash or a control character")
    try:
        # Quoting an encoded URL again would break its signature.
        url = URL(text, encoded=text.isascii() and " " not in text)
        host = (url.raw_host or "").lower()
        address = literal_address(host)
        if url.scheme in ("http", "https") and url.port:
            if address is not None:
                return url.with_host(str(address))
            if _NAME.fullmatch(host.removesuffix(".")):
                return url.with_host(host)
    except ValueError:
        pass
    raise RefusedUrlError("not a valid http or https URL")


def literal_address(host: str) -> Address | None:
    """The host as an IP address, if it is one. Even 0x7f.1 and 2130706433 count."""
    try:
        if ":" in host:
            return IPv6Address(host.partition("%")[0])
        return IPv4Address(socket.inet_aton(host.removesuffix(".")))
    except (OSError, ValueError):
        return None


class HostRules:
    def __init__(self, allowed_hosts: Iterable[str]) -> None:
        self._networks, self._names = [], set()
        for entry in allowed_hosts:
            try:
                self._networks.append(ipaddress.ip_network(entry, strict=False))
            except ValueError:
                self._names.add(entry)
        self._any_public = "*" in self._names or not (self._names or self._networks)

    def check_name(self, host: str) -> None:
        """Makes the checks that need no DNS look-up. Raises RefusedUrlError."""
        if (address := literal_address(host)) is not None:
            return self.check_address(host, address)
        name = host.removesuffix(".")
        if name in _NEVER_NAMES:
            raise RefusedUrlError("link-local and metadata addresses are never contacted")
        if name.rpartition(".")[2] == "localhost":
            return self.check_address(host, IPv4Address("127.0.0.1"))
        if not (self._any_public or self._networks or self._lists(name)):
            raise RefusedUrlError(f"the host is not in {_SETTING}")
        return None

    def check_unresolved(self, host: str) -> None:
        if not (self._any_public or self._lists(host.removesuffix("."))):
            raise RefusedUrlError(f"the host is not in {_SETTING}")

    def check_address(self, host: str, address: Address) -> None:
        address = _innermost(address)
        if any(address in network for network in _NEVER):
            raise RefusedUrlError("link-local and metadata addresses are never contacted")
        if self._lists(host.removesuffix(".")) or any(address in net for net in self._networks):
            return
        if not _is_public(address):
            raise RefusedUrlError(f"private and loopback addresses must be listed in {_SETTING}")
        if not self._any_public:
            raise RefusedUrlError(f"the host is not in {_SETTING}")

    def _lists(self, name: str) -> bool:
        return name in self._names or (
            literal_address(name) is None
            and any(entry.startswith("*.") and name.endswith(entry[1:]) for entry in self._names)
        )


host_rules = functools.lru_cache(maxsize=8)(HostRules)


def _innermost(address: Address) -> Address:
    if isinstance(address, IPv4Address) or int(address) <= 1:
        return address
    if any(address in network for network in _CARRY_IPV4):
        return IPv4Address(int(address) & 0xFFFFFFFF)
    return address.sixtofour or (address.teredo[1] if address.teredo else address)


def _is_public(address: Address) -> bool:
    is_special = address.is_multicast or address.is_reserved
    return address.is_global and not is_special and not any(address in n for n in _NOT_PUBLIC)
