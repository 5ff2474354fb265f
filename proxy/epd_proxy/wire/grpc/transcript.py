"""The transcript of a GenerateStream."""

from typing import Any

from epd_proxy.wire.grpc.messages import parsed
from epd_proxy.wire.grpc.request import GrpcRequest
from epd_proxy.wire.resume.stitcher import DivergenceError, ResumePoint, Stitcher
from epd_proxy.wire.resume.transcript import PENALTIES, BreakCause, Obstacle, Transcript

_PER_TOKEN = ("token_ids", "logprobs", "ranks", "candidate_tokens", "sampling_mask")


class GrpcTranscript(Transcript):
    def __init__(self, request: GrpcRequest) -> None:
        super().__init__()
        message = request.message
        stopping, decoding, wanted = message.stopping, message.decoding, message.response
        self.limit, self.stops = stopping.max_new_tokens or None, list(stopping.stop_strings)
        self.shows_text = wanted.output_text or not wanted.HasField("output_text")
        self.shows_tokens = True  # Every message counts its tokens.
        if not request.can_hand_off():
            self.give_up(Obstacle.UNSUPPORTED)
        if decoding.HasField("inline_grammar") or decoding.HasField("structured_output"):
            self.give_up(Obstacle.GRAMMAR)
        if decoding.presence_penalty or decoding.frequency_penalty:
            self.give_up(Obstacle.PENALTIES)
        self.default_penalties = [key for key in PENALTIES if not decoding.HasField(key)]
        if message.truncate_prompt_tokens or decoding.repetition_detection.max_pattern_size:
            self.give_up(Obstacle.UNSUPPORTED)
        self._hides_ids = not (self.obstacle or wanted.output_token_ids)
        if self._hides_ids:
            wanted.output_token_ids = True

    def take(self, data: bytes) -> bytes:
        message = parsed(data)
        if self.break_cause:
            return b""
        try:
            if self.stitcher is not None and (message := self._fit(self.stitcher, message)) is None:
                return b""
        except DivergenceError:
            self.break_cause = BreakCause.DIVERGED
            return b""
        output = message.outputs
        self.prompt_tokens = self.prompt_tokens or message.prompt_info.num_prompt_tokens
        self._said(None, output.text, output.token_ids)
        self.is_finished = self.is_over = bool(output.finish_info.finish_reason)
        if self._hides_ids and output.token_ids:
            del output.token_ids[:]
        return bytes(message.SerializeToString())

    def text_prompt(self, request: GrpcRequest) -> str | None:
        return request.message.text or None

    def with_ids(self, request: GrpcRequest, point: ResumePoint) -> GrpcRequest:
        other = request.copy()
        prompt, stopping = other.message.token_ids, other.message.stopping
        prompt.ids.extend([*self.prompt_ids, *(point.ids or ())])
        if self.limit:
            stopping.max_new_tokens = self.limit - point.tokens
        stopping.min_new_tokens = max(stopping.min_new_tokens - point.tokens, 0)
        return other

    def _fit(self, stitcher: Stitcher, message: Any) -> Any:
        """None until there is something new, and then one message with all of it."""
        if message.HasField("prompt_info"):
            stitcher.check_prompt(message.prompt_info.num_prompt_tokens)
            message.ClearField("prompt_info")
        output, had_caught_up = message.outputs, stitcher.has_caught_up
        output.text, repeated = stitcher.trim(output.text, output.token_ids)
        output.num_tokens -= repeated
        for name in _PER_TOKEN:
            del getattr(output, name)[:repeated]
        if is_last := bool(output.finish_info.finish_reason):
            output.finish_info.num_output_tokens += stitcher.point.tokens
        is_new = is_last or output.text or output.token_ids
        if not (ready := stitcher.release(message if is_new else None, is_last=is_last)):
            return None
        if not had_caught_up:
            self._joined(stitcher.point)
        whole, *others = ready
        for other in others:
            other.outputs.text = whole.outputs.text + other.outputs.text
            other.outputs.num_tokens += whole.outputs.num_tokens
            whole.MergeFrom(other)
        return whole
