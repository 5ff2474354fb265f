"""Finds a request's media, and keeps clients from speaking the workers' internal protocol.

It looks where vLLM looks and decides as vLLM does (chat_utils/chat_message.py in 0.35): once a
part has a uuid, or no type, the keys that are present settle its kind.
"""

import re
from typing import Any

from epd_proxy.config import Config
from epd_proxy.errors import bad_request
from epd_proxy.wire.body import Body, Json, dumps, loads_object
from epd_proxy.wire.media import Media, Modality

# In the order that vLLM tests them.
_MEDIA_KEYS: dict[str, Modality] = {
    "image_url": "image",
    "audio_url": "audio",
    "input_audio": "audio",
    "video_url": "video",
}
_MEDIA_TYPES = {key: key for key in _MEDIA_KEYS} | {"input_image": "image_url"}
_EMBEDS_KEYS = ("image_pil", "image_embeds", "audio_embeds", "video_embeds")
_TRANSFER_KEYS = ("ec_transfer_params", "kv_transfer_params")
_INTERNAL_KEYS = frozenset(
    {
        *_TRANSFER_KEYS,
        *("bootstrap_host", "bootstrap_port", "bootstrap_room"),
        *("data_parallel_rank", "routed_dp_rank", "disagg_prefill_dp_rank"),
    }
)
_FILLED_TRANSFER_KEY = re.compile(rb'_transfer_params"\s*:\s*[^n\s]')
_AUDIO_FORMAT = re.compile(r"[\w.+-]{0,32}", flags=re.ASCII)


class Scan:
    """One pass over a body. An API's module shows it each place where workers read parts."""

    def __init__(self, body: Body, config: Config) -> None:
        self.body = body
        self.media: list[Media] = []
        self.embeds: list[Json] = []  # clients' own embeddings, where allowed
        self.videos: list[Media | None] = []  # in order; None for a client's own embeddings
        self.changed = False
        self._rules = config.media
        self._max_items = config.limits.max_media_items
        self._found: list[tuple[Any, str | int, Media]] = []
        sampling = body.tree.get("sampling_params")
        extra_args = sampling.get("extra_args") if isinstance(sampling, dict) else None
        for fields in (body.tree, body.tree.get("vllm_xargs"), extra_args):
            if isinstance(fields, dict) and not _INTERNAL_KEYS.isdisjoint(fields):
                for key in _INTERNAL_KEYS:
                    fields.pop(key, None)
                self.changed = True

    def parts(self, parts: list[Any], where: str) -> None:
        for index, part in enumerate(parts):
            if isinstance(part, dict) and (
                part.get("type") != "text" or len(part) > 2 or "text" not in part
            ):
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
            self._drop_uuid(part)
        else:
            self.add(parent, slot, self._chat_media(part, key, where))

    def non_media_part(self, part: Json, where: str) -> None:
        if not self._holds_embeds(part, where):
            self._drop_uuid(part)

    def _holds_embeds(self, part: Json, where: str) -> bool:
        kind = part.get("type")
        if kind not in _EMBEDS_KEYS and part.keys().isdisjoint(_EMBEDS_KEYS):
            return False
        present = [key for key in _EMBEDS_KEYS if key in part]
        is_typed = kind is not None and kind not in _EMBEDS_KEYS and part.get("uuid") is None
        if is_typed and all(part[key] is None for key in present):
            for key in present:  # from a client that writes out every optional field
                del part[key]
            self.changed = True
            return False
        self._client_embeds(part, present[0] if present else str(kind), where)
        return True

    def _drop_uuid(self, part: Json) -> None:
        if "uuid" in part:
            del part["uuid"]
            self.changed = True

    def add(self, parent: Any, slot: str | int, media: Media) -> None:
        """Record `media`, whose source is set, as standing at `parent[slot]`."""
        uuid = media.part.pop("uuid", None)
        if uuid is not None and self._rules.client_uuids == "trust":
            media.client_uuid = self.text(str(uuid))
        if media.is_reference and media.client_uuid is None:
            raise bad_request(
                media.where,
                "the part holds no media"
                + ("" if uuid is None else ", and a uuid alone needs media.client_uuids: trust"),
            )
        self._count(media.where)
        media.index = len(self.media)
        self.media.append(media)
        self._found.append((parent, slot, media))
        if media.modality == "video":
            self.videos.append(media)

    def source(self, value: object, where: str) -> str | memoryview | None:
        """The string that a part's URL or data field holds, if any."""
        if value is None or value == "":
            return None
        if not isinstance(value, str):
            raise bad_request(where, "expected a string")
        return self.body.claim(value) or value

    def text(self, value: str) -> str:
        view = self.body.claim(value)
        return value if view is None else str(view, "utf-8", "replace")

    def finish(self) -> None:
        self.body.restore_unclaimed()
        for parent, slot, media in self._found:
            parent[slot] = media

    def _count(self, where: str) -> None:
        if len(self.media) + len(self.embeds) >= self._max_items:
            raise bad_request(
                where, f"more than {self._max_items} media items (limits.max_media_items)"
            )

    def _chat_media(self, part: Json, key: str, where: str) -> Media:
        media = Media(where, _MEDIA_KEYS[key], key, part)
        for other in _MEDIA_KEYS:
            if other != key:
                part.pop(other, None)
        holder, field = part.get(key), "data" if key == "input_audio" else "url"
        if isinstance(holder, dict):
            media.holder = holder
            source = self.source(holder.get(field), f"{where}.{key}.{field}")
            holder[field] = None
        elif key == "input_audio" and holder is not None:
            raise bad_request(f"{where}.{key}", "expected an object with data and format")
        else:
            source = self.source(holder, f"{where}.{key}")
            part[key] = None
        if source is not None and key == "input_audio":
            audio_format = media.holder.get("format", "")
            if not (isinstance(audio_format, str) and _AUDIO_FORMAT.fullmatch(audio_format)):
                raise bad_request(f"{where}.{key}.format", "expected a name like wav or mp3")
            media.set_data(f"audio/{audio_format}", source)
        elif source is not None:
            media.set_source(source)
        return media

    def _client_embeds(self, part: Json, key: str, where: str) -> None:
        if self._rules.client_embeds != "allow":
            raise bad_request(f"{where}.{key}", "embeddings need media.client_embeds: allow")
        if any(part.get(media_key) is not None for media_key in _MEDIA_KEYS):
            raise bad_request(where, "a part holds either media or embeddings, not both")
        for media_key in _MEDIA_KEYS:
            part.pop(media_key, None)
        self._count(where)
        self.embeds.append(part)
        if "video_embeds" in part:
            self.videos.append(None)
        self.changed = True


def holds_transfer_params(reply: bytes) -> bool:
    return _FILLED_TRANSFER_KEY.search(reply) is not None


def scrub_reply(reply: bytes) -> bytes:
    """Null the transfer parameters of a JSON reply, since they hold workers' addresses."""
    if not holds_transfer_params(reply):
        return reply
    tree = loads_object(reply)
    filled = [
        (fields, key)
        for fields in (tree, tree.get("response"), tree.get("message"))
        if isinstance(fields, dict)
        for key in _TRANSFER_KEYS
        if fields.get(key) is not None
    ]
    for fields, key in filled:
        fields[key] = None
    return dumps(tree) if filled else reply
