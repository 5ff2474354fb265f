"""A worker's options. This module does not import torch, so the command line can use it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

MODALITIES = ("image", "video", "audio")
DEFAULT_ITEM_LIMIT = 64


@dataclass(frozen=True)
class Options:
    role: Literal["encode", "decode"]
    model: str
    store: Path
    served_model_name: str | None = None
    device: str = "cpu"
    dtype: str = "auto"
    compile: bool = False
    limit_mm_per_prompt: dict[str, int] = field(default_factory=dict)
    mm_processor_kwargs: dict[str, Any] = field(default_factory=dict)
    store_bytes: int = 2**30
    max_requests: int = 64
    request_timeout: float = 600
