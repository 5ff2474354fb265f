"""What a consumer gets in place of each media item."""

from collections.abc import Mapping
from enum import IntEnum

from epd_proxy.wire.body import Json
from epd_proxy.wire.encoder import Encoding
from epd_proxy.wire.media import Media, Modality


class Form(IntEnum):
    """The rungs of the format ladder, from the top down."""

    JSON = 0
    BASE64 = 1
    RAW = 2


Forms = dict[Modality, Form]


def possible_forms(encodings: Mapping[Media, Encoding], wanted: Forms) -> Forms:
    """`wanted`, lowered to raw wherever workers would refuse metadata."""
    forms = dict(wanted)
    names: dict[tuple[Modality, str], object] = {}
    coupled = "audio" in forms
    for media, encoding in encodings.items():
        modality = media.modality
        if not encoding.features:
            forms[modality] = Form.RAW
        for feature in encoding.features:
            # Raw and embeds parts of one modality cannot mix, nor can embeds with different keys.
            keys = feature.metadata.keys()
            if not keys or names.setdefault((modality, feature.modality), keys) != keys:
                forms[modality] = Form.RAW
            if feature.modality != modality:
                coupled = True
    # Audio processors, and models that merge image and video, read across modalities.
    if coupled and Form.RAW in forms.values():
        return dict.fromkeys(forms, Form.RAW)
    return forms


def embeds_part(media: Media, encoding: Encoding, form: Form) -> Json:
    kind = f"{media.modality}_embeds"
    part = {**media.part, "type": kind}
    part.pop(media.key, None)  # even a null one would make it a raw part again
    for feature in encoding.features:
        key = "audio_embeds" if feature.modality == "audio" else kind
        values = part[key] = {}
        for name, array in feature.metadata.items():
            # A flat array would lose a second dimension.
            is_flat = form is Form.JSON and len(array.shape) == 1
            values[name] = array.values if is_flat else array.base64()
    part["uuid"] = encoding.uuid
    return part


def ec_transfer_params(
    encodings: Mapping[Media, Encoding], transfer_ids: Mapping[Media, list[str]]
) -> Json:
    params: Json = {}
    items = []
    for media, encoding in encodings.items():
        pushed = transfer_ids.get(media, [])
        for feature in encoding.features:
            params[feature.identifier] = feature.entry
            item = {"mm_hash": feature.identifier}
            if feature.position < len(pushed):
                item["transfer_id"] = pushed[feature.position]
            elif "transfer_id" in feature.entry:
                item["transfer_id"] = feature.entry["transfer_id"]
            items.append(item)
    return {**params, "ec_items": items} if items else {}
