"""No kind of body costs more than in proportion to its size, or keeps more than is counted."""

import contextlib
import gc

import pytest

from bench.harness.costly import MAKERS
from epd_proxy.errors import ProxyError
from epd_proxy.wire.apis import APIS
from epd_proxy.wire.body import Body
from epd_proxy.wire.cost import encoding_cost
from epd_proxy.wire.form_request import FormRequest
from epd_proxy.wire.grpc.messages import GenerateRequest
from epd_proxy.wire.grpc.request import GrpcRequest
from epd_proxy.wire.prefix import USUAL_TOKENS
from epd_proxy.wire.request import JsonRequest, Output
from epd_proxy.wire.rewrite import Rewrite
from tests.fuzz.cost import measured
from tests.support import configured, fleet_of

CONFIG = configured(fleet_of(decode="http://d"))
KINDS = [kind for kind in MAKERS if kind != "gzip"]  # aiohttp unpacks it before any parser.


def cost_of(costly):
    """The cost of all the work on a body before a worker is called, and its counted memory."""
    api, counted, kept = APIS[costly.path], None, []
    with measured(5000 + 15 * len(costly.body)) as cost:
        with contextlib.suppress(ProxyError):
            if api.is_multipart:
                request = FormRequest(api, costly.body, costly.headers["Content-Type"])
            else:
                request = JsonRequest(api, body := Body(costly.body, CONFIG.limits), CONFIG)
                counted = body.memory - len(costly.body)
            request.name_media("fleet", "", "")
            request.conversation_key()
            request.prefix(USUAL_TOKENS)
            sum(map(encoding_cost, request.media))
            kept += request.body(Rewrite({}, {}, False), {"added": 1}, Output.AS_ASKED)
        gc.collect(1)
    return cost, counted


@pytest.mark.parametrize("kind", KINDS)
def test_cost_grows_in_proportion_to_size(kind):
    cost_of(MAKERS[kind](8192))  # The first use fills caches.
    (small, _), (large, counted) = (cost_of(MAKERS[kind](size)) for size in (16_384, 131_072))
    assert large.lines <= 12 * small.lines + 1000
    assert large.peak_bytes <= 12 * small.peak_bytes + 2**18
    assert counted is None or large.kept_bytes <= counted * 1.25 + 2**16


BAD_WORDS = b"\x62\x00" * 400_000  # Each is an empty `decoding.bad_words_token_ids`.
FIELD_1000 = b"\xc2\x3e\x00"


@pytest.mark.parametrize(
    ("decoding", "options", "words"),
    [
        (BAD_WORDS, 0, None),
        (BAD_WORDS + FIELD_1000, 0, "decoding: field 1000 is not known"),
        (BAD_WORDS + b"\x62\x03" + FIELD_1000, 0, "a nested field is not known"),
        (b"", 50_000, "media_io_kwargs: is over"),
    ],
    ids=["known", "unknown", "unknown at the end", "options"],
)
def test_a_grpc_message_of_many_tiny_ones_is_not_walked(decoding, options, words):
    message = GenerateRequest(model="m", text="Hi")
    message.decoding.MergeFromString(decoding)
    message.media_io_kwargs["a"] = [None] * options
    raw = message.SerializeToString()
    refusal = pytest.raises(ProxyError, match=words) if words else contextlib.nullcontext()
    with refusal, measured(50_000):
        GrpcRequest(raw, "id", CONFIG)
