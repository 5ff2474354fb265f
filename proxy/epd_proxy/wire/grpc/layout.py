"""A prompt's layout in gRPC's messages. `wire/layout.py` says what it is."""

from typing import Any

import pybase64

from epd_proxy.wire.grpc.messages import MODALITIES, GenerateRequest, parsed, transfer_params
from epd_proxy.wire.layout import Layout, LayoutReply, LayoutRequest, Span, checked

_NUMBERS: dict[str, int] = {name: number for number, name in MODALITIES.items()}


def encoder_message(ask: LayoutRequest, request_id: str) -> bytes:
    fields = ask.fields
    message = GenerateRequest(
        request_id=request_id,
        model=fields.get("model"),
        priority=fields.get("priority"),
        token_ids={"ids": ask.token_ids},
        stopping={"max_new_tokens": 1},
        response={"prompt_token_ids": True, "prompt_media": True},
    )
    if options := fields.get("media_io_kwargs"):
        message.media_io_kwargs.update(options)
    if params := fields.get("ec_transfer_params"):
        message.kv.ec_transfer_params.update(params)
    for media, uuid in ask.items.items():
        item = message.media.add(modality=_NUMBERS[media.modality], uuid=uuid)
        if media.data is None:
            item.url = media.url
        else:
            item.data_uri = f"data:{media.mime};base64,{str(media.data, 'ascii')}"
    return bytes(message.SerializeToString())


def read_layout(reply: bytes) -> LayoutReply:
    message = parsed(reply)
    spans = [
        Span(
            MODALITIES.get(item.modality, ""),
            (features := item.features).offset,
            features.length,
            list(features.is_embed) or None,
            features.mm_hash or features.identifier,
            features.identifier,
            pybase64.b64encode_as_string(features.kwargs),
        )
        for item in message.prompt_info.media
    ]
    entries = transfer_params(message.outputs.finish_info, "ec_transfer_params")
    return checked(list(message.prompt_info.token_ids), spans, entries)


def put_layout(message: Any, layout: Layout) -> None:
    """Replaces the request's prompt and media with the layout."""
    message.ClearField("media")
    message.ClearField("media_io_kwargs")
    message.token_ids.ids[:] = layout.token_ids
    for span in layout.spans:
        features = message.media.add(modality=_NUMBERS[span.modality]).features
        features.kwargs = pybase64.b64decode(span.metadata)
        features.identifier, features.mm_hash = span.identifier, span.mm_hash
        features.offset, features.length = span.offset, span.length
        features.is_embed.extend(span.is_embed or ())
