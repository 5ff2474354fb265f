"""/v1/responses. It takes a uuid on raw media, but no metadata parts."""

from typing import Any

import orjson

from epd_proxy.errors import ProxyError, bad_request
from epd_proxy.wire.apis.base import Api
from epd_proxy.wire.apis.chat import add_messages, scan_message, through_first_user_message
from epd_proxy.wire.body import Json
from epd_proxy.wire.media import Media
from epd_proxy.wire.sanitise import Scan

NOT_STORED = "stored responses are not supported; send the whole conversation in input"

_OPENING_EVENTS = frozenset(
    f"response.{name}"
    for name in ("created", "queued", "in_progress", "output_item.added", "content_part.added")
)


class Responses(Api):
    path = "/v1/responses"
    abort_hint = b""

    def scan(self, scan: Scan) -> None:
        tree = scan.body.tree
        # A stored response would live on one worker only.
        for key in ("previous_response_id", "background", "conversation"):
            if tree.get(key):
                raise bad_request(key, NOT_STORED)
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
        return {**media.part, "image_url": media.as_url(), **({"uuid": uuid} if uuid else {})}

    def for_prefill(self, tree: Json) -> Json:
        return {**self.unstreamed(tree), "max_output_tokens": 1}

    def is_preamble(self, event: Json) -> bool:
        return str(event.get("type")) in _OPENING_EVENTS

    def is_aborted(self, reply: Json) -> bool:
        response = reply.get("response", reply)
        match response:
            # For most models vLLM calls it completed, and only the lack of any token shows it.
            case {"status": "cancelled"} | {"status": "completed", "usage": {"output_tokens": 0}}:
                return True
        return False

    def error_status(self, event: Json) -> int | None:
        is_failure = event.get("type") in ("error", "response.failed")
        return super().error_status(event) or (500 if is_failure else None)

    def error_events(self, error: ProxyError) -> bytes:
        # OpenAI's clients raise only if the event also holds an `error` object.
        fields = {"code": str(error.status), "message": error.message, "param": error.param}
        event = {"type": "error", **fields, **self.error_body(error)}
        return b"event: error\ndata: %b\n\n" % orjson.dumps(event)


APIS = [Responses()]
