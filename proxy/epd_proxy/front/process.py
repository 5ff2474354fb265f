"""Settings of a whole serving process."""

import contextlib
import gc
import logging
import resource


def prepare_process() -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    requests = logging.getLogger("epd_proxy.requests")
    requests.addHandler(logging.StreamHandler())  # with no prefix, so that each line is JSON
    requests.propagate = False
    # Every stream takes two descriptors, and the usual soft limit is 1,024.
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    gc.freeze()  # so that collections skip all that importing made
    gc.set_threshold(20_000)  # requests leave few cycles, and the default collects every few
