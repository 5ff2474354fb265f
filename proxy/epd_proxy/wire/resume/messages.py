"""The transcript of /v1/messages."""

import os
from typing import Any

from epd_proxy.wire.apis.messages import is_billing
from epd_proxy.wire.body import Json, dumps
from epd_proxy.wire.media import Media
from epd_proxy.wire.request import JsonRequest
from epd_proxy.wire.resume.choices import forced_shape
from epd_proxy.wire.resume.transcript import Obstacle
from epd_proxy.wire.resume.via_chat import ViaChat, given, tool, tool_call

_SAME_KEYS = (
    *("model", "max_tokens", "min_tokens", "temperature", "top_p", "top_k", "cache_salt"),
    *("watermarking", "vllm_xargs", "chat_template_kwargs"),
)
_CACHE_KEYS = {
    "cached_tokens": "cache_read_input_tokens",
    "created_cache_tokens": "cache_creation_input_tokens",
}
_STOP_REASONS = {"length": "max_tokens", "tool_calls": "tool_use"}


class Messages(ViaChat):
    end_hints = (b'_stop"', b'"signature_delta"', b'"message_', b'"error"')

    def __init__(self, request: JsonRequest) -> None:
        super().__init__(request)
        tree = request.tree
        self._read_sampling(tree, tree.get("max_tokens"), tree.get("stop_sequences"))
        choice, output = _object(tree.get("tool_choice")), _object(tree.get("output_config"))
        self.give_up(forced_shape(output.get("format"), choice.get("type")))
        self._index = -1  # The index of the latest content block.
        self._open: str | None = None  # That block's type, until it stops.

    def note(self, event: Json) -> None:
        match event:
            case {"type": "content_block_delta", "delta": delta}:
                self._said(delta.get("thinking"), delta.get("text"), ())
            case {"type": "content_block_start", "index": index, "content_block": block}:
                self._index, self._open = index, block["type"]
                if self._open not in ("text", "thinking"):
                    self.give_up(Obstacle.TOOL_CALL)
            case {"type": "content_block_stop"}:
                self._open = None
            case {"type": "message_start", "message": {"usage": usage}}:
                counts = (usage.get(key) or 0 for key in ("input_tokens", *_CACHE_KEYS.values()))
                self.prompt_tokens = sum(counts) or None
            case {"type": "message_delta"}:
                self.is_finished = True
            case {"type": "message_stop"}:
                self.is_over = True

    def is_closing(self, event: Json) -> bool:
        is_signature = _object(event.get("delta")).get("type") == "signature_delta"
        return is_signature or event.get("type") == "content_block_stop"

    def ending(self) -> bytes:
        return self.written({"type": "message_stop"})

    def chat_trees(self, tree: Json) -> list[Json]:
        chat = given(tree, *_SAME_KEYS) | {"stop": tree.get("stop_sequences") or []}
        chat |= _thinking(tree)
        if tree.get("tools"):
            choice = tree.get("tool_choice") or {}
            chat["tools"] = [tool(t["name"], t["input_schema"], t) for t in tree["tools"]]
            chat["tool_choice"] = choice.get("type", "auto")
            chat["parallel_tool_calls"] = not choice.get("disable_parallel_tool_use")
        turns = [each for message in tree["messages"] for each in _turns(message)]
        first, inline = _text(tree.get("system")), [t for t in turns if t["role"] == "system"]
        forms = [(first, turns)]
        if inline:  # Some templates need system turns first, so both forms are tried.
            merged = first + "".join(turn["content"] for turn in inline)
            forms.append((merged, [turn for turn in turns if turn["role"] != "system"]))
        return [
            chat | {"messages": [{"role": "system", "content": system}] * bool(system) + rest}
            for system, rest in forms
        ]

    def on_text(self, kind: str, text: str) -> list[Json]:
        name = "thinking" if kind == "reasoning" else "text"
        opening = [] if self._open == name else self._start({"type": name, name: ""})
        return [*opening, self._delta({"type": f"{name}_delta", name: text})]

    def on_call(self, call: Json) -> list[Json]:
        name = call["function"]["name"]
        return self._start({"type": "tool_use", "id": call["id"], "name": name, "input": {}})

    def on_arguments(self, text: str) -> list[Json]:
        return [self._delta({"type": "input_json_delta", "partial_json": text})]

    def on_end(self, usage: Json) -> list[Json]:
        reason = _STOP_REASONS.get(self._last["finish_reason"], "end_turn")
        stop = self._last.get("stop_reason") if reason == "end_turn" else None
        delta = {"stop_reason": reason, "stop_sequence": None}
        if isinstance(stop, str):
            delta = {"stop_reason": "stop_sequence", "stop_sequence": stop}
        details = given(usage.get("prompt_tokens_details") or {}, *_CACHE_KEYS)
        counts = {_CACHE_KEYS[key]: count for key, count in details.items()}
        counts["input_tokens"] = usage["prompt_tokens"] - sum(details.values())
        counts["output_tokens"] = usage["completion_tokens"]
        return [*self._stop(), {"type": "message_delta", "delta": delta, "usage": counts}]

    def _start(self, block: Json) -> list[Json]:
        stopping, self._open = self._stop(), block["type"]
        self._index += 1
        starting = {"type": "content_block_start", "index": self._index, "content_block": block}
        return [*stopping, starting]

    def _delta(self, delta: Json) -> Json:
        return {"type": "content_block_delta", "index": self._index, "delta": delta}

    def _stop(self) -> list[Json]:
        # vLLM's own signatures are random too.
        signature = self._delta({"type": "signature_delta", "signature": os.urandom(16).hex()})
        stop = {"type": "content_block_stop", "index": self._index}
        return [signature] * (self._open == "thinking") + [stop] * bool(self._open)


