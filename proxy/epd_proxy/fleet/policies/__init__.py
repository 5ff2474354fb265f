"""Policies: pure functions that pick one of several workers.

Each name in `config.schema.PolicyName` is a module here, with the members of `Policy`.
"""

from importlib import import_module
from typing import get_args

from epd_proxy.config.schema import PolicyName
from epd_proxy.fleet.policies.base import Job, Policy

POLICIES: dict[str, Policy] = {
    name: import_module(f"{__name__}.{name}") for name in get_args(PolicyName)
}

__all__ = ["POLICIES", "Job"]
