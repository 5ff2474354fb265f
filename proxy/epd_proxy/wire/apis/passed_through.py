"""The other inference routes. They are sanitised like any request, and go to one decode worker."""

from typing import Any

from epd_proxy.errors import bad_request
from epd_proxy.wire.apis.base import Api
from epd_proxy.wire.apis.chat import scan_message
from epd_proxy.wire.sanitise import Scan

# Where these routes take messages, or objects with `content` like a message's.
_INPUT_KEYS = (
    *("messages", "input", "query", "queries", "documents", "items"),
    *("text_1", "text_2", "data_1", "data_2"),
)


class PassedThrough(Api):
    is_disaggregated = False
    takes_uuid = False

    def __init__(self, path: str, *, is_multipart: bool = False) -> None:
        self.path = path
        self.is_multipart = is_multipart

    def scan(self, scan: Scan) -> None:
        for key in ("image_data", "video_data", "audio_data"):
            if scan.body.tree.get(key) is not None:
                raise bad_request(key, "media in this form is taken only by /generate")
        for key in _INPUT_KEYS:
            _scan_input(scan, scan.body.tree.get(key), key)


def _scan_input(scan: Scan, value: Any, where: str) -> None:
    if isinstance(value, dict):
        for key in ("image", "video"):  # SGLang's embeddings would load these as paths or URLs
            if value.get(key) is not None and not scan.is_inline(value[key]):
                raise bad_request(f"{where}.{key}", "expected a data URL")
        scan_message(scan, value, where)
    elif isinstance(value, list):
        for index, item in enumerate(value):
            if isinstance(item, dict | list):
                _scan_input(scan, item, f"{where}[{index}]")


APIS = [
    *map(PassedThrough, ("/tokenize", "/detokenize", "/v1/embeddings", "/score", "/v1/score")),
    *map(PassedThrough, ("/rerank", "/v1/rerank", "/v2/rerank")),
    PassedThrough("/v1/audio/transcriptions", is_multipart=True),
    PassedThrough("/v1/audio/translations", is_multipart=True),
]
