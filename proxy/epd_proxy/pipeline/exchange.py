"""One request's state, from its arrival to its last byte."""

import random
import re
from collections.abc import Collection, Mapping
from time import monotonic

from epd_proxy.config.schema import ALWAYS_FORWARDED, Config, Stage
from epd_proxy.errors import ProxyError
from epd_proxy.fleet.fleets import Fleet
from epd_proxy.fleet.leases import Choice, Lease
from epd_proxy.fleet.worker import Ability, WorkerState
from epd_proxy.pipeline.accounts import Account
from epd_proxy.pipeline.admission import Slot
from epd_proxy.pipeline.encode import EncodeJob
from epd_proxy.pipeline.heavy_work import HeavyWork
from epd_proxy.pipeline.history import FIRST_ATTEMPT
from epd_proxy.pipeline.links.base import Link, Reply
from epd_proxy.pipeline.plan import RequestJob
from epd_proxy.scheduling.events import Charged
from epd_proxy.telemetry.trace import Trace
from epd_proxy.tenants.directory import Directory, Tenant
from epd_proxy.wire.body import Json
from epd_proxy.wire.request import Request
from epd_proxy.wire.resume.transcript import Transcript
from epd_proxy.wire.rewrite import Rewrite

_CLAUDE_SESSION = "X-Claude-Code-Session-Id"
# Only these reach workers, because workers also read headers that clients must not set.
_PASSED_ON = (*ALWAYS_FORWARDED, _CLAUDE_SESSION)
_REQUEST_ID = re.compile(r"[!-~]{1,128}")
# A private generator, so that a program that embeds the proxy and seeds `random` repeats no ids.
_random_bits = random.Random().getrandbits


def request_id_from(given: str | None) -> str:
    return given if given and _REQUEST_ID.fullmatch(given) else _random_bits(128).to_bytes(16).hex()


def identify(tenants: Directory, headers: Mapping[str, str]) -> tuple[Tenant, str | None]:
    """A client's tenant, and its key as an Authorization value. Raises 401."""
    if tenants.has_keys:
        return tenants.authenticate(headers)
    key = headers.get("x-api-key")
    return tenants.unnamed, headers.get("authorization") or (f"Bearer {key}" if key else None)


def passed_on(given: Mapping[str, str], also: tuple[str, ...]) -> dict[str, str]:
    headers = {}
    for name in filter(given.__contains__, _PASSED_ON + also):
        if (value := given[name]) and value.isascii():
            headers[name] = value
    if _CLAUDE_SESSION in headers:
        headers.setdefault("X-Session-ID", headers.pop(_CLAUDE_SESSION))
    return headers


