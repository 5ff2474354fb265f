"""What the scheduler is asked, and what it answers."""

import math
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass

from epd_proxy.config.schema import Stage
from epd_proxy.scheduling.engines import Engine, Work
from epd_proxy.tenants.directory import Tenant
from epd_proxy.wire.media import Media
from epd_proxy.wire.prefix import Prefix


@dataclass(slots=True)
class Options:
    """The engines that may take a request's next step. The caller filters; the scheduler picks."""

    engines: Sequence[Engine]
    raw: Collection[Media] = ()  # The items that have no embedding yet.
    prefills: bool = True  # If not, a prefill worker reads the prompt, and `engines` only decode.
    decoders: Sequence[Engine] = ()  # The decoders that follow, if `engines` only prefill.
    encodes: bool = False  # Whether the encoders come first.
    encoders: Sequence[Engine] = ()
    is_pushed_to: bool = False  # Whether encoders must be told which engine reads the prompt.
    # The candidates for a bypass: `engines` that may encode for themselves, `decoders` that may
    # prefill from embeddings, and `decoders` that may prefill from raw media.
    self_encoders: Sequence[Engine] = ()
    self_prefillers: Sequence[Engine] = ()
    raw_prefillers: Sequence[Engine] = ()


class Job:
    """One request, from its arrival to its first token."""

    prompt: Prefix | None = None  # None if no choice depends on the prompt.
    session: int | None = None  # A hash of the client's own name for the conversation.
    is_stream = False
    # The rest matters only if the request may be held in the queue.
    may_wait = False
    tenant: Tenant
    priority: float = 0  # The client's own priority. The lowest goes first.
    output = 0.0  # The tokens that the request is expected to generate.
    arrived_at = 0.0
    refused_at = math.inf
    must_start = False  # If so, the request is sent at `refused_at` rather than refused.
    # The scheduler sets these.
    is_late = is_aged = yields = False
    aged_at = math.inf  # When the request jumped the queue.
    is_claim = False  # Whether this stands for a request in another process's queue.
    gives_way = False  # Whether another process's request is ahead of it for an engine.

    def options(self, now: float) -> Options:
        """Called again each time that a held request has its turn. It may raise."""
        raise NotImplementedError

    def kind(self) -> Hashable:
        """Requests of one kind may use the same engines."""
        return None

    def conversation(self) -> int | None:
        """The key for `affinity`. Hashing the prompt is costly, so it is done on demand."""
        return None


class SideCall(Job):
    """A call that only needs the least busy of some engines."""

    def __init__(self, engines: Sequence[Engine]) -> None:
        self._options = Options(engines)

    def options(self, now: float) -> Options:
        return self._options


@dataclass(slots=True)
class Plan:
    # The next call. If the encoders are next, it is None unless they push to a chosen consumer.
    work: Work | None
    seconds: float = 0  # The request's own work, until its first token.
    # If the request should be held: for how long, and for which engines.
    wait: float = 0
    awaited: Sequence[Engine] = ()
    encodes: bool = False
    bypassed: Mapping[Stage, str] | None = None  # The skipped stages, each with the reason.

    @property
    def may_encode(self) -> bool:
        """Whether the encoders are next, or would be but for a bypass."""
        return self.encodes or "encode" in (self.bypassed or ())
