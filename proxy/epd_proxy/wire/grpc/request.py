"""Adapts a GenerateRequest to the `Request` that the request path uses."""

import copy
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, Self

import filetype
import pybase64
from google.protobuf.message import DecodeError

from epd_proxy.config import Config
from epd_proxy.config.schema import Limits
from epd_proxy.errors import ProxyError, bad_request
from epd_proxy.wire.apis.base import OPENING_CHARACTERS, OPENING_TOKENS, Api
from epd_proxy.wire.body import Buffer, Json, dump, dumps, loads
from epd_proxy.wire.grpc.layout import put_layout
from epd_proxy.wire.grpc.messages import (
    MODALITIES,
    GenerateRequest,
    drop_transfer_params,
    drop_unknown_fields,
    field_sizes,
    from_struct,
    unknown_field,
)
from epd_proxy.wire.grpc.usage import GrpcMeter
from epd_proxy.wire.identity import embeds_uuid, lasting_name
from epd_proxy.wire.media import FRAMES_TYPE, UNKNOWN_TYPE, Media
from epd_proxy.wire.prefix import TokenIds
from epd_proxy.wire.request import Output, Request
from epd_proxy.wire.rewrite import Rewrite
from epd_proxy.wire.sanitise import INTERNAL_KEYS
from epd_proxy.wire.usage import Meter

_TEXT, _TOKEN_IDS, _MEDIA = 3, 4, 14  # Field numbers.
_MAX_OTHER_FIELDS = 4096
_MAX_OTHER_BYTES = 2**20
_MAX_OPTIONS_BYTES = 2**14  # Each value in the options is converted in Python.


class _Grpc(Api):
    engines = ("vllm",)
    takes_layout = True


_API = _Grpc()


class GrpcRequest(Request):
    def __init__(self, raw: bytes, request_id: str, config: Config) -> None:
        """`request_id` is used if the message has none."""
        try:
            _check_cost(raw, config.limits)
            message = self.message = GenerateRequest.FromString(raw)
        except DecodeError:
            raise ProxyError(400, "The message is not a GenerateRequest") from None
        super().__init__(_API, message.lora_name or message.model or None, len(raw))
        self.request_id: str = message.request_id or request_id
        message.request_id = self.request_id
        _check_known(message, raw)
        _sanitise(message)
        self._cache_salt = message.kv.cache_salt or None
        if message.media and not message.HasField("token_ids"):
            raise bad_request("media", "needs a token_ids prompt, with a marker for each item")
        self._places: dict[Media, int] = {}
        for index, item in enumerate(message.media):
            if media := _read_item(item, f"media[{index}]", config):
                media.index, self._places[media] = len(self._places), index
        self.media = list(self._places)
        # The message is in memory both parsed and serialised, and its media in base64 too.
        media_bytes = sum(len(media.data or b"") for media in self.media)
        self.memory = 2 * len(raw) + media_bytes + 4 * len(message.token_ids.ids)
        self.has_own_embeds = len(message.media) > len(self.media)
        if message.media_io_kwargs.ByteSize() > _MAX_OPTIONS_BYTES:
            raise bad_request("media_io_kwargs", "is over 16 KiB")
        try:
            io_options = from_struct(message.media_io_kwargs)
        except ValueError:
            raise bad_request("media_io_kwargs", "holds a value of no kind") from None
        # The Rust frontend and the encoders give a video with options different identifiers.
        self.can_use_encoders = not (
            io_options.get("video") and any(m.modality == "video" for m in self.media)
        )
        fields = {
            "model": message.lora_name or message.model,
            "media_io_kwargs": io_options,
            "priority": message.priority,
            "session_id": message.session_id,
        }
        self._set_encoder_fields({key: value for key, value in fields.items() if value})

    def copy(self) -> Self:
        other = copy.copy(self)
        other.message = copy.deepcopy(self.message)
        return other

    def can_hand_off(self) -> bool:
        return not (self.message.response.prompt_logprobs or self.message.kv.bypass_prefix_cache)

    def token_ids(self) -> Sequence[int] | None:
        message = self.message
        # An adapter that the encoder has loaded is encoded in a chat call, so there is no layout.
        has_tower = message.lora_name and message.lora_name == self.encoder_fields.get("model")
        return None if message.truncate_prompt_tokens or has_tower else list(message.token_ids.ids)

    def output_limit(self) -> int | None:
        return int(self.message.stopping.max_new_tokens) or None

    def priority(self) -> int:
        return int(self.message.priority)

    def drop_priority(self) -> None:
        super().drop_priority()
        self.message.priority = 0

    def set_cache_salt(self, salt: object) -> None:
        self._cache_salt = self.message.kv.cache_salt = salt

    def meter(self, *, is_running: bool, is_isolated: bool) -> Meter:
        return GrpcMeter()

    def body(self, rewrite: Rewrite | None, added: Json | None, output: Output) -> list[Buffer]:
        message = GenerateRequest()
        message.CopyFrom(self.message)
        if layout := rewrite and rewrite.layout:
            put_layout(message, layout)
        for media, index in () if layout else self._places.items():
            item = message.media[index]
            item.uuid = (rewrite and rewrite.raw_uuid(media)) or ""
            if media.data is not None and not item.HasField("raw_bytes"):
                item.data_uri = f"data:{media.mime};base64,{str(media.data, 'ascii')}"
        if output is not Output.AS_ASKED or "kv_transfer_params" in (added or ()):
            message.request_id = self._headers["X-Request-Id"]  # Pairs prefill with decode.
        for key, params in (added or {}).items():
            getattr(message.kv, key).update(params)
        if output is not Output.AS_ASKED:
            message.stopping.max_new_tokens, message.stopping.min_new_tokens = 1, 0
        if output is Output.EXACTLY_ONE_TOKEN:
            message.stopping.ignore_eos = True
            del message.stopping.stop_token_ids[:], message.stopping.stop_strings[:]
        return [message.SerializeToString()]

    def _session(self) -> object:
        return self.message.session_id or self._headers.get("X-Session-ID")

    def _prompt(self) -> list[Any]:
        message = self.message
        prompt = message.text or TokenIds(message.token_ids.ids)
        return [message.lora_name, self._cache_salt, *self.media, prompt]

    def _conversation(self, is_routed: bool) -> list[Buffer]:
        message = self.message
        if session := self._session():
            return dump(session)
        first = [lasting_name(media, is_routed) for media in self.media[:1]]
        tokens = message.token_ids.ids[:OPENING_TOKENS]
        return dump([message.text[:OPENING_CHARACTERS], tokens, first])

    def _name_embeds(self, scope: str, client_key: str) -> None:
        for item in self.message.media:
            if item.HasField("features"):
                features = item.features
                features.identifier = embeds_uuid(features.identifier, scope, client_key)
                if features.HasField("mm_hash"):
                    features.mm_hash = embeds_uuid(features.mm_hash, scope, client_key)
                item.uuid = ""