class Exchange:
    """Each protocol has a subclass, which reads from the client and writes to it."""

    __slots__ = (
        *("client_headers", "client_key", "config", "decoder", "encode_job", "fleet", "handoff"),
        *("headers", "history", "interruption", "is_prefilled", "link", "prefiller", "reply"),
        *("job", "has_met_404", "bypass", "request", "response_id", "rewrite", "slot", "trace"),
        *("account", "charged", "background_id", "left_fleets", "stored_embeddings", "tenant"),
        *("untranslated", "waiting_since"),
    )
    client_key: str | None  # The client's key, as an Authorization value.
    tenant: Tenant
    request: Request  # Kept until the first token, or for as long as a resume may need it.
    fleet: Fleet

    def __init__(
        self, config: Config, route: str, client_headers: Mapping[str, str], link: Link
    ) -> None:
        self.config = config  # A request keeps its configuration through a reload.
        self.link = link
        self.client_headers = client_headers
        self.headers = passed_on(client_headers, config.forward_headers)  # For calls to workers.
        self.trace = Trace(route, request_id_from(client_headers.get("X-Request-Id")))
        self.waiting_since = self.trace.began_at  # When the wait for a token began.
        self.history = FIRST_ATTEMPT
        self.interruption: ProxyError | None = None  # Why we cancelled the request, if we did.
        self.account: Account | None = None
        self.slot: Slot | None = None
        self.encode_job: EncodeJob | None = None
        self.job: RequestJob | None = None
        self.charged = 0.0  # The work that the scheduler's queue has charged its tenant.
        self.has_met_404 = False
        self.left_fleets: tuple[str, ...] = ()  # The rollout's fleets that have failed it.
        self.background_id: str | None = None
        # The worker may load these again at any time, as when it preempts the request.
        self.stored_embeddings: Collection[str] = ()
        # The client's own request and link, while translations for SGLang replace them.
        self.untranslated: tuple[Request, Link] | None = None
        # The rest belongs to the current attempt.
        self.bypass: Ability | None = None  # The earlier stage's work that the consumer must do.
        self.prefiller: Lease | None = None
        self.decoder: Lease | None = None
        self.rewrite: Rewrite | None = None
        self.handoff: Json | None = None  # What the decoder needs to find the prefilled KV cache.
        self.is_prefilled = False  # Whether a finished prefill could serve any decoder.
        self.response_id: Json = {}  # The field that names the response, if we choose its name.
        self.reply: Reply | None = None

    def announced_size(self) -> int:
        """The bytes to reserve before the body is read. Raises if the headers are refused."""
        return 0

    def peer(self) -> str | None:
        """The address that the request came from."""
        return None

    def for_spans(self) -> tuple[str, Mapping[str, str | None]]:
        """The HTTP method, which is empty for gRPC, and other attributes for the span."""
        return "", {"client.address": self.peer()}

    def client(self) -> int:
        """An id for the client: a hash of its key, or else of its address."""
        return hash(self.client_key or self.peer())

    def key_for_workers(self) -> str | None:
        """The client's key, unless the proxy checks keys itself."""
        return None if self.config.has_keys else self.client_key

    def owners(self) -> tuple[str, ...]:
        """The owners whose stored responses the client may use. The first owns new responses."""
        key = (self.config.has_keys and self.client_key) or ""
        # A tenant's responses outlive a change of keys. Earlier releases stored them by key.
        return (f"tenant {self.tenant.name}", key) if self.tenant.name else (key,)

    def headers_for_encoders(self) -> Mapping[str, str]:
        """An encoder's call may serve several clients, so it gets none of `forward_headers`."""
        if not (forwarded := self.config.forward_headers):
            return self.headers
        return {name: value for name, value in self.headers.items() if name not in forwarded}

    async def early_priority(self) -> int:
        """The body's `priority`, if it can be read before the request is admitted."""
        return 0

    def quota_headers(self) -> dict[str, str]:
        return self.tenant.quotas.headers(monotonic()) if self.account else {}

    async def read(self, slot: Slot, heavy: HeavyWork) -> Request:
        """Read and parse the request, counting its memory in `slot`."""
        raise NotImplementedError

    async def send(self, reply: Reply) -> None:
        """Write the whole reply. Raises WorkerError if its stream breaks."""
        raise NotImplementedError

    async def fail(self, fault: Exception) -> None:
        """Tell the client, whatever it has been sent so far."""
        raise NotImplementedError

    def transcript(self) -> Transcript | None:
        """Makes the stream's transcript, which may add fields to the request."""
        return None

    def start_heartbeat(self) -> None:
        """Starts the timer for keep-alive comments, since workers now have the request."""

    def stop_heartbeat(self) -> bool:
        """Stops that timer while the request is held. Returns whether no status has gone out."""
        return True

    def pause(self) -> None:
        """Prepares to wait for another worker, after the stream has broken."""
        self.reply, self.job, self.response_id = None, None, {}

    def start_over(self) -> None:
        """Discards all that was made for the request, before it goes to other workers."""
        if self.encode_job is not None:
            self.encode_job.discard()
        self.encode_job = self.job = None
        self.request, self.link = self.untranslated or (self.request, self.link)

    def begin_attempt(self) -> None:
        self.decoder = self.bypass = None
        if not self.history.has_handoff:
            self.prefiller = self.rewrite = self.handoff = None
            self.is_prefilled = False

    def workers(self) -> dict[Stage, Choice]:
        leases = filter(None, (self.prefiller, self.decoder))
        return {lease.worker.stage: (lease.worker, lease.rank) for lease in leases}

    def depends_on(self) -> set[WorkerState]:
        """The workers in use. Until the first token, these include the earlier stages'."""
        leases = (self.decoder, None if self.reply else self.prefiller)
        pull_sources = self.encode_job.pull_sources if self.encode_job and not self.reply else set()
        return {lease.worker for lease in leases if lease} | pull_sources

    def end_attempt(self) -> None:
        if self.reply is not None and self.reply.stream is not None:
            self.reply.stream.close()
        if self.prefiller is not None:
            self.prefiller.release()
        if self.decoder is not None:
            self.decoder.release()

    def free_request(self) -> None:
        """Let go of the body and its media, which no further attempt will need."""
        if self.encode_job is not None:
            self.encode_job.discard()
        self.job = self.encode_job = self.rewrite = self.untranslated = None
        self.request = None  # type: ignore[assignment]
        if self.slot is not None:
            self.slot.shrink_to(0)

    def close(self) -> None:
        if self.account is not None:
            self.account.close()
            if self.charged:
                self.fleet.dispatcher.apply(Charged(self.tenant, self.account.work - self.charged))
        if self.slot is not None:
            self.slot.release()
