"""The request as prefill and decode workers get it on one try."""

from collections.abc import Mapping

from epd_proxy.wire.body import Buffer, Json
from epd_proxy.wire.encoder import Encoding
from epd_proxy.wire.media import Media, Modality
from epd_proxy.wire.request import Leg, Request
from epd_proxy.wire.rewrite import Form, Forms, ec_transfer_params, embeds_part


class ConsumerBody:
    def __init__(
        self,
        request: Request,
        encodings: Mapping[Media, Encoding],
        forms: Forms,
        transfer_ids: Mapping[Media, list[str]],
        *,
        shuns_store: bool = False,
    ) -> None:
        self._shuns_store = shuns_store  # as when what is stored under our uuids has failed
        self._request = request
        self._encodings = encodings
        self.forms = forms
        # Under Mooncake, a consumer that is given any handle awaits a push for every item.
        self.has_handles = bool(encodings) and not (
            transfer_ids and any(map(self._misses_its_push, encodings))
        )
        params = ec_transfer_params(encodings, transfer_ids) if self.has_handles else {}
        self._handles = {"ec_transfer_params": params} if params else {}

    def for_prefill(self, leg: Leg, fields: Json) -> list[Buffer]:
        return self._request.body(self, {**self._handles, **fields}, leg)

    def for_decode(self, handoff: Json | None) -> list[Buffer]:
        # After a prefill the decoder needs no embedding, and would warn about the handles.
        return self._request.body(self, handoff or self._handles, Leg.WHOLE)

    def embeds_part(self, media: Media) -> Json | None:
        form = self.forms.get(media.modality, Form.RAW)
        return None if form is Form.RAW else embeds_part(media, self._encodings[media], form)

    def raw_uuid(self, media: Media) -> str | None:
        if not self._request.shows_uuid(media) or (self._shuns_store and not media.is_reference):
            return None
        return self._encodings[media].uuid if self._encodings else media.uuid

    def spared(self, modality: Modality) -> int:
        """Bytes of media that this body leaves out."""
        if self.forms[modality] is Form.RAW:
            return 0
        return sum([len(m.data) for m in self._encodings if m.modality == modality and m.data])

    def _misses_its_push(self, media: Media) -> bool:
        encoding = self._encodings[media]
        is_raw = self.forms[media.modality] is Form.RAW
        return not encoding.features or (is_raw and self.raw_uuid(media) != encoding.uuid)
