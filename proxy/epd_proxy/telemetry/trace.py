"""The record of one request, which every stage adds to. It holds no prompt or media."""

from collections.abc import Mapping, Sequence
from time import monotonic
from typing import Any, NamedTuple, Protocol

from epd_proxy.telemetry.metrics import Labels

HUNG_UP = 499  # The status that nginx logs for a client that left.


class Span(Protocol):
    """The interface of the span in `spans.py`, which needs the otel extra."""

    def child(self, worker: Labels, resends: int) -> "Span": ...
    def set(self, attributes: Mapping[str, Any]) -> None: ...
    def sends(self, method: str, target: str) -> None: ...
    def headers(self) -> dict[str, str]: ...
    def end_call(self, outcome: str) -> None: ...
    def end_request(self, ended: "Trace") -> None: ...


class Tokens(NamedTuple):
    prompt: int
    cached: int  # A part of `prompt`.
    output: int
    estimated: bool  # Whether some of this is our guess, since the workers did not say.


class Trace:
    """Where each item went, and how long each stage took."""

    took: float
    # Most requests keep these defaults.
    tenant: str | None = None  # None if the request's usage is not counted.
    model: str | None = None
    reply_id: str | None = None  # The `id` that the worker gave its reply.
    is_stream = False
    is_encoded = False  # Whether the encoders have finished all of `items`.
    held_for: str | None = None  # The pool for which the request was last held.
    events = 0  # The stream's events after the first token.
    tokens: Tokens | None = None
    modalities: Sequence[str] = ()  # One for each media item.
    quota: str | None = None  # The quota that refused the request.
    error: str | None = None  # Never in a worker's own words, which may quote the prompt.
    kv_cache_tokens: float | None = None  # The size of the worker's cache, for the planner.
    shape: Mapping[str, Any] = {"prefix": (), "inputs": ()}

    def __init__(self, route: str, request_id: str) -> None:
        self.route = route
        self.request_id = request_id
        self.began_at = monotonic()
        self.status = HUNG_UP
        self.fleet: str | None = None
        self.ttft: float | None = None
        self.stages: dict[str, float] = {}  # Seconds, with retries included.
        self.workers: dict[str, str] = {}  # The last worker of each stage.
        self.retries = 0
        self.media_count = 0
        # By the item's place in the body: how it was served, its encoder, and its size.
        self.items: dict[str, tuple[str, str | None, int]] = {}
        self.formats: dict[str, str] = {}
        self.prompt_tokens: float | None = None  # The scheduler's estimate.
        # By stage: why its worker was chosen, the tokens that it had cached, and its backlog.
        self.choices: dict[str, tuple[str, float, float]] = {}
        self.bypassed: Mapping[Any, str] = {}  # The stages that were skipped, and why.
        # For each break of the stream: the worker, the cause, the outcome and the pause.
        self.resumes: tuple[tuple[str, str, str, float], ...] = ()
        # For each call: its worker, outcome, error, end time and duration.
        self.calls: list[tuple[Labels, str, str | None, float, float]] = []
        self.span: Span | None = None

    @property
    def has_hung_up(self) -> bool:
        return self.status == HUNG_UP

    def add_time(self, stage: str, since: float) -> None:
        self.stages[stage] = self.stages.get(stage, 0) + monotonic() - since

    def server_timing(self) -> str:
        text = ""
        for stage, took in self.stages.items():
            text += f", {stage};dur={took * 1000:.1f}"
        for stage in self.bypassed:
            text += f", bypass-{stage};dur=0.0"
        return text[2:]
