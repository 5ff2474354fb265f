"""What a prefill or decode worker gets in place of each media item."""

from collections.abc import Mapping
from enum import IntEnum
from typing import Literal

from epd_proxy.wire.body import Json
from epd_proxy.wire.encoder import Encoding
from epd_proxy.wire.layout import Layout
from epd_proxy.wire.media import Media, Modality
from epd_proxy.wire.tensors import Array


class Format(IntEnum):
    """How an encoded item is written. A worker that refuses one format is tried with the next."""

    JSON = 0
    BASE64 = 1
    RAW = 2


# On the token routes, one layout replaces the media of all modalities, or all goes raw.
Kind = Modality | Literal["layout"]
Formats = dict[Kind, Format]
Encodings = Mapping[Media, Encoding]


class Rewrite:
    """The media of one attempt. With no encodings, all of it goes raw."""

    __slots__ = ("_hides_uuids", "embeds_parts", "encodings", "formats", "handles", "layout")

    def __init__(
        self, encodings: Encodings, wanted: Formats, hides_uuids: bool, layout: Layout | None = None
    ) -> None:
        self.encodings = encodings
        self._hides_uuids = hides_uuids
        formats = self.formats = _possible_formats(encodings, wanted) if encodings else {}
        self.layout = layout if wanted.get("layout") is Format.JSON else None
        if layout is None:
            formats.pop("layout", None)
        elif self.layout is not None:
            formats = self.formats = {"layout": Format.JSON}
        self.embeds_parts: dict[Media, Json] = {}  # Items that go raw are left out.
        params: Json = {}
        items = []
        raw = Format.RAW  # Looking up an enum's member is slow.
        for media, encoding in encodings.items():
            if (fmt := formats.get(media.modality, raw)) is not raw:
                self.embeds_parts[media] = _embeds_part(media, encoding, fmt)
            for feature in encoding.features:
                params[feature.identifier] = feature.entry
                items.append({"mm_hash": feature.identifier})
                if "transfer_id" in feature.entry:
                    items[-1]["transfer_id"] = feature.entry["transfer_id"]
        params["ec_items"] = items
        # The fields that tell the consumer where its embeddings are.
        self.handles: Json = {"ec_transfer_params": params} if items else {}

    def at_most(self, best: Formats) -> "Rewrite":
        """The same media for a worker that takes no better formats than these."""
        formats = {kind: max(fmt, best[kind]) for kind, fmt in self.formats.items()}
        if formats == self.formats:
            return self
        return Rewrite(self.encodings, best | formats, False, self.layout)

    def as_raw(self) -> "Rewrite":
        kinds: list[Kind] = ["layout", *(media.modality for media in self.encodings)]
        return self.at_most(dict.fromkeys(kinds, Format.RAW))

    def raw_uuid(self, media: Media) -> str | None:
        """The uuid for an item that goes raw, by which the worker finds its embedding."""
        if not media.shows_uuid:
            return None
        if self._hides_uuids and not media.is_reference:
            # An earlier release may have stored an embedding under the hash of the bare file.
            return f"{media.uuid}-raw" if media.is_named_in_file else None
        if self.encodings:
            return self.encodings[media].uuid
        # With use_audio_in_video, one uuid would name both a video and its sound, so send none.
        return media.uuid if media.modality != "video" or media.client_uuid else None

    def spared_bytes(self) -> int:
        """The bytes of media that metadata replaces."""
        spared = self.encodings if self.layout else self.embeds_parts
        return sum([len(media.data) for media in spared if media.data])


def _possible_formats(encodings: Encodings, wanted: Formats) -> Formats:
    """`wanted`, lowered to raw wherever workers would refuse metadata."""
    formats = dict(wanted)
    names: dict[tuple[Modality, str], object] = {}
    coupled = "audio" in formats
    for media, encoding in encodings.items():
        modality = media.modality
        if not encoding.features or encoding.uuid is None:
            formats[modality] = Format.RAW
        for feature in encoding.features:
            # Raw and embeds parts of one modality cannot mix, nor can embeds with different keys.
            keys = feature.metadata.keys()
            if not keys or names.setdefault((modality, feature.modality), keys) != keys:
                formats[modality] = Format.RAW
            if feature.modality != modality:
                coupled = True
    # Audio processors, and models that merge image and video, read across modalities.
    # With Transformers 5.27, Qwen3-VL refuses a raw picture beside a video's metadata.
    if (coupled and Format.RAW in formats.values()) or formats.get("image") is Format.RAW:
        return {kind: fmt if kind == "layout" else Format.RAW for kind, fmt in formats.items()}
    return formats


def _embeds_part(media: Media, encoding: Encoding, fmt: Format) -> Json:
    kind = f"{media.modality}_embeds"
    part = {**media.part, "type": kind}
    part.pop(media.key, None)  # Even a null key would make this a raw part again.
    for feature in encoding.features:
        values: Json = feature.metadata
        if fmt:
            values = {name: Array(value, (len(value),)).base64() for name, value in values.items()}
        part["audio_embeds" if feature.modality == "audio" else kind] = values
    part["uuid"] = encoding.uuid
    return part
