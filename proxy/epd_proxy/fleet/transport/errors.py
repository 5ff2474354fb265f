"""How a connection to a worker fails, in either protocol."""

from epd_proxy.errors import ProxyError


class TransportError(Exception):
    def __init__(self, reason: str, *, delivered: bool = True) -> None:
        super().__init__(reason)
        self.delivered = delivered  # Whether the worker may have seen the request.


class SilenceError(TransportError):
    """The worker sent nothing for too long."""

    def __init__(self) -> None:
        super().__init__("silence")


class ResolverError(TransportError):
    """Our resolver gave no answer about the worker's name, which says nothing of the worker."""


class LocalError(TransportError):
    """This process has run out of something that a connection needs. The text names it."""


class AbandonedError(TransportError):
    """We gave up on the call, for the reason in `error`."""

    def __init__(self, error: ProxyError) -> None:
        super().__init__("abandoned")
        self.error = error
