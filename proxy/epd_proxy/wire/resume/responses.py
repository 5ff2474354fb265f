"""The transcript of /v1/responses."""

import os
from io import StringIO
from typing import Any

from epd_proxy.wire.body import Json
from epd_proxy.wire.media import Media
from epd_proxy.wire.request import JsonRequest
from epd_proxy.wire.resume.choices import forced_shape
from epd_proxy.wire.resume.transcript import Obstacle
from epd_proxy.wire.resume.via_chat import ViaChat, given, tool, tool_call

_SAME_KEYS = (
    *("model", "temperature", "top_p", "top_k", "min_p", "repetition_penalty", "seed", "stop"),
    "min_tokens",
    *("stop_token_ids", "ignore_eos", "logit_bias", "skip_special_tokens", "watermarking"),
    *("spaces_between_special_tokens", "thinking_token_budget", "parallel_tool_calls", "priority"),
    *("cache_salt", "session_id", "prompt_cache_key", "vllm_xargs", "chat_template_kwargs"),
    *("mm_processor_kwargs", "media_io_kwargs"),
)
_UNSUPPORTED_KEYS = (
    *("previous_input_messages", "enable_response_messages", "include_stop_str_in_output"),
    "top_logprobs",
)
_PREFIXES = {"message": "msg", "reasoning": "rs", "function_call": "fc"}
_LAST_EVENTS = ("response.completed", "response.incomplete")


class Responses(ViaChat):
    end_hints = (b'.done"', b'"response":', b'"error"')

    def __init__(self, request: JsonRequest) -> None:
        super().__init__(request)
        tree = request.tree
        self._read_sampling(tree, tree.get("max_output_tokens"), tree.get("stop"))
        shape = text.get("format") if isinstance(text := tree.get("text"), dict) else None
        self.give_up(forced_shape(shape, tree.get("tool_choice")))
        if (
            any(map(tree.get, _UNSUPPORTED_KEYS))
            or tree.get("truncation") == "auto"
            or "logprobs" in str(tree.get("include"))
            or (isinstance(tools := tree.get("tools"), list) and not all(map(_is_function, tools)))
        ):
            self.give_up(Obstacle.UNSUPPORTED)
        self._response: Json = {}
        self._number = -1  # The latest event's sequence number.
        self._items: list[Json] = []  # The output items that are done.
        self._open: Json | None = None
        self._text = StringIO(newline="")  # The text of the open item.

    def note(self, event: Json) -> None:
        kind = event["type"]
        if self.stitcher is not None:  # Our own events are noted as they are made.
            self._number = event["sequence_number"] = self._number + 1
        else:
            self._number = event["sequence_number"]
            self._follow(kind, event)
        if kind == "response.output_text.delta":
            self._said(None, event["delta"], ())
        elif kind == "response.reasoning_text.delta":
            self._said(event["delta"], None, ())
        elif kind == "response.output_item.added":
            if event["item"]["type"] not in ("message", "reasoning"):
                self.give_up(Obstacle.TOOL_CALL)
        elif kind in _LAST_EVENTS:
            self.is_finished = self.is_over = True

    def is_closing(self, event: Json) -> bool:
        return str(event.get("type")).endswith(".done")

    def size(self) -> int:
        return super().size() + 4 * (len(self._reasoning) + len(self._content))  # Items' copy.

    def chat_trees(self, tree: Json) -> list[Json]:
        chat, items = given(tree, *_SAME_KEYS), tree["input"]
        if effort := (tree.get("reasoning") or {}).get("effort"):
            chat["reasoning_effort"] = effort
        if tools := tree.get("tools"):
            chat["tools"] = [tool(each["name"], each.get("parameters"), each) for each in tools]
            chat["tool_choice"] = tree.get("tool_choice") or "auto"
        system = tree.get("instructions")
        messages = [{"role": "system", "content": system}] * bool(system)
        items = [{"role": "user", "content": items}] if isinstance(items, str) else items
        for item in items:
            _add(messages, item)
        is_begun = items[-1].get("status") in ("in_progress", "incomplete")
        if is_begun and items[-1].get("type", "message") in ("message", "reasoning"):
            chat |= {"continue_final_message": True, "add_generation_prompt": False}
        return [chat | {"messages": messages}]

    def on_text(self, kind: str, text: str) -> list[Json]:
        name, events = "reasoning" if kind == "reasoning" else "message", []
        if self._open is None or self._open["type"] != name:
            own: Json = {"summary": []} if kind == "reasoning" else {"role": "assistant"}
            events = self._add_item({"type": name, "content": [], **own})
            events.append(self._event("content_part.added", part=self._part()))
        self._text.write(text)
        return [*events, self._text_event("delta", delta=text)]

    def on_call(self, call: Json) -> list[Json]:
        named = {"call_id": call["id"], "name": call["function"]["name"], "arguments": ""}
        return self._add_item({"type": "function_call", **named})

    def on_arguments(self, text: str) -> list[Json]:
        self._text.write(text)
        return [self._event("function_call_arguments.delta", delta=text)]

    def on_end(self, usage: Json) -> list[Json]:
        is_cut = self._last["finish_reason"] == "length"
        status = "incomplete" if is_cut else "completed"
        events, cached = self._finish_item(status), usage.get("prompt_tokens_details") or {}
        counts = {
            "input_tokens": usage["prompt_tokens"],
            "input_tokens_details": {
                "cached_tokens": cached.get("cached_tokens") or 0,
                "cache_write_tokens": cached.get("created_cache_tokens") or 0,
            },
            "output_tokens": usage["completion_tokens"],
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
            "total_tokens": usage["total_tokens"],
        }
        response = self._response | {"status": status, "output": self._items, "usage": counts}
        response["incomplete_details"] = {"reason": "max_output_tokens"} if is_cut else None
        return [*events, {"type": f"response.{status}", "response": response}]

    def _follow(self, kind: str, event: Json) -> None:
        if kind.endswith("_text.delta"):
            self._text.write("" if self.obstacle else event["delta"])
        elif kind == "response.created":
            self._response = event["response"]
        elif kind == "response.output_item.added":
            self._open, self._text = event["item"], StringIO(newline="")
        elif kind == "response.output_item.done" and not self.obstacle:
            self._items.append(event["item"])
            self._open = None

    def _add_item(self, item: Json) -> list[Json]:
        events = self._finish_item("completed")
        name = f"{_PREFIXES[item['type']]}_{os.urandom(8).hex()}"
        self._open, self._text = {"id": name, "status": "in_progress", **item}, StringIO(newline="")
        added = {"type": "response.output_item.added", "output_index": len(self._items)}
        return [*events, added | {"item": self._open}]

    def _finish_item(self, status: str) -> list[Json]:
        if (item := self._open) is None:
            return []
        filled: Json
        if item["type"] == "function_call":
            filled = {"arguments": self._text.getvalue()}
            events = [self._event("function_call_arguments.done", name=item["name"], **filled)]
        else:
            filled = {"content": [self._part()]}
            events = [self._text_event("done", text=self._text.getvalue())]
            events.append(self._event("content_part.done", part=self._part()))
        done = {"type": "response.output_item.done", "output_index": len(self._items)}
        self._items.append(item | filled | {"status": status})
        self._open = None
        return [*events, done | {"item": self._items[-1]}]

    def _part(self) -> Json:
        if self._open is not None and self._open["type"] == "reasoning":
            return {"type": "reasoning_text", "text": self._text.getvalue()}
        return {
            "type": "output_text",
            "text": self._text.getvalue(),
            "annotations": [],
            "logprobs": None,
        }

    def _text_event(self, step: str, **fields: Any) -> Json:
        is_reasoning = self._open is not None and self._open["type"] == "reasoning"
        kind = "reasoning_text" if is_reasoning else "output_text"
        return self._event(f"{kind}.{step}", **fields) | {"logprobs": []}

    def _event(self, kind: str, **fields: Any) -> Json:
        assert self._open is not None
        place = {"item_id": self._open["id"], "output_index": len(self._items)}
        if self._open["type"] != "function_call":
            place["content_index"] = 0
        return {"type": f"response.{kind}", **place, **fields}


