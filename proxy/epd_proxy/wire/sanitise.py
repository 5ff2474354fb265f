"""Finds a request's media, and keeps clients from speaking the workers' internal protocol.

It looks where vLLM looks and decides as vLLM does (chat_utils/chat_message.py in 0.35). If a part
has a uuid, or has no type, the keys that are present decide its kind.
"""

from collections.abc import Callable
from typing import Any

from epd_proxy.config import Config
from epd_proxy.errors import bad_request
from epd_proxy.wire.body import Body, Json
from epd_proxy.wire.client_tensors import check_media_embeds, check_prompt_embeds
from epd_proxy.wire.media import Media, Modality
from epd_proxy.wire.replies import TRANSFER_KEYS

# vLLM tests the keys in this order.
_MEDIA_KEYS: dict[str, Modality] = {
    "image_url": "image",
    "audio_url": "audio",
    "input_audio": "audio",
    "video_url": "video",
}
_MEDIA_TYPES = {key: key for key in _MEDIA_KEYS} | {"input_image": "image_url"}
_EMBEDS_KEYS = ("image_pil", "image_embeds", "audio_embeds", "video_embeds")
INTERNAL_KEYS = frozenset(
    {
        *TRANSFER_KEYS,
        *("bootstrap_host", "bootstrap_port", "bootstrap_room"),
        *("bootstrap_pair_key", "decode_tp_size", "http_worker_ipc", "encoder_urls"),
        *("encoder_handoff", "kv_hints", "lora_id", "received_time"),
        *("num_items_assigned", "need_wait_for_mm_inputs", "mm_hashes", "mm_content_hashes"),
        *("data_parallel_rank", "routed_dp_rank", "disagg_prefill_dp_rank"),
    }
)
_MAX_UUID_BYTES = 2**20
_WORTH_A_LOOK = INTERNAL_KEYS | {"vllm_xargs", "sampling_params"}


