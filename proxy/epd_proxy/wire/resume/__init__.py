"""Records what a stream has sent, builds the request that continues it, and joins the two.

A module offers a transcript for each of its routes as `TRANSCRIPTS`.
"""

from collections.abc import Callable
from importlib import import_module
from typing import Any

from epd_proxy.wire.resume.transcript import Transcript

TRANSCRIPTS: dict[str, Callable[[Any], Transcript]] = {
    path: kind
    for name in ("choices", "messages", "responses", "sglang_generate")
    for path, kind in import_module(f"{__name__}.{name}").TRANSCRIPTS.items()
}
