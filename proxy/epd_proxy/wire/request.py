"""A client's request: parsed once, cleaned, and never altered after its media is named."""

import os
from collections.abc import Callable

from epd_proxy.config import Config
from epd_proxy.errors import bad_request
from epd_proxy.wire.apis import Api
from epd_proxy.wire.body import Body, Buffer, Json, dump, dumps
from epd_proxy.wire.encoder import OPTION_KEYS, video_partitions
from epd_proxy.wire.identity import digest, embeds_uuid, media_uuid
from epd_proxy.wire.media import Media
from epd_proxy.wire.sanitise import Scan

_SENT_TO_ENCODERS = ("model", *OPTION_KEYS, "priority", "session_id")
_MAX_COPIED_BYTES = 64 * 1024


class Request:
    def __init__(self, api: Api, raw: bytes, config: Config) -> None:
        body = Body(raw, config.limits)
        scan = Scan(body, config)
        api.scan(scan)
        scan.finish()
        self.api = api
        self.tree = tree = body.tree
        self.media = scan.media
        self.model: str | None = tree.get("model")
        if not isinstance(self.model, str | None):
            raise bad_request("model", "expected a string")
        self.encoder_fields = {key: tree[key] for key in _SENT_TO_ENCODERS if key in tree}
        if len(self.media) > 1 and len(dumps(self.encoder_fields)) > _MAX_COPIED_BYTES:
            largest = max(self.encoder_fields, key=lambda key: len(dumps(tree[key])))
            raise bad_request(largest, "too large to copy into every encoder call (64 KiB in all)")
        self.partitions = video_partitions(self.encoder_fields, scan.videos)
        self._embeds = scan.embeds
        self._unchanged = None if scan.changed or scan.media else body.raw

    def name_media(self, fleet: str, epoch: str, client_key: str) -> None:
        if not (self.media or self._embeds):
            return
        scope = digest(fleet, self.model or "", epoch, dumps(self.tree.get("cache_salt")))
        nonce = os.urandom(16).hex()
        for media in self.media:
            media.uuid = media_uuid(media, scope, client_key, nonce)
        for part in self._embeds:
            if part.get("uuid") is not None:
                part["uuid"] = embeds_uuid(str(part["uuid"]), scope, client_key)

    def options_digest(self) -> str:
        """Stands for the options that make one media item give another embedding."""
        options = [self.encoder_fields.get(key) or None for key in OPTION_KEYS]
        return digest(dumps(options)) if any(options) else ""

    def conversation_key(self, session_header: str | None) -> str:
        tree = self.tree
        session = tree.get("session_id") or session_header or tree.get("prompt_cache_key")
        if session:
            return digest(dumps(session))
        # A forwarded URL's uuid is new in every turn.
        return digest(*dump(self.api.opening(tree), lambda m: m.url or m.uuid))

    def body(self, render: Callable[[Media], Json], added: Json, *, prefill: bool) -> list[Buffer]:
        if self._unchanged is not None and not (added or prefill):
            return [self._unchanged]
        tree = self.api.for_prefill(self.tree) if prefill else self.tree
        return dump({**tree, **added}, render)