def _check_known(message: Any, raw: bytes) -> None:
    """Refuses unknown fields, since one that a later vLLM adds might steer a worker."""
    if drop_unknown_fields(message):
        where, number = unknown_field(GenerateRequest.FromString(raw)) or ("", 0)
        field = f"field {number}" if number else "a nested field"
        raise bad_request(where or "GenerateRequest", f"{field} is not known to the proxy")


def _sanitise(message: Any) -> None:
    if message.response.prompt_media:
        raise bad_request("response.prompt_media", "this field is the proxy's own")
    message.ClearField("kv_hints")
    if message.HasField("kv"):
        drop_transfer_params(message.kv)
    if message.HasField("extra_args_json"):
        try:
            given = loads(message.extra_args_json.encode()).items()
            message.extra_args_json = dumps({k: v for k, v in given if k not in INTERNAL_KEYS})
        except (ValueError, RecursionError, AttributeError):
            raise bad_request("extra_args_json", "expected a JSON object") from None


def _check_cost(raw: bytes, limits: Limits) -> None:
    """Refuses, unparsed, a message with so many fields that parsing would take seconds."""
    counts: Counter[int] = Counter()
    sizes: Counter[int] = Counter()
    for number, size in field_sizes(raw):
        kind = number if number in (_TEXT, _TOKEN_IDS, _MEDIA) else 0
        counts[_MEDIA if kind == _MEDIA else 0] += 1
        sizes[kind] += size
        if counts[_MEDIA] > limits.max_media_items:
            most = limits.max_media_items
            raise bad_request("media", f"more than {most} items (limits.max_media_items)")
        if counts[0] > _MAX_OTHER_FIELDS or sizes[0] > _MAX_OTHER_BYTES:
            raise ProxyError(400, "The message has over 1 MiB, or 4096 fields, beside its prompt")
    if sizes[_TEXT] + sizes[_TOKEN_IDS] > limits.max_text_bytes:
        raise ProxyError(413, "The prompt is too large (limits.max_text_bytes)")


def _read_item(item: Any, where: str, config: Config) -> Media | None:
    """The item as `Media`, or None if the client sent its own features."""
    source = item.WhichOneof("source")
    if item.modality not in MODALITIES:
        raise bad_request(where, "modality must be image, video or audio")
    if source is None:
        raise bad_request(where, "needs a source: url, data_uri or raw_bytes")
    if source == "features":
        if config.media.client_embeds != "allow":
            raise bad_request(where, "features need media.client_embeds: allow")
        return None
    modality = MODALITIES[item.modality]
    media = Media(where, modality, f"{modality}_url", {})
    if config.media.client_uuids == "trust":
        media.client_uuid = item.uuid or None
    if source == "raw_bytes":
        content = item.raw_bytes
        if not item.mime_type:
            item.mime_type = filetype.guess_mime(content[:8192]) or ""
        mime = item.mime_type.partition(";")[0].strip().lower()
        # Bytes are one file, never a list of frames.
        mime = UNKNOWN_TYPE if mime in ("", FRAMES_TYPE) else mime
        media.set_data(mime, memoryview(pybase64.b64encode(content)))
    elif re.match("https?:" if source == "url" else "data:", text := getattr(item, source), re.I):
        media.set_source(text)
        if source == "data_uri":
            item.data_uri = ""  # The Media object holds the data now.
    else:
        schemes = "http or https" if source == "url" else "data"
        raise bad_request(where, f"{source} must use the {schemes} scheme")
    return media
