import random

import pytest

from epd_proxy.wire import sse

EVENTS = [b"data: {}", b": comment", b"event: x@data: a@data:b", b"data: [DONE]"]


def stream(newline):
    return b"".join(event.replace(b"@", newline) + newline * 2 for event in EVENTS)


@pytest.mark.parametrize("newline", [b"\n", b"\r\n", b"\r"])
def test_a_stream_cut_at_any_byte_gives_the_same_events(newline):
    whole = stream(newline)
    for cut in range(len(whole)):
        framer = sse.Framer()
        pieces = [framer.feed(whole[:cut]), framer.feed(whole[cut:])]
        assert b"".join(pieces) == whole
        assert [p for piece in pieces for p in sse.payloads(piece)] == [b"{}", b"a\nb", b"[DONE]"]


def test_no_byte_is_lost_or_added_whatever_comes():
    rng = random.Random(0)
    for _ in range(2000):
        chunks = [bytes(rng.choices(b"\r\nd: ", k=rng.randrange(1, 6))) for _ in range(8)]
        framer = sse.Framer()
        assert b"".join([*map(framer.feed, chunks), framer.flush()]) == b"".join(chunks)


def test_a_huge_event_goes_out_in_pieces():
    framer = sse.Framer()
    first = framer.feed(b"data: " + b"x" * 2 * sse.MAX_BUFFERED_BYTES + b"\n")
    assert first
    assert framer.mid_event
    assert framer.feed(b"\n") == b"x\n\n"
    assert not framer.mid_event


def test_only_filled_transfer_parameters_are_touched():
    quoted = b'data: {"text": "\\"kv_transfer_params\\": {}", "kv_transfer_params": null}\n\n'
    filled = b'data: {"a":1.5,"kv_transfer_params":{"remote_host":"10.0.0.1"}}\n\n'
    scrubbed = b'data: {"a":1.5,"kv_transfer_params":null}\n\n'
    assert sse.scrub_events(quoted + filled) == quoted + scrubbed
