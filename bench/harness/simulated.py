"""Simulated vLLM workers, each a process of its own."""

import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from .processes import Child, free_ports


@dataclass(frozen=True)
class Fleet:
    pools: dict[str, list[Child]]
    store: Path

    def urls(self, role: str) -> list[str]:
        return [worker.url for worker in self.pools[role]]


@contextmanager
def simulate(sizes: dict[str, int], **timing: float) -> Iterator[Fleet]:
    """`sizes` counts the workers of each role; `timing` holds fields of `testing.Timing`."""
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in timing.items()]
    roles = [role for role, size in sizes.items() for _ in range(size)]
    with ExitStack() as stack:
        store = stack.enter_context(tempfile.TemporaryDirectory())
        pools: dict[str, list[Child]] = {role: [] for role in sizes}
        for role, port in zip(roles, free_ports(len(roles)), strict=True):
            command = [sys.executable, "-m", "epd_proxy", "sim", *flags]
            command += ["--role", role, "--port", str(port), "--store", store]
            worker = stack.enter_context(closing(Child(role, port, command)))
            worker.start()
            pools[role].append(worker)
        for pool in pools.values():
            for worker in pool:
                worker.wait()
        yield Fleet(pools, Path(store))
