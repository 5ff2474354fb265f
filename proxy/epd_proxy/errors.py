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
        """The message for logs and pages, without any text that a worker quoted."""
        return self.message

    def drop_frames(self) -> None:
        """Frees the body now. The traceback refers to both the body and this error."""
        self.__traceback__ = self.__context__ = None


def well_formed(text: str) -> str:
    """Replaces half surrogate pairs, which neither UTF-8 nor gRPC can carry."""
    return text.encode("utf-8", "replace").decode()


def at_capacity(limit: str) -> ProxyError:
    return ProxyError(429, f"The proxy is at capacity ({limit}); try again", retry_after="1")


def bad_request(param: str, cause: str) -> ProxyError:
    return ProxyError(400, f"{param}: {cause}", param)
