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
    #: These are the whole messages and the other body fields, where the trace has them.
    messages: Sequence[object] = ()
    fields: Json = field(default_factory=dict)
    #: These describe a message whose content the trace omits. The length includes the media.
    shape: Sequence[Piece | SyntheticMedia] = ()
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    model: str | None = None
    #: A request with no `at` is sent `pause` seconds after its session's last reply.
    session: str | None = None
    pause: float = 0
    has_history: bool = False  # Whether the prompt begins with the session's earlier turns.
