"""One OpenAI-compatible front door for disaggregated multimodal serving.

These names and `epd_proxy.testing` are the public API; every other module is private.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from epd_proxy.config import Config, load_config
    from epd_proxy.errors import ConfigError
    from epd_proxy.front.lifecycle.embedded import Proxy

__all__ = ["Config", "ConfigError", "Proxy", "load_config"]

_HOMES = {
    "Config": "config",
    "ConfigError": "errors",
    "Proxy": "front.lifecycle.embedded",
    "load_config": "config",
}


def __getattr__(name: str) -> Any:
    # On first use, because pytest imports this package for its plugin in every run.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
