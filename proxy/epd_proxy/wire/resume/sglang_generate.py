"""The transcript of SGLang's /generate."""

from epd_proxy.wire.body import Json
from epd_proxy.wire.request import JsonRequest
from epd_proxy.wire.resume.events import DONE, EventTranscript
from epd_proxy.wire.resume.stitcher import DivergenceError, ResumePoint
from epd_proxy.wire.resume.transcript import Obstacle
from epd_proxy.wire.sglang.precomputed import MEDIA_FIELDS

_LIMIT = 128
_UNSUPPORTED_KEYS = (
    *("return_logprob", "return_hidden_states", "return_routed_experts", "input_embeds"),
    *("session_params", "custom_logit_processor"),
)


class SglangGenerate(EventTranscript):
    """Each event repeats the whole answer so far, unless the server streams increments."""

    shows_tokens = True
    has_deltas = False

    def __init__(self, request: JsonRequest) -> None:
        super().__init__(request)
        tree = request.tree
        sampling = given if isinstance(given := tree.get("sampling_params"), dict) else {}
        self._read_sampling(sampling, sampling.get("max_new_tokens", _LIMIT), sampling.get("stop"))
        if request.batch_field() or request.choices_field():
            self.give_up(Obstacle.UNSUPPORTED)
        is_precomputed = any(map(tree.get, MEDIA_FIELDS)) and not request.media
        if is_precomputed or any(map(tree.get, _UNSUPPORTED_KEYS)):
            self.give_up(Obstacle.UNSUPPORTED)
        self._id = None
        self._is_cumulative: bool | None = None  # Unknown until the second event.
        self._seen = (0, 0)  # The characters and tokens that the new worker has sent.

    def note(self, event: Json) -> None:
        meta, text, ids = event["meta_info"], event["text"], event["output_ids"]
        self._id, self.prompt_tokens = self._id or meta["id"], meta["prompt_tokens"]
        if self.ids and self._is_cumulative is None and meta["completion_tokens"] > len(self.ids):
            self._is_cumulative = len(ids) == meta["completion_tokens"]
        if self._is_cumulative:
            text, ids = text[len(self.content) :], ids[len(self.ids) :]
        self._said(None, text, ids)
        self.is_finished = bool(meta["finish_reason"])

    def ending(self) -> bytes:
        return DONE

    def give_up(self, obstacle: Obstacle | None) -> None:
        if self.stitcher is None:  # After a resume, every event is built from the transcript.
            super().give_up(obstacle)

    def text_prompt(self, request: JsonRequest) -> str | None:
        return request.tree.get("text")

    def with_ids(self, request: JsonRequest, point: ResumePoint) -> JsonRequest | None:
        tree = request.tree
        if self._is_cumulative is None:
            return None
        fields = {
            "text": None,
            "input_ids": [*(tree.get("input_ids") or self.prompt_ids), *(point.ids or ())],
            "sampling_params": self.lowered(
                tree.get("sampling_params") or {}, point, "max_new_tokens"
            ),
        }
        return request.translated(request.api, tree | fields)

    def rejoin(self, point: ResumePoint) -> None:
        super().rejoin(point)
        self._seen = (0, 0)

    def translate(self, event: Json) -> list[Json]:
        if self._is_cumulative:
            event["text"] = self.content + event["text"]
            event["output_ids"] = [*self.ids, *event["output_ids"]]
        return [event]

    def _stitch(self, event: Json) -> list[Json]:
        stitcher, meta, (characters, tokens) = self.stitcher, event["meta_info"], self._seen
        text, ids = event["text"], event["output_ids"]
        assert stitcher is not None
        stitcher.check_prompt(meta["prompt_tokens"])
        if tokens and self._is_cumulative != (len(ids) == meta["completion_tokens"]):
            raise DivergenceError
        self._seen = (len(text), meta["completion_tokens"])
        if self._is_cumulative:
            text, ids = text[characters:], ids[tokens:]
        event["text"], repeated = stitcher.trim(text, ids)
        event["output_ids"] = ids[repeated:]
        meta |= {"id": self._id, "prompt_tokens": self.prompt_tokens}
        meta["completion_tokens"] += stitcher.point.tokens
        if "length" in (reason := meta["finish_reason"] or {}):
            reason["length"] += stitcher.point.tokens
        is_new = reason or event["text"] or event["output_ids"]
        return stitcher.release(event if is_new else None, is_last=bool(reason))


TRANSCRIPTS = {"/generate": SglangGenerate}
