"""Lets pages from the configured origins call the proxy."""

from aiohttp import web

_EXPOSED = ["X-Request-Id", "Request-Id", "Retry-After", "Server-Timing", "metadata"]
_QUOTA_HEADERS = [
    f"x-ratelimit-{what}-{kind}"
    for what in ("limit", "remaining", "reset")
    for kind in ("requests", "tokens")
]


def cors_headers(origins: tuple[str, ...], request: web.BaseRequest) -> dict[str, str]:
    if not origins:
        return {}
    origin = request.headers.get("Origin", "")
    if origin not in origins and "*" not in origins:
        return {"Vary": "Origin"}
    headers = {
        "Vary": "Origin",
        "Access-Control-Allow-Origin": origin if origin in origins else "*",
        "Access-Control-Expose-Headers": ", ".join(_EXPOSED + _QUOTA_HEADERS),
    }
    if request.method == "OPTIONS":
        asked = request.headers.get("Access-Control-Request-Headers", "")
        headers["Access-Control-Allow-Methods"] = "GET, POST"
        headers["Access-Control-Allow-Headers"] = asked if asked.isascii() else ""
        headers["Access-Control-Max-Age"] = "600"
    return headers
