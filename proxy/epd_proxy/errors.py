"""The errors that reach a client or an operator."""


class ConfigError(ValueError):
    """A configuration that cannot be used. The message names the line or key and the cause."""


class ProxyError(Exception):
    """A request that ends in an error reply. The message is safe to show to the client."""

    def __init__(
        self, status: int, message: str, param: str | None = None, retry_after: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.param = param
        self.retry_after = retry_after
        self.kind: str | None = None  # a worker's own `type`, when the error is relayed


def bad_request(param: str, cause: str) -> ProxyError:
    return ProxyError(400, f"{param}: {cause}", param)
