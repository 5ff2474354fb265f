"""A client's request: parsed once, cleaned, and never altered after its media is named."""

import os
from collections.abc import Callable
from typing import Any

from epd_proxy.config import Config
from epd_proxy.errors import bad_request
from epd_proxy.wire.apis import Api
from epd_proxy.wire.body import Body, Buffer, Json, dump, dumps
from epd_proxy.wire.encoder import OPTION_KEYS, video_partitions
from epd_proxy.wire.form import Form
from epd_proxy.wire.identity import digest, embeds_uuid, media_uuid
from epd_proxy.wire.media import Media
from epd_proxy.wire.sanitise import Scan

_MAX_COPIED_BYTES = 64 * 1024


class Request:
    def __init__(self, api: Api, raw: bytes, content_type: str, config: Config) -> None:
        self.api = api
        self.headers: dict[str, str] = {}  # that its body needs
        self.tree: Json = {}
        self.media: list[Media] = []
        self.encoder_fields: Json = {}
        self.partitions: dict[Media, tuple[int, int]] = {}
        self._embeds_names: list[tuple[Any, str | int]] = []
        self._ready: list[Buffer] | None = None  # the body, if it needs no rewriting
        if api.is_form:
            form = Form(raw, content_type)
            self.tree["model"], self._ready = form.model, form.pieces
            self.headers["Content-Type"] = form.content_type
        else:
            self._read_json(Body(raw, config.limits), config)
        self.model: str | None = self.tree.get("model")
        if not isinstance(self.model, str | None):
            raise bad_request("model", "expected a string")

    def _read_json(self, body: Body, config: Config) -> None:
        scan = Scan(body, config, takes_uuid=self.api.takes_uuid)
        self.api.scan(scan)
        scan.finish()
        self.tree, self.media, self._embeds_names = body.tree, scan.media, scan.embeds_names
        if not (scan.changed or scan.media):
            self._ready = [body.raw]
        fields = {key: body.tree[key] for key in self.api.encoder_keys if key in body.tree}
        if len(self.media) > 1 and len(dumps(fields)) > _MAX_COPIED_BYTES:
            largest = max(fields, key=lambda key: len(dumps(fields[key])))
            raise bad_request(largest, "too large to copy into every encoder call (64 KiB in all)")
        self.encoder_fields, self.partitions = fields, video_partitions(fields, scan.videos)

    def name_media(self, fleet: str, epoch: str, client_key: str) -> None:
        if not (self.media or self._embeds_names):
            return
        scope = digest(fleet, self.model or "", epoch, dumps(self.tree.get("cache_salt")))
        nonce = os.urandom(16).hex()
        for media in self.media:
            media.uuid = media_uuid(media, scope, client_key, nonce)
        for parent, slot in self._embeds_names:
            parent[slot] = embeds_uuid(str(parent[slot]), scope, client_key)

    def shows_uuid(self, media: Media) -> bool:
        """Whether raw media may carry a uuid. A worker's download may differ from another's."""
        return self.api.takes_uuid and media.has_stable_uuid

    def options_digest(self) -> str:
        """Stands for the options that make one media item give another embedding."""
        if not self.api.takes_uuid:
            return "hashed by the workers"  # which gives it another identifier
        options = [self.encoder_fields.get(key) or None for key in OPTION_KEYS]
        return digest(dumps(options)) if any(options) else ""

    def conversation_key(self, session_header: str | None) -> str | None:
        tree = self.tree
        session = tree.get("session_id") or session_header or tree.get("prompt_cache_key")
        if session:
            return digest(dumps(session))
        opening = self.api.opening(tree)
        # A forwarded URL's uuid is new in every turn.
        return None if opening is None else digest(*dump(opening, lambda m: m.url or m.uuid))

    def body(self, render: Callable[[Media], Json], added: Json, *, prefill: bool) -> list[Buffer]:
        if self._ready is not None and not (added or prefill):
            return self._ready
        tree = self.api.for_prefill(self.tree) if prefill else self.tree
        return dump({**tree, **added}, render)
