"""Who may use the admin routes."""

import base64
import ipaddress
from collections.abc import Mapping

from epd_proxy.config.schema import Auth
from epd_proxy.pipeline.admission import matching_key


def may_observe(auth: Auth, headers: Mapping[str, str], peer: str | None) -> bool:
    """Whether the caller may use the admin routes that change no worker."""
    if auth.admin_key:
        return has_admin_key(auth, headers)
    return not auth.api_keys or is_loopback(peer)


def with_password_as_key(headers: Mapping[str, str]) -> Mapping[str, str]:
    """Use it only on GET, since a browser also adds its password to another site's formats."""
    try:
        scheme, encoded = headers.get("authorization", "").split()
        password = base64.b64decode(encoded).decode().partition(":")[2]
    except ValueError:
        return headers
    return {"x-api-key": password} if scheme.lower() == "basic" else headers


def has_admin_key(auth: Auth, headers: Mapping[str, str]) -> bool:
    return bool(auth.admin_key and matching_key(headers, [auth.admin_key]))


def is_loopback(peer: str | None) -> bool:
    try:
        address = ipaddress.ip_address(peer or "")
    except ValueError:
        return False
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback
