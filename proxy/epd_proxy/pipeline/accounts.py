"""Charges a request to its tenant: an estimate before it runs, and its real usage afterwards."""

import asyncio
import math
import operator
from collections.abc import Mapping
from time import monotonic
from typing import Any, Protocol

from epd_proxy.config import Config
from epd_proxy.errors import ProxyError, well_formed
from epd_proxy.pipeline.links.base import Reply, Sink, Stream
from epd_proxy.telemetry.recorder import Telemetry
from epd_proxy.telemetry.shape import Input, shape_of
from epd_proxy.telemetry.trace import Tokens, Trace
from epd_proxy.tenants.directory import Directory, Tenant, work_of
from epd_proxy.tenants.estimates import Estimates
from epd_proxy.tenants.quotas import MINUTE, Quota, Refusal
from epd_proxy.wire.cost import encoding_cost
from epd_proxy.wire.identity import tenant_salt
from epd_proxy.wire.prefix import Prefix, Sizes
from epd_proxy.wire.request import Request
from epd_proxy.wire.usage import SOUND_TOKENS_PER_SECOND, Meter

PRIORITY_HEADER = "X-Vllm-Priority"
# A burst beyond this process's part of a quota waits briefly, until the peers have heard of it.
_LOOKS, _LOOK_SECONDS = 25, 0.01
_MAX_MODEL = 128  # The characters of a model's name that are logged.


class Peers(Protocol):
    """The other processes, which count against the same quotas."""

    @property
    def is_slow(self) -> bool: ...

    def hurry(self) -> None:
        """Tells the peers of our use soon."""


class Accounts:
    """What the accounts of one process share."""

    def __init__(self, config: Config, telemetry: Telemetry) -> None:
        self.tenants = Directory(config)
        self.telemetry = telemetry
        self.peers: Peers | None = None

    def new(self, tenant: Tenant, config: Config, trace: Trace) -> "Account":
        return Account(self, tenant, config, trace)


class Account:
    """One request's account. None is made without keys, a request log or tracing."""

    def __init__(self, shared: Accounts, tenant: Tenant, config: Config, trace: Trace) -> None:
        self.tenant = tenant
        self.priority = 0  # The client's own priority, which orders requests within the tenant.
        self.meter = Meter()
        self.response_id: str | None = None  # The id under which a worker may store the response.
        self.has_failed = False  # Whether a worker failed or lost the background response.
        self.work = 0.0  # The request's cost to the fleet in tokens, set by `close`.
        self.output = tenant.usual_output  # The tokens that the request is expected to generate.
        self._has_tenants, self._has_rivals = bool(config.tenants), config.has_rivals
        self._trace = trace
        self._peers, self._telemetry = shared.peers, shared.telemetry
        # The prefix itself is not kept, since it holds the media.
        self._prompt = self._media = 0.0  # The prompt's tokens, and the media's part of them.
        self._sizes: Sizes | None = None  # Set only if the workers will count exactly this prompt.
        self._estimates: Estimates | None = None
        self._has_keys = config.has_keys
        self._counts = True
        self._reserved = self._most_output = self._limit = 0
        self._has_run_on = self._generates = False
        self._is_open = False
        trace.tenant = tenant.name

    async def open(self, headers: dict[str, str]) -> None:
        """Count the request itself, before its body is read. Raises 429."""
        quotas = self.tenant.quotas
        if self._has_tenants:
            self.priority = _number(headers.get(PRIORITY_HEADER, ""))
        if self._has_rivals:
            headers.pop(PRIORITY_HEADER, None)
        if quotas.limited:
            await self._check(dict.fromkeys(quotas.limited, 1))
            quotas.requests.spend(1, monotonic())
        quotas.in_flight.reserved += 1
        self._is_open = True
        self._tell_peers()

    def claim(self, request: Request) -> None:
        """Applies the tenant's models, priority and salt, before media is named. Raises 403."""
        tenant = self.tenant
        self._counts = request.api.counts_usage
        self._trace.model = request.model and well_formed(request.model[:_MAX_MODEL])
        if self._has_tenants:
            for model in request.models_named():
                tenant.check_model(model)
            self.priority = self.priority or request.priority()
            if self._has_rivals:  # A worker would let the priority outrank other tenants' requests.
                request.drop_priority()
                request.drop_own_id()
            own = request.cache_salt
            if (salt := tenant_salt(tenant.name, tenant.is_isolated, own)) is not own:
                request.set_cache_salt(salt)
        self.meter = request.meter(is_running=self._has_keys, is_isolated=tenant.is_isolated)

    async def reserve(self, request: Request, prefix: Prefix, fleet: str) -> None:
        """Reserves the request's estimated tokens in the quota, only once. Raises 429."""
        if self._estimates is not None:
            return
        estimates = self._estimates = self.tenant.estimates.get(fleet) or Estimates()
        sizes = prefix.sizes if request.api.is_disaggregated else request.sizes()
        self._prompt = min(estimates.prompt_tokens(sizes), request.prompt_limit() or math.inf)
        self._prompt += request.sound_seconds * SOUND_TOKENS_PER_SECOND
        self._prompt += estimates.responses.get(request.stored_id, 0)
        self._media = sum(size for _, _, size in prefix.media) / (prefix.tokens or 1)
        if request.api.is_disaggregated and request.shows_whole_prompt():
            self._sizes = sizes
        self._trace.modalities = [media.modality for media in request.media]
        if self._telemetry.logs_requests:
            self._trace.shape = _shape(request, prefix, self._telemetry.shape_key)
        limit, tokens = request.output_limit(), self.tenant.quotas.tokens
        if self._trace.span is not None:
            asked = {
                "gen_ai.provider.name": request.engine.name,
                "gen_ai.request.max_tokens": limit,
            }
            self._trace.span.set({**asked, "gen_ai.request.stream": request.is_stream})
        self.output = min(self.output, limit or math.inf)
        self._most_output = limit or round(self.output) * request.api.is_disaggregated
        self._limit, self._generates = limit or 0, bool(self._most_output)
        if tokens.limit is None or not self._counts:
            return
        estimate = min(math.ceil(max(self._prompt + self._most_output, 1)), tokens.limit)
        await self._check({tokens: estimate})
        tokens.reserved += estimate
        self._reserved = estimate
        self._tell_peers()

    def watch(self, reply: Reply) -> None:
        if reply.stream is None:
            reply.body = self.meter.read(reply.body)
            if reply.headers:  # Embeddings as bytes have their usage in a header.
                self.meter.read(reply.headers.partition(": ")[2].encode(errors="replace"))
        else:
            reply.stream = _MeteredStream(reply.stream, self.meter)

    def add(self, tokens: Tokens) -> None:
        """Count a part of a realtime session now, since the session may last for hours."""
        self.tenant.quotas.tokens.spend(tokens.prompt + tokens.output, monotonic())
        *before, was_estimated = self._trace.tokens or Tokens(0, 0, 0, False)
        prompt, cached, output = map(operator.add, before, tokens)
        self._trace.tokens = Tokens(prompt, cached, output, was_estimated or tokens.estimated)

    def tokens_so_far(self) -> float:
        """The tokens that a running request has used."""
        if self._estimates is None or self._trace.ttft is None or not self._counts:
            return 0
        prompt, _, output = self.meter.reported
        return (
            (prompt or self._prompt) + output + self.meter.words * self._estimates.tokens_per_word
        )

    def has_tokens(self) -> bool:
        refusal = self.tenant.quotas.tokens.refusal(1, monotonic())
        return refusal is None or not refusal.is_final

    def run_on(self) -> None:
        """Frees the in-flight place of a background response. Its tokens stay reserved."""
        self.tenant.quotas.in_flight.reserved -= 1
        self._has_run_on = True

    def close(self) -> None:
        """Settles the account, however the request has ended."""
        if not self._is_open:
            return
        self._is_open, quotas, trace = False, self.tenant.quotas, self._trace
        quotas.in_flight.reserved -= not self._has_run_on
        quotas.tokens.reserved -= self._reserved
        if self._counts and (tokens := self._tokens()) is not None:
            trace.tokens, now, total = tokens, monotonic(), tokens.prompt + tokens.output
            # Reserved tokens have counted since the request's arrival, and the rest count from now.
            is_recent = now - trace.began_at < MINUTE
            early = total if is_recent and total <= 2 * self._reserved else self._reserved
            quotas.tokens.spend(min(early, total), trace.began_at)
            quotas.tokens.spend(max(total - early, 0), now)
            if self.response_id and self._estimates:
                self._estimates.remember(self.response_id, total)
            self.work = self._work(tokens)
            self.tenant.learn(tokens.output, self.work)
        self._tell_peers()

    def _tell_peers(self) -> None:
        if self._peers and any(quota.has_news(monotonic()) for quota in self.tenant.quotas.limited):
            self._peers.hurry()

    def _tokens(self) -> Tokens | None:
        """The tokens to charge, estimated where workers gave no count. None if there are none."""
        meter, trace, estimates = self.meter, self._trace, self._estimates
        # A client that hangs up pays for its prompt. A request that we fail costs nothing.
        if estimates is None or (trace.ttft is None and not (trace.has_hung_up and trace.calls)):
            return None
        prompt, cached, output = meter.reported
        is_served, seconds = trace.status < 400, trace.stages.get("decode", 0)
        if trace.ttft is not None and (trace.is_stream or self._has_run_on):
            seconds = monotonic() - trace.began_at - trace.ttft
        if prompt and not meter.words and (output or (is_served and meter.has_counts)):
            if is_served:
                estimates.learn_answer(output, meter.counted_words, seconds)
                if self._sizes is not None:
                    estimates.prompt.learn(self._sizes, prompt)
            return Tokens(prompt, cached, output, False)
        if self.has_failed:
            return None
        prompt = prompt or round(meter.sound_seconds * SOUND_TOKENS_PER_SECOND or self._prompt)
        output += round(meter.words * estimates.tokens_per_word)
        if self._has_run_on or (trace.ttft is None and not trace.is_stream):
            output = max(round(seconds * estimates.tokens_per_second), output)
        elif is_served and not (output or trace.is_stream):
            output = self._most_output  # The reply shows nothing of what was generated.
        output = min(output, self._limit or output) if self._generates or meter.words else 0
        return Tokens(prompt, cached, output, True) if prompt or output else None

    def _work(self, tokens: Tokens) -> float:
        # Workers report cached tokens only if told to, so the scheduler's guess may stand in.
        guess = max((cached for _, cached, _ in self._trace.choices.values()), default=0)
        fresh = 1 - min(guess / (self._trace.prompt_tokens or 1), 1)
        computed = tokens.prompt - tokens.cached if tokens.cached else tokens.prompt * fresh
        return work_of(computed * (1 + self._media), tokens.output)

    async def _check(self, amounts: Mapping[Quota, float]) -> None:
        """Raises 429 if a quota is used up. The caller must spend with no `await` in between."""
        for look in range(_LOOKS + 1):
            refusals = [r for q, amount in amounts.items() if (r := q.refusal(amount, monotonic()))]
            if final := [refusal for refusal in refusals if refusal.is_final]:
                raise self._refused(max(final, key=lambda refusal: refusal.seconds))
            if not refusals or look == _LOOKS or self._peers is None or self._peers.is_slow:
                return  # There is room, as far as this process knows.
            self._peers.hurry()
            await asyncio.sleep(_LOOK_SECONDS)

    def _refused(self, refusal: Refusal) -> ProxyError:
        name, seconds = refusal.quota.name, max(math.ceil(refusal.seconds), 1)
        self._trace.quota = name
        message = f"Your quota is used up ({name}: {refusal.quota.limit}); try again in {seconds} s"
        return ProxyError(429, message, retry_after=str(seconds))


