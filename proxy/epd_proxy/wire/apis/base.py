"""What the request path needs to know about an API, with OpenAI's ways as the defaults."""

from typing import Any

import orjson

from epd_proxy.errors import ProxyError
from epd_proxy.wire.body import Json, plain_number
from epd_proxy.wire.encoder import OPTION_KEYS
from epd_proxy.wire.layout import Layout
from epd_proxy.wire.media import Media
from epd_proxy.wire.sanitise import Scan

# What a prompt without messages is routed by: long enough to get past most shared preambles,
# short enough to stay the same as the prompt grows.
OPENING_CHARACTERS = 2048
OPENING_TOKENS = 512

_ERROR_TYPES = {
    401: "AuthenticationError",
    403: "PermissionDeniedError",
    404: "NotFoundError",
    429: "RateLimitError",
    503: "ServiceUnavailableError",
    504: "TimeoutError",
}
# Only the decoder gets these keys. A minimum above prefill's one token would be a 400.
_DECODE_ONLY_KEYS = ("stream_options", "min_tokens", "return_token_ids")
_WHOLE_PROMPT_SWITCHES = ("use_beam_search", "skip_reading_prefix_cache")
_MOST_TOKENS = 2**31
_TRUE_WORDS = ("true", "1", "yes", "on", "t", "y")
_STOP_KEYS = ("stop", "stop_token_ids", "stop_sequences")


def is_true(value: object) -> bool:
    """Whether workers would read the value as true."""
    return isinstance(value, int | str) and str(value).lower() in _TRUE_WORDS


def whole_number(value: Any) -> int | None:
    """The value as a positive count, or None. Like workers, it takes 4.0 and "4" for 4."""
    try:
        number = float(plain_number(value))
    except (TypeError, ValueError, OverflowError):
        return None
    return int(min(number, _MOST_TOKENS)) if number >= 1 else None


def is_batch(prompt: object) -> bool:
    """Whether there are several prompts. A list of token ids is only one."""
    return isinstance(prompt, list) and bool(prompt) and isinstance(prompt[0], str | list)


def batch_size(prompt: Any) -> int:
    return len(prompt) if is_batch(prompt) else 1


def _is_empty(choice: Any) -> bool:
    if not isinstance(choice, dict) or choice.get("finish_reason") != "stop":
        return False
    said = choice.get("message") or choice.get("delta") or {}
    has_more = not isinstance(said, dict) or any(v for key, v in said.items() if key != "role")
    return not (has_more or choice.get("text") or choice.get("token_ids"))


