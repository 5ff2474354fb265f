"""Writes the log from a thread, so that a reader that stops cannot stop the proxy."""

import contextlib
import fcntl
import logging
import os
import select
import threading
import time
from collections import deque

_MAX_WAITING_BYTES = 4 * 2**20
_BATCH_SECONDS = 0.02  # Waking the thread for every line would cost more than writing it.
_FLUSH_SECONDS = 1


class LogWriter(logging.Handler):
    """Drops and counts the lines that do not fit in the queue."""

    def __init__(self, descriptor: int) -> None:
        super().__init__()
        self.dropped = 0
        self._descriptor = descriptor
        self._lines: deque[bytes] = deque()
        # Each of these two counters has one writing thread, so they need no lock.
        self._queued_bytes = self._written_bytes = 0
        self._has_lines = threading.Event()
        threading.Thread(target=self._write_for_ever, name="log", daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        # A request's line gets no prefix, so that it is JSON.
        text = record.getMessage() if record.name.endswith(".requests") else self.format(record)
        line = text.encode("utf-8", "replace") + b"\n"
        if self._queued_bytes - self._written_bytes + len(line) > _MAX_WAITING_BYTES:
            self.dropped += 1
            return
        self._queued_bytes += len(line)
        self._lines.append(line)
        if not self._has_lines.is_set():
            self._has_lines.set()

    def flush(self) -> None:
        """`logging` calls this as the process ends."""
        give_up_at = time.monotonic() + _FLUSH_SECONDS
        while self._written_bytes < self._queued_bytes and time.monotonic() < give_up_at:
            time.sleep(0.005)

    def _write_for_ever(self) -> None:
        while self._has_lines.wait():
            self._has_lines.clear()
            while self._lines:
                # A pipe keeps a write of this size whole, even beside a program that takes no lock.
                batch = self._lines.popleft()
                while self._lines and len(batch) + len(self._lines[0]) <= select.PIPE_BUF:
                    batch += self._lines.popleft()
                # Without the lock, another of our processes could write into a longer line.
                self._lock(fcntl.LOCK_EX)
                self._write(batch)
                self._lock(fcntl.LOCK_UN)
                self._written_bytes += len(batch)
            time.sleep(_BATCH_SECONDS)

    def _lock(self, operation: int) -> None:
        with contextlib.suppress(OSError):  # A file system without locks must still get the log.
            fcntl.lockf(self._descriptor, operation)

    def _write(self, data: bytes) -> None:
        with contextlib.suppress(OSError):  # There is nowhere to report it.
            while data:
                try:
                    data = data[os.write(self._descriptor, data) :]
                except BlockingIOError:
                    time.sleep(_BATCH_SECONDS)


def dropped_lines() -> int:
    return sum(each.dropped for each in logging.getLogger().handlers if isinstance(each, LogWriter))
