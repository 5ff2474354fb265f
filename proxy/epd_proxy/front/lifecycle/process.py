"""Settings of a whole serving process."""

import contextlib
import ctypes
import gc
import logging
import resource
import sys

from epd_proxy.telemetry.log_writer import LogWriter

_STANDARD_ERROR = 2
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def prepare_process() -> None:
    line = "%(asctime)s %(levelname)s %(message)s"
    logging.basicConfig(level=logging.INFO, format=line, handlers=[LogWriter(_STANDARD_ERROR)])
    logging.captureWarnings(True)
    # While a thread parses, the event loop waits this long for the interpreter after each read.
    sys.setswitchinterval(0.0005)
    # Every stream takes two descriptors, and the usual soft limit is 1,024.
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    # glibc returns a freed body's pages to the kernel, and faulting them in again for the next
    # took a quarter of the CPU for large requests.
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        mallopt(_M_TRIM_THRESHOLD, 64 * 2**20)
        mallopt(_M_ARENA_MAX, 1)  # With one arena, all threads can reuse what the parser frees.
    gc.freeze()  # Garbage collection then skips everything that importing made.
    # Requests leave few cycles, so collections can be much rarer than the default.
    gc.set_threshold(3000)
