"""What the request path needs to know about an API, with OpenAI's ways as the defaults."""

from typing import Any

from epd_proxy.errors import ProxyError
from epd_proxy.wire.body import Json, dumps
from epd_proxy.wire.media import Media
from epd_proxy.wire.sanitise import Scan

_ERROR_TYPES = {
    401: "AuthenticationError",
    403: "PermissionDeniedError",
    404: "NotFoundError",
    429: "RateLimitError",
    503: "ServiceUnavailableError",
    504: "TimeoutError",
}
# Only the decoder may see these: a minimum above prefill's one token is a 400.
_DECODE_ONLY_KEYS = ("stream_options", "min_tokens")


class Api:
    path = ""

    def scan(self, scan: Scan) -> None:
        """Check the body's shape, and show `scan` every place where workers read parts."""
        raise NotImplementedError

    def opening(self, tree: Json) -> Any:
        """What stays the same in every turn of a conversation and tells it from others."""
        raise NotImplementedError

    def is_preamble(self, event: Json) -> bool:
        """Whether a stream can still fail after this event with nothing generated."""
        raise NotImplementedError

    def raw_part(self, media: Media, uuid: str | None) -> Json:
        return media.chat_part(uuid)

    def is_one_sequence(self, tree: Json) -> bool:
        return tree.get("n") in (None, 1) and not tree.get("use_beam_search")

    def for_prefill(self, tree: Json) -> Json:
        body = {key: value for key, value in tree.items() if key not in _DECODE_ONLY_KEYS}
        body.update(stream=False, max_tokens=1)
        if "max_completion_tokens" in body:
            body["max_completion_tokens"] = 1
        return body

    def error_body(self, error: ProxyError) -> Json:
        fallback = "BadRequestError" if error.status < 500 else "InternalServerError"
        kind = error.kind or _ERROR_TYPES.get(error.status, fallback)
        fields = {"message": error.message, "type": kind, "param": error.param}
        return {"error": {**fields, "code": error.status}}

    def error_events(self, error: ProxyError) -> bytes:
        return b"data: %b\n\ndata: [DONE]\n\n" % dumps(self.error_body(error))
