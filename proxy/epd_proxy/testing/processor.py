"""A worker's input processor: it turns media parts into features and names them as vLLM does."""

import asyncio
import copy
import math
from collections import Counter
from dataclasses import replace

from blake3 import blake3

from . import media
from .codec import validated
from .errors import WorkerError
from .job import AnswerPrefix, AnswerPrefixTokens, Feature, Job, Json, Media, Prompt, Stats, digest
from .metadata import FIELDS, read_metadata, read_tensor
from .options import Model, Settings
from .store import Lru
from .tokens import Token, from_ids, tokenize

_PARTITION = "_epd_video_partition"
_PER_VIDEO = ("fps", "num_frames")
_SCOPES = {"image": "images_kwargs", "video": "videos_kwargs", "audio": "audio_kwargs"}


class Processor:
    def __init__(
        self, settings: Settings, model: Model, stats: Stats, accepts_embeds: bool
    ) -> None:
        self._model = model
        self._settings = settings
        self._stats = stats
        self._forms = settings.forms if accepts_embeds else ()
        self._cache: Lru[str, Feature] = Lru(settings.timing.encoder_cache_items)

    def for_probes(self, settings: Settings, stats: Stats) -> "Processor":
        other = copy.copy(self)
        other._settings, other._stats = settings, stats
        return other

    async def process(self, job: Job) -> Prompt:
        items = [part for part in job.parts if isinstance(part, Media)]
        self._stats.items_received += len(items)
        self._check(items, job)
        places = iter(_video_positions(job, [item for item in items if not item.laid_out]))
        prompt: Prompt = []
        for part in job.parts:
            if isinstance(part, AnswerPrefix):
                prompt.append(AnswerPrefixTokens(part.encode()))
                continue
            if isinstance(part, str):
                # In SGLang a chat must get the same answer as its token ids, which show no
                # boundaries between parts.
                is_joined = self._settings.engine == "sglang" and prompt
                if is_joined and isinstance(last := prompt[-1], bytes):
                    prompt[-1] = last + _utf8(part)
                else:
                    prompt.append(_utf8(part))
                continue
            if part.laid_out is not None:
                prompt.append(part.laid_out)
                continue
            data = await self._receive(part.url) if part.url else None
            place = next(places) if part.modality == "video" else None
            for unit in _with_audio_track(part, job):
                feature = self._feature(unit, data, _options(job, unit.modality, place))
                if adapter := self._model.adapters.get(job.model or ""):
                    name = f"{digest(job.model, adapter[0])}:{feature.identifier}"
                    feature = replace(feature, identifier=name)
                prompt.append(feature)
        ids = None if items else job.kv_params.get("prompt_token_ids")
        return _with_ids(prompt, validated(ids, list[Token])) if ids else prompt

    def _check(self, items: list[Media], job: Job) -> None:
        limit = self._settings.max_items
        for modality, count in Counter(item.modality for item in items).items():
            if limit is not None and count > limit:
                raise WorkerError(f"A prompt may hold {limit} {modality} items.", param=modality)
        forms = {(item.modality, item.is_embeds) for item in items}
        if {("image", False), ("video", True)} <= forms:
            raise WorkerError("A raw picture cannot stand beside video_embeds.")
        kinds: dict[str, bool] = {}
        for unit in (unit for item in items for unit in _with_audio_track(item, job)):
            name = f"{unit.modality}_embeds"
            if unit.is_embeds and not self._forms:
                raise WorkerError(f"This worker does not accept {name}.", param=name)
            if kinds.setdefault(unit.modality, unit.is_embeds) != unit.is_embeds:
                raise WorkerError(f"Raw media and {name} cannot share a request.", param=name)

    async def _receive(self, url: str) -> bytes:
        data = await media.load(url)
        self._stats.media_bytes_received += len(data)
        if cost := self._settings.timing.receive_megabyte:
            await asyncio.sleep(cost * len(data) / 1e6)
        return data

    def _feature(self, unit: Media, data: bytes | None, options: Json) -> Feature:
        if unit.embeds is not None:
            return self._from_embeds(unit, self._identify(unit, digest(unit.embeds), options))
        source = None if data is None else blake3(data).hexdigest()
        identifier = self._identify(unit, source, options)
        # This runs before the cache lookup, so a corrupt picture fails under a known uuid too.
        measured = None if data is None else _measure(unit.modality, data, options, self._model)
        if cached := self._cache.get(identifier):
            return cached
        if measured is None:
            raise WorkerError(f"The {unit.modality} has no data and is not in the cache.")
        metadata, pixels = measured
        if unit.modality == "image" and data and len(shown := media.picture_in(data)) < len(data):
            source = blake3(shown).hexdigest()
        content = digest(unit.modality, source, options)
        tokens = _tokens(unit.modality, metadata)
        feature = Feature(unit.modality, identifier, metadata, tokens, content, pixels)
        self._cache.put(identifier, feature)
        return feature

    def _identify(self, unit: Media, source: str | None, options: Json) -> str:
        if unit.uuid is not None and not options:
            return f"uuid:{unit.uuid}"
        name = source if unit.uuid is None else ["uuid", unit.uuid]
        return "content:" + digest(self._settings.model, unit.modality, name, options)

    def _from_embeds(self, unit: Media, identifier: str) -> Feature:
        modality, embeds = unit.modality, unit.embeds
        inline = embeds.get(f"{modality}_embeds") if isinstance(embeds, dict) else embeds
        if isinstance(inline, str):
            rows = math.prod(read_tensor(inline, modality).shape[:-1])
            return Feature(modality, identifier, {}, rows, digest(inline), is_embedding=True)
        if not self._settings.metadata:
            raise WorkerError("This model declares no metadata fields.")
        metadata = read_metadata(modality, embeds, self._forms)
        size = metadata[FIELDS[modality][0]]
        if not size or min(size) <= 0:
            raise WorkerError(f"The {modality} yields no placeholder.", 500)
        # vLLM's frontend lets these through, and the model runner then crashes on them.
        fatal = len(size) != (1 if modality == "audio" else 3) or float in map(type, size)
        return Feature(modality, identifier, metadata, _tokens(modality, metadata), is_fatal=fatal)


