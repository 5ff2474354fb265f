"""Who may use the admin routes."""

import base64
import ipaddress
from collections.abc import Mapping

from epd_proxy.config.keys import key_hash, offered_keys, stored_hash
from epd_proxy.config.schema import Auth, Config


def may_observe(config: Config, headers: Mapping[str, str], peer: str | None) -> bool:
    """Whether the caller may use the admin routes that change no worker."""
    if config.auth.admin_key:
        return has_admin_key(config.auth, headers)
    return not config.has_keys or is_loopback(peer)


def with_password_as_key(headers: Mapping[str, str]) -> Mapping[str, str]:
    """Use it only on GET, since a browser also adds its password to another site's formats."""
    try:
        scheme, encoded = headers.get("authorization", "").split()
        password = base64.b64decode(encoded).decode().partition(":")[2]
    except ValueError:
        return headers
    return {"x-api-key": password} if scheme.lower() == "basic" else headers


def has_admin_key(auth: Auth, headers: Mapping[str, str]) -> bool:
    """Hashes are compared, so the time that this takes shows nothing about the key."""
    offered = map(key_hash, offered_keys(headers))
    return auth.admin_key is not None and stored_hash(auth.admin_key) in offered


def is_loopback(peer: str | None) -> bool:
    try:
        address = ipaddress.ip_address(peer or "")
    except ValueError:
        return False
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback
