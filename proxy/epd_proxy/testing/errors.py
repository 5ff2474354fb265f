"""Failures, with the status and body that vLLM gives them."""

from typing import Any

_TYPES = {
    404: "NotFoundError",
    422: "UnprocessableEntityError",
    501: "NotImplementedError",
    503: "ServiceUnavailableError",
}


class WorkerError(Exception):
    """An error that fails one request and leaves the engine running."""

    def __init__(self, message: str, status: int = 400, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param

    def body(self) -> dict[str, Any]:
        usual = "BadRequestError" if self.status < 500 else "InternalServerError"
        kind = _TYPES.get(self.status, usual)
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.status}
        }


class SchemaError(WorkerError):
    """A request that fails validation. vLLM reports it in the same format on every API."""


def transfer_failed() -> WorkerError:
    # vLLM does not say whether an embedding or a KV block was missing, so a router cannot know.
    return WorkerError("Internal server error", 500)


def engine_dead() -> WorkerError:
    return WorkerError("The engine is dead.", 500)
