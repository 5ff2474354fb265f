"""The call to an encoder, and what its reply says about each item."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from epd_proxy.errors import bad_request
from epd_proxy.wire.body import Buffer, Json, dump
from epd_proxy.wire.media import Media
from epd_proxy.wire.replies import loads_object
from epd_proxy.wire.tensors import is_grid, to_array

ENCODER_PATH = "/v1/chat/completions"
OPTION_KEYS = ("mm_processor_kwargs", "media_io_kwargs")

_PARTITION_KEY = "_epd_video_partition"
_PER_VIDEO_KEYS = ("fps", "num_frames")
_NOT_HANDLE_KEYS = frozenset({"modality", "item_indices", "metadata"})


Metadata = dict[str, list[int | float] | str]


@dataclass(slots=True)
class Feature:
    """One embedding. An item has one, or two if it is a video with its audio track."""

    identifier: str  # The engine's own hash, which must never be sent as a uuid.
    modality: str
    position: int  # Its place among the features of its item.
    # Flat arrays, and tensors in base64 where a flat one would lose a dimension. It is empty if
    # the encoder gave none that can be used.
    metadata: Metadata
    entry: Json  # What the consumer is given under the identifier.
    has_handle: bool  # Whether the entry says where the embedding is.


@dataclass(slots=True)
class Encoding:
    """An encoder's reply about one item."""

    uuid: str | None  # The uuid that the encoder saw.
    features: tuple[Feature, ...]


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


def encoder_body(
    fields: Mapping[str, Any], parts: list[Json], partition: tuple[int, int] | None
) -> list[Buffer]:
    # Without the limit of one token, a worker that can also generate would do so.
    messages = [{"role": "user", "content": parts}]
    body = {**fields, "messages": messages, "max_tokens": 1, "stream": False}
    if partition:
        body["mm_processor_kwargs"] = {**body["mm_processor_kwargs"], _PARTITION_KEY: partition}
    return dump(body)


def read_reply(reply: bytes, modality: str, uuids: Sequence[str | None]) -> list[Encoding]:
    """One encoding per item sent. An item that no entry matches has no features, and goes raw."""
    tree = loads_object(reply)
    entries = tree.get("ec_transfer_params") or {}
    if not tree or not isinstance(entries, dict):
        raise UnreadableReplyError("not a chat completion")
    entries = {key: entry for key, entry in entries.items() if isinstance(entry, dict)}
    # A video is always sent alone, and its audio track may take a second position.
    placed = _positions(entries, 2 if modality == "video" else len(uuids))
    if modality == "video" and len(placed) == 2:
        return [Encoding(uuids[0], _video_with_audio(entries, placed))]
    encodings = []
    for index, uuid in enumerate(uuids):
        key = placed.get(index)
        if key is None:  # older encoders give no positions
            key = next((key for key in (uuid, f"uuid:{uuid}") if key in entries), None)
        if key is None and len(uuids) == len(entries) == 1:
            key = next(iter(entries))
        features = () if key is None else (_feature(key, entries[key], modality, 0),)
        encodings.append(Encoding(uuid, features))
    return encodings


def _positions(entries: dict[str, Json], count: int) -> dict[int, str]:
    placed: dict[int, str] = {}
    for key, entry in entries.items():
        indices = entry.get("item_indices") or []
        for index in indices if isinstance(indices, list) else [None]:
            if type(index) is not int or not 0 <= index < count or index in placed:
                raise UnreadableReplyError("invalid item_indices")
            placed[index] = key
    return placed


def _video_with_audio(entries: dict[str, Json], placed: dict[int, str]) -> tuple[Feature, ...]:
    if placed[0] == placed[1]:
        # Without options both features get one identifier, so one's metadata hides the other's.
        return (_feature(placed[0], {**entries[placed[0]], "metadata": {}}, "video", 0),)
    features = [_feature(key, entries[key], "video", index) for index, key in placed.items()]
    if sum(feature.modality == "audio" for feature in features) != 1:
        raise UnreadableReplyError("two entries for a video, and not one of them audio")
    return tuple(sorted(features, key=lambda feature: feature.modality == "audio"))


def _feature(identifier: str, entry: Json, modality: str, position: int) -> Feature:
    metadata: Any = entry.get("metadata")
    if type(metadata) is not dict or not all(map(is_grid, metadata.values())):
        metadata = _usable_metadata(metadata)
        if not metadata:
            entry = {**entry, "metadata": {}}
    modality = str(entry.get("modality") or modality)
    has_handle = not _NOT_HANDLE_KEYS.issuperset(entry)
    return Feature(identifier, modality, position, metadata, entry, has_handle)


def _usable_metadata(given: object) -> Metadata:
    metadata: Metadata = {}
    for name, value in given.items() if isinstance(given, dict) else ():
        if (array := to_array(value)) is None:
            return {}  # A consumer needs every value to size the item's placeholder.
        metadata[name] = array.values if len(array.shape) == 1 else array.base64()
    return metadata
