"""How the inference engines differ, as far as the proxy must know."""

from typing import NamedTuple


class EngineKind(NamedTuple):
    name: str  # As the configuration spells it.
    title: str
    takes_uuids: bool  # Whether a media part can carry the name of its embedding.
    can_be_compared: bool  # Whether a worker can answer a probe without other workers.
    confines_files: bool  # Whether a worker's flag limits the files that a file: URL may read.
    calls_own_encoders: bool  # Whether encoders deliver straight to the consumer.
    picks_own_ranks: bool
    decoder_can_prefill: bool
    streams_chat_ids: bool  # Whether a streamed chat may ask for its token ids.
    engine_probe: str | None  # A route that shows whether the engine is paused.
    cheap_probe: str | None  # A route to use instead of a /health that runs the model.
    version_path: str
    kv_connector: str | None  # The engine's only connector; None if it is configurable.


ENGINES = {
    "vllm": EngineKind(
        "vllm",
        "vLLM",
        takes_uuids=True,
        can_be_compared=True,
        confines_files=True,
        calls_own_encoders=False,
        picks_own_ranks=False,
        decoder_can_prefill=True,
        streams_chat_ids=True,
        engine_probe="/health_generate",
        cheap_probe=None,
        version_path="/version",
        kv_connector=None,
    ),
    "sglang": EngineKind(
        "sglang",
        "SGLang",
        takes_uuids=False,
        can_be_compared=False,
        confines_files=False,
        calls_own_encoders=True,
        picks_own_ranks=True,
        decoder_can_prefill=False,
        streams_chat_ids=False,
        engine_probe=None,
        cheap_probe="/ready",
        version_path="/server_info",
        kv_connector="sglang",
    ),
}
