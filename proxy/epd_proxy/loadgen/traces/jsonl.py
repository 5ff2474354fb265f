"""aiperf's JSONL, Mooncake's, and request bodies. aiperf reads all three as well, in one file."""

import contextlib
import json
import mimetypes
import re
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path
from typing import Annotated, Any

import orjson
from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field

from epd_proxy.loadgen.media import DataUrl, read_file
from epd_proxy.loadgen.rows import bad_row, lines
from epd_proxy.loadgen.traces.recorded import Piece, Recorded, Tokens
from epd_proxy.loadgen.workload import media_part, text_part, verbatim
from epd_proxy.wire.body import Json

_BLOCK_TOKENS = [2**power for power in range(21)]
_USUAL_BLOCK = 512  # As in Mooncake's traces.
_INLINE_AUDIO = re.compile(r"(wav|mp3),", re.I)
_Milliseconds = Annotated[float, Field(ge=0, le=2**50, allow_inf_nan=False)]


class _Contents(BaseModel):
    contents: list[str]
    uuids: list[str] = []


def _as_contents(value: object) -> object:
    """aiperf takes one string, a list of strings, or a list of objects."""
    items = value if isinstance(value, list) else [] if value is None else [value]
    return [{"contents": [item]} if isinstance(item, str) else item for item in items]


_Items = Annotated[list[_Contents], BeforeValidator(_as_contents)]


class _Row(BaseModel):
    model_config = ConfigDict(extra="allow", coerce_numbers_to_str=True)

    timestamp: _Milliseconds | None = None
    delay: _Milliseconds | None = None
    type: str | None = None  # This names aiperf's format, and is not sent to the server.
    session_id: str | None = None
    output_length: Tokens | None = None
    extra: Json | None = None
    # aiperf
    turns: list["_Row"] | None = Field(None, min_length=1)
    role: str | None = None
    text: _Items = []
    texts: _Items = []
    image: _Items = []
    images: _Items = []
    image_uuids: list[str] | None = None
    video: _Items = []
    videos: _Items = []
    audio: _Items = []
    audios: _Items = []
    # Mooncake
    input_length: Tokens | None = None
    hash_ids: list[str] | None = None
    text_input: _Items = []
    # A request body, by itself or wrapped. OpenAI's batch files call it `body`.
    messages: list[Json] | None = Field(None, min_length=1)
    payload: Json | None = Field(None, validation_alias=AliasChoices("payload", "body"))


def read(path: Path) -> Iterator[Recorded]:
    files: dict[str, DataUrl] = {}
    is_timed, sessions, block = None, set(), _block_size(path)
    for number, text in enumerate(lines(path), 1):
        if not text.strip():
            continue
        try:
            row = _Row.model_validate_json(text.strip())
            if "chat_id" in (row.model_extra or ()):
                raise ValueError("chat_id: Bailian's traces, which count in seconds, are not read")
            for index, turn in enumerate(row.turns or [row]):
                request = _request(turn, f"line {number} turn {index}", files, block)
                request.session = row.session_id or f"line {number}"
                request.has_history |= row.turns is not None
                if request.session not in sessions:
                    if is_timed == (request.at is None):
                        raise ValueError("timestamp: give every conversation one, or none")
                    is_timed = request.at is not None
                    sessions.add(request.session)
                yield request
        except ValueError as error:
            raise bad_row(path, number, error) from None


def _block_size(path: Path) -> int:
    """The file does not say how long a block is: 512, unless only another size fits every row."""
    sizes = _BLOCK_TOKENS
    for text in lines(path):
        if '"hash_ids"' not in text:
            continue
        with contextlib.suppress(ValueError):  # `read` reports a bad row, with its line.
            row = _Row.model_validate_json(text.strip())
            for turn in row.turns or [row]:
                if (tokens := turn.input_length) and (count := len(turn.hash_ids or ())):
                    sizes = [size for size in sizes if size * (count - 1) < tokens <= size * count]
        if sizes in ([], [_USUAL_BLOCK]):
            return _USUAL_BLOCK
    return _USUAL_BLOCK if _USUAL_BLOCK in sizes else sizes[0]


