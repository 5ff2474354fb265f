"""A client's request in any protocol: parsed, cleaned, and unaltered once its media is named."""

import os
from enum import Enum, auto
from typing import Protocol

from epd_proxy.config.schema import FleetConfig
from epd_proxy.errors import ProxyError, bad_request
from epd_proxy.wire.apis import Api
from epd_proxy.wire.body import Buffer, Json, dumps
from epd_proxy.wire.encoder import OPTION_KEYS
from epd_proxy.wire.identity import digest, media_uuid, scope_of
from epd_proxy.wire.media import Media

_MAX_COPIED_BYTES = 64 * 1024


class Leg(Enum):
    WHOLE = auto()  # with the client's own limits
    PREFILL = auto()
    PREFILL_TO_LENGTH = auto()  # Mooncake keeps its blocks only if nothing else ends the request


class Rewrite(Protocol):
    def embeds_part(self, media: Media) -> Json | None:
        """None if it goes raw."""

    def raw_uuid(self, media: Media) -> str | None: ...


class Request:
    def __init__(self, api: Api, model: object, size: int) -> None:
        if not isinstance(model, str | None):
            raise bad_request("model", "expected a string")
        self.api = api
        self.model = model
        self.size = size
        self.headers: dict[str, str] = {}  # that its body needs
        self.media: list[Media] = []
        self.encoder_fields: Json = {}
        self.partitions: dict[Media, tuple[int, int]] = {}
        self._cache_salt: object = None
        self._session: object = None
        self._is_for_sglang = False

    def body(self, rewrite: Rewrite, added: Json, leg: Leg) -> list[Buffer]:
        raise NotImplementedError

    def can_hand_off(self) -> bool:
        return False

    def bind_to(self, fleet: FleetConfig) -> None:
        if fleet.engine not in self.api.engines:
            raise ProxyError(404, f"This model is served by {fleet.engine}, which lacks this API")
        self._is_for_sglang = fleet.engine == "sglang"
        for media in self.media if self._is_for_sglang else ():
            if media.is_reference:
                raise bad_request(media.where, "SGLang cannot find media by a uuid")
            if media.is_file:  # no setting of SGLang's confines them
                raise bad_request(media.where, "file: URLs are not passed to SGLang")

    def name_media(self, fleet: str, epoch: str, client_key: str) -> None:
        if not (self.media or self._has_embeds()):
            return
        model = self.encoder_fields.get("model") or ""
        scope, nonce = scope_of(fleet, model, epoch, self._cache_salt), ""
        for media in self.media:
            if media.data is None:
                nonce = nonce or os.urandom(16).hex()
            media.uuid = media_uuid(media, scope, client_key, nonce)
        self._name_embeds(scope, client_key)

    def shows_uuid(self, media: Media) -> bool:
        """Whether raw media may carry a uuid. A worker's download may differ from another's."""
        return self.api.takes_uuid and media.has_stable_uuid and not self._is_for_sglang

    def options_digest(self) -> str:
        """Stands for the options that make one media item give another embedding."""
        if not self.api.takes_uuid:
            return "hashed by the workers"  # which gives it another identifier
        if self.encoder_fields.keys().isdisjoint(OPTION_KEYS):
            return ""
        options = [self.encoder_fields.get(key) or None for key in OPTION_KEYS]
        return digest(dumps(options)) if any(options) else ""

    def conversation_key(self, session_header: str | None) -> str | None:
        session = self._session or session_header
        return digest(dumps(session)) if session else self._opening_key()

    def _opening_key(self) -> str | None:
        return None

    def _has_embeds(self) -> bool:
        return False

    def _name_embeds(self, scope: str, client_key: str) -> None:
        """Replace the names that the client gave its own embeddings."""

    def _set_encoder_fields(self, fields: Json) -> None:
        if len(self.media) > 1 and len(dumps(fields)) > _MAX_COPIED_BYTES:
            largest = max(fields, key=lambda key: len(dumps(fields[key])))
            raise bad_request(largest, "too large to copy into every encoder call (64 KiB in all)")
        self.encoder_fields = fields
