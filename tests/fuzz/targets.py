"""What must hold for any input to each parser. `scripts/fuzz` searches; pytest runs the seeds."""

import base64
import io
import json
import zipfile

from epd_proxy.errors import ProxyError
from epd_proxy.wire import sse
from epd_proxy.wire.apis import APIS
from epd_proxy.wire.body import MIN_LIFTED_BYTES, Body, dumps
from epd_proxy.wire.cost import encoding_cost
from epd_proxy.wire.form_request import FormRequest
from epd_proxy.wire.grpc.messages import GenerateRequest
from epd_proxy.wire.grpc.request import GrpcRequest
from epd_proxy.wire.media import Media
from epd_proxy.wire.realtime import client_event
from epd_proxy.wire.request import Output
from epd_proxy.wire.stored import is_stored_at, response_id
from epd_proxy.wire.tensor_files import UnreadableTensorError, inspect_tensor
from epd_proxy.wire.tensors import Array, torch_save
from tests.fuzz.cost import linear_in
from tests.support import configured, fleet_of

CONFIG = configured(fleet_of(decode="http://d"))
LIMITS = CONFIG.limits
SAVED = torch_save(Array([1.5, 2, 3, 4], (2, 2)))


def meaning(text):
    """Parses JSON for comparing: 2 differs from 2.0, NaN equals itself, and key order counts."""
    return json.dumps(json.loads(text, parse_int=lambda digits: f"int {digits.replace('-0', '0')}"))


def body(data):
    # One byte stands for a long run, so that the fuzzer reaches the splicer.
    raw = data.replace(b"~", b"A" * MIN_LIFTED_BYTES)
    try:
        expected = meaning(raw.decode("utf-8-sig"))
    except (ValueError, RecursionError):
        expected = ""
    try:
        with linear_in(len(raw)):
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
    with linear_in(len(data)):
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
        with linear_in(len(payload)):
            shape, _ = inspect_tensor(payload, allow_npy=True)
    except UnreadableTensorError:
        return
    assert all(0 < size <= len(payload) for size in shape)


def picture(data):
    media = Media("image", "image", "image_url", {})
    media.data = base64.b64encode(data)
    with linear_in(0):  # A header is read in a bounded number of steps.
        assert 0 < encoding_cost(media) < 2**32


def form(data):
    api = APIS["/v1/audio/transcriptions"]
    try:
        with linear_in(len(data)):
            request = FormRequest(api, data, "multipart/form-data; boundary=b")
    except ProxyError:
        return
    written = b"".join(request.body(None, None, Output.AS_ASKED))
    again = FormRequest(api, written, request.content_type)
    assert (again.model, again.is_stream) == (request.model, request.is_stream)


def message(data):
    try:
        with linear_in(len(data)):
            request = GrpcRequest(data, "id", CONFIG)
    except ProxyError:
        return
    assert request.model == (GenerateRequest.FromString(data).model or None)


def realtime_event(data):
    text = data.replace(b"~", b"A" * MIN_LIFTED_BYTES).decode(errors="replace")
    try:
        with linear_in(len(text)):
            event = json.loads(client_event(text, LIMITS, lambda model: None))
    except ProxyError:
        return
    assert event.items() <= json.loads(text).items()
    assert event.keys() <= {"type", "model", "audio", "final"}


def stored_id(data):
    wished = data.decode(errors="surrogateescape")
    name = response_id(wished, "http://d1", "owner")
    assert is_stored_at(name, "http://d1", "owner")
    assert not is_stored_at(name, "http://d2", "owner")
    assert not is_stored_at(name, "http://d1", "other")
    assert not is_stored_at(wished, "http://d1", "owner")


SEEDS = {
    realtime_event: [b'{"type":"input_audio_buffer.append","audio":"~","url":"data:~"}'],
    stored_id: [b"resp_0123456789abcdef0123"],
    picture: [
        b"\xff\xd8\xff\xfe\0\2\xff\xff\xc0\0\x11\x08\2\0\3\0" + bytes(8),
        b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\0\2\0\0\0\3\0",
        b"II*\0\x08\0\0\0\2\0\0\1\3\0\1\0\0\0\0\2\0\0" + bytes(96),
        b"RIFF\0\0\0\0WEBPVP8X" + bytes(16),
        b"\0\0\0\x10ftypavif\0\0\0\x14ispe\0\0\0\0\0\0\2\0\0\0\3\0",
    ],
    form: [
        b'--b\r\nContent-Disposition: form-data; name="model"\r\n\r\nm\r\n'
        b'--b\r\nContent-Disposition: form-data; name="stream"\r\n\r\ntrue\r\n--b--\r\n'
    ],
    message: [
        GenerateRequest(
            model="m", token_ids={"ids": [1, 300]}, media=[{"modality": 1, "raw_bytes": b"GIF89a"}]
        ).SerializeToString()
    ],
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
