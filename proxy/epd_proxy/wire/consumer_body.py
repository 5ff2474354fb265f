"""The request as prefill and decode workers get it on one try."""

from collections.abc import Mapping

from epd_proxy.wire.body import Buffer, Json
from epd_proxy.wire.encoder import Encoding
from epd_proxy.wire.media import Media
from epd_proxy.wire.prefill import HOLD_FOR_DECODE
from epd_proxy.wire.request import Request
from epd_proxy.wire.rewrite import Form, Forms, ec_transfer_params, embeds_part


class ConsumerBody:
    def __init__(
        self,
        request: Request,
        encodings: Mapping[Media, Encoding],
        forms: Forms,
        transfer_ids: Mapping[Media, list[str]],
    ) -> None:
        self._request = request
        self._encodings = encodings
        self.forms = forms
        # Under Mooncake, a consumer that is given any handle awaits a push for every item.
        self.has_handles = bool(encodings) and not (
            transfer_ids and any(map(self._misses_its_push, encodings))
        )
        params = ec_transfer_params(encodings, transfer_ids) if self.has_handles else {}
        self._handles = {"ec_transfer_params": params} if params else {}

    def for_prefill(self) -> list[Buffer]:
        added = {**self._handles, "kv_transfer_params": HOLD_FOR_DECODE}
        return self._request.body(self._render, added, prefill=True)

    def for_decode(self, handoff: Json | None) -> list[Buffer]:
        # After a prefill the decoder needs no embedding, and would warn about the handles.
        added = {"kv_transfer_params": handoff} if handoff else self._handles
        return self._request.body(self._render, added, prefill=False)

    def _render(self, media: Media) -> Json:
        encoding = self._encodings.get(media)
        if encoding is not None and self.forms[media.modality] is not Form.RAW:
            return embeds_part(media, encoding, self.forms[media.modality])
        uuid = media.uuid if encoding is None else encoding.uuid
        return self._request.api.raw_part(media, uuid if self._request.shows_uuid(media) else None)

    def _misses_its_push(self, media: Media) -> bool:
        encoding = self._encodings[media]
        loses_uuid = self.forms[media.modality] is Form.RAW and not self._request.shows_uuid(media)
        return not encoding.features or (loses_uuid and encoding.uuid is not None)
