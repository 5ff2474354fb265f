"""Start, watch and stop servers on free loopback ports."""

import http.client
import os
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

HOST = "127.0.0.1"


class BenchError(Exception):
    """The run cannot give a figure that means anything."""


@dataclass(frozen=True)
class Server:
    name: str
    port: int
    process: psutil.Process

    @property
    def url(self) -> str:
        return f"http://{HOST}:{self.port}"

    def tree(self) -> list[psutil.Process]:
        return [self.process, *self.process.children(recursive=True)]

    def cpu_seconds(self) -> float:
        """User and system time of the process tree, children that have ended included."""
        return sum(sum(process.cpu_times()[:4]) for process in self.tree())

    def rss(self) -> int:
        return sum(process.memory_info().rss for process in self.tree())

    def peak_rss(self) -> int | None:
        """The kernel's high-water mark, which misses no spike. Only Linux reports it."""
        with suppress(OSError, IndexError):
            statuses = (Path(f"/proc/{process.pid}/status").read_text() for process in self.tree())
            return sum(int(status.split("VmHWM:")[1].split()[0]) * 1024 for status in statuses)
        return None


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:  # All sockets are open at once, so that their ports differ.
        sockets = [stack.enter_context(socket.create_server((HOST, 0))) for _ in range(count)]
        return [sock.getsockname()[1] for sock in sockets]


def healthy(port: int, timeout: float = 2) -> bool:
    with (
        suppress(OSError, http.client.HTTPException),
        closing(http.client.HTTPConnection(HOST, port, timeout=timeout)) as connection,
    ):
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False


@contextmanager
def serve(name: str, command: Callable[[int], list[str]], timeout: float = 60) -> Iterator[Server]:
    """Run `command(port)` until the block ends, entering it once /health answers 200."""
    (port,) = free_ports(1)
    with closing(Child(name, port, command(port))) as child:
        child.start()
        yield child.wait(timeout)


class Child:
    """A server that can be signalled, killed and started again on the same port."""

    def __init__(self, name: str, port: int, command: list[str]) -> None:
        self.name, self.port, self._command = name, port, command
        self.url = f"http://{HOST}:{port}"
        self._process: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        self.close()
        # Logs are discarded so that a talkative server pays for no terminal or disk.
        self._process = _start(self._command, subprocess.DEVNULL)

    def wait(self, timeout: float = 60) -> Server:
        """Block until /health answers 200."""
        deadline = time.monotonic() + timeout
        while process := self._process:
            if healthy(self.port):
                return Server(self.name, self.port, psutil.Process(process.pid))
            if process.poll() is not None and self._process:
                raise BenchError(f"{self.name} exited at start:\n{_error_output(self._command)}")
            if time.monotonic() > deadline:
                raise BenchError(f"{self.name} was not healthy after {timeout:.0f} s")
            time.sleep(0.05)
        raise BenchError(f"{self.name} is not running")

    def signal(self, number: int) -> None:
        if self._process:
            self._process.send_signal(number)

    def close(self) -> None:
        process, self._process = self._process, None
        if process:
            _stop(process)


def _start(command: list[str], output: int) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
    )


def _stop(process: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _error_output(command: list[str]) -> str:
    """Run a command that failed once more, this time keeping its output."""
    with tempfile.TemporaryFile() as log:
        process = _start(command, log.fileno())
        with suppress(subprocess.TimeoutExpired):
            process.wait(10)
        _stop(process)
        log.seek(0)
        return log.read()[-2000:].decode(errors="replace")
