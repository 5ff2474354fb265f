"""Translates a chat into a call to /generate, which alone takes `encoder_handoff`, and back.

The server applies its own template. A field that /generate could not honour is refused.
"""

from typing import Any

import orjson

from epd_proxy.errors import bad_request
from epd_proxy.wire.body import Buffer, Json, dump, dumps
from epd_proxy.wire.media import Media, Modality
from epd_proxy.wire.request import JsonRequest
from epd_proxy.wire.sglang.handoff import ServerFacts, by_modality

# /tokenize refuses media, so it is given the text that the template would write for each item.
_QWEN: dict[Modality, str] = {
    "image": "<|vision_start|><|image_pad|><|vision_end|>",
    "video": "<|vision_start|><|video_pad|><|vision_end|>",
}
_PLACEHOLDERS = dict.fromkeys(("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"), _QWEN)

_TEMPLATE_KEYS = ("model", "messages", "chat_template_kwargs", "continue_final_message")
_SAMPLING_KEYS = {
    **{key: key for key in ("temperature", "top_p", "top_k", "min_p", "logit_bias")},
    **{f"{kind}_penalty": f"{kind}_penalty" for kind in ("presence", "frequency", "repetition")},
    **{key: key for key in ("stop", "stop_token_ids", "stop_regex", "no_stop_trim", "ignore_eos")},
    **{key: key for key in ("regex", "ebnf", "skip_special_tokens")},
    "seed": "sampling_seed",
    "min_tokens": "min_new_tokens",
    "max_tokens": "max_new_tokens",
    "max_completion_tokens": "max_new_tokens",  # Listed after max_tokens, so it wins.
}
_KEPT_KEYS = (
    *("model", "stream", "priority", "cache_salt", "extra_key", "session_id", "prompt_cache_key"),
)
_KNOWN_KEYS = frozenset(
    {
        *(*_TEMPLATE_KEYS, *_SAMPLING_KEYS, *_KEPT_KEYS),
        *("logprobs", "top_logprobs", "response_format", "stream_options", "separate_reasoning"),
        # These change no answer, given that there is one choice and no tool.
        *("n", "user", "metadata", "store", "parallel_tool_calls", "tool_choice", "rid"),
    }
)
_DEFAULTS = [(key, False) for key in ("echo", "return_hidden_states", "return_token_ids")]
_NOT_SERVED = "not served in a chat with media through SGLang's encode pool"


def tokenize_body(request: JsonRequest, facts: ServerFacts) -> list[Buffer]:
    tree, placeholders = request.tree, _PLACEHOLDERS.get(facts.model_type, {})
    for key, value in tree.items():
        if key not in _KNOWN_KEYS and value not in (None, []) and (key, value) not in _DEFAULTS:
            raise bad_request(key[:64], _NOT_SERVED)
    if tree.get("tool_choice") not in (None, "none", "auto"):
        raise bad_request("tool_choice", _NOT_SERVED)
    if any(message.get("tools") for message in tree["messages"]):
        raise bad_request("messages", f"tools are {_NOT_SERVED}")
    options = tree.get("chat_template_kwargs")
    if isinstance(options, dict) and options.get("add_vision_id"):
        raise bad_request("chat_template_kwargs.add_vision_id", _NOT_SERVED)
    if facts.parses_reasoning and tree.get("separate_reasoning") is not False:
        raise bad_request("separate_reasoning", f"set it to false; reasoning is {_NOT_SERVED}")
    if ":" in (request.model or "") and request.model != facts.served_name:
        raise bad_request("model", f"adapters are {_NOT_SERVED}")

    def as_text(media: Media) -> Json:
        if media.modality not in placeholders:
            cause = f"this model's {media.modality} placeholder is not known; use /generate"
            raise bad_request(media.where, cause)
        return {"type": "text", "text": placeholders[media.modality]}

    return dump({key: tree[key] for key in _TEMPLATE_KEYS if key in tree}, as_text)


def generate_tree(request: JsonRequest) -> Json:
    """The body for /generate, without the prompt."""
    tree = request.tree
    # A chat has no limit by default, where /generate stops after 128 tokens.
    sampling: Json = {"max_new_tokens": None, **_schema(tree.get("response_format"))}
    sampling |= {new: tree[key] for key, new in _SAMPLING_KEYS.items() if tree.get(key) is not None}
    body = {key: tree[key] for key in _KEPT_KEYS if tree.get(key) is not None}
    if tree.get("logprobs"):
        body |= {"return_logprob": True, "return_text_in_logprobs": True}
        body["top_logprobs_num"] = tree.get("top_logprobs") or 0
    media = {f"{kind}_data": items for kind, items in by_modality(request.media).items()}
    return {**body, **media, "sampling_params": sampling}