def _shape(request: Request, prefix: Prefix, key: bytes) -> dict[str, Any]:
    blocks = {media: block for block, media, _ in prefix.media}
    inputs = [
        Input(
            # A forwarded URL's uuid is new in every request.
            f"{request.cache_salt!s:.256} {media.url}" if media.url else media.uuid,
            media.modality,
            len(media.data or b""),
            encoding_cost(media),
            blocks.get(media, 0),
        )
        for media in request.media
    ]
    return shape_of(key, prefix.hashes, prefix.ends[1:], inputs)


def _number(text: str) -> int:
    try:
        return int(text)
    except ValueError:
        return 0


class _MeteredStream:
    """Passes a stream through the meter on its way to the client."""

    def __init__(self, stream: Stream, meter: Meter) -> None:
        self.error_status: int | None = None
        self._stream = stream
        self._meter = meter

    async def relay(self, sink: Sink, idle_seconds: float) -> bytes:
        self._sink = sink
        try:
            last = await self._stream.relay(self, idle_seconds)
        except ProxyError:
            if ending := self._meter.flush():
                sink.write(ending)
            raise
        self.error_status = self._stream.error_status
        return (last and self._meter.take(last)) + self._meter.flush()

    def write(self, data: bytes) -> bool:
        return not (shown := self._meter.take(data)) or self._sink.write(shown)

    async def drain(self) -> None:
        await self._sink.drain()

    def close(self) -> None:
        self._stream.close()
        vars(self).pop("_sink", None)  # A gRPC exchange is its own sink, and refers to this.
