"""One module per API: where its media stands, and how its prefill, events and errors look.

A module offers its routes as `APIS`.
"""

from importlib import import_module

from epd_proxy.wire.apis.base import Api

_MODULES = (
    "chat",
    "completions",
    "responses",
    "messages",
    "generate",
    "sglang_generate",
    "passed_through",
)

APIS: dict[str, Api] = {
    api.path: api for name in _MODULES for api in import_module(f"{__name__}.{name}").APIS
}

__all__ = ["APIS", "Api"]
