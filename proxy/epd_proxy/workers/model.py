"""The part of a model that one role needs, with its processor and supported modalities."""

import logging
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image

from epd_proxy.errors import ConfigError, bad_request
from epd_proxy.workers import weights
from epd_proxy.workers.checkpoint import Checkpoint
from epd_proxy.workers.families import FAMILIES, Metadata
from epd_proxy.workers.options import DEFAULT_ITEM_LIMIT, Options

_log = logging.getLogger(__name__)


class Model:
    def __init__(self, options: Options) -> None:
        self.device = _device(options.device)
        checkpoint = Checkpoint(options.model)
        config = transformers.AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
        if config.model_type not in FAMILIES:
            raise ConfigError(f"it is a {config.model_type}; workers run {' and '.join(FAMILIES)}")
        if getattr(config, "quantization_config", None):
            raise ConfigError("quantized checkpoints are not supported")
        self.dtype = _dtype(options.dtype, config, self.device)
        self.processor = load_processor(checkpoint.folder, config)
        with torch.device("meta"):
            auto = transformers.AutoModelForImageTextToText
            self.module = auto.from_config(config, dtype=self.dtype).eval()
        if (checkpoint.folder / "generation_config.json").exists():
            defaults = transformers.GenerationConfig.from_pretrained(checkpoint.folder)
            self.module.generation_config = defaults
        self.family = FAMILIES[config.model_type](self.module, self.processor)
        self.context: int = config.get_text_config().max_position_embeddings
        self.hidden_size: int = config.get_text_config().hidden_size
        self._processor_options = options.mm_processor_kwargs
        self._limits = self._find_limits(options.limit_mm_per_prompt)
        self.modalities = [modality for modality, limit in self._limits.items() if limit]
        _log.info("modalities: %s", ", ".join(self.modalities) or "none")
        try:
            self.family.preprocess("image", blank("image"), self._processor_options)
        except Exception as error:  # Processors raise many kinds of exception for a bad option.
            raise ConfigError(f"--mm-processor-kwargs does not suit it: {error}") from None
        needed = weights.modules_for(self.family, options.role, self.modalities)
        weights.load(self.family, needed, checkpoint, self.device)

    def _find_limits(self, given: dict[str, int]) -> dict[str, int]:
        limits = {
            modality: given.get(modality, DEFAULT_ITEM_LIMIT)
            for modality in self.family.metadata_keys
            if f"{modality}_processor" in self.processor.get_attributes()
        }
        for modality, limit in given.items():
            if limit and modality not in limits:
                raise ConfigError(f"--limit-mm-per-prompt: it has no {modality} processor here")
        return limits

    def check_items(self, modalities: Iterable[str]) -> None:
        for modality, count in Counter(modalities).items():
            if modality not in self._limits:
                taken = ", ".join(["text", *self.modalities])
                raise bad_request("messages", f"{modality} is not supported, only {taken}")
            if count > (limit := self._limits[modality]):
                raise bad_request("messages", f"at most {limit} {modality} items are allowed")

    def preprocess(self, modality: str, media: Any) -> tuple[dict[str, torch.Tensor], Metadata]:
        try:
            return self.family.preprocess(modality, media, self._processor_options)
        except ValueError:
            raise bad_request("messages", f"the model takes no {modality} of this shape") from None

    def rows(self, modality: str, metadata: Metadata) -> int:
        rows = self.family.rows(modality, metadata)
        if rows >= self.context:
            cause = f"the {modality} needs {rows} tokens, and the context is {self.context}"
            raise bad_request("messages", cause)
        return rows


def blank(modality: str) -> Any:
    picture = Image.new("RGB", (112, 112), "white")
    return picture if modality == "image" else [picture, picture]


def load_processor(folder: Path, config: Any) -> Any:
    whole = transformers.PROCESSOR_MAPPING[type(config)]
    try:
        return whole.from_pretrained(folder, trust_remote_code=False)
    except ImportError:
        if "video_processor" not in whole.get_attributes():
            raise
    # Video processors need torchvision, whereas image processors fall back to PIL.
    _log.info("video is off: its processor needs torchvision")
    kept = [name for name in whole.get_attributes() if name != "video_processor"]
    partial: Any = type(whole.__name__, (whole,), {"get_attributes": staticmethod(lambda: kept)})
    return partial.from_pretrained(folder, trust_remote_code=False)


def _device(name: str) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError):
        raise ConfigError(f"--device {name} is not available") from None


def _dtype(name: str, config: Any, device: torch.device) -> torch.dtype:
    if name != "auto":
        return getattr(torch, name)
    # Most CPUs emulate half precision, slowly.
    return torch.float32 if device.type == "cpu" else config.dtype or torch.float32
