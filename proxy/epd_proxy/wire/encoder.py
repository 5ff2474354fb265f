"""The call to an encoder, and what its reply says about each item."""

from collections.abc import Mapping, Sequence
from typing import Any

import orjson
from msgspec import Struct
from msgspec.structs import astuple

from epd_proxy.errors import bad_request
from epd_proxy.wire.body import Buffer, Json, dumps
from epd_proxy.wire.exact_metadata import is_exact
from epd_proxy.wire.layout import (
    Expansion,
    LayoutReply,
    LayoutRequest,
    NoLayoutError,
    expansions_in,
)
from epd_proxy.wire.media import Media
from epd_proxy.wire.replies import loads_object

ENCODER_PATH = "/v1/chat/completions"
OPTION_KEYS = ("mm_processor_kwargs", "media_io_kwargs")

_PARTITION_KEY = "_epd_video_partition"
_PER_VIDEO_KEYS = ("fps", "num_frames")
_NOT_HANDLE_KEYS = frozenset({"modality", "item_indices", "metadata", "unavailable"})


Metadata = dict[str, list[int | float]]


class Feature(Struct):
    """One embedding. An item has one, or two if it is a video with its audio track."""

    identifier: str  # The engine's own hash, which must never be sent as a uuid.
    modality: str
    position: int  # The index among the features of the same item.
    metadata: Metadata  # Flat arrays; empty unless they can replace the media.
    entry: Json  # What the consumer is given under the identifier.
    has_handle: bool  # Whether the entry says where the embedding is.

    def is_unavailable(self) -> bool:
        """Whether a pull connector says that it has evicted the embedding already."""
        return bool(self.entry.get("unavailable"))


class Encoding(Struct):
    """An encoder's reply about one item."""

    uuid: str | None  # The uuid that the encoder saw.
    features: tuple[Feature, ...]
    expansion: Expansion | None = None  # Only on the token routes.


# Stands for an item with no usable embedding, which goes raw and with no uuid.
UNENCODED = Encoding(None, ())


def pack(encoding: Encoding) -> str:
    """Packs an encoding for the cache. Objects take four times the memory, and slow the GC."""
    fields = (encoding.uuid, encoding.features, encoding.expansion)
    return orjson.dumps(fields, astuple).decode()  # orjson's own bytes take 4 KiB, however short.


def unpack(packed: str) -> Encoding:
    uuid, features, expansion = orjson.loads(packed)
    features = tuple([Feature(*each) for each in features])
    return Encoding(uuid, features, expansion and Expansion(**expansion))


class UnreadableReplyError(ValueError):
    """An encoder answered 200 with something that cannot be trusted."""


def loads_audio_track(fields: Mapping[str, Any]) -> bool:
    options = fields.get("mm_processor_kwargs")
    if not isinstance(options, dict):
        return False
    wanted = options.get("load_audio_from_video")
    return bool(options.get("use_audio_in_video") if wanted is None else wanted)


def video_partitions(
    fields: Mapping[str, Any], videos: Sequence[Media | None]
) -> dict[Media, tuple[int, int]]:
    """Each video's place in the request, if the options hold one value per video."""
    options = fields.get("mm_processor_kwargs")
    if not isinstance(options, dict):
        return {}
    if _PARTITION_KEY in options:
        raise bad_request(f"mm_processor_kwargs.{_PARTITION_KEY}", "this key is the proxy's own")
    if not any(videos):
        return {}
    scoped, has_lists = options.get("videos_kwargs"), False
    for key in _PER_VIDEO_KEYS:
        scope = scoped if isinstance(scoped, dict) and key in scoped else options
        if not isinstance(scope.get(key), list):
            continue
        has_lists = True
        where = f"mm_processor_kwargs.{'' if scope is options else 'videos_kwargs.'}{key}"
        if scope is options and loads_audio_track(fields):
            raise bad_request(where, "with an audio track, this list belongs under videos_kwargs")
        if len(scope[key]) < len(videos):
            raise bad_request(where, f"needs {len(videos)} values, one per video")
    return {video: (i, len(videos)) for i, video in enumerate(videos) if video and has_lists}


