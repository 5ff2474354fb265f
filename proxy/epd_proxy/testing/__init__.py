"""Simulated vLLM workers, for testing routers without a GPU."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .fleet import SimulatedFleet
    from .media import picture
    from .options import Fault, Timing
    from .worker import SimulatedWorker

__all__ = ["Fault", "SimulatedFleet", "SimulatedWorker", "Timing", "picture"]

_HOMES = {
    "Fault": "options",
    "SimulatedFleet": "fleet",
    "SimulatedWorker": "worker",
    "Timing": "options",
    "picture": "media",
}

if not TYPE_CHECKING:
    # pytest imports this package in every run, for the plugin, so aiohttp loads only on use.
    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f".{_HOMES[name]}", __name__), name)
