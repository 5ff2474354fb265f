"""A token prompt's *layout*: its ids with each media marker expanded, and where each item stands.

An encoder of vLLM 0.36 returns the layout, and a consumer that gets one needs no media. Each
marker's expansion is cached with its item, so a later prompt with that item skips the encoder.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, NamedTuple

from epd_proxy.wire.body import Buffer, Json, dump
from epd_proxy.wire.media import Media
from epd_proxy.wire.replies import loads_object

PATH = "/inference/v1/generate"
_is_base64 = re.compile(r"(?:[A-Za-z0-9+/]{4})*(?:[A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?").fullmatch
_LONGEST_MARKER = 8  # In tokens. Qwen3-VL replaces three for a video.


class NoLayoutError(ValueError):
    """The encoder gave no layout, or one that does not fit the media that it was sent."""


@dataclass(frozen=True)
class Span:
    """One item's place in an expanded prompt."""

    modality: str
    offset: int
    length: int
    is_embed: list[bool] | None  # None if every position gets an embedding.
    mm_hash: str
    identifier: str
    metadata: str  # In base64, and only for workers to read.


class Layout(NamedTuple):
    token_ids: list[int]
    spans: list[Span]  # In the order of the prompt.


class LayoutReply(NamedTuple):
    """An encoder's reply to a `LayoutRequest`."""

    layout: Layout
    entries: Json  # The reply's `ec_transfer_params`.


class LayoutRequest(NamedTuple):
    token_ids: Sequence[int]
    items: Mapping[Media, str]  # Each item with the uuid that the encoder is sent.
    fields: Mapping[str, Any]
    is_fragment: bool  # Whether the ids are only the items' markers.


def encoder_body(ask: LayoutRequest) -> list[Buffer]:
    parts = [token_part(media, uuid) for media, uuid in ask.items.items()]
    body = {**ask.fields, "token_ids": ask.token_ids, "content_parts": parts}
    body |= {"sampling_params": {"max_tokens": 1}, "return_prompt_features": True}
    if ask.is_fragment:
        body["encode_media_fragment"] = next(iter(ask.items)).modality
    return dump(body)


def token_part(media: Media, uuid: str | None) -> Json:
    """A raw part of `content_parts`."""
    if media.key == "input_audio" and media.data is not None:
        return media.chat_part(uuid)
    kind = f"{media.modality}_url"
    rest = {key: value for key, value in media.part.items() if key != "input_audio"}
    return {**rest, "type": kind, "url": media.as_url(uuid), **media.uuid_field(uuid)}


def read_layout(reply: bytes) -> LayoutReply:
    tree = loads_object(reply)
    try:
        features = tree["features"]
        spans = [
            Span(modality, at["offset"], at["length"], at.get("is_embed"), name, name, metadata)
            for modality, names in features["mm_hashes"].items()
            for name, at, metadata in zip(
                names,
                features["mm_placeholders"][modality],
                features["mm_metadata"][modality],
                strict=True,
            )
        ]
        return checked(tree["prompt_token_ids"], spans, tree["ec_transfer_params"])
    except (LookupError, TypeError, ValueError, AttributeError):
        raise NoLayoutError from None


def checked(ids: list[int], spans: list[Span], entries: Json) -> LayoutReply:
    """Validates a layout. It refuses overlapping spans, as of a video and its sound."""
    spans, end = sorted(spans, key=lambda span: span.offset), 0
    for span in spans:
        kinds = list(map(type, (span.offset, span.length, span.mm_hash, span.metadata)))
        if kinds != [int, int, str, str] or span.offset < end or not 0 < span.length <= len(ids):
            raise NoLayoutError
        mask = [True] * span.length if span.is_embed is None else span.is_embed
        if (
            len(mask) != span.length
            or set(map(type, mask)) != {bool}
            or not _is_base64(span.metadata)
        ):
            raise NoLayoutError
        end = span.offset + span.length
    if not spans or type(ids) is not list or end > len(ids) or set(map(type, ids)) != {int}:
        raise NoLayoutError
    # For an adapter, the engine's identifier has the adapter's name before the hash.
    named = {name.partition(":")[2]: name for name in entries} | {name: name for name in entries}
    if not all(type(entries.get(named.get(span.identifier, ""))) is dict for span in spans):
        raise NoLayoutError
    return LayoutReply(
        Layout(ids, [replace(s, identifier=named[s.identifier]) for s in spans]), entries
    )


