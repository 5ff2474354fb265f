"""The interface that each API implements, and the request fields that the APIs share."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field

from ..codec import dump_json
from ..errors import WorkerError
from ..job import Job, Json, Media, Prompt, Result

DONE = b"data: [DONE]\n\n"
FINGERPRINT = "vllm-0.36.0-simulated"
Choices = Annotated[int, Field(ge=1, le=128)]
Temperature = Annotated[float, Field(ge=0)]


@dataclass
class StreamOptions:
    include_usage: bool | None = False
    continuous_usage_stats: bool | None = False


@dataclass(kw_only=True)
class Request:
    model: str | None = None
    stream: bool | None = False
    temperature: Temperature | None = None
    cache_salt: Annotated[str, Field(min_length=1)] | None = None
    ec_transfer_params: Json | None = None
    kv_transfer_params: Json | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    bootstrap_host: str | None = None
    bootstrap_port: int | None = None
    bootstrap_room: Annotated[int, Field(ge=0, le=2**63 - 1)] | None = None

    def job(self, parts: list[str | Media], **fields: Any) -> Job:
        stops = [self.stop] if isinstance(self.stop, str) else self.stop or []
        room = f"{self.bootstrap_host}:{self.bootstrap_port}/{self.bootstrap_room}"
        return Job(
            parts,
            model=self.model,
            stream=bool(self.stream),
            cache_salt=self.cache_salt,
            ec_params=self.ec_transfer_params or {},
            kv_params=self.kv_transfer_params or {},
            stops=[*stops, *(self.stop_token_ids or ())],
            room=None if self.bootstrap_room is None else room,
            **fields,
        )


class Dialect(ABC):
    """Turns one request into a job for each prompt, and turns their result into the reply."""

    jobs: list[Job]
    prompt_ids: list[int] | None = None  # Set if the request asks for token ids.

    def admitted(self, prompt: Prompt) -> None:  # noqa: B027 (most dialects have no use for it)
        """This is called once the worker has processed the first prompt."""

    @abstractmethod
    def __init__(self, body: object, request_id: str, model: str) -> None: ...

    @abstractmethod
    def whole(self, result: Result) -> Json: ...

    def opening(self, prompt_tokens: int) -> bytes:
        """Returns the first events of a stream, which are sent even if the engine then fails."""
        return b""

    @abstractmethod
    def token(self, result: Result, position: int) -> bytes:
        """Returns the events that carry the token at `position`, for every choice."""

    @abstractmethod
    def closing(self, result: Result) -> bytes: ...

    def failure(self, error: WorkerError) -> bytes | None:
        """Returns the last events of a failed stream, or None to close the connection instead."""
        return event(error.body()) + DONE

    @staticmethod
    def error_body(error: WorkerError) -> Json:
        return error.body()


def stream_options(options: StreamOptions | None, stream: bool | None) -> StreamOptions:
    if options and not stream:
        raise WorkerError("stream_options needs stream: true.", param="stream_options")
    return options or StreamOptions()


def event(value: Json) -> bytes:
    return b"data: " + dump_json(value) + b"\n\n"


def named_event(kind: str, **fields: object) -> bytes:
    return f"event: {kind}\n".encode() + event({"type": kind, **fields})


def transfer_params(result: Result) -> Json:
    return {"kv_transfer_params": result.kv_params, "ec_transfer_params": result.ec_params}


def usage(result: Result, tokens: int | None = None) -> Json:
    made = sum(map(len, result.choices)) if tokens is None else tokens
    prompt = result.prompt_tokens
    return {"prompt_tokens": prompt, "total_tokens": prompt + made, "completion_tokens": made}
