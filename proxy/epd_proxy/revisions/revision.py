"""A revision: one set of weights and media options, and the workers that run it."""

import os
from dataclasses import dataclass, field

from epd_proxy.fleet.worker import WorkerState


def unshared_name() -> str:
    """A random name, under which no store has anything."""
    return os.urandom(8).hex()


@dataclass(eq=False, slots=True)
class Revision:
    """Only workers of one revision may share a request. A worker in doubt belongs to none."""

    workers: set[WorkerState] = field(default_factory=set)
    name: str = field(default_factory=unshared_name)  # Part of every media uuid.
    is_whole: bool = False  # Whether every worker of the fleet is in this revision.
