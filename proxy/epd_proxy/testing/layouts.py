"""Media in a prompt of token ids. Id 0 marks an item. With no markers, media comes first."""

import json
from dataclasses import dataclass

from .errors import WorkerError
from .job import Feature, Media, Prompt, features_of
from .tokens import PLACEHOLDER, detokenize, from_ids


@dataclass
class Span:
    """An item's place in an expanded prompt."""

    modality: str
    identifier: str
    offset: int
    length: int
    metadata: bytes


def with_media(ids: list[int], media: list[Media]) -> list[str | Media]:
    """The parts of a prompt, with each item in the place of its marker."""
    if not media:
        return [*from_ids(ids)]
    parts: list[str | Media] = []
    ids = _marked(ids, len(media))
    for item in media:
        at = ids.index(PLACEHOLDER)
        parts += [detokenize(ids[:at]), item] if at else [item]
        ids = ids[at + 1 :]
    return [*parts, *from_ids(ids)]


def with_spans(ids: list[int], spans: list[Span]) -> list[str | Media]:
    """The parts of a prompt that an encoder has laid out."""
    media, marked, end = [], [], 0
    for span in sorted(spans, key=lambda each: each.offset):
        if span.offset < end or ids[span.offset :][: span.length] != [PLACEHOLDER] * span.length:
            raise WorkerError("A feature's range does not hold its placeholders.")
        try:
            feature = Feature(
                span.modality, span.identifier, json.loads(span.metadata), span.length
            )
        except ValueError:
            raise WorkerError("A feature's metadata is not an encoder's.") from None
        media.append(Media(span.modality, laid_out=feature))
        marked += [*ids[end : span.offset], PLACEHOLDER]
        end = span.offset + span.length
    return with_media([*marked, *ids[end:]], media)


def lay_out(ids: list[int], prompt: Prompt) -> tuple[list[int], list[Span]]:
    features = features_of(prompt)
    expanded: list[int] = []
    spans, left = [], iter(features)
    for token in _marked(ids, len(features)):
        if token != PLACEHOLDER:
            expanded.append(token)
            continue
        each = next(left)
        metadata = json.dumps(each.metadata).encode()
        spans.append(Span(each.modality, each.identifier, len(expanded), each.tokens, metadata))
        expanded += [PLACEHOLDER] * each.tokens
    return expanded, spans


def _marked(ids: list[int], items: int) -> list[int]:
    if ids.count(PLACEHOLDER) not in (0, items):
        raise WorkerError(f"The prompt needs a marker for each of its {items} media items.")
    return ids if PLACEHOLDER in ids else [PLACEHOLDER] * items + ids