def _is_function(tool: object) -> bool:
    return isinstance(tool, dict) and tool.get("type") == "function"


def _add(messages: list[Json], item: Json) -> None:
    """Adds an input item to a chat. The items of one assistant's turn make one message."""
    fields: Json
    match item.get("type", "message"), item.get("role"):
        case "function_call_output", _:
            result = {"tool_call_id": item["call_id"], "content": _content(item["output"])}
            messages.append({"role": "tool", **result})
            return
        case "message", role if role != "assistant":
            messages.append({"role": role, "content": _content(item["content"])})
            return
        case "message", _:
            fields = {"content": _first_text(item["content"])}
        case "reasoning", _:
            fields = {"reasoning": _first_text(item.get("content") or item.get("summary"))}
        case "function_call", _ if not item.get("namespace"):
            fields = {"tool_calls": [tool_call(item["call_id"], item["name"], item["arguments"])]}
        case _:
            raise LookupError
    last = messages[-1] if messages and messages[-1]["role"] == "assistant" else None
    if last is not None and "tool_calls" in fields:
        last["tool_calls"] = last.get("tool_calls", []) + fields["tool_calls"]
    elif last is not None and last.keys().isdisjoint(fields):
        last |= fields
    else:
        messages.append({"role": "assistant", **fields})


def _content(content: Any) -> Any:
    if isinstance(content, str):
        return content
    return [p if isinstance(p, Media) else {"type": "text", "text": p["text"]} for p in content]


def _first_text(content: Any) -> Any:
    return content if isinstance(content, str) else content[0]["text"] if content else ""


TRANSCRIPTS = {"/v1/responses": Responses}
