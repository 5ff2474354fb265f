"""The transcripts of chat, Completions and /inference/v1/generate, whose events hold `choices`."""

from array import array
from typing import Any

from epd_proxy.wire.apis.completions import DEFAULT_LIMIT
from epd_proxy.wire.body import Json
from epd_proxy.wire.request import JsonRequest
from epd_proxy.wire.resume.events import DONE, EventTranscript
from epd_proxy.wire.resume.stitcher import ResumePoint
from epd_proxy.wire.resume.transcript import Obstacle

_HEADING_KEYS = ("id", "request_id", "object", "created", "model", "output_mode")


class _Choices(EventTranscript):
    def __init__(self, request: JsonRequest) -> None:
        super().__init__(request)
        options = request.tree.get("stream_options")
        self._owes_usage = isinstance(options, dict) and bool(options.get("include_usage"))
        self._keeps_prompt = not request.media
        self._heading: Json = {}
        self._tokens = self._reasoning_tokens = 0

    def note(self, event: Json) -> None:
        if not self._heading:
            self._heading = {key: event[key] for key in _HEADING_KEYS if key in event}
        if not (choices := event.get("choices")):
            self._owes_usage &= not event.get("usage")
            return
        choice = choices[0]
        delta, ids = choice.get("delta", choice), choice.get("token_ids") or ()
        if prompt := event.get("prompt_token_ids") or choice.get("prompt_token_ids"):
            self.prompt_tokens = len(prompt)
            self.prompt_ids = array("I", prompt if self._keeps_prompt else ())
        if delta.get("tool_calls") or delta.get("function_call"):
            self.give_up(Obstacle.TOOL_CALL)
        elif delta.get("reasoning_content") and "reasoning" not in delta:
            self.give_up(Obstacle.UNSUPPORTED)
        self._said(delta.get("reasoning"), delta.get("content") or delta.get("text"), ids)
        self._tokens += len(ids)
        if delta.get("reasoning"):
            self._reasoning_tokens += len(ids)
        self.is_finished |= bool(choice.get("finish_reason"))

    def translate(self, event: Json) -> list[Json]:
        details = (event.get("usage") or {}).get("completion_tokens_details")
        if details and self._reasoning_tokens:
            details["reasoning_tokens"] = self._reasoning_tokens
        return [event | {key: self._heading[key] for key in self._heading.keys() & event.keys()}]

    def ending(self) -> bytes | None:
        if not (self._owes_usage and self.prompt_tokens and self._tokens):
            return None if self._owes_usage else DONE
        usage = {"prompt_tokens": self.prompt_tokens, "completion_tokens": self._tokens}
        usage["total_tokens"] = self.prompt_tokens + self._tokens
        return self.written({**self._heading, "choices": [], "usage": usage}) + DONE

    def _joined(self, point: ResumePoint) -> None:
        super()._joined(point)
        self._tokens = point.tokens + len(point.repeated_ids)

    def _ask_for_ids(self, request: JsonRequest) -> None:
        tree = request.tree
        has_logprobs = tree.get("logprobs") is not None and tree["logprobs"] is not False
        self.shows_tokens = has_logprobs or bool(tree.get("return_token_ids"))
        if not isinstance(tree.get("return_token_ids"), bool | None):
            self.give_up(Obstacle.UNSUPPORTED)
        if not (self.obstacle or tree.get("return_token_ids")):
            self.hides_ids = True
            request.add({"return_token_ids": True})


class Chat(_Choices):
    def __init__(self, request: JsonRequest) -> None:
        super().__init__(request)
        tree = request.tree
        limit = tree.get("max_completion_tokens")
        self._read_sampling(
            tree, tree.get("max_tokens") if limit is None else limit, tree.get("stop")
        )
        self.give_up(forced_shape(tree.get("response_format"), tree.get("tool_choice")))
        if request.engine.streams_chat_ids:
            self._ask_for_ids(request)
        elif self.stops and (tree.get("logprobs") or tree.get("no_stop_trim")):
            self.give_up(Obstacle.UNSUPPORTED)  # We could not tell which tokens are repeats.
        elif tree.get("logprobs"):
            self.shows_tokens = True

    def with_ids(self, request: JsonRequest, point: ResumePoint) -> JsonRequest | None:
        if not self.prompt_ids:
            return None
        given = {"prompt_token_ids": [*self.prompt_ids, *(point.ids or ())]}
        fields = {"kv_transfer_params": given, "return_prompt_text": False}
        return request.translated(request.api, self.lowered(request.tree, point) | fields)

    def as_chats(self, request: JsonRequest) -> list[JsonRequest]:
        return [request]


class Completions(_Choices):
    def __init__(self, request: JsonRequest) -> None:
        super().__init__(request)
        tree = request.tree
        limit = tree.get("max_tokens", DEFAULT_LIMIT)
        if limit is None and request.engine.name == "vllm":
            limit = DEFAULT_LIMIT
        self._read_sampling(tree, limit, tree.get("stop"))
        self.give_up(forced_shape(tree.get("response_format"), None))
        self._ask_for_ids(request)

    def text_prompt(self, request: JsonRequest) -> str | None:
        return prompt if isinstance(prompt := request.tree.get("prompt"), str) else None

    def with_ids(self, request: JsonRequest, point: ResumePoint) -> JsonRequest | None:
        if not self.prompt_ids:
            return None
        prompt = [*self.prompt_ids, *(point.ids or ())]
        return request.translated(
            request.api, self.lowered(request.tree, point) | {"prompt": prompt}
        )


class Generate(_Choices):
    shows_tokens = True

    def __init__(self, request: JsonRequest) -> None:
        super().__init__(request)
        tree, sampling = request.tree, request.tree["sampling_params"]
        self._read_sampling(sampling, sampling.get("max_tokens"), sampling.get("stop"))
        mode = tree.get("output_mode") or "tokens"
        self.shows_text, self._keeps_prompt = mode == "text", False
        if mode == "derender" or not isinstance(tree.get("token_ids"), list):
            self.give_up(Obstacle.UNSUPPORTED)
        elif not request.media:
            self.prompt_tokens = len(tree["token_ids"])

    def with_ids(self, request: JsonRequest, point: ResumePoint) -> JsonRequest:
        tree = request.tree
        fields = {
            "token_ids": [*tree["token_ids"], *(point.ids or ())],
            "sampling_params": self.lowered(tree["sampling_params"], point),
        }
        return request.translated(request.api, tree | fields)


def forced_shape(answer_format: Any, tool_choice: object) -> Obstacle | None:
    """Structured output and forced tool calls cannot resume: the grammar would restart."""
    is_free = not answer_format or (
        isinstance(answer_format, dict) and answer_format.get("type") == "text"
    )
    return None if is_free and tool_choice in (None, "auto", "none") else Obstacle.GRAMMAR


TRANSCRIPTS = {
    "/v1/chat/completions": Chat,
    "/v1/completions": Completions,
    "/inference/v1/generate": Generate,
}