def _schema(response_format: object) -> Json:
    match response_format:
        case None | {"type": "text"}:
            return {}
        case {"type": "json_object"}:
            return {"json_schema": '{"type": "object"}'}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return {"json_schema": dumps(schema).decode()}
    raise bad_request("response_format", "expected text, json_object, or json_schema with a schema")


class ChatAnswer:
    """Rewrites /generate's reply as a chat's. It outlives the request, so it keeps no prompt."""

    def __init__(self, request: JsonRequest, facts: ServerFacts, created: int) -> None:
        options = request.tree.get("stream_options")
        self._options = options if isinstance(options, dict) else {}
        self._heading = {"created": created, "model": request.model or facts.served_name}
        self.is_incremental = facts.streams_increments
        self._has_logprobs = bool(request.tree.get("logprobs"))
        self._has_begun = False
        self._characters = self._tokens = 0  # How much of the answer each event repeats.

    def whole(self, reply: Json) -> bytes:
        meta = _meta(reply)
        message = {"role": "assistant", "content": reply.get("text"), "reasoning_content": None}
        choice = {"index": 0, "message": message, "logprobs": self._logprobs(meta), **_finish(meta)}
        heading = {"id": meta.get("id"), "object": "chat.completion", **self._heading}
        return orjson.dumps({**heading, "choices": [choice], "usage": _usage(meta)})

    def events(self, event: Json) -> bytes:
        meta, text = _meta(event), str(event.get("text") or "")[self._characters :]
        logprobs = self._logprobs(meta)
        if not self.is_incremental:
            self._characters += len(text)
            self._tokens += len(logprobs["content"]) if logprobs else 0
        written = (
            b"" if self._has_begun else self._chunk(meta, {"role": "assistant", "content": ""})
        )
        self._has_begun = True
        # As in SGLang's own chat streams, a token that stops the answer is left out.
        if text or (logprobs and logprobs["content"] and _finish(meta)["finish_reason"] != "stop"):
            written += self._chunk(meta, {"content": text}, logprobs=logprobs)
        if meta.get("finish_reason"):
            written += self._chunk(meta, {}, **_finish(meta))
            if self._options.get("include_usage"):
                written += self._event(meta, [], has_usage=True)
        return written

    def _chunk(self, meta: Json, delta: Json, **fields: Any) -> bytes:
        choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": None, **fields}
        return self._event(meta, [choice], bool(self._options.get("continuous_usage_stats")))

    def _event(self, meta: Json, choices: list[Json], has_usage: bool) -> bytes:
        heading = {"id": meta.get("id"), "object": "chat.completion.chunk", **self._heading}
        usage = {"usage": _usage(meta)} if has_usage else {}
        return b"data: %b\n\n" % orjson.dumps({**heading, "choices": choices, **usage})

    def _logprobs(self, meta: Json) -> Json | None:
        if not self._has_logprobs:
            return None
        chosen = (meta.get("output_token_logprobs") or [])[self._tokens :]
        others = iter((meta.get("output_top_logprobs") or [])[self._tokens :])
        content = [
            {**_token(each), "top_logprobs": list(map(_token, next(others, None) or ()))}
            for each in chosen
        ]
        return {"content": content}


def _meta(reply: Json) -> Json:
    return meta if isinstance(meta := reply.get("meta_info"), dict) else {}


def _token(entry: list[Any]) -> Json:
    logprob, _, text = entry
    return {"token": text, "bytes": list(str(text).encode()), "logprob": logprob}


def _finish(meta: Json) -> Json:
    reason = meta.get("finish_reason") or {}
    return {"finish_reason": reason.get("type"), "matched_stop": reason.get("matched")}


def _usage(meta: Json) -> Json:
    prompt, output = meta.get("prompt_tokens") or 0, meta.get("completion_tokens") or 0
    return {
        "prompt_tokens": prompt,
        "completion_tokens": output,
        "total_tokens": prompt + output,
        "prompt_tokens_details": {"cached_tokens": meta.get("cached_tokens") or 0},
    }
