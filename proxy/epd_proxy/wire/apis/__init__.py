"""One module per API: where its media stands, and how its prefill, events and errors look."""

from epd_proxy.wire.apis.base import Api
from epd_proxy.wire.apis.chat import Chat

APIS: dict[str, Api] = {api.path: api for api in (Chat(),)}

__all__ = ["APIS", "Api"]
