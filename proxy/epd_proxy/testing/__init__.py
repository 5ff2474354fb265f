"""Simulated vLLM workers, for testing routers without a GPU."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .fleet import SimulatedFleet
    from .media import picture
    from .options import Fault, Model, Timing
    from .worker import SimulatedWorker

__all__ = ["Fault", "Model", "SimulatedFleet", "SimulatedWorker", "Timing", "picture"]

_MODULES = {
    "Fault": "options",
    "Model": "options",
    "SimulatedFleet": "fleet",
    "SimulatedWorker": "worker",
    "Timing": "options",
    "picture": "media",
}

if not TYPE_CHECKING:
    # pytest imports this package in every run to load the plugin. The names are imported on first
    # use, so that runs which do not need them do not pay for loading aiohttp.
    def __getattr__(name):
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f".{_MODULES[name]}", __name__), name)
