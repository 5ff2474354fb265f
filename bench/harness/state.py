"""A Valkey or Redis server for replicas, which stores nothing on disk."""

import shutil
from collections.abc import Iterator
from contextlib import closing, contextmanager

from .processes import HOST, BenchError, Child, free_ports


@contextmanager
def state_server() -> Iterator[Child]:
    """Does not wait for the server to start, since replicas keep trying to connect."""
    if (program := shutil.which("valkey-server") or shutil.which("redis-server")) is None:
        raise BenchError("Replicas need valkey-server or redis-server")
    (port,) = free_ports(1)
    command = [program, "--bind", HOST, "--port", str(port), "--save", ""]
    with closing(Child("state", port, command)) as server:
        server.url = f"redis://{HOST}:{port}"
        server.start()
        yield server