class Scan:
    """One pass over a body. An API's module shows it each place where workers read parts."""

    def __init__(self, body: Body, config: Config, takes_uuid: bool) -> None:
        self.body = body
        self.media: list[Media] = []
        # The places where the client names its own embeddings.
        self.embeds_names: list[tuple[Any, str | int]] = []
        # Every video in order, with None for one that the client sent as embeddings.
        self.videos: list[Media | None] = []
        self.changed = False
        self._config = config
        self._takes_uuid = takes_uuid
        self._items = 0
        self._checks: list[Callable[[], None]] = []  # These run after long strings are restored.
        self._found: list[tuple[Any, str | int, Media]] = []
        if not _WORTH_A_LOOK.isdisjoint(body.tree):
            self._drop_internal_keys(body.tree)

    def _drop_internal_keys(self, tree: Json) -> None:
        sampling = tree.get("sampling_params")
        extra_args = sampling.get("extra_args") if isinstance(sampling, dict) else None
        for fields in (tree, tree.get("vllm_xargs"), extra_args):
            if isinstance(fields, dict) and not INTERNAL_KEYS.isdisjoint(fields):
                for key in INTERNAL_KEYS:
                    fields.pop(key, None)
                self.changed = True

    def parts(self, parts: list[Any], where: str) -> None:
        for index, part in enumerate(parts):
            # Nearly every part is text or an inline picture, with no key that needs a closer look.
            if type(part) is not dict:
                continue
            kind = part.get("type") if len(part) == 2 else None
            if kind == "text" and "text" in part:
                continue
            wrapper = part.get("image_url") if kind == "image_url" else None
            url = wrapper.get("url") if type(wrapper) is dict and len(wrapper) == 1 else None
            if type(url) is str and url in self.body.lifted:
                media = Media(f"{where}[{index}]", "image", "image_url", part)
                media.set_source(self.body.lifted.pop(url))
                self._record(parts, index, media)
            else:
                self.part(parts, index, f"{where}[{index}]")

    def part(self, parent: Any, slot: str | int, where: str) -> None:
        part: Json = parent[slot]
        kind = part.get("type")
        if self._holds_embeds(part, where):
            return
        if kind is None or part.get("uuid") is not None:
            # vLLM would take the first key even if it is null; the client means the filled one.
            present = [key for key in _MEDIA_KEYS if key in part]
            key = next((key for key in present if part[key] is not None), None)
            key = key or _MEDIA_TYPES.get(str(kind)) or next(iter(present), None)
        else:
            key = _MEDIA_TYPES.get(str(kind))
        if key is None:
            self._other_part(part, where)
        else:
            self.add(parent, slot, self._chat_media(part, key, where))

    def non_media_part(self, part: Json, where: str) -> None:
        if not self._holds_embeds(part, where):
            self._other_part(part, where)

    def prompt_embeds(self, parent: Any, slot: str | int, where: str) -> None:
        self._count(where)
        self._checks.append(lambda: check_prompt_embeds(parent[slot], where))

    def features(self, features: Any) -> None:
        """Checks media that the client has preprocessed itself and named with its own hashes."""
        self.require_embeds_allowed("features")
        hashes = features.get("mm_hashes") if isinstance(features, dict) else None
        for names in hashes.values() if isinstance(hashes, dict) else ():
            for index in range(len(names)) if isinstance(names, list) else ():
                self._count("features")
                self.embeds_names.append((names, index))
        self.changed = True

    def _holds_embeds(self, part: Json, where: str) -> bool:
        kind = part.get("type")
        if kind not in _EMBEDS_KEYS and part.keys().isdisjoint(_EMBEDS_KEYS):
            return False
        present = [key for key in _EMBEDS_KEYS if key in part]
        is_typed = kind is not None and kind not in _EMBEDS_KEYS and part.get("uuid") is None
        if is_typed and all(part[key] is None for key in present):
            for key in present:  # Some clients write out every optional field as null.
                del part[key]
            self.changed = True
            return False
        self._client_embeds(part, present[0] if present else str(kind), where)
        return True

    def _other_part(self, part: Json, where: str) -> None:
        if part.get("type") == "prompt_embeds" or (
            part.get("type") is None and "prompt_embeds" in part
        ):
            part.setdefault("data", None)
            self.prompt_embeds(part, "data", f"{where}.data")
        if "uuid" in part:
            del part["uuid"]
            self.changed = True

    def add(self, parent: Any, slot: str | int, media: Media) -> None:
        """Records `media`, whose source is already set, as the part at `parent[slot]`."""
        uuid = media.part.pop("uuid", None)
        media.wrapper.pop("content_hash", None)  # SGLang may trust it in place of the media
        if uuid is not None and self._takes_uuid and self._config.media.client_uuids == "trust":
            media.client_uuid = self.text(str(uuid))
        if media.is_reference and media.client_uuid is None:
            raise bad_request(
                media.where,
                "the part holds no media"
                + ("" if uuid is None else ", and a uuid alone needs media.client_uuids: trust"),
            )
        self._record(parent, slot, media)
        if media.modality == "video":
            self.videos.append(media)

    def _record(self, parent: Any, slot: str | int, media: Media) -> None:
        self._count(media.where)
        media.index = len(self.media)
        self.media.append(media)
        self._found.append((parent, slot, media))

    def source(self, value: object, where: str) -> str | memoryview | None:
        """The string that a part's URL or data field holds, if any."""
        if value is None or value == "":
            return None
        if not isinstance(value, str):
            raise bad_request(where, "expected a string")
        return self.body.claim(value) or value

    def is_inline(self, value: object) -> bool:
        if not isinstance(value, str):
            return False
        return value.startswith("data:") or self.body.lifted.get(value, b"")[:5] == b"data:"

    def text(self, value: str) -> str:
        view = self.body.claim(value)
        if len(view or value) > _MAX_UUID_BYTES:
            raise bad_request("uuid", "is too long")
        return value if view is None else str(view, "utf-8", "replace")

    def finish(self) -> None:
        if self.body.lifted:
            self.body.restore_unclaimed()
        for check in self._checks:
            check()
        for parent, slot, media in self._found:
            parent[slot] = media

    def _count(self, where: str) -> None:
        self._items += 1
        if self._items > (most := self._config.limits.max_media_items):
            raise bad_request(where, f"more than {most} media items (limits.max_media_items)")

    def _chat_media(self, part: Json, key: str, where: str) -> Media:
        media = Media(where, _MEDIA_KEYS[key], key, part)
        # Once the part has our uuid, any of these keys would decide its kind.
        for other in (*_MEDIA_KEYS, "prompt_embeds"):
            if other != key:
                part.pop(other, None)
        wrapper, field = part.get(key), "data" if key == "input_audio" else "url"
        if isinstance(wrapper, dict):
            media.wrapper = wrapper
            source = self.source(wrapper.get(field), f"{where}.{key}.{field}")
            wrapper[field] = None
        elif key == "input_audio" and wrapper is not None:
            raise bad_request(f"{where}.{key}", "expected an object with data and format")
        else:
            source = self.source(wrapper, f"{where}.{key}")
            part[key] = None
        if source is not None and key == "input_audio":
            media.set_data(f"audio/{media.wrapper.get('format', '')}", source)
        elif source is not None:
            media.set_source(source)
        return media

    def require_embeds_allowed(self, where: str) -> None:
        if self._config.media.client_embeds != "allow":
            raise bad_request(where, "embeddings need media.client_embeds: allow")

    def _client_embeds(self, part: Json, key: str, where: str) -> None:
        self.require_embeds_allowed(f"{where}.{key}")
        if any(part.get(media_key) is not None for media_key in _MEDIA_KEYS):
            raise bad_request(where, "a part holds either media or embeddings, not both")
        for media_key in _MEDIA_KEYS:
            part.pop(media_key, None)
        self._count(where)
        if part.get("uuid") is not None:
            self.embeds_names.append((part, "uuid"))
        self._checks.append(lambda: _check_embeds_part(part, where))
        if "video_embeds" in part:
            self.videos.append(None)
        self.changed = True


def _check_embeds_part(part: Json, where: str) -> None:
    if part.get("image_pil") is not None:
        raise bad_request(f"{where}.image_pil", "cannot be sent as JSON; use image_url")
    for key in _EMBEDS_KEYS:
        check_media_embeds(part.get(key), key, f"{where}.{key}")
    if part.get("type") == "prompt_embeds":
        check_prompt_embeds(part.get("data"), f"{where}.data")