def _with_ids(prompt: Prompt, ids: list[int]) -> Prompt:
    """Replaces a text prompt with `ids`. If they begin with the prompt, its pieces are kept."""
    own = tokenize(prompt)
    kept, rest = (prompt, ids[len(own) :]) if ids[: len(own)] == own else ([], ids)
    parts = [part for part in from_ids(rest) if part]
    pieces = [
        AnswerPrefixTokens(p.encode()) if isinstance(p, AnswerPrefix) else _utf8(p) for p in parts
    ]
    if (
        kept
        and pieces
        and isinstance(kept[-1], AnswerPrefixTokens)
        and isinstance(parts[0], AnswerPrefix)
    ):
        return [*kept[:-1], AnswerPrefixTokens(kept[-1] + pieces[0])]
    return [*kept, *pieces]


def _utf8(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError:
        raise WorkerError("The text is not valid Unicode.") from None


def _with_audio_track(part: Media, job: Job) -> list[Media]:
    """Returns the part, followed by its audio track if it is a video that has one."""
    options = job.processor_options
    wanted = options.get("load_audio_from_video")
    if wanted is None:
        wanted = options.get("use_audio_in_video")
    if part.modality == "video" and (part.track_embeds is not None if part.is_embeds else wanted):
        return [part, replace(part, modality="audio", embeds=part.track_embeds)]
    return [part]


def _video_positions(job: Job, items: list[Media]) -> list[tuple[int, int]]:
    """Returns (index, number of videos) for each video, counted in the client's request."""
    videos = [item for item in items if item.modality == "video"]
    if _PARTITION not in job.processor_options:
        return [(index, len(videos)) for index in range(len(videos))]
    match job.processor_options[_PARTITION]:
        case [index, total] if type(index) is type(total) is int and 0 <= index < total:
            if len(videos) == 1 and not videos[0].is_embeds:
                return [(index, total)]
    raise WorkerError(
        f"{_PARTITION} takes [index, total] and one raw video.", param="mm_processor_kwargs"
    )


def _options(job: Job, modality: str, place: tuple[int, int] | None) -> Json:
    """Returns the options that affect one feature. They become part of its identifier."""
    scope = _SCOPES[modality]
    foreign = {_PARTITION, *_SCOPES.values()} - {scope}
    flat = {key: value for key, value in job.processor_options.items() if key not in foreign}
    if not isinstance(flat.get(scope, {}), dict):
        raise WorkerError(f"{scope} must be an object.", param="mm_processor_kwargs")
    if modality == "video" and place:
        index, total = place
        scoped = dict(flat.get(scope, {}))
        for key in _PER_VIDEO:
            holder = scoped if key in scoped else flat
            if isinstance(values := holder.get(key), list):
                if len(values) < total:
                    raise WorkerError(f"{key} needs an entry for each of {total} videos.")
                # The value stays a list, because vLLM hashes [2] and 2 differently.
                holder[key] = [values[index]]
        if scoped:
            flat[scope] = scoped
    options = {"processor": flat, "io": job.io_options.get(modality)}
    return {key: value for key, value in options.items() if value}


def _measure(
    modality: str, data: bytes, options: Json, model: Model
) -> tuple[dict[str, list[float]], int]:
    """The metadata of raw media, and the number of pixels to encode."""
    flat = options.get("processor", {})
    merged = {**options.get("io", {}), **flat, **flat.get(_SCOPES[modality], {})}

    def number(key: str, default: float) -> float:
        value = merged.get(key)
        value = value[0] if isinstance(value, list) and value else value
        if value is None or value == -1:
            return default
        if not isinstance(value, int | float) or not 0 < value < 2**40:
            raise WorkerError(f"{key} must be a positive number.")
        return value

    if modality == "audio":
        return {"audio_feature_lengths": [min(3000, 16 + len(data) // 320)]}, 0
    if modality == "image":
        limits = number("min_pixels", 56 * 56), number("max_pixels", model.max_pixels)
        grid = media.image_grid(*media.image_size(data), *limits)
        return {"image_grid_thw": grid}, int(math.prod(grid)) * 14 * 14
    # Every video counts as a two-second clip of 56 x 56 pixels. Two frames make one time step.
    steps = min(384, math.ceil(number("num_frames", 2 * number("fps", 2)) / 2))
    timestamps = [step + 0.25 for step in range(steps)]
    return {"video_grid_thw": [steps, 4, 4], "timestamps": timestamps}, 2 * steps * 56 * 56


def _tokens(modality: str, metadata: dict[str, list[float]]) -> int:
    return max(1, math.prod(map(int, metadata[FIELDS[modality][0]][:3])) // 4)
