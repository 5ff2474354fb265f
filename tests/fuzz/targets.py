"""What must hold for any input to each parser. `scripts/fuzz` searches; pytest runs the seeds."""

import io
import json
import zipfile

from epd_proxy.config.schema import Limits
from epd_proxy.errors import ProxyError
from epd_proxy.wire import sse
from epd_proxy.wire.body import MIN_LIFTED_BYTES, Body, dumps
from epd_proxy.wire.tensor_files import UnreadableTensorError, inspect_tensor
from epd_proxy.wire.tensors import to_array, torch_save

LIMITS = Limits()
SAVED = torch_save(to_array([[1.5, 2], [3, 4]]))


def meaning(text):
    """Comparable, with 2 apart from 2.0, NaN equal to itself, and key order kept."""
    return json.dumps(json.loads(text, parse_int=lambda digits: f"int {digits.replace('-0', '0')}"))


def body(data):
    # One byte stands for a long run, so that the fuzzer reaches the splicer.
    raw = data.replace(b"~", b"A" * MIN_LIFTED_BYTES)
    try:
        expected = meaning(raw.decode("utf-8-sig"))
    except (ValueError, RecursionError):
        expected = ""
    try:
        parsed = Body(raw, LIMITS)
        parsed.parse()
        parsed.restore_unclaimed()
    except ProxyError as error:
        refusal = error.message
    else:
        assert meaning(dumps(parsed.tree)) == expected
        return
    assert not expected.startswith("{") or "max_nesting" in refusal


def events(data):
    whole, framer = data.replace(b"|", b""), sse.Framer()
    pieces = [*map(framer.feed, data.split(b"|")), framer.flush()]
    assert b"".join(pieces) == whole
    assert [payload for piece in pieces for payload in sse.payloads(piece)] == sse.payloads(whole)
    assert sse.scrub_events(whole) == whole or b"_transfer_params" in whole


def archive_with(pickled):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("a/data.pkl", pickled)
        archive.writestr("a/data/0", bytes(32))
    return file.getvalue()


def tensor(data):
    # A bare pickle is wrapped, since random changes would never get past the archive's checksum.
    payload = archive_with(data) if data.startswith(b"\x80") else data
    try:
        shape, _ = inspect_tensor(payload, allow_npy=True)
    except UnreadableTensorError:
        return
    assert all(0 < size <= len(payload) for size in shape)


SEEDS = {
    body: [
        b'{"a":"data:image/png;base64,~","data" : "~","n":[2,2.0,1e999,NaN,-0]}',
        b'\xef\xbb\xbf{"data:~":"\\"data:~\\/","b":"\\ud800\\u00e9","b":{"data":"~\xc3\xa9"}}',
    ],
    events: [b'data: {"kv_transfer_params":{}}\n|\n: hi\r\n\r|\nevent: a\rdata:b\r|\r'],
    tensor: [
        SAVED,
        zipfile.ZipFile(io.BytesIO(SAVED)).read("archive/data.pkl"),
        b"\x93NUMPY\x01\x00\x3c\x00{'descr': '<f4', 'fortran_order': False, 'shape': (1, 2), }\n"
        + bytes(8),
    ],
}
