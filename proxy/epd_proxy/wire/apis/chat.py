"""/v1/chat/completions"""

from typing import Any

from epd_proxy.errors import bad_request
from epd_proxy.wire.apis.base import Api
from epd_proxy.wire.body import Json
from epd_proxy.wire.prefix import CUT, MAX_PARTS
from epd_proxy.wire.sanitise import Scan


class Chat(Api):
    path = "/v1/chat/completions"
    takes_metadata = True
    asks_for_usage = truncates = True
    limit_keys = ("max_completion_tokens", "max_tokens")

    def scan(self, scan: Scan) -> None:
        messages = scan.body.tree.get("messages")
        if not isinstance(messages, list):
            raise bad_request("messages", "expected a list of objects")
        for index, message in enumerate(messages):
            scan_message(scan, message, f"messages[{index}]")

    def opening(self, tree: Json) -> list[Any]:
        return through_first_user_message(tree["messages"])

    def prompt(self, tree: Json) -> list[Any]:
        heading = [tree.get("chat_template_kwargs"), tree.get("tools"), tree.get("documents")]
        return add_messages(heading, tree["messages"])

    def echoes_logprobs(self, tree: Json) -> bool:
        return bool(tree.get("echo"))  # vLLM then computes logprobs even if not asked.

    def is_preamble(self, event: Json) -> bool:
        choices = event.get("choices")
        return isinstance(choices, list) and all(map(_holds_only_a_role, choices))


def scan_message(scan: Scan, message: object, where: str) -> None:
    if not isinstance(message, dict):
        raise bad_request(where, "expected an object")
    # Workers read a part here too, though as media only if it has a uuid.
    for key in ("reasoning", "reasoning_content"):
        if isinstance(message.get(key), dict):
            scan.non_media_part(message[key], f"{where}.{key}")
    content = message.get("content")
    if isinstance(content, list):
        scan.parts(content, f"{where}.content")
    elif isinstance(content, dict):
        raise bad_request(f"{where}.content", "expected a string or a list of parts")


def add_messages(parts: list[Any], messages: list[Any]) -> list[Any]:
    """Adds the messages to `parts`. A block ends after the first question, which turns repeat."""
    is_opening = True
    for message in messages[:MAX_PARTS]:
        role, content = message.get("role"), message.get("content")
        if type(content) is str:
            parts += (role, content)
        else:
            parts.append(role)
            add_content(parts, content or message.get("output"))
        if len(message) > 2:
            parts.append(message.get("tool_calls") or message.get("arguments"))
        if is_opening and role == "user":
            is_opening = False
            parts.append(CUT)
    return parts


def add_content(parts: list[Any], content: Any) -> None:
    """Adds a message's content to `parts`, alike for every spelling of the same prompt."""
    for part in filter(None, content if type(content) is list else (content,)):
        if len(parts) > MAX_PARTS:
            return
        if type(part) is not dict:
            parts.append(part)
        elif "text" in part:
            parts.append(part["text"])
        elif "content" in part:  # This is a tool's result.
            add_content(parts, part["content"])
        elif str(part.get("type")).endswith("_embeds"):
            parts.append(part.get("uuid"))
        else:
            parts.append({**part, "cache_control": None})


def through_first_user_message(messages: list[Any]) -> list[Any]:
    for index, message in enumerate(messages):
        if isinstance(message, dict) and message.get("role") == "user":
            return messages[: index + 1]
    return messages


def _holds_only_a_role(choice: object) -> bool:
    if not isinstance(choice, dict) or choice.get("finish_reason") or choice.get("token_ids"):
        return False
    delta = choice.get("delta")
    return isinstance(delta, dict) and not any(v for key, v in delta.items() if key != "role")


APIS = [Chat()]
