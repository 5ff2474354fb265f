"""Anthropic's /v1/messages. It takes no metadata or uuid, so a uuid goes in the picture's file."""

from typing import Any

import orjson

from epd_proxy.errors import ProxyError, bad_request
from epd_proxy.wire.apis.base import Api
from epd_proxy.wire.apis.chat import add_content, add_messages, through_first_user_message
from epd_proxy.wire.body import Json
from epd_proxy.wire.media import Media
from epd_proxy.wire.prefix import MAX_PARTS
from epd_proxy.wire.sanitise import Scan

_READ_BLOCKS = ("text", "tool_use", "tool_result", "tool_reference")
_ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


class Messages(Api):
    path = "/v1/messages"
    id_headers = ("X-Request-Id", "Request-Id")
    takes_uuid = False
    abort_hint = b""
    ending_hints = (b'"message_delta"', b'"message_stop"')
    encoder_keys = ("model",)  # The worker drops processing options on this route.

    def scan(self, scan: Scan) -> None:
        messages = scan.body.tree.get("messages")
        if not isinstance(messages, list) or not all(isinstance(m, dict) for m in messages):
            raise bad_request("messages", "expected a list of objects")
        for index, message in enumerate(messages):
            _scan_blocks(scan, message.get("content"), f"messages[{index}].content")

    def opening(self, tree: Json) -> list[Any]:
        # Clients move their cache markers to the latest turn, so only the text counts.
        def texts(content: Any) -> Any:
            if not isinstance(content, list):
                return [content]
            return [block.get("text") if isinstance(block, dict) else block for block in content]

        opening = through_first_user_message(tree["messages"])
        system = [text for text in texts(tree.get("system")) if not is_billing(text)]
        return [system, *(texts(message.get("content")) for message in opening)]

    def prompt(self, tree: Json) -> list[Any]:
        parts: list[Any] = []
        add_content(parts, tree.get("tools"))
        add_content(parts, tree.get("system"))
        messages = [_as_read(message) for message in tree["messages"][:MAX_PARTS]]
        return [part for part in add_messages(parts, messages) if not is_billing(part)]

    def raw_part(self, media: Media, uuid: str | None) -> Json:
        if media.data is None:
            return {**media.part, "source": {**media.wrapper, "type": "url", "url": media.url}}
        source = {"type": "base64", "media_type": media.mime, "data": media.as_base64(uuid)}
        return {**media.part, "source": {**media.wrapper, **source}}

    def without_stops(self, tree: Json) -> Json:
        return {**super().without_stops(tree), "min_tokens": 1}  # This API has no ignore_eos.

    def is_preamble(self, event: Json) -> bool:
        return event.get("type") in (
            "message_start",
            "ping",
            "content_block_start",
            "content_block_stop",
        )

    def is_aborted(self, reply: Json) -> bool:
        # This API has no stop reason for an abort, so the message ends with none.
        end = {"message": reply, "message_delta": reply.get("delta")}.get(str(reply.get("type")))
        return isinstance(end, dict) and end.get("stop_reason") is None

    def is_last(self, payload: bytes, event: Json) -> bool:
        return event.get("type") == "message_stop"

    def error_status(self, event: Json) -> int | None:
        error = event.get("error")
        kind = error.get("type") if isinstance(error, dict) else None
        known = next((status for status, name in _ERROR_TYPES.items() if name == kind), None)
        return known or super().error_status(event)

    def error_body(self, error: ProxyError) -> Json:
        fallback = _ERROR_TYPES[400] if error.status < 500 else "api_error"
        fields = {"type": _ERROR_TYPES.get(error.status, fallback), "message": error.message}
        return {"type": "error", "error": fields}

    def error_events(self, error: ProxyError) -> bytes:
        return b"event: error\ndata: %b\n\n" % orjson.dumps(self.error_body(error))


class CountTokens(Messages):
    path = "/v1/messages/count_tokens"
    is_disaggregated = False
    counts_usage = False


def is_billing(text: object) -> bool:
    """Whether this is Claude Code's billing block, which always changes and vLLM drops."""
    return isinstance(text, str) and text.startswith("x-anthropic-billing-header")


def _as_read(message: Json) -> Json:
    """The message without blocks that vLLM skips, such as PDFs (anthropic/serving.py, 0.36)."""
    if not isinstance(blocks := message.get("content"), list):
        return message
    read: list[Any] = []
    for block in blocks[:MAX_PARTS]:
        match block:
            case {"type": "tool_result", "content": list(items)}:
                read += [i for i in items if type(i) is not dict or i.get("type") in _READ_BLOCKS]
            case {"type": "thinking"}:  # The signature is no part of the prompt.
                read.append(block.get("thinking"))
            case {"type": kind} if kind not in _READ_BLOCKS:
                pass
            case _:
                read.append(block)
    return {**message, "content": read}


def _scan_blocks(scan: Scan, blocks: object, where: str) -> None:
    if not isinstance(blocks, list):
        return
    for index, block in enumerate(blocks):
        if not isinstance(block, dict):
            continue
        if block.get("type") == "image":
            block.pop("uuid", None)
            scan.add(blocks, index, _picture(scan, block, f"{where}[{index}]"))
        else:
            scan.non_media_part(block, f"{where}[{index}]")
            if block.get("type") == "tool_result":
                _scan_blocks(scan, block.get("content"), f"{where}[{index}].content")


def _picture(scan: Scan, block: Json, where: str) -> Media:
    media, source = Media(where, "image", "image_url", block), block.get("source")
    if not isinstance(source, dict):
        raise bad_request(f"{where}.source", "expected an object")
    media.wrapper = source
    url, data = source.pop("url", None), source.pop("data", None)
    if source.get("type") == "url":
        if given := scan.source(url, f"{where}.source.url"):
            media.set_source(given)
    elif given := scan.source(data, f"{where}.source.data"):
        media.set_data(source.get("media_type", "image/jpeg"), given)
    return media


APIS = [Messages(), CountTokens()]
