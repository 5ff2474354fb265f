"""Builds the `encoder_handoff` bodies that pair an encoder with a language server."""

from collections.abc import Sequence
from typing import NamedTuple

from epd_proxy.errors import bad_request
from epd_proxy.wire.body import Buffer, Json, dump
from epd_proxy.wire.media import Media, Modality
from epd_proxy.wire.request import JsonRequest
from epd_proxy.wire.sglang.precomputed import MEDIA_FIELDS

GENERATE, CHAT = "/generate", "/v1/chat/completions"


class ServerFacts(NamedTuple):
    """What must be known of a language server to build its prompts and read its answers."""

    model_type: str
    served_name: str
    most_tokens: int | None  # The longest prompt that the server takes.
    parses_reasoning: bool
    streams_increments: bool  # If not, each event repeats the whole answer so far.
    # Chats take defaults from the model's files, which /generate ignores and no route shows.
    hides_defaults: bool


def read_facts(model_info: Json, server_info: Json) -> ServerFacts:
    most = server_info.get("max_req_input_len")
    return ServerFacts(
        str(model_info.get("model_type")),
        str(model_info.get("served_model_name")),
        most if isinstance(most, int) else None,
        bool(model_info.get("reasoning_parser")),
        bool(server_info.get("incremental_streaming_output")),
        server_info.get("sampling_defaults") == "model"
        and not model_info.get("preferred_sampling_params"),
    )


def check_servable(request: JsonRequest) -> None:
    """Refuses a media request that /generate cannot express as one sequence."""
    if request.api.path not in (GENERATE, CHAT):
        cause = f"with SGLang's encode pool, media is served only on {CHAT} and {GENERATE}"
        raise bad_request(request.media[0].where, cause)
    if several := request.choices_field() or request.batch_field():
        raise bad_request(several, "with SGLang's encode pool, send one request for each sequence")
    for key in MEDIA_FIELDS if request.api.path == GENERATE else ():
        given = request.tree.get(key) or []
        if not all(type(each) is Media for each in (given if type(given) is list else [given])):
            raise bad_request(key, "with SGLang's encode pool, expected a flat list of raw media")


def by_modality(media: Sequence[Media]) -> dict[Modality, list[Media]]:
    parts = {kind: [m for m in media if m.modality == kind] for kind in MEDIA_FIELDS.values()}
    return {kind: items for kind, items in parts.items() if items}


def bodies(request: JsonRequest, rid: str, encoder_url: str) -> tuple[list[list[Buffer]], Json]:
    """One body for the encoder for each modality, and the fields for the language server."""
    parts = by_modality(request.media)
    to_encoder = [
        {
            "req_id": f"{rid}_local_part_{index}",
            "part_idx": index,
            "num_parts": len(parts),
            "modality": kind.upper(),
            "mm_items": [request.api.raw_part(media, None) for media in items],
        }
        for index, (kind, items) in enumerate(parts.items())
    ]
    counts = [{"modality": kind.upper(), "items": len(items)} for kind, items in parts.items()]
    handoff = {"encoder_url": encoder_url, "parts": counts}
    fields = {**dict.fromkeys(MEDIA_FIELDS), "rid": rid, "encoder_handoff": handoff}
    return [dump(body) for body in to_encoder], fields
