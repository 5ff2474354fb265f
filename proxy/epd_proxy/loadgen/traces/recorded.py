"""One request of a trace, whatever the file's format."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, NamedTuple

from pydantic import Field

from epd_proxy.loadgen.media import SyntheticMedia
from epd_proxy.wire.body import Json

MAX_TOKENS = 10_000_000
Tokens = Annotated[int, Field(ge=0, le=MAX_TOKENS)]


class Piece(NamedTuple):
    """A stretch of text that the trace does not show. Pieces with one key have the same text."""

    key: str
    weight: float  # Its length, relative to the other pieces of its prompt.


@dataclass(slots=True)
class Recorded:
    at: float | None = None  # In seconds, from any origin.
    #: What the trace shows: whole messages, and the other fields of the body.
    messages: Sequence[object] = ()
    fields: Json = field(default_factory=dict)
    #: What it hides: a message known only by its shape, and its length with the media's tokens.
    shape: Sequence[Piece | SyntheticMedia] = ()
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    model: str | None = None
    #: With no time of its own, it is sent `pause` seconds after its session's last reply.
    session: str | None = None
    pause: float = 0
    has_history: bool = False  # Whether its session's earlier turns go before it.
