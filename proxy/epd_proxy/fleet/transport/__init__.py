"""The only code that opens HTTP connections to workers: a keep-alive HTTP/1.1 client.

It is our own because a general client took about a third of the proxy's CPU, and cannot relay a
stream without waking a task for every token.
"""

from epd_proxy.fleet.transport.client import Endpoint, Transport
from epd_proxy.fleet.transport.response import Response, SilenceError, TransportError

__all__ = ["Endpoint", "Response", "SilenceError", "Transport", "TransportError"]