def _request(row: _Row, name: str, files: dict[str, DataUrl], block: int) -> Recorded:
    request = Recorded(
        None if row.timestamp is None else row.timestamp / 1000,
        pause=(row.delay or 0) / 1000,
        output_tokens=None if row.output_length is None else max(row.output_length, 1),
    )
    fields: Json = {}
    if row.payload is not None or row.messages:
        fields = row.payload or {**(row.model_extra or {}), "messages": row.messages}
        if not isinstance(messages := fields.pop("messages", None), list):
            raise ValueError("messages: expected a list, since only chats can be replayed")
        request.messages = [orjson.Fragment(json.dumps(message)) for message in messages]
        if row.session_id and row.payload is None:
            fields["session_id"] = row.session_id
    elif row.input_length is not None:
        request.shape = _blocks(row.input_length, row.hash_ids or [], block, name)
        request.prompt_tokens, request.has_history = row.input_length, True
    elif parts := _parts(row, files):
        request.messages = [{"role": row.role or "user", "content": parts}]
        request.has_history = bool(row.text_input)
    else:
        raise ValueError("no prompt: expected messages, input_length, text, image, video or audio")
    fields |= row.extra or {}
    request.model = str(fields.pop("model", None) or "") or None
    # The trace's `stream_options` could turn token counts off. The salt stays a string, because
    # `Replay` extends it.
    fields.pop("stream_options", None)
    salt = {"cache_salt": str(fields["cache_salt"])} if fields.get("cache_salt") else {}
    request.fields = verbatim(fields) | salt
    return request


def _blocks(tokens: int, ids: list[str], block: int, name: str) -> list[Piece]:
    if not tokens:
        raise ValueError("input_length: a prompt needs at least one token")
    if (rest := tokens - block * len(ids)) > 0:  # The ids cover only a prefix of the prompt.
        return [*(Piece(key, block) for key in ids), Piece(name, rest)]
    if (last := block + rest) <= 0:
        raise ValueError(
            f"hash_ids: no block size fits every row, and {len(ids)} blocks of {block} "
            f"are too many for {tokens} tokens"
        )
    end = Piece(ids[-1] if last == block else f"{ids[-1]} of {last}", last)
    return [*(Piece(key, block) for key in ids[:-1]), end]


def _parts(row: _Row, files: dict[str, DataUrl]) -> list[Json]:
    texts = (*row.text, *row.texts, *row.text_input)
    parts = [text_part(text) for item in texts for text in item.contents if text]
    images = row.image + row.images
    if row.image_uuids:
        sources = [source for item in images for source in item.contents]
        images = [_Contents(contents=sources, uuids=row.image_uuids)]
    media = {"image": images, "audio": row.audio + row.audios, "video": row.video + row.videos}
    for modality, items in media.items():
        for item in items:
            for source, uuid in zip_longest(item.contents, item.uuids, fillvalue=""):
                if source or uuid:
                    parts.append(_media(modality, source, files) | ({"uuid": uuid} if uuid else {}))
    return parts


def _media(modality: str, source: str, files: dict[str, DataUrl]) -> dict[str, Any]:
    if not source:  # The server is expected to know the item by its uuid.
        return {"type": f"{modality}_url", f"{modality}_url": None}
    if source.lower().startswith(("data:", "http://", "https://")):
        return media_part(modality, source)
    if modality == "audio" and (inline := _INLINE_AUDIO.match(source)):
        return media_part(modality, f"data:audio/{inline[1]};base64,{source[inline.end() :]}")
    if source not in files:
        file = Path(source.replace("\\", "/"))
        mime = mimetypes.guess_type(file)[0] or f"{modality}/{file.suffix[1:].lower()}"
        try:
            files[source] = read_file(file, mime)
        except OSError as error:
            raise ValueError(f"{modality}: {source[:200]!r}: {error.strerror}") from None
    return media_part(modality, files[source])
