"""The Completions dialect: text or token ids, one prompt or a list of them."""

import time
from dataclasses import dataclass

from ..codec import validated
from ..errors import WorkerError
from ..job import Json, Result
from ..tokens import Token, from_ids
from .base import (
    DONE,
    FINGERPRINT,
    Choices,
    Dialect,
    Request,
    StreamOptions,
    event,
    stream_options,
    transfer_params,
    usage,
)


@dataclass(kw_only=True)
class _Request(Request):
    prompt: str | list[str | Token | list[Token]] = ""
    prompt_embeds: str | list[str] | None = None
    stream_options: StreamOptions | None = None
    n: Choices = 1
    max_tokens: int | None = 16
    min_tokens: int = 0


class Completions(Dialect):
    def __init__(self, body: object, request_id: str, model: str) -> None:
        request = validated(body, _Request)
        if request.prompt_embeds is not None:
            raise WorkerError("This worker does not accept prompt_embeds.", param="prompt_embeds")
        self._options = stream_options(request.stream_options, request.stream)
        limits = {"max_tokens": request.max_tokens, "min_tokens": request.min_tokens}
        self.jobs = [
            request.job([*each], choices=request.n, **limits) for each in _prompts(request)
        ]
        self._head = {
            "id": f"cmpl-{request_id}",
            "object": "text_completion",
            "created": int(time.time()),
            "model": model,
        }

    def whole(self, result: Result) -> Json:
        choices = [self._choice(result, index, None) for index in range(len(result.choices))]
        return {
            **self._head,
            "choices": choices,
            "system_fingerprint": FINGERPRINT,
            "usage": usage(result),
            **transfer_params(result),
        }

    def token(self, result: Result, position: int) -> bytes:
        reason = result.finish_reason if position + 1 == len(result.choices[0]) else None
        head = {**self._head, "kv_transfer_params": result.kv_params if reason else None}
        return b"".join(
            event({**head, "choices": [self._choice(result, index, position)]})
            for index in range(len(result.choices))
        )

    def closing(self, result: Result) -> bytes:
        last = event({**self._head, "choices": [], "usage": usage(result)})
        return last + DONE if self._options.include_usage else DONE

    def _choice(self, result: Result, index: int, position: int | None) -> Json:
        """The whole choice if `position` is None, and otherwise the token at that position."""
        is_last = position in (None, len(result.choices[0]) - 1)
        return {
            "index": index,
            "text": result.text(index) if position is None else result.delta(index, position),
            "finish_reason": result.finish_reason if is_last else None,
            "logprobs": None,
            "stop_reason": result.stop if is_last else None,
            "token_ids": self.prompt_ids and result.ids(index, position),
            "prompt_token_ids": None if position else self.prompt_ids,
        }


def _prompts(request: _Request) -> list[list[str]]:
    prompt = request.prompt
    if not prompt:
        raise WorkerError("The prompt is empty.", param="prompt")
    if isinstance(prompt, str):
        return [[prompt]]
    if isinstance(prompt[0], int):
        return [from_ids(validated(prompt, list[Token]))]
    prompts = validated(prompt, list[str | list[Token]])
    return [[each] if isinstance(each, str) else from_ids(each) for each in prompts]