def features_of(layout: Layout) -> Json:
    features: Json = {"mm_hashes": {}, "mm_placeholders": {}, "mm_metadata": {}}
    for span in layout.spans:
        place = {"offset": span.offset, "length": span.length, "is_embed": span.is_embed}
        for key, value in zip(features, (span.mm_hash, place, span.metadata), strict=True):
            features[key].setdefault(span.modality, []).append(value)
    return features


@dataclass
class Expansion:
    """The tokens that replace an item's marker in the prompt."""

    marker: list[int]
    runs: list[tuple[int, bool, int]]  # A token, whether it is embedded, and its count.
    mm_hash: str
    identifier: str
    metadata: str

    def is_plain(self) -> bool:
        """Whether the marker is only repeated, so the rest of the prompt cannot matter."""
        (token, is_embed, _), *others = self.runs
        return is_embed and self.marker == [token] and not others


def expansions_in(ids: Sequence[int], layout: Layout) -> list[Expansion] | None:
    """One expansion per span, or None unless `expand` would rebuild the layout from them."""
    expanded, found, at, end = layout.token_ids, [], 0, 0
    starts = [*(span.offset for span in layout.spans[1:]), len(expanded)]
    for span, next_start in zip(layout.spans, starts, strict=True):
        at, end = at + span.offset - end, span.offset + span.length
        gap, is_last = expanded[end:next_start], span is layout.spans[-1]
        sizes = [len(ids) - at - len(gap)] if is_last else range(1, _LONGEST_MARKER + 1)
        size = next((n for n in sizes if ids[at + n : at + n + len(gap)] == gap), 0)
        if not 0 < size <= _LONGEST_MARKER:
            return None
        tokens = zip(
            expanded[span.offset : end], span.is_embed or [True] * span.length, strict=True
        )
        runs = [(*pair, len(list(run))) for pair, run in groupby(tokens)]
        marker, at = list(ids[at : at + size]), at + size
        found.append(Expansion(marker, runs, span.mm_hash, span.identifier, span.metadata))
    again = expand(ids, [(s.modality, each) for s, each in zip(layout.spans, found, strict=True)])
    is_same = again and (again.token_ids, _places(again)) == (expanded, _places(layout))
    return found if is_same else None


def expand(ids: Sequence[int], items: Sequence[tuple[str, Expansion]]) -> Layout | None:
    """Builds a layout from cached expansions. None unless each item has exactly one marker."""
    places: dict[int, tuple[str, Expansion]] = {}
    for modality in {modality for modality, _ in items}:
        own = [item for item in items if item[0] == modality]
        starts = _starts(ids, own[0][1].marker)
        if len(starts) != len(own) or any(each.marker != own[0][1].marker for _, each in own):
            return None
        places |= zip(starts, own, strict=True)
    expanded: list[int] = []
    spans, at = [], 0
    for start, (modality, item) in sorted(places.items()):
        if start < at:
            return None
        expanded += ids[at:start]
        offset, mask, at = len(expanded), [], start + len(item.marker)
        for token, is_embed, count in item.runs:
            expanded += [token] * count
            mask += [is_embed] * count
        names = (item.mm_hash, item.identifier, item.metadata)
        spans.append(Span(modality, offset, len(mask), None if all(mask) else mask, *names))
    return Layout([*expanded, *ids[at:]], spans) if len(spans) == len(items) else None


def _starts(ids: Sequence[int], marker: list[int]) -> list[int]:
    starts, at = [], 0
    try:
        while True:
            at = ids.index(marker[0], at)
            is_whole = ids[at : at + len(marker)] == marker
            starts += [at] * is_whole
            at += len(marker) if is_whole else 1
    except ValueError:
        return starts


def _places(layout: Layout) -> list[tuple[str, int, int]]:
    return [(span.identifier, span.offset, span.length) for span in layout.spans]
