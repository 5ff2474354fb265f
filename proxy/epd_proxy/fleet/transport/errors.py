"""How a connection to a worker fails, in either protocol."""


class TransportError(Exception):
    def __init__(self, reason: str, *, delivered: bool = True) -> None:
        super().__init__(reason)
        self.delivered = delivered  # Whether the worker may have seen the request.


class SilenceError(TransportError):
    """The worker sent nothing for too long."""

    def __init__(self) -> None:
        super().__init__("silence")
