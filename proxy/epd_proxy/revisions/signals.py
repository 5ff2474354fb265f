"""The exact facts that a worker reports about its model and media options."""

from collections.abc import Mapping

import orjson

from epd_proxy.wire.body import Json
from epd_proxy.wire.identity import digest

# Each name is shown to the operator. A count of -n means that the media did not fit in the context,
# and so has more than n tokens.
Signals = Mapping[str, str | int]

MODEL_PATH, ADAPTER_PATH = "the model's path", "the adapter's path"
VERSION, RENDER_FINGERPRINT = "the version", "the render_fingerprint"
_MEDIA_FLAGS = (
    *("hf_overrides", "mm_processor_kwargs", "media_io_kwargs"),
    *("video_pruning_rate", "video_pruning_method"),
)
_MEDIA_FILES = (
    *("config.json", "params.json"),
    *("preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json"),
)
_MAX_SHOWN = 80


def difference(ours: Signals, theirs: Signals) -> str | None:
    """Describes a signal on which two workers disagree. The opaque fingerprint is tried last."""
    for name, value in sorted(ours.items(), key=lambda each: each[0] == RENDER_FINGERPRINT):
        if name in theirs and not _is_same(name, value, theirs[name]):
            return f"{name} ({_shown(value)}, against {_shown(theirs[name])})"
    return None


def name_of(signals: Signals) -> str:
    return digest(repr(sorted(signals.items())))[:16]


def media_fingerprint(reply: Json) -> str | None:
    """Hashes the media part of the render fingerprint. Encoders need not share the rest."""
    match reply:
        case {"manifest": {"files": dict(files), "flags": dict(flags)}}:
            parts = [*map(files.get, _MEDIA_FILES), *map(flags.get, _MEDIA_FLAGS)]
            return digest(orjson.dumps(parts, option=orjson.OPT_SORT_KEYS))[:12]
        case {"render_fingerprint": str(whole)}:
            return digest(whole)[:12]
    return None


def prunes_video(reply: Json) -> bool:
    match reply:
        case {"manifest": {"flags": {"video_pruning_rate": rate}}}:
            return bool(rate)
    return False


def _is_same(name: str, one: str | int, other: str | int) -> bool:
    if isinstance(one, int) and isinstance(other, int):
        low, high = sorted((one, other))
        return low == high or (low < 0 and not 0 <= high < -low)
    if name in (MODEL_PATH, ADAPTER_PATH):  # One model may lie in different folders.
        return _last_part(one) == _last_part(other)
    return one == other


def _last_part(path: str | int) -> str:
    return str(path).rstrip("/").rpartition("/")[2]


def _shown(value: str | int) -> str:
    if isinstance(value, int):
        return f"over {-value}" if value < 0 else str(value)
    return ascii(value[-_MAX_SHOWN:])[1:-1]
