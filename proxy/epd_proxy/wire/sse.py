"""Server-sent events, cut at their boundaries and otherwise left as they are."""

import re
from itertools import pairwise

from epd_proxy.wire.replies import FILLED_TRANSFER_KEY, scrub_reply

COMMENT = b": keep-alive\n\n"
MAX_BUFFERED_BYTES = 2**20

BOUNDARIES = (b"\n\n", b"\n\r\n", b"\r\r")
_BOUNDARY = re.compile(rb"(?:\r\n|\n|\r(?!\n)){2}")
_DATA_LINE = re.compile(rb"(?:^|(?<=[\r\n]))data: ?([^\r\n]*)")


class Framer:
    """Lets whole events through, so that an error event can follow a stream that breaks.

    An event of more than MAX_BUFFERED_BYTES goes out in pieces, so its size has no limit.
    """

    def __init__(self) -> None:
        self.buffered = bytearray()  # The start of an unfinished event.
        self.mid_event = False  # Whether part of an unfinished event has gone out.

    def feed(self, chunk: bytes) -> bytes:
        buffered = self.buffered
        start = max(len(buffered) - 2, 0)
        buffered += chunk
        found = [(buffered.rfind(boundary, start), len(boundary)) for boundary in BOUNDARIES]
        end = max((at + size for at, size in found if at >= 0), default=0)
        if end:
            self.mid_event = False
        if len(buffered) - end > MAX_BUFFERED_BYTES:
            # The last two bytes stay, in case they begin the boundary.
            end, self.mid_event = len(buffered) - 2, True
        ready = bytes(buffered[:end])
        del buffered[:end]
        return ready

    def flush(self) -> bytes:
        rest = bytes(self.buffered)
        self.buffered.clear()
        return rest


def split(events: bytes) -> list[bytes]:
    """Whole events, each as it was written."""
    if b"\r" not in events:  # This is a hundred times quicker on a prompt's ids.
        return [event + b"\n\n" for event in events.split(b"\n\n")[:-1]]
    ends = [boundary.end() for boundary in _BOUNDARY.finditer(events)]
    return [events[start:end] for start, end in pairwise([0, *ends])]


def payloads(events: bytes) -> list[bytes]:
    """The data of each event that has any."""
    lines = (
        [line[5:].removeprefix(b" ") for line in event.split(b"\n") if line.startswith(b"data:")]
        for event in events.replace(b"\r\n", b"\n").replace(b"\r", b"\n").split(b"\n\n")
    )
    return [b"\n".join(data) for data in lines if data]


def scrub_events(events: bytes) -> bytes:
    if FILLED_TRANSFER_KEY.search(events) is None:
        return events
    return _DATA_LINE.sub(lambda line: line[0].replace(line[1], scrub_reply(line[1])), events)
