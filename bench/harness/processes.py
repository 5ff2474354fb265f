"""Start, watch and stop servers on free loopback ports."""

import http.client
import os
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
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


def free_port() -> int:
    with socket.socket() as sock:
        sock.bind((HOST, 0))
        return int(sock.getsockname()[1])


def healthy(port: int) -> bool:
    with (
        suppress(OSError, http.client.HTTPException),
        closing(http.client.HTTPConnection(HOST, port, timeout=2)) as connection,
    ):
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False


@contextmanager
def serve(name: str, command: Callable[[int], list[str]], timeout: float = 60) -> Iterator[Server]:
    """Run `command(port)` until the block ends, entering it once /health answers 200."""
    port = free_port()
    # Logs are discarded so that a talkative server pays for no terminal or disk.
    process = _start(command(port), subprocess.DEVNULL)
    try:
        deadline = time.monotonic() + timeout
        while not healthy(port):
            if process.poll() is not None:
                raise BenchError(f"{name} exited at start:\n{_last_words(command(port))}")
            if time.monotonic() > deadline:
                raise BenchError(f"{name} was not healthy after {timeout:.0f} s")
            time.sleep(0.05)
        yield Server(name, port, psutil.Process(process.pid))
    finally:
        _stop(process)


def _start(command: list[str], output: int) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
    )


def _stop(process: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _last_words(command: list[str]) -> str:
    """Run a command that failed once more, this time keeping its output."""
    with tempfile.TemporaryFile() as log:
        process = _start(command, log.fileno())
        with suppress(subprocess.TimeoutExpired):
            process.wait(10)
        _stop(process)
        log.seek(0)
        return log.read()[-2000:].decode(errors="replace")
