"""A request with a JSON body."""

from epd_proxy.config import Config
from epd_proxy.wire.apis import Api
from epd_proxy.wire.body import Body, Buffer, Json, dump
from epd_proxy.wire.encoder import video_partitions
from epd_proxy.wire.identity import digest, embeds_uuid
from epd_proxy.wire.media import Media
from epd_proxy.wire.request import Leg, Request, Rewrite
from epd_proxy.wire.sanitise import Scan


class JsonRequest(Request):
    def __init__(self, api: Api, raw: bytes, config: Config) -> None:
        body = Body(raw, config.limits)
        scan = Scan(body, config, takes_uuid=api.takes_uuid)
        api.scan(scan)
        scan.finish()
        tree = self._tree = body.tree
        super().__init__(api, tree.get("model"), len(raw))
        self.media, self._embeds_names = scan.media, scan.embeds_names
        self._unchanged = None if scan.changed or scan.media else body.raw
        self._cache_salt, self._session = tree.get("cache_salt"), tree.get("session_id")
        self._set_encoder_fields({key: tree[key] for key in api.encoder_keys if key in tree})
        self.partitions = video_partitions(self.encoder_fields, scan.videos)

    def can_hand_off(self) -> bool:
        return self.api.can_hand_off(self._tree)

    def body(self, rewrite: Rewrite, added: Json, leg: Leg) -> list[Buffer]:
        if self._unchanged is not None and not added:
            return [self._unchanged]

        def render(media: Media) -> object:
            return rewrite.embeds_part(media) or self.api.raw_part(media, rewrite.raw_uuid(media))

        tree = self._tree if leg is Leg.WHOLE else self.api.for_prefill(self._tree)
        if leg is Leg.PREFILL_TO_LENGTH:
            tree = self.api.without_stops(tree)
        return dump({**tree, **added}, render)

    def conversation_key(self, session_header: str | None) -> str | None:
        return super().conversation_key(session_header or self._tree.get("prompt_cache_key"))

    def _opening_key(self) -> str | None:
        opening, names = self.api.opening(self._tree), []
        if not opening:
            return None

        def name(media: Media) -> str:
            names.append(media.url or media.uuid)  # a forwarded URL's uuid is new in every turn
            return names[-1]

        # SGLang's servers fetch embeddings themselves, so there a picture keeps to one of them.
        if self._is_for_sglang and dump(opening[-1], name) and names:
            return digest(names[0])
        return digest(*dump(opening, name))

    def _has_embeds(self) -> bool:
        return bool(self._embeds_names)

    def _name_embeds(self, scope: str, client_key: str) -> None:
        for parent, slot in self._embeds_names:
            parent[slot] = embeds_uuid(str(parent[slot]), scope, client_key)
