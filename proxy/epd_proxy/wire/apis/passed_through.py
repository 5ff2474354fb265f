"""The other inference routes. They are sanitised like any request, and go to one decode worker."""

from typing import Any

import orjson

from epd_proxy.errors import ProxyError, bad_request
from epd_proxy.wire.apis.base import Api
from epd_proxy.wire.apis.chat import Chat, add_content, scan_message
from epd_proxy.wire.apis.completions import Completions
from epd_proxy.wire.apis.messages import Messages
from epd_proxy.wire.apis.responses import Responses
from epd_proxy.wire.body import Json
from epd_proxy.wire.media import Media, Modality
from epd_proxy.wire.prefix import MAX_PARTS, TokenIds
from epd_proxy.wire.sanitise import Scan

# Where these routes take messages, or objects with `content` like a message's.
_INPUT_KEYS = (
    *("messages", "input", "query", "queries", "documents", "items"),
    *("text_1", "text_2", "data_1", "data_2", "inputs", "chat_request"),
)
# Where these routes take bare URLs.
_URL_KEYS: dict[str, Modality] = {"images": "image", "audio": "audio", "videos": "video"}
_EMBEDS_KEYS = ("embed_overrides", "query_embed_overrides", "item_embed_overrides")  # SGLang's.
_BARE = "url"
_OPEN_ENDED = ("/pooling", "/invocations")


class PassedThrough(Api):
    is_disaggregated = False
    takes_uuid = False
    limit_keys = Chat.limit_keys

    def __init__(self, path: str, *, is_multipart: bool = False) -> None:
        self.path = path
        self.is_multipart = is_multipart
        self.counts_usage = not path.endswith(("tokenize", "render"))
        self.truncates = path.endswith(("embeddings", "pooling", "classify", "score", "rerank"))
        self.asks_for_usage = path == "/invocations"

    def scan(self, scan: Scan) -> None:
        tree = scan.body.tree
        for key in ("image_data", "video_data", "audio_data"):
            if tree.get(key) is not None:
                raise bad_request(key, "media in this form is taken only by /generate")
        for key in _EMBEDS_KEYS:
            if tree.get(key) is not None:
                scan.require_embeds_allowed(key)
        for key in _INPUT_KEYS:
            _scan_input(scan, tree.get(key), key)
        for key, modality in _URL_KEYS.items():
            for index, url in enumerate(urls if isinstance(urls := tree.get(key), list) else ()):
                media = Media(f"{key}[{index}]", modality, _BARE, {})
                if source := scan.source(url, media.where):
                    media.set_source(source)
                scan.add(urls, index, media)
        if self.path in _OPEN_ENDED:
            Completions().scan(scan)
            # A worker's plugin reads `data`, and may take it for a URL or a file.
            if tree.get("data") is not None:
                scan.require_embeds_allowed("data")

    def prompt(self, tree: Json) -> list[Any]:
        parts: list[Any] = []
        for key in (*_INPUT_KEYS, *_URL_KEYS, "prompt", "texts", "tools"):
            _add_input(parts, tree.get(key))
        return parts

    def output_limit(self, tree: Json) -> int | None:
        chats = tree.get("messages") if self.path.endswith("/batch") else None
        limit = Completions().output_limit(tree) if "prompt" in tree else super().output_limit(tree)
        return limit and limit * (len(chats) if isinstance(chats, list) else 1)

    def raw_part(self, media: Media, uuid: str | None) -> Any:
        return media.as_url() if media.key == _BARE else super().raw_part(media, uuid)


class CohereChat(PassedThrough):
    takes_salt = False
    ending_hints = (b'"message-end"', b"[DONE]")

    def is_last(self, payload: bytes, event: Json) -> bool:
        return event.get("type") == "message-end" or super().is_last(payload, event)

    def error_body(self, error: ProxyError) -> Json:
        return {"message": error.message}

    def error_events(self, error: ProxyError) -> bytes:
        end = {"type": "message-end", "delta": {"finish_reason": "ERROR", "error": error.message}}
        return b"data: %b\n\n" % orjson.dumps(end)


def _rendering(kind: type[Api]) -> Api:
    """The route that turns a request of this API into tokens, and generates nothing."""
    api = kind()
    api.path, api.is_disaggregated, api.takes_uuid = f"{kind.path}/render", False, False
    api.counts_usage = False
    return api


def _add_input(parts: list[Any], value: Any) -> None:
    if isinstance(value, list) and value and type(value[0]) is int:
        parts.append(TokenIds(value))
    elif isinstance(value, list):
        for item in value[: max(MAX_PARTS - len(parts), 0)]:
            _add_input(parts, item)
    else:
        add_content(parts, value)


def _scan_input(scan: Scan, value: Any, where: str) -> None:
    if isinstance(value, dict):
        for key in ("image", "video"):  # SGLang's embeddings would load these as paths or URLs
            if value.get(key) is not None and not scan.is_inline(value[key]):
                raise bad_request(f"{where}.{key}", "expected a data URL")
        scan_message(scan, value, where)
        _scan_input(scan, value.get("messages"), f"{where}.messages")
    elif isinstance(value, list):
        for index, item in enumerate(value):
            if isinstance(item, dict | list):
                _scan_input(scan, item, f"{where}[{index}]")


APIS = [
    *map(PassedThrough, ("/tokenize", "/detokenize", "/v1/embeddings", "/score", "/v1/score")),
    *map(PassedThrough, ("/rerank", "/v1/rerank", "/v2/rerank")),
    *map(PassedThrough, ("/classify", "/v2/embed", "/v1/chat/completions/batch", *_OPEN_ENDED)),
    *map(PassedThrough, ("/generative_scoring", "/v1/decisions", "/v1/systemone")),
    *map(PassedThrough, ("/v1/chat/completions/derender", "/v1/completions/derender")),
    *map(_rendering, (Chat, Completions, Messages, Responses)),
    *map(CohereChat, ("/cohere/v2/chat", "/cohere/v2/chat/render")),
    PassedThrough("/v1/audio/transcriptions", is_multipart=True),
    PassedThrough("/v1/audio/translations", is_multipart=True),
]
