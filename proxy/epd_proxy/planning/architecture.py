"""The sizes of a model, from its `config.json`."""

import asyncio
import os
import re
from pathlib import Path
from typing import Annotated, Any, Self

import aiohttp
from pydantic import AliasChoices, AliasPath, BaseModel, Field, ValidationError, model_validator

from epd_proxy.config.loading import describe, dotted
from epd_proxy.errors import ConfigError

_MODEL_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FETCH_SECONDS, _MOST_BYTES = 20, 2**22
# Other architectures use the same field names for layers whose costs differ.
_KNOWN = (
    *("qwen2", "qwen2_vl", "qwen2_5_vl", "qwen3", "qwen3_moe", "qwen3_vl", "qwen3_vl_moe"),
    *("glm4", "glm4_moe", "glm4v", "glm4v_moe", "llama", "mistral", "mixtral"),
)
_INSTEAD = "For this model, give a request log in place of --model."

Size = Annotated[int, Field(gt=0, le=10**7)]


def _named(*names: str | AliasPath, **options: Any) -> Any:
    return Field(validation_alias=AliasChoices(*names), **options)


class Language(BaseModel):
    """A transformer with ordinary or grouped attention, and perhaps experts."""

    model_type: str
    hidden_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    intermediate_size: Size
    vocab_size: Size
    experts: Size | None = _named(
        "num_experts", "n_routed_experts", "num_local_experts", default=None
    )
    num_experts_per_tok: Size = 1
    moe_intermediate_size: Size | None = None
    n_shared_experts: Annotated[int, Field(ge=0, le=100)] | None = None
    tie_word_embeddings: bool = False
    sliding_window: int | None = None
    use_sliding_window: bool = True

    @model_validator(mode="after")
    def _has_ordinary_attention(self) -> Self:
        if self.model_type.removesuffix("_text") not in _KNOWN:
            raise ValueError(f"model_type is not one of {', '.join(_KNOWN)}")
        if self.sliding_window and self.use_sliding_window:
            raise ValueError("has sliding attention, whose cost is not known")
        if self.hidden_size < self.num_attention_heads:
            raise ValueError("hidden_size is less than num_attention_heads")
        return self


class Vision(BaseModel):
    """An encoder that reads a picture at its own size, as in the Qwen-VL and GLM-4V families."""

    depth: Size
    width: Size = _named("embed_dim", "hidden_size")
    intermediate_size: Size | None = None
    out_hidden_size: Size | None = None
    hidden_act: str = "gelu"
    patch_size: Size
    spatial_merge_size: Size
    fullatt_block_indexes: list[int] | None = None  # The other layers attend within small windows.
    deepstack_visual_indexes: list[int] = []  # Each index adds one embedding to every token.

    @property
    def pixels_per_token(self) -> int:
        return (self.patch_size * self.spatial_merge_size) ** 2


class Quantization(BaseModel):
    quant_method: str = ""
    bits: Annotated[int, Field(ge=1, le=16)] | None = _named(
        "bits", AliasPath("config_groups", "group_0", "weights", "num_bits"), default=None
    )


class Architecture(BaseModel):
    text_config: Language
    vision_config: Vision | None = None
    quantization_config: Quantization | None = None

    @model_validator(mode="before")
    @classmethod
    def _with_text_config(cls, fields: Any) -> Any:
        """Older files have the language model's sizes at the top."""
        if isinstance(fields, dict) and isinstance(own := fields.get("text_config") or {}, dict):
            return fields | {"text_config": fields | own}
        return fields

    @model_validator(mode="after")
    def _has_known_weights(self) -> Self:
        if not self.weight_bytes:
            raise ValueError("its quantization does not say how many bits a weight has")
        return self

    @property
    def weight_bytes(self) -> float:
        if (method := self.quantization_config) is None:
            return 2
        return 1 if "fp8" in method.quant_method else (method.bits or 0) / 8


def read_architecture(model: str) -> Architecture:
    """`model` is a `config.json`, its folder, or an id on the Hugging Face hub."""
    path = Path(os.path.expanduser(model))
    try:
        if path.exists() or not _MODEL_ID.fullmatch(model) or model.endswith(".json"):
            path = path / "config.json" if path.is_dir() else path
            with path.open("rb") as file:
                data = file.read(_MOST_BYTES)
        else:
            data = asyncio.run(_fetch(model))
        return Architecture.model_validate_json(data.decode("utf-8-sig", "replace"))
    except OSError as error:
        hint = "give a model's id, such as Qwen/Qwen3-VL-8B-Instruct, its folder or its config.json"
        raise ConfigError(f"--model: {path}: {error.strerror}; {hint}") from None
    except ValidationError as error:
        problem = error.errors()[0]
        if problem["type"] in ("json_invalid", "model_type") and not problem["loc"]:
            raise ConfigError(f"--model: {path} is not a config.json: {problem['msg']}") from None
        where = f"{dotted(problem['loc'])}: " * bool(problem["loc"])
        cause = f"unknown architecture ({where}{describe(problem)})"
        raise ConfigError(f"--model: {cause}. {_INSTEAD}") from None


async def _fetch(model: str) -> bytes:
    hub = os.environ.get("HF_ENDPOINT") or "https://huggingface.co"
    url = f"{hub.rstrip('/')}/{model}/resolve/main/config.json"
    token = os.environ.get("HF_TOKEN")
    headers = {"Authorization": f"Bearer {token.strip()}"} if token else {}
    timeout = aiohttp.ClientTimeout(_FETCH_SECONDS)
    try:
        async with (
            aiohttp.ClientSession(timeout=timeout, trust_env=True) as session,
            session.get(url, headers=headers) as reply,
        ):
            if reply.status == 200:
                return await reply.read()
            cause = f"the hub answered {reply.status}; a gated model needs HF_TOKEN"
    except (aiohttp.ClientError, TimeoutError):
        cause = "the hub cannot be reached"
    raise ConfigError(f"--model: {model} is no folder here, and {cause}. Give its config.json.")