class Api:
    path = ""
    engines: tuple[str, ...] = ("vllm", "sglang")
    is_disaggregated = True  # If not, one decode worker does the whole request.
    is_multipart = False
    id_headers: tuple[str, ...] = ("X-Request-Id",)  # The reply headers for the request id.
    takes_metadata = False
    takes_layout = False  # Whether the prompt is token ids, for an encoder to expand.
    takes_uuid = True
    truncates = False  # Whether vLLM reads `truncate_prompt_tokens` here.
    takes_salt = True  # Whether workers read `cache_salt` here.
    counts_usage = True  # False if the route runs no model, or repeats an old usage.
    asks_for_usage = False  # Whether streams report usage only if `stream_options` says so.
    limit_keys: tuple[str, ...] = ("max_tokens",)  # The first key that is present counts.
    stores = False  # Whether workers may store responses; see `storage`.
    abort_hint = b'"abort"'  # Only replies with these bytes are parsed for `is_aborted`.
    # Only events with one of these are parsed for `is_aborted` and `is_last`.
    ending_hints = (b'"abort"', b"[DONE]")
    must_end = True  # Whether a stream that lacks its last event counts as broken.
    encoder_keys: tuple[str, ...] = ("model", *OPTION_KEYS, "priority", "session_id")

    def scan(self, scan: Scan) -> None:
        """Check the body's shape, and show `scan` every place where workers read parts."""
        raise NotImplementedError

    def opening(self, tree: Json) -> list[Any]:
        """What stays the same in every turn of a conversation, ending with the user's own part."""
        return []

    def prompt(self, tree: Json) -> list[Any]:
        """The prompt's parts for `Prefix`, in the order in which a worker reads them."""
        return []

    def raw_part(self, media: Media, uuid: str | None) -> Any:
        return media.chat_part(uuid)

    def with_layout(self, tree: Json, layout: Layout) -> Json:
        raise NotImplementedError

    def can_hand_off(self, tree: Json) -> bool:
        """Whether prefill and decode can be on different workers.

        Sequences that share one hand-off get wrong answers. A decoder ignores the hand-off when
        it must look at the prompt's own tokens.
        """
        return (
            tree.get("n") in (None, 1)
            and not any(map(tree.get, _WHOLE_PROMPT_SWITCHES))
            and tree.get("prompt_logprobs") is None
            and tree.get("prompt_logprob_token_ids") is None
            and not self.echoes_logprobs(tree)
        )

    def choices_field(self, tree: Json) -> str | None:
        return None if tree.get("n") in (None, 1) else "n"

    def output_limit(self, tree: Json) -> int | None:
        """The most tokens that the request can generate over all its answers, if it says."""
        limit = next((tree[key] for key in self.limit_keys if tree.get(key) is not None), None)
        count = whole_number(limit)
        return count and count * (whole_number(tree.get("n")) or 1)

    def batch_field(self, tree: Json) -> str | None:
        return None

    def echoes_logprobs(self, tree: Json) -> bool:
        return bool(tree.get("echo")) and tree.get("logprobs") is not None

    def storage(self, tree: Json) -> tuple[bool, str | None]:
        """Whether the response may be stored, and the id of the response that it follows."""
        return False, None

    def for_prefill(self, tree: Json) -> Json:
        body = {**self.unstreamed(tree), "max_tokens": 1}
        if "max_completion_tokens" in body:
            body["max_completion_tokens"] = 1
        return body

    def without_stops(self, tree: Json) -> Json:
        return {k: v for k, v in tree.items() if k not in _STOP_KEYS} | {"ignore_eos": True}

    def unstreamed(self, tree: Json) -> Json:
        return {k: v for k, v in tree.items() if k not in _DECODE_ONLY_KEYS} | {"stream": False}

    def is_preamble(self, event: Json) -> bool:
        """Whether the event comes before the first token, so the stream can still fail."""
        return False

    def is_empty(self, reply: Json) -> bool:
        """Whether a whole reply, or a stream's first event, ends the answer with no output."""
        choices = reply.get("choices")
        return isinstance(choices, list) and bool(choices) and all(map(_is_empty, choices))

    def is_aborted(self, reply: Json) -> bool:
        """Whether a whole reply, or an event, says that the worker gave up on the request."""
        choices = reply.get("choices")
        return isinstance(choices, list) and any(
            isinstance(each, dict) and each.get("finish_reason") == "abort" for each in choices
        )

    def is_last(self, payload: bytes, event: Json) -> bool:
        """Whether this is the event that ends a complete stream."""
        return payload.strip() == b"[DONE]"

    def may_be_aborted(self, reply: Json) -> bool:
        """Whether an aborted request would get the very same reply from vLLM."""
        return False

    def error_status(self, event: Json) -> int | None:
        """The status that an error event stands for; None for any other event."""
        error = event.get("error")
        if not error:
            return None
        code = error.get("code") if isinstance(error, dict) else None
        return code if type(code) is int and 400 <= code < 600 else 500

    def error_body(self, error: ProxyError) -> Json:
        fallback = "BadRequestError" if error.status < 500 else "InternalServerError"
        kind = error.kind or _ERROR_TYPES.get(error.status, fallback)
        fields = {"message": error.message, "type": kind, "param": error.param}
        return {"error": {**fields, "code": error.status}}

    def error_events(self, error: ProxyError) -> bytes:
        return b"data: %b\n\ndata: [DONE]\n\n" % orjson.dumps(self.error_body(error))
