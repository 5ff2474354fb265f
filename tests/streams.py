"""A streamed request for each API, and all that its reply tells a client."""

from itertools import groupby

from tests.support import CHAT

USAGE = {"stream": True, "stream_options": {"include_usage": True}, "model": "m"}
QUESTION = "What is this?"


def _chat(url, **fields):
    parts = [{"type": "image_url", "image_url": {"url": url}}] * bool(url)
    messages = [{"role": "user", "content": [*parts, {"type": "text", "text": QUESTION}]}]
    return {"messages": messages, "max_tokens": 24, **USAGE, **fields}


def _completion(_, **fields):
    return {"prompt": QUESTION, "max_tokens": 24, **USAGE, **fields}


def _message(url, stop=None, **fields):
    source = {"type": "base64", "media_type": "image/png", "data": (url or "").partition(",")[2]}
    content = [{"type": "image", "source": source}] * bool(url)
    messages = [{"role": "user", "content": [*content, {"type": "text", "text": QUESTION}]}]
    asked = {"model": "m", "stream": True, "system": "Be brief.", "stop_sequences": stop}
    return {"messages": messages, "max_tokens": 24, **asked, **fields}


def _response(url, **fields):
    content = [{"type": "input_image", "image_url": url, "detail": "auto"}] * bool(url)
    items = [{"role": "user", "content": [*content, {"type": "input_text", "text": QUESTION}]}]
    asked = {"model": "m", "stream": True, "instructions": "Be brief."}
    return {"input": items, "max_output_tokens": 24, **asked, **fields}


def _generate(url, **fields):
    parts = [{"type": "image_url", "url": url}] * bool(url)
    sampling = {"max_tokens": 24, **fields}
    return {
        "token_ids": [1, 0, 2] if url else [1],
        "content_parts": parts,
        "sampling_params": sampling,
        **USAGE,
    }


BODIES = {
    CHAT: _chat,
    "/v1/completions": _completion,
    "/v1/messages": _message,
    "/v1/responses": _response,
    "/inference/v1/generate": _generate,
}


def told(reply):
    """What two streams of one answer agree on. It also checks that the stream is of one piece."""
    events = [event for event in reply.events if not event.get("error")]
    kind = events[0].get("type", "")
    read = _items if kind.startswith("response") else _blocks if kind else _choices
    return read(events) | {
        "error": len(events) < len(reply.events),
        "done": reply.raw.count(b"[DONE]"),
    }


def _choices(events):
    assert len({(e.get("id"), e.get("request_id"), e.get("created")) for e in events}) == 1
    choices = [choice for event in events for choice in event["choices"]]
    deltas = [choice.get("delta", choice) for choice in choices]
    ids = [token for choice in choices for token in choice.get("token_ids") or ()]
    text = "".join(delta.get("content") or delta.get("text") or "" for delta in deltas)
    return {
        "text": text if events[0].get("id") else "".join(map(chr, ids)),
        "reasoning": "".join(delta.get("reasoning") or "" for delta in deltas),
        "ids": ids,
        "prompts": sum(bool(each.get("prompt_token_ids")) for each in events + choices),
        "roles": sum(bool(delta.get("role")) for delta in deltas),
        "finish": [
            (c["finish_reason"], c.get("stop_reason")) for c in choices if c.get("finish_reason")
        ],
        "usage": [_counts(event["usage"]) for event in events if event.get("usage")],
    }


def _blocks(events):
    deltas = [event["delta"] for event in events if event["type"] == "content_block_delta"]
    return {
        "text": "".join(delta.get("text", "") for delta in deltas),
        "reasoning": "".join(delta.get("thinking", "") for delta in deltas),
        "steps": [step for step, _ in groupby((e["type"], e.get("index")) for e in events)],
        "finish": [
            (e["delta"], _counts(e["usage"])) for e in events if e["type"] == "message_delta"
        ],
    }


def _items(events):
    def said(kind):
        return "".join(e["delta"] for e in events if e["type"] == f"response.{kind}_text.delta")

    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert len({event["response"]["id"] for event in events if "response" in event}) == 1
    added = [e["item"]["id"] for e in events if e["type"] == "response.output_item.added"]
    assert all(added[e["output_index"]] == e["item_id"] for e in events if "item_id" in e)
    last = events[-1].get("response", {})
    return {
        "text": said("output"),
        "reasoning": said("reasoning"),
        "steps": [step for step, _ in groupby((e["type"], e.get("output_index")) for e in events)],
        "whole": [event["text"] for event in events if event["type"].endswith("_text.done")],
        "output": [
            [part["text"] for part in item.get("content", ())] for item in last.get("output", ())
        ],
        "finish": (last.get("status"), last.get("incomplete_details")),
        "usage": _counts(last.get("usage") or {}),
    }


def _counts(usage):
    """Zeros are left out, as SGLang's two frontends differ in which they report."""
    return {key: count for key, count in usage.items() if type(count) is int and count}
