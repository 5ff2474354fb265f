"""What a user can set: the fleet's behaviour, its speed and its faults."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Literal, get_args

Role = Literal["encode", "prefill", "decode", "prefill_decode", "plain"]
ROLES: tuple[Role, ...] = get_args(Role)
CONNECTORS = ("shared_storage", "pull", "mooncake", "encoder_handoff")
ENGINES = ("vllm", "sglang")
KV_CONNECTORS = ("nixl", "nixl_push", "mooncake")
FORMS = ("json", "base64")


@dataclass(frozen=True)
class Timing:
    """Each worker's costs in seconds, slots (0 is unlimited) and cache sizes (0 is no cache)."""

    encode_item: float = 0.0
    encode_megapixel: float = 0.0
    receive_megabyte: float = 0.0
    prefill_token: float = 0.0
    decode_token: float = 0.0
    encoder_slots: int = 0
    consumer_slots: int = 0
    encoder_cache_items: int = 4096
    prefix_cache_tokens: int = 262_144
    batch_tokens: int = 0
    decode_sequence: float = 0.0
    context_token: float = 0.0
    attention_pair: float = 0.0


@dataclass(frozen=True)
class Fault:
    """What goes wrong with a request. The worker waits `delay`, then applies the rest."""

    status: int | None = None
    message: str = "injected"
    delay: float = 0.0
    hang: bool = False
    drop: bool = False
    stream_error: bool = False
    after_tokens: int | None = None
    health: bool = False
    abort: bool = False
    kill: bool = False
    slowdown: float = 1.0
    only: str = ""


@dataclass
class Model:
    """What one worker runs. Any text stands for a set of weights. A change applies at once."""

    vision: str = ""
    language: str = ""
    path: str | None = None  # The `root` in /v1/models, if it is not the model's name.
    max_pixels: int = 16384 * 28 * 28
    # Each adapter's path and weights. They also change the vision model. A restart unloads them.
    adapters: dict[str, tuple[str, str]] = field(default_factory=dict)
    on_demand: Collection[str] = ()  # Adapters that the worker loads and lists at their first use.


@dataclass(frozen=True)
class Settings:
    """What the workers of one fleet have in common."""

    model: str = "m"
    connector: str = "shared_storage"
    metadata: bool = True
    forms: Collection[str] = FORMS
    api_key: str | None = None
    dp_size: int = 1
    timing: Timing = field(default_factory=Timing)
    max_model_len: int = 262_144
    max_items: int | None = None
    grpc: bool = False
    engine: str = "vllm"
    kv_connector: str = "nixl"
    decoders_load_embeddings: bool = False
    takes_precomputed: bool = False
    noise: float = 0.0
    takes_prompt_ids: bool = False

    def __post_init__(self) -> None:
        if self.connector not in CONNECTORS:
            raise ValueError(f"connector must be one of {CONNECTORS}")
        if self.engine not in ENGINES:
            raise ValueError(f"engine must be one of {ENGINES}")
        if self.kv_connector not in KV_CONNECTORS:
            raise ValueError(f"kv_connector must be one of {KV_CONNECTORS}")
        if self.engine == "sglang" and (self.grpc or self.kv_connector != "nixl"):
            raise ValueError("grpc and kv_connector are for vLLM")
        if self.engine == "vllm" and (
            self.connector == "encoder_handoff" or self.takes_precomputed
        ):
            raise ValueError("encoder_handoff and takes_precomputed are for SGLang")
        if not set(self.forms) <= set(FORMS):
            raise ValueError(f"forms must be a subset of {FORMS}")
        if self.dp_size < 1:
            raise ValueError("dp_size must be at least 1")
