"""The errors that reach a client or an operator."""


class ConfigError(ValueError):
    """A configuration that cannot be used. The message names the line or key and the cause."""


class NotYetError(ConfigError):
    """A configuration that may work when it is tried again."""


class ProxyError(Exception):
    """A request that ends in an error reply. The message is safe to show to the client."""

    def __init__(
        self, status: int, message: str, param: str | None = None, retry_after: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.message = well_formed(message)
        self.param = param and well_formed(param)
        self.retry_after = retry_after
        self.is_final = False  # Whether clients should be told not to send the request again.
        self.kind: str | None = None  # The worker's own `type`, when its error is passed on.

    def for_operators(self) -> str:
        """The same for logs and pages, which must not have a worker's quotation of the request."""
        return self.message

    def drop_frames(self) -> None:
        """Its frames hold the body and refer back to it, so only a collection would free them."""
        self.__traceback__ = self.__context__ = None


def well_formed(text: str) -> str:
    """An error may quote half a surrogate pair, which neither UTF-8 nor gRPC can carry."""
    return text.encode("utf-8", "replace").decode()


def at_capacity(limit: str) -> ProxyError:
    return ProxyError(429, f"The proxy is at capacity ({limit}); try again", retry_after="1")


def bad_request(param: str, cause: str) -> ProxyError:
    return ProxyError(400, f"{param}: {cause}", param)
