"""Chat completions, chunks and errors in vLLM's shapes."""

import secrets
import time
from collections.abc import Sequence
from http import HTTPStatus

from epd_proxy.errors import ProxyError
from epd_proxy.wire.body import Json
from epd_proxy.workers.chat import Chat
from epd_proxy.workers.decoder import Step


class Reply:
    def __init__(self, chat: Chat, model: str, request_id: str | None) -> None:
        self._chat = chat
        identity = f"chatcmpl-{request_id or secrets.token_hex(16)}"
        self._head = {"id": identity, "created": int(time.time()), "model": model}

    def whole(self, steps: Sequence[Step], prompt_tokens: int) -> Json:
        message = {"role": "assistant", "content": "".join(step.text for step in steps)}
        return self._head | {
            "object": "chat.completion",
            "choices": [self._choice(steps) | {"message": message}],
            "usage": _usage(prompt_tokens, len(steps)),
        }

    def chunk(self, step: Step, prompt_ids: list[int] | None) -> Json:
        """`prompt_ids` is given only for a stream's first chunk."""
        delta = ({"role": "assistant"} if prompt_ids else {}) | {"content": step.text}
        prompt = {"prompt_token_ids": prompt_ids} if self._chat.return_token_ids else {}
        return self._chunk([self._choice([step]) | {"delta": delta}]) | prompt

    def usage_chunk(self, prompt_tokens: int, completion_tokens: int) -> Json:
        return self._chunk([]) | {"usage": _usage(prompt_tokens, completion_tokens)}

    def _chunk(self, choices: list[Json]) -> Json:
        return self._head | {"object": "chat.completion.chunk", "choices": choices}

    def _choice(self, steps: Sequence[Step]) -> Json:
        reason = steps[-1].finish_reason if steps else "stop"
        choice: Json = {"index": 0, "logprobs": None, "finish_reason": reason}
        if self._chat.logprobs:
            choice["logprobs"] = {"content": [step.logprob for step in steps]}
        if self._chat.return_token_ids:
            choice["token_ids"] = [step.token for step in steps]
        return choice


def error_body(error: ProxyError) -> Json:
    kind = HTTPStatus(error.status).phrase.replace(" ", "").removesuffix("Error") + "Error"
    return {
        "error": {
            "message": error.message,
            "type": kind,
            "param": error.param,
            "code": error.status,
        }
    }


def _usage(prompt: int, completion: int) -> Json:
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
    }
