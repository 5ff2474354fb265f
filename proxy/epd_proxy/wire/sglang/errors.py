"""Corrects SGLang's errors that blame the wrong party, or do not say what to do."""

from epd_proxy.errors import ProxyError, bad_request
from epd_proxy.wire.body import Json
from epd_proxy.wire.replies import read_error

_NO_PRECOMPUTED = (
    "This SGLang server takes no precomputed input; serve the model with "
    "`epd-proxy worker --engine sglang`"
)
_PLACEHOLDERS = "The prompt must hold exactly one placeholder token for each media item"
_NO_SEQUENCES = "SGLang failed on several sequences with media; send one request for each"


def explain(several: str | None, status: int, reply: Json) -> ProxyError | None:
    """A more accurate error, or None. A 5xx here means that the server's encoder has failed.

    `several` is the field that asks for several sequences, in a request that has media.
    """
    message = read_error(reply, ()).message
    if status == 400 and message.startswith("unknown field `format`"):
        return ProxyError(400, _NO_PRECOMPUTED)
    if status == 500 and message.startswith("Failed to assemble multimodal inputs"):
        return ProxyError(400, _PLACEHOLDERS)
    # A --language-only server always fails on such requests, at times with no message.
    if status == 500 and several and (not message or "unhashable" in message):
        return bad_request(several, _NO_SEQUENCES)
    if status == 400 and "outside --encoder-urls" in message:
        return ProxyError(503, "lacks the encoder in its --encoder-urls", retry_after="1")
    # The message shows that SGLang itself answered, since a gateway would write no JSON.
    if (status in (502, 504) and message) or (status == 408 and "embedding" in message):
        return ProxyError(503, "got no answer from its encoder", retry_after="1")
    return None