def _object(value: object) -> Json:
    return value if isinstance(value, dict) else {}


def _thinking(tree: Json) -> Json:
    thinking, effort = tree.get("thinking") or {}, (tree.get("output_config") or {}).get("effort")
    if thinking.get("type") in ("disabled", "between_tools"):
        effort = "none"
    fields = {"reasoning_effort": effort, "thinking_token_budget": thinking.get("budget_tokens")}
    return given(fields, *fields)


def _text(content: Any) -> str:
    texts = [content] if isinstance(content, str) else [each["text"] for each in content or ()]
    return "".join(text for text in texts if not is_billing(text))


def _turns(message: Json) -> list[Json]:
    """The message as chat messages. Each tool result becomes its own, before the rest."""
    role, content = message["role"], message["content"]
    if role == "system":
        return [{"role": role, "content": text}] if (text := _text(content)) else []
    if isinstance(content, str):
        return [{"role": role, "content": content}]
    turns: list[Json] = []
    turn: Json = {"role": role}
    for block in content:
        match block:
            case Media():
                turn.setdefault("content", []).append(block)
            case {"type": "text", "text": text} if text:
                turn.setdefault("content", []).append({"type": "text", "text": text})
            case {"type": "thinking", "thinking": text}:
                turn["reasoning"] = turn.get("reasoning", "") + text
            case {"type": "tool_use", "id": call_id, "name": name}:
                call = tool_call(call_id, name, dumps(block.get("input") or {}).decode())
                turn.setdefault("tool_calls", []).append(call)
            case {"type": "tool_result"}:
                turns += _result(block)
    match turn.get("content"):
        case [{"text": text}]:
            turn["content"] = text
    return turns + [turn] * (role != "user" or "content" in turn)


def _result(block: Json) -> list[Json]:
    content = block.get("content") or ""
    parts = [{"text": content}] if isinstance(content, str) else content
    pictures = [part for part in parts if isinstance(part, Media)]
    text = "\n".join(part["text"] for part in parts if not isinstance(part, Media))
    result = {"role": "tool", "tool_call_id": block.get("tool_use_id") or "", "content": text}
    return [result] + [{"role": "user", "content": pictures}] * bool(pictures)


TRANSCRIPTS = {"/v1/messages": Messages}
