"""SGLang's /generate."""

import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

from epd_proxy.errors import bad_request
from epd_proxy.wire.apis.base import OPENING_CHARACTERS, Api, is_batch
from epd_proxy.wire.apis.completions import plain_prompts
from epd_proxy.wire.body import Json
from epd_proxy.wire.media import UNKNOWN_TYPE, Media, Modality
from epd_proxy.wire.prefix import CUT, MAX_PARTS
from epd_proxy.wire.sanitise import Scan
from epd_proxy.wire.sglang.precomputed import MEDIA_FIELDS, check_precomputed

_OPENING_ENTRIES = 256


class SglangGenerate(Api):
    path = "/generate"
    engines = ("sglang",)
    takes_uuid = False
    limit_keys = ("max_new_tokens",)
    encoder_keys = ("model",)

    def scan(self, scan: Scan) -> None:
        tree = scan.body.tree
        for key in ("input_embeds", "positional_embed_overrides"):
            if tree.get(key) is not None:
                scan.require_embeds_allowed(key)
        given = tree.get("input_ids") or tree.get("text")
        batch = self.batch_field(tree)
        prompts: Any = given if batch else [given]
        for key, modality in MEDIA_FIELDS.items():
            if batch and isinstance(tree.get(key), list):
                for index in range(len(tree[key])):  # A batch has one entry per prompt.
                    own = prompts[index : index + 1] or [None]
                    _scan_entry(scan, tree[key], index, f"{key}[{index}]", modality, own)
            elif key in tree:
                _scan_entry(scan, tree, key, key, modality, prompts)

    def opening(self, tree: Json) -> list[Any]:
        flat = (entry for key in MEDIA_FIELDS for entry in _flat(tree.get(key)))
        entries = [entry for entry in islice(flat, _OPENING_ENTRIES) if entry is not None]
        given = [entry.get("hash") for entry in entries if isinstance(entry, dict)]
        if hashes := [value for value in given if value is not None]:
            return hashes[:1]
        prompt = tree.get("text") or tree.get("input_ids")
        return [
            prompt[:OPENING_CHARACTERS] if isinstance(prompt, str | list) else None,
            entries[:1],
        ]

    def prompt(self, tree: Json) -> list[Any]:
        flat = (entry for key in MEDIA_FIELDS for entry in _flat(tree.get(key)))
        media = [e.get("hash") if isinstance(e, dict) else e for e in islice(flat, MAX_PARTS // 2)]
        cut = [CUT] if any(each is not None for each in media) else []
        return [*media, *cut, *plain_prompts(tree.get("input_ids") or tree.get("text"))]

    def choices_field(self, tree: Json) -> str | None:
        given = tree.get("sampling_params")
        first = given[0] if isinstance(given, list) and given else given
        is_several = isinstance(first, dict) and super().choices_field(first)
        return "sampling_params.n" if is_several else None

    def output_limit(self, tree: Json) -> int | None:
        given, batch = tree.get("sampling_params"), self.batch_field(tree)
        if isinstance(given, list):  # Each prompt has its own parameters.
            return (
                sum(
                    Api.output_limit(self, each) or 0
                    for each in given[:MAX_PARTS]
                    if isinstance(each, dict)
                )
                or None
            )
        limit = super().output_limit(given) if isinstance(given, dict) else None
        return limit and limit * (len(tree[batch]) if batch else 1)

    def batch_field(self, tree: Json) -> str | None:
        key = "input_ids" if tree.get("input_ids") else "text"
        return key if is_batch(tree.get(key)) else None

    def raw_part(self, media: Media, uuid: str | None) -> Any:
        # Beside a video, SGLang's Python frontend reads a picture only as a plain string.
        has_options = len(media.wrapper) > 1
        return {**media.wrapper, "url": media.as_url()} if has_options else media.as_url()

    def is_aborted(self, reply: Json) -> bool:
        match reply:
            case {"meta_info": {"finish_reason": {"type": "abort"}}}:
                return True
        return False

    def error_status(self, event: Json) -> int | None:
        match event:
            case {"meta_info": {"finish_reason": {"type": "abort"} as reason}}:
                return super().error_status({"error": {"code": reason.get("status_code")}})
        return super().error_status(event)


def _flat(value: Any) -> Iterator[Any]:
    if isinstance(value, list):
        yield None  # Empty lists must count towards the bound too.
        for item in value:
            yield from _flat(item)
    else:
        yield value


def _scan_entry(
    scan: Scan, parent: Any, slot: str | int, where: str, modality: Modality, prompts: list[Any]
) -> None:
    entry = parent[slot]
    if isinstance(entry, list):
        for index in range(len(entry)):
            _scan_entry(scan, entry, index, f"{where}[{index}]", modality, prompts)
        if len(entry) > 1 and any(isinstance(item, dict) and "format" in item for item in entry):
            raise bad_request(where, "precomputed input must be the only entry of its modality")
    elif isinstance(entry, dict) and ("format" in entry or "url" not in entry):
        scan.require_embeds_allowed(where)
        # An entry that fits the shortest prompt and the longest fits them all.
        lengths = [len(ids) if isinstance(ids, list) else None for ids in prompts]
        for length in {extreme(lengths, key=lambda n: n or 0) for extreme in (min, max)}:
            check_precomputed(entry, where, length)
    elif entry is not None:
        media = Media(where, modality, f"{modality}_url", {})
        if isinstance(entry, dict):
            media.wrapper, entry = entry, entry["url"]
            media.wrapper["url"] = None
        source = scan.source(entry, where)
        start = source if isinstance(source, str) else str((source or b"")[:17], "latin-1")
        if source is not None and not re.match(r"\w{1,16}:", start):
            # SGLang would open a bare string as a path. In a data URL it can only be base64.
            media.set_data(UNKNOWN_TYPE, source)
        elif source is not None:
            media.set_source(source)
        scan.add(parent, slot, media)


APIS = [SglangGenerate()]
