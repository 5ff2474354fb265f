"""Who may call what."""

import base64
import hmac
import ipaddress
from collections.abc import Iterable, Mapping

from epd_proxy.config.schema import Auth
from epd_proxy.errors import ProxyError


def authenticate(auth: Auth, headers: Mapping[str, str]) -> str | None:
    """The client's key as an Authorization value. Raises 401 if keys are set and it has none."""
    if not auth.api_keys:
        key = headers.get("x-api-key")
        return headers.get("authorization") or (f"Bearer {key}" if key else None)
    if key := _matching_key(headers, auth.api_keys):
        return f"Bearer {key}"
    raise ProxyError(401, "Send a valid API key, as a bearer token or in x-api-key")


def may_observe(auth: Auth, headers: Mapping[str, str], peer: str | None) -> bool:
    """Whether the caller may use the admin routes that change no worker."""
    if auth.admin_key:
        return has_admin_key(auth, headers)
    return not auth.api_keys or is_loopback(peer)


def with_password_as_key(headers: Mapping[str, str]) -> Mapping[str, str]:
    """For reading only, since a browser would add its password to another site's forms too."""
    try:
        scheme, encoded = headers.get("authorization", "").split()
        password = base64.b64decode(encoded).decode().partition(":")[2]
    except ValueError:
        return headers
    return {"x-api-key": password} if scheme.lower() == "basic" else headers


def has_admin_key(auth: Auth, headers: Mapping[str, str]) -> bool:
    return bool(auth.admin_key and _matching_key(headers, [auth.admin_key]))


def is_loopback(peer: str | None) -> bool:
    try:
        address = ipaddress.ip_address(peer or "")
    except ValueError:
        return False
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def _matching_key(headers: Mapping[str, str], keys: Iterable[str]) -> str | None:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    offered = [token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
    # Every pair is compared, so that timing shows nothing about which came close.
    matches = [
        key
        for key in keys
        for text in offered
        if hmac.compare_digest(key.encode(), text.encode("utf-8", "replace"))
    ]
    return matches[0] if matches else None
