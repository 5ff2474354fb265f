"""/inference/v1/generate: token ids in, with media in `content_parts`."""

from typing import Any

from epd_proxy.errors import bad_request
from epd_proxy.wire.apis.base import OPENING_TOKENS, Api
from epd_proxy.wire.apis.completions import plain_prompts
from epd_proxy.wire.body import Json
from epd_proxy.wire.encoder import OPTION_KEYS
from epd_proxy.wire.layout import Layout, features_of, token_part
from epd_proxy.wire.media import Media, Modality
from epd_proxy.wire.sanitise import Scan

_MODALITIES: dict[str, Modality] = {
    "image_url": "image",
    "video_url": "video",
    "audio_url": "audio",
}


class Generate(Api):
    path = "/inference/v1/generate"
    engines = ("vllm",)
    asks_for_usage = True
    takes_layout = True
    encoder_keys = ("model", *OPTION_KEYS, "priority")

    def scan(self, scan: Scan) -> None:
        tree = scan.body.tree
        if not isinstance(tree.get("sampling_params"), dict):
            raise bad_request("sampling_params", "expected an object")
        for key in ("return_prompt_features", "encode_media_fragment"):
            if tree.get(key):
                raise bad_request(key, "this field is the proxy's own")
        if tree.get("features") is not None:
            scan.features(tree["features"])
        parts = tree.get("content_parts") or []
        if not isinstance(parts, list) or not all(isinstance(part, dict) for part in parts):
            raise bad_request("content_parts", "expected a list of objects")
        for index, part in enumerate(parts):
            where, kind = f"content_parts[{index}]", str(part.get("type"))
            if kind == "input_audio":
                scan.part(parts, index, where)
                continue
            if kind not in _MODALITIES:
                scan.non_media_part(part, where)
                continue
            media = Media(where, _MODALITIES[kind], kind, part)
            if source := scan.source(part.pop("url", None), f"{where}.url"):
                media.set_source(source)
            scan.add(parts, index, media)

    def opening(self, tree: Json) -> list[Any]:
        tokens, parts = tree.get("token_ids"), tree.get("content_parts") or []
        return [tokens[:OPENING_TOKENS] if isinstance(tokens, list) else None, parts[:1]]

    def prompt(self, tree: Json) -> list[Any]:
        # We do not know where the media is among the ids. Assuming it is first is safer.
        return [*(tree.get("content_parts") or ()), *plain_prompts(tree.get("token_ids"))]

    def raw_part(self, media: Media, uuid: str | None) -> Json:
        return token_part(media, uuid)

    def with_layout(self, tree: Json, layout: Layout) -> Json:
        kept = {key: tree[key] for key in tree if key not in ("content_parts", *OPTION_KEYS)}
        return kept | {"token_ids": layout.token_ids, "features": features_of(layout)}

    def can_hand_off(self, tree: Json) -> bool:
        return super().can_hand_off(tree["sampling_params"])

    def output_limit(self, tree: Json) -> int | None:
        return super().output_limit(tree["sampling_params"])

    def without_stops(self, tree: Json) -> Json:
        return {**tree, "sampling_params": super().without_stops(tree["sampling_params"])}

    def for_prefill(self, tree: Json) -> Json:
        sampling = {**tree["sampling_params"], "max_tokens": 1}
        sampling.pop("min_tokens", None)
        return {**self.unstreamed(tree), "sampling_params": sampling}


APIS = [Generate()]
