"""One module per API: where its media stands, and how its prefill, events and errors look."""

from epd_proxy.wire.apis.base import Api
from epd_proxy.wire.apis.chat import Chat
from epd_proxy.wire.apis.completions import Completions
from epd_proxy.wire.apis.generate import Generate
from epd_proxy.wire.apis.messages import CountTokens, Messages
from epd_proxy.wire.apis.passed_through import PASSED_THROUGH
from epd_proxy.wire.apis.responses import Responses
from epd_proxy.wire.apis.sglang_generate import SglangGenerate

APIS: dict[str, Api] = {
    api.path: api
    for api in (
        *(Chat(), Completions(), Responses(), Messages(), Generate(), CountTokens()),
        SglangGenerate(),
        *PASSED_THROUGH,
    )
}

__all__ = ["APIS", "Api"]
