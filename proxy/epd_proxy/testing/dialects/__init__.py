"""Each API that generates tokens is a dialect with its own module. All use the same engine."""

from .base import Dialect
from .chat import Chat
from .completions import Completions
from .generate import Generate
from .messages import Messages
from .responses import Responses
from .sglang import SglangGenerate

DIALECTS: dict[str, type[Dialect]] = {
    "/v1/chat/completions": Chat,
    "/v1/completions": Completions,
    "/v1/responses": Responses,
    "/v1/messages": Messages,
    "/inference/v1/generate": Generate,
    "/generate": SglangGenerate,
}

__all__ = ["DIALECTS", "Dialect"]