def encoder_opening(fields: Mapping[str, Any], partition: tuple[int, int] | None) -> bytes:
    """The JSON of an encoder call, up to where its first media part goes."""
    # Without the limit of one token, a worker that can also generate would do so.
    body = {**fields, "max_tokens": 1, "stream": False}
    if partition:
        body["mm_processor_kwargs"] = {**body["mm_processor_kwargs"], _PARTITION_KEY: partition}
    return dumps(body)[:-1] + b',"messages":[{"role":"user","content":['


def encoder_body(opening: bytes, items: Sequence[Media], uuids: Sequence[str]) -> list[Buffer]:
    body: list[Buffer] = [opening]
    for place, media in enumerate(items):
        body += media.encoder_part(uuids[place])
        body.append(b",")
    body[-1] = b"]}]}"
    return body


def read_reply(reply: bytes, modality: str, uuids: Sequence[str]) -> list[Encoding]:
    """One encoding per item sent. An item that no entry matches has no features, and goes raw."""
    tree = loads_object(reply)
    entries = tree.get("ec_transfer_params") or {}
    if not tree or not isinstance(entries, dict):
        raise UnreadableReplyError("not a chat completion")
    # A video is always sent alone, and its audio track may take a second position.
    count = 2 if modality == "video" else len(uuids)
    placed: dict[int, str] = {}
    for identifier, entry in entries.items():
        indices = (entry.get("item_indices") or []) if type(entry) is dict else []
        for index in indices if type(indices) is list else [None]:
            if type(index) is not int or not 0 <= index < count or index in placed:
                raise UnreadableReplyError("invalid item_indices")
            placed[index] = identifier
    if modality == "video" and len(placed) == 2:
        if placed[0] == placed[1]:  # One embedding would stand for both the video and its sound.
            return [UNENCODED]
        return [Encoding(uuids[0], _video_with_audio(entries, placed))]
    encodings = []
    for index, uuid in enumerate(uuids):
        key = placed.get(index)
        features = () if key is None else (_feature(key, entries[key], modality, 0),)
        encodings.append(Encoding(uuid, features))
    return encodings


def encodings_in(laid: LayoutReply, ask: LayoutRequest) -> list[Encoding]:
    """One encoding for each item that was sent. Raises NoLayoutError."""
    spans = laid.layout.spans
    if sorted(span.modality for span in spans) != sorted(media.modality for media in ask.items):
        raise NoLayoutError
    expansions, left = expansions_in(ask.token_ids, laid.layout), list(range(len(spans)))
    encodings = []
    for media, uuid in ask.items.items():
        left.remove(place := next(at for at in left if spans[at].modality == media.modality))
        name = spans[place].identifier
        feature = _feature(name, laid.entries[name], media.modality, 0)
        encodings.append(Encoding(uuid, (feature,), expansions[place] if expansions else None))
    return encodings


def _video_with_audio(entries: dict[str, Json], placed: dict[int, str]) -> tuple[Feature, ...]:
    features = [_feature(key, entries[key], "video", index) for index, key in placed.items()]
    if sum(feature.modality == "audio" for feature in features) != 1:
        raise UnreadableReplyError("two entries for a video, and not one of them audio")
    return tuple(sorted(features, key=lambda feature: feature.modality == "audio"))


def _feature(identifier: str, entry: Json, modality: str, position: int) -> Feature:
    modality = str(entry.get("modality") or modality)
    metadata: Any = entry.get("metadata")
    if type(metadata) is not dict or not is_exact(modality, metadata):
        given = metadata.items() if isinstance(metadata, dict) else ()
        if not is_exact(modality, metadata := {name: _flat(value) for name, value in given}):
            metadata, entry = {}, {**entry, "metadata": {}}
    has_handle = not _NOT_HANDLE_KEYS.issuperset(entry)
    return Feature(identifier, modality, position, metadata, entry, has_handle)


def _flat(value: Any) -> Any:
    """An item's values as a flat list, without a batch dimension."""
    while isinstance(value, list) and len(value) == 1 and isinstance(value[0], list):
        value = value[0]
    return value if isinstance(value, list) else [value]
