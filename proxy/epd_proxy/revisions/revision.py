"""A revision: one set of weights and media options, and the workers that run it."""

import os
from dataclasses import dataclass, field

from epd_proxy.fleet.worker import WorkerState


def unshared_name() -> str:
    """No store has anything under it."""
    return os.urandom(8).hex()


@dataclass(eq=False, slots=True)
class Revision:
    """Only its workers may share a request. One that is in doubt has left it."""

    workers: set[WorkerState] = field(default_factory=set)
    name: str = field(default_factory=unshared_name)  # It goes into every media uuid.
    is_whole: bool = False  # Whether it has all the fleet's workers, so that none need be left out.
