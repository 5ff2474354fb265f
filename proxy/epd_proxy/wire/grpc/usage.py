"""Reads the tokens that GenerateResponse messages report."""

from epd_proxy.wire.grpc.messages import parsed
from epd_proxy.wire.usage import Meter, Usage


class GrpcMeter(Meter):
    def read(self, reply: bytes) -> bytes:
        message, before = parsed(reply), self.reported
        outputs, finish = message.outputs, message.outputs.finish_info
        self._reported = Usage(
            message.prompt_info.num_prompt_tokens or before.prompt,
            finish.num_cached_tokens or before.cached,
            finish.num_output_tokens or before.output + outputs.num_tokens,
        )
        self.has_counts = True
        return reply

    def take(self, data: bytes) -> bytes:
        return self.read(data)
