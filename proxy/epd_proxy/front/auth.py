"""Who may use the admin routes, and what another site's page may do."""

import base64
from collections.abc import Mapping

from epd_proxy.config.keys import key_hash, offered_keys, stored_hash
from epd_proxy.config.schema import Config
from epd_proxy.errors import ConfigError, ProxyError


def is_open(config: Config) -> bool:
    """With no key of any kind, anyone may look at the proxy and profile its workers."""
    return not (config.has_keys or config.auth.admin_key or config.auth.read_key)


def may_read(config: Config, headers: Mapping[str, str]) -> bool:
    """Use this only for GET, since a browser also adds its password to another site's forms."""
    keys = (config.auth.admin_key, config.auth.read_key)
    return is_open(config) or _offers(_with_password_as_key(headers), *keys)


def check_may_read(config: Config, headers: Mapping[str, str]) -> None:
    if not may_read(config, headers):
        raise ProxyError(403, "This route needs auth.read_key or the admin key, in X-API-Key")


def check_is_admin(config: Config, headers: Mapping[str, str]) -> None:
    if not _offers(headers, config.auth.admin_key):
        raise ProxyError(403, "This route needs the admin key (auth.admin_key), in X-API-Key")


def check_origin(config: Config, headers: Mapping[str, str], *, is_admin_route: bool) -> None:
    """Guards against cross-site requests. Call it for a POST or DELETE with an `Origin`."""
    origin = headers["Origin"]
    is_own = origin.partition("://")[2] == headers.get("Host")
    if is_admin_route:
        # Another site can pass for our own by pointing its name here, but it has no key.
        if not is_own or is_open(config):
            raise ProxyError(403, "Origin: admin routes take no requests from web pages")
        return
    # A page can send a key or JSON only after a preflight, which a gateway may have answered.
    is_json = headers.get("Content-Type", "").lower().startswith("application/json")
    is_listed = origin in config.cors_origins or "*" in config.cors_origins
    if not (is_own or is_listed or is_json or offered_keys(headers)):
        raise ProxyError(403, "Origin: this origin is not in cors_origins")


def check_keys_remain(before: Config, after: Config) -> None:
    """Refuses a reload that drops keys, since a half-written file may still be valid."""
    if _lists_no_keys(after) and not _lists_no_keys(before) and not after.tenants:
        return
    if before.has_keys and not after.has_keys:
        name = "tenants" if before.tenants else "auth.api_keys"
        step = "restart" if _lists_no_keys(before) else "add `auth.api_keys: []`"
        raise ConfigError(f"the file has lost its keys ({name}); to do without them, {step}")
    for name in ("admin_key", "read_key"):
        if getattr(before.auth, name) and not getattr(after.auth, name):
            raise ConfigError(f"the file has lost its keys (auth.{name}); to drop it, restart")


def _lists_no_keys(config: Config) -> bool:
    return "api_keys" in config.auth.model_fields_set and not config.auth.api_keys


def _offers(headers: Mapping[str, str], *keys: str | None) -> bool:
    """Hashes are compared, so the time that this takes shows nothing about a key."""
    offered = set(map(key_hash, offered_keys(headers)))
    return any(stored_hash(key) in offered for key in keys if key)


def _with_password_as_key(headers: Mapping[str, str]) -> Mapping[str, str]:
    try:
        scheme, encoded = headers.get("authorization", "").split()
        password = base64.b64decode(encoded).decode().partition(":")[2]
    except ValueError:
        return headers
    return {"x-api-key": password} if scheme.lower() == "basic" else headers
