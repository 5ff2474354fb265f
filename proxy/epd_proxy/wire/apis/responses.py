"""/v1/responses. It takes a uuid on raw media, but no metadata parts."""

from typing import Any

import orjson

from epd_proxy.errors import ProxyError, bad_request
from epd_proxy.wire.apis.base import Api
from epd_proxy.wire.apis.chat import add_messages, scan_message, through_first_user_message
from epd_proxy.wire.body import Json
from epd_proxy.wire.media import Media
from epd_proxy.wire.sanitise import Scan

_MAX_ID = 256
_CLIENT_TOOLS = ("function", "custom", "namespace")
_OPENING_EVENTS = frozenset(
    f"response.{name}"
    for name in ("created", "queued", "in_progress", "output_item.added", "content_part.added")
)


class Responses(Api):
    path = "/v1/responses"
    abort_hint = b""
    ending_hints = (b'"response.completed"', b'"response.incomplete"')
    stores = True
    limit_keys = ("max_output_tokens",)

    def scan(self, scan: Scan) -> None:
        tree = scan.body.tree
        if tree.get("conversation"):
            raise bad_request("conversation", "workers keep none; use previous_response_id")
        for key in ("previous_response_id", "request_id"):
            if (
                not isinstance(name := tree.get(key) or "", str)
                or len(name) > _MAX_ID
                or name in scan.body.lifted
            ):
                raise bad_request(key, f"expected a string of up to {_MAX_ID} characters")
        if not isinstance(tree.get("input"), str | list):
            raise bad_request("input", "expected a string or a list of objects")
        for key in ("input", "previous_input_messages"):
            for index, item in enumerate(items if isinstance(items := tree.get(key), list) else ()):
                scan_message(scan, item, f"{key}[{index}]")
                if isinstance(item.get("output"), list):  # This is a tool's result.
                    scan.parts(item["output"], f"{key}[{index}].output")

    def opening(self, tree: Json) -> list[Any]:
        items = tree["input"]
        first = through_first_user_message(items) if isinstance(items, list) else items
        return [tree.get("instructions"), first]

    def prompt(self, tree: Json) -> list[Any]:
        items = tree["input"]
        messages = items if isinstance(items, list) else [{"role": "user", "content": items}]
        return add_messages([tree.get("tools"), tree.get("instructions")], messages)

    def raw_part(self, media: Media, uuid: str | None) -> Json:
        if media.part.get("type") != "input_image":
            return media.chat_part(uuid)
        return {**media.part, "image_url": media.as_url(uuid), **media.uuid_field(uuid)}

    def for_prefill(self, tree: Json) -> Json:
        return {**self.unstreamed(tree), "max_output_tokens": 1, "store": False}

    def can_hand_off(self, tree: Json) -> bool:
        """A follow-up turn cannot be split, since only the decoder has the earlier turns.

        Nor can a request with a built-in tool, whose result starts a new prompt, or one with its
        own `request_id`: a push connector pairs the two calls by id, and a client's id may repeat.
        """
        tools = tools if isinstance(tools := tree.get("tools"), list) else ()
        runs_tools = any(isinstance(t, dict) and t.get("type") not in _CLIENT_TOOLS for t in tools)
        is_bound = any(map(tree.get, ("previous_response_id", "background", "request_id")))
        return not (is_bound or runs_tools) and super().can_hand_off(tree)

    def storage(self, tree: Json) -> tuple[bool, str | None]:
        may_store = self.is_disaggregated and tree.get("store") is not False
        return may_store, tree.get("previous_response_id") or None

    def is_preamble(self, event: Json) -> bool:
        return str(event.get("type")) in _OPENING_EVENTS

    def is_aborted(self, reply: Json) -> bool:
        response = reply.get("response", reply)
        match response:
            # vLLM calls most aborted responses completed, so only the lack of tokens shows it.
            case {"status": "cancelled"} | {"status": "completed", "usage": {"output_tokens": 0}}:
                return True
        return False

    def is_last(self, payload: bytes, event: Json) -> bool:
        return event.get("type") in ("response.completed", "response.incomplete")

    def may_be_aborted(self, reply: Json) -> bool:
        response = reply.get("response", reply)
        return isinstance(response, dict) and response.get("status") == "completed"

    def error_status(self, event: Json) -> int | None:
        is_failure = event.get("type") in ("error", "response.failed")
        return super().error_status(event) or (500 if is_failure else None)

    def error_events(self, error: ProxyError) -> bytes:
        # OpenAI's clients raise only if the event also holds an `error` object.
        fields = {"code": str(error.status), "message": error.message, "param": error.param}
        event = {"type": "error", **fields, **self.error_body(error)}
        return b"event: error\ndata: %b\n\n" % orjson.dumps(event)


class Stored(Responses):
    """Reads back a stored response. If that had failed, the worker is not at fault now."""

    is_disaggregated = False
    counts_usage = False
    must_end = False  # A client may ask for the events after the last one.

    def __init__(self, path: str) -> None:
        self.path = path

    def is_preamble(self, event: Json) -> bool:
        return False

    def is_aborted(self, reply: Json) -> bool:
        return False

    def may_be_aborted(self, reply: Json) -> bool:
        return False

    def error_status(self, event: Json) -> int | None:
        return None


RETRIEVE, CANCEL = Stored("/v1/responses/{id}"), Stored("/v1/responses/{id}/cancel")
APIS = [Responses()]
