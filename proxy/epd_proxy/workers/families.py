"""The code that differs between model families. The other modules work with any of them."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch

from epd_proxy.errors import bad_request

# The values that decide an item's number of placeholders. Each tensor has one dimension.
Metadata = dict[str, torch.Tensor]


class Family(ABC):
    metadata_keys: ClassVar[Mapping[str, tuple[str, ...]]]  # The keys for each modality.
    # The modules between a tower and the language model.
    projectors: ClassVar[tuple[str, ...]] = ()
    renames: ClassVar[Mapping[str, str]] = {}  # These map a checkpoint's names to the model's.

    def __init__(self, model: Any, processor: Any) -> None:
        self.model = model
        self.processor = processor

    @classmethod
    def parameter_name(cls, key: str) -> str:
        for pattern, replacement in cls.renames.items():
            key = re.sub(pattern, replacement, key)
        return key

    @abstractmethod
    def preprocess(
        self, modality: str, media: Any, options: Mapping[str, Any]
    ) -> tuple[dict[str, torch.Tensor], Metadata]:
        """The arguments of the model's `get_MODALITY_features`, and the item's metadata."""

    @abstractmethod
    def rows(self, modality: str, metadata: Metadata) -> int:
        """How many rows the embedding has. Refuses metadata that no item could have."""

    @abstractmethod
    def placeholder(self, modality: str, metadata: Metadata) -> str:
        """Returns the text that replaces the item's single token in the rendered chat template."""

    def positions(self, ids: torch.Tensor, items: Sequence[tuple[str, Metadata]]) -> torch.Tensor:
        return torch.arange(ids.shape[1]).unsqueeze(0)


class Idefics3(Family):
    # vLLM declares no metadata for this family, so the key is our own: [rows, columns].
    metadata_keys: ClassVar = {"image": ("image_tiles",)}
    projectors = ("model.connector",)

    def preprocess(
        self, modality: str, media: Any, options: Mapping[str, Any]
    ) -> tuple[dict[str, torch.Tensor], Metadata]:
        inputs = dict(
            self.processor.image_processor(
                [[media]], **options, return_row_col_info=True, return_tensors="pt"
            )
        )
        tiles = [int(inputs.pop(key)[0][0]) for key in ("rows", "cols")]
        return inputs, {"image_tiles": torch.tensor(tiles)}

    def rows(self, modality: str, metadata: Metadata) -> int:
        down, across = _integers(metadata, "image_tiles", count=2, least=0)
        if bool(down) != bool(across):
            raise bad_request("image_tiles", "only an image that is not split has a 0: [0, 0]")
        return (down * across + 1) * int(self.processor.image_seq_len)

    def placeholder(self, modality: str, metadata: Metadata) -> str:
        down, across = metadata["image_tiles"].tolist()
        return str(self.processor.replace_image_token({"rows": [[down]], "cols": [[across]]}, 0))


class Qwen25VL(Family):
    metadata_keys: ClassVar = {
        "image": ("image_grid_thw",),
        "video": ("video_grid_thw", "second_per_grid_ts"),
    }
    renames: ClassVar = {
        r"^visual\.": "model.visual.",
        r"^model\.(?!language_model|visual)": "model.language_model.",
    }

    def preprocess(
        self, modality: str, media: Any, options: Mapping[str, Any]
    ) -> tuple[dict[str, torch.Tensor], Metadata]:
        if modality == "image":
            inputs = dict(self.processor.image_processor([media], **options, return_tensors="pt"))
            return inputs, {"image_grid_thw": inputs["image_grid_thw"][0]}
        video = self.processor.video_processor
        inputs = dict(video([media], **options, do_sample_frames=False, return_tensors="pt"))
        inputs = {key: inputs[key] for key in ("pixel_values_videos", "video_grid_thw")}
        # A list of frames has no frame rate. vLLM 0.35 (multimodal/media/video.py) assumes 1 fps.
        seconds = torch.tensor([video.temporal_patch_size], dtype=torch.float64)
        return inputs, {
            "video_grid_thw": inputs["video_grid_thw"][0],
            "second_per_grid_ts": seconds,
        }

    def rows(self, modality: str, metadata: Metadata) -> int:
        key, merge = f"{modality}_grid_thw", int(self.model.config.vision_config.spatial_merge_size)
        frames, height, width = grid = _integers(metadata, key, count=3, least=1)
        if height % merge or width % merge:
            raise bad_request(key, f"height and width must be multiples of {merge}")
        if modality == "image" and frames != 1:
            raise bad_request(key, "an image has one frame")
        if modality == "video":
            seconds = metadata["second_per_grid_ts"].tolist()
            if len(seconds) != 1 or not 0 < seconds[0] <= 3600:
                raise bad_request("second_per_grid_ts", "needs one number, above 0 and up to 3600")
        return math.prod(grid) // (merge * merge)

    def placeholder(self, modality: str, metadata: Metadata) -> str:
        return str(getattr(self.processor, f"{modality}_token")) * self.rows(modality, metadata)

    def positions(self, ids: torch.Tensor, items: Sequence[tuple[str, Metadata]]) -> torch.Tensor:
        """M-RoPE: a time, a row and a column for each token."""
        grids: dict[str, list[torch.Tensor]] = {}
        for _, metadata in items:
            for key, value in metadata.items():
                grids.setdefault(key, []).append(value.squeeze(0))
        kinds = torch.tensor(self.processor.create_mm_token_type_ids(ids))
        return self.model.model.get_rope_index(ids, kinds, **grids)[0]


FAMILIES: Mapping[str, type[Family]] = {"idefics3": Idefics3, "qwen2_5_vl": Qwen25VL}


def _integers(metadata: Metadata, key: str, *, count: int, least: int) -> list[int]:
    values: list[Any] = metadata[key].tolist()
    if len(values) != count or not all(type(value) is int and value >= least for value in values):
        raise bad_request(key, f"needs {count} integers of at least {least}")
    return values
