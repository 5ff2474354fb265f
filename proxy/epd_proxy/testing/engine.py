"""A worker's engine: its caches, its capacity and its answers. A restart makes a new engine."""

import asyncio
import copy
import itertools
import os
import secrets
import sys
import time
import uuid
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial

from . import answers, connectors, leases, rooms
from .batching import BLOCK_TOKENS, Pieces, PrefixCache, Sequence
from .errors import WorkerError, engine_dead, transfer_failed
from .job import Feature, Job, Json, Media, Prompt, Result, Stats, digest, features_of
from .options import Model, Role, Settings, Timing
from .processor import Processor
from .ranks import Rank
from .store import Lru, Store
from .tokens import TOKEN_BYTES, prompt_length, token_bytes

DEFAULT_MAX_TOKENS = 16
_UNAVAILABLE = {"unavailable": True}


class Engine:
    def __init__(
        self, role: Role, settings: Settings, model: Model, store: Store, stats: Stats
    ) -> None:
        timing = settings.timing
        self.id = str(uuid.uuid4())
        self.started_at = time.time()
        self.model = model
        self.loaded: set[str] = set()  # The adapters of `model.on_demand` that have been used.
        self._death = asyncio.Event()  # Unlike a flag, this is shared with `for_probes` copies.
        # A prefill worker's bootstrap server, as host:port. Only SGLang and Mooncake KV have one.
        self.bootstrap = ""
        self.role = role
        self._settings = settings
        self._store = store
        self._stats = stats
        self._rank_count = rank_count(role, settings)
        self._round_robin: Iterator[int] = itertools.cycle(range(self._rank_count))
        self._processor = Processor(settings, model, stats, role not in ("encode", "plain"))
        self._connector = connectors.BY_NAME[settings.connector](store, self.id)
        self._encoded: Lru[str, str] = Lru(timing.encoder_cache_items)
        self._encoding: dict[str, asyncio.Event] = {}
        self.ranks = [Rank(settings) for _ in range(self._rank_count)]
        self._blocks = PrefixCache(timing.prefix_cache_tokens)
        self._encoder_slots = asyncio.Semaphore(timing.encoder_slots or sys.maxsize)
        self._consumer_slots = asyncio.Semaphore(timing.consumer_slots or sys.maxsize)
        store.engines.put(self.id, {"pid": os.getpid()})

    @property
    def dead(self) -> bool:
        return self._death.is_set()

    def for_probes(self) -> "Engine":
        """A copy that shares the caches, but whose work takes no time and shows in no counter."""
        other, settings = copy.copy(self), replace(self._settings, timing=Timing())
        other._settings, other._stats = settings, Stats()
        other._processor = self._processor.for_probes(settings, other._stats)
        other.ranks = [Rank(settings) for _ in self.ranks]
        other._round_robin, other._blocks = itertools.repeat(0), PrefixCache(0)
        other._encoder_slots = other._consumer_slots = asyncio.Semaphore(sys.maxsize)
        return other

    def unregister(self) -> None:
        """Makes the embeddings and KV blocks in this engine's memory unreadable to others."""
        self._store.engines.pop(self.id)

    def check_alive(self) -> None:
        if self.dead:
            raise engine_dead()

    def rank(self, header: str | None) -> int:
        try:
            rank = int(header or "")
        except ValueError:
            return next(self._round_robin)
        if not 0 <= rank < self._rank_count:
            raise WorkerError(f"The data-parallel rank must be below {self._rank_count}.")
        return rank

    def rank_id(self, rank: int) -> str:
        return f"{self.id}_dp{rank}"

    async def admit(self, job: Job, *, must_fit: bool = True) -> Prompt:
        """Makes the checks that vLLM makes before it sends a status line, and builds the prompt."""
        limit = self._settings.max_model_len
        if job.model and job.model in self.model.on_demand:
            self.loaded.add(job.model)
        elif job.model and job.model not in (self._settings.model, *self.model.adapters):
            raise WorkerError(f"There is no model named `{job.model}`.", 404, "model")
        self.check_alive()
        if job.max_tokens is not None and not 1 <= job.max_tokens <= limit:
            raise WorkerError(f"max_tokens must be from 1 to {limit}.", param="max_tokens")
        if not 0 <= job.min_tokens <= (job.max_tokens or limit):
            raise WorkerError("min_tokens must be from 0 to max_tokens.", param="min_tokens")
        if self.role not in ("prefill", "decode") and not self._settings.takes_prompt_ids:
            job = replace(job, kv_params={})  # Without a KV connector, vLLM renders the messages.
        if any(isinstance(part, Media) and part.laid_out for part in job.parts):
            self._check_takes_layout(job)
        prompt = await self._processor.process(job)
        if must_fit and prompt_length(prompt) + (job.max_tokens or 1) > limit:
            raise WorkerError(f"The request does not fit in a context of {limit} tokens.")
        return prompt

    @asynccontextmanager
    async def run(self, job: Job, prompt: Prompt, rank: int) -> AsyncIterator[Result]:
        """Computes the answer. The request keeps its slot while the caller sends the tokens."""
        if self.role == "encode":
            yield await self._encode_request(job, prompt)
            return
        if self._settings.timing.batch_tokens:
            async with self._batched(job, prompt, rank) as result:
                yield result
            return
        async with self.ranks[rank].slot(self._consumer_slots):
            self.check_alive()
            result = await self._generate(job, prompt, rank, None)
            began_at = time.monotonic()
            yield result
            self.ranks[rank].count_output(len(result.choices[0]), time.monotonic() - began_at)

    def _check_takes_layout(self, job: Job) -> None:
        loads = (
            self.role in ("prefill", "prefill_decode") or self._settings.decoders_load_embeddings
        )
        if not (loads if job.ec_params else job.kv_params.get("do_remote_prefill")):
            raise WorkerError("Features without tensors need an embedding or a KV cache to load.")

    def metrics(self) -> str:
        by_rank = (rank.metrics(number) for number, rank in enumerate(self.ranks))
        start = f"process_start_time_seconds {self.started_at}\n"
        return "".join(itertools.chain(*zip(*by_rank, strict=True), start))

    def release(self, kv_params: object) -> None:
        """A decoder frees the prefill's blocks even for a request that it rejects or aborts."""
        if self.role == "decode" and not self.dead and isinstance(kv_params, dict):
            leases.release(self._store, kv_params)

    def die(self) -> WorkerError:
        self._death.set()
        self.unregister()
        return engine_dead()

    @asynccontextmanager
    async def _batched(self, job: Job, prompt: Prompt, rank: int) -> AsyncIterator[Result]:
        """The answer is worked out at once, and the batch then says when each token is ready."""
        sequence = Sequence(prompt_length(prompt), 1, _blocks(job, prompt, rank))
        result = await self._generate(job, prompt, rank, sequence)
        sequence.output_tokens = max(len(result.choices[0]), 1)
        async with self.ranks[rank].batched(sequence) as wait_for_tokens:
            self.check_alive()
            if not sequence.has_handoff:
                self._count_prompt(sequence.prompt_tokens, sequence.cached, rank)
            yield replace(result, wait_for_tokens=wait_for_tokens)

    def _count_prompt(self, tokens: int, cached: int, rank: int) -> None:
        self._stats.prefix_hit_tokens += cached
        self.ranks[rank].count_prompt(tokens, cached)

    def _encode_seconds(self, feature: Feature) -> float:
        timing = self._settings.timing
        return timing.encode_item + timing.encode_megapixel * feature.pixels / 1e6

    def _encode_in_batch(self, feature: Feature) -> float:
        if self._encoded.get(feature.identifier):
            return 0
        self._stats.encodes += 1
        self._encoded.put(feature.identifier, feature.content or "")
        return self._encode_seconds(feature)

    def _embedded(self, feature: Feature, job: Job) -> Feature:
        """Returns the feature with its content changed by this worker's vision weights."""
        adapter = self.model.adapters.get(job.model or "")
        if feature.content is None or feature.is_embedding or not (self.model.vision or adapter):
            return feature
        return replace(feature, content=digest(feature.content, self.model.vision, adapter))

    async def _encode_request(self, job: Job, prompt: Prompt) -> Result:
        features = [self._embedded(feature, job) for feature in features_of(prompt)]
        for feature in features:
            await self._encode(feature)
        self.check_alive()
        entries: Json = {}
        for index, feature in enumerate(features):
            handle = self._connector.hand_over(feature, index, job.ec_params)
            metadata = feature.metadata if self._settings.metadata and handle is not None else {}
            entry = {"modality": feature.modality, "item_indices": [], "metadata": metadata}
            entries.setdefault(
                feature.identifier, {**entry, **(_UNAVAILABLE if handle is None else handle)}
            )
            entries[feature.identifier]["item_indices"].append(index)
        self._stats.prompt_tokens += prompt_length(prompt)
        return Result([""] * job.choices, prompt_length(prompt), "stop", ec_params=entries or None)

    async def _encode(self, feature: Feature) -> None:
        name = feature.identifier
        while running := self._encoding.get(name):
            await running.wait()
        if self._encoded.get(name):
            return
        self._encoding[name] = asyncio.Event()
        try:
            async with self._encoder_slots:
                await pause(self._encode_seconds(feature))
            self._stats.encodes += 1
            self._encoded.put(name, feature.content or "")
            if self.role == "encode":
                self._connector.publish(feature)
        except OSError:
            raise self.die() from None
        finally:
            self._encoding.pop(name).set()

    async def _generate(
        self, job: Job, prompt: Prompt, rank: int, sequence: Sequence | None
    ) -> Result:
        """With a `sequence`, this records the work for the batch instead of waiting for it."""
        if any(feature.is_fatal for feature in features_of(prompt)):
            raise self.die()
        length = prompt_length(prompt)
        prompt_hash = answers.prompt_hash(prompt)
        kv_params, noise_seeds, weights = None, [secrets.randbits(32)], self.model.language
        if self.role == "decode" and (lease := await self._receive_kv(job)):
            # vLLM does not check that prefill and decode got the same prompt. If they differ, the
            # answer is wrong and there is no error.
            if sequence is not None:
                sequence.has_handoff = True
            is_same = lease["prompt_hash"] == prompt_hash and lease["weights"] == weights
            state = lease["state"] if is_same else digest(lease, prompt_hash)
            # The first choice frees the prefill's blocks when it reads them. In vLLM the other
            # choices are then sometimes wrong. Here they always are, so that tests notice.
            states = [state, *(digest(state, index) for index in range(1, job.choices))]
            if self._settings.engine == "sglang":  # SGLang transfers each choice's KV separately.
                states = [state] * job.choices
        else:
            contents = await self._embeddings(job, prompt, rank, sequence, noise_seeds)
            state = answers.state_after(prompt, [*contents, weights] if weights else contents)
            states = [state] * job.choices
            cached = 0 if sequence else await self._prefill(job, prompt, rank)
            if self.role == "prefill":
                kv_cache = {"state": state, "prompt_hash": prompt_hash, "weights": weights}
                if self._settings.engine == "sglang":
                    await self._send_kv_sglang(job, kv_cache)
                    return Result([answers.letters(state, 1)] * job.choices, length)
                if job.kv_params.get("do_remote_decode"):
                    if self._settings.kv_connector == "mooncake":
                        return self._send_kv_mooncake(job, kv_cache, length, rank)
                    is_push = self._settings.kv_connector == "nixl_push"
                    pushed_as = job.kv_params.get("transfer_id") if is_push else None
                    if pushed_as or not is_push:
                        kv_params = leases.grant(
                            self._store, self.id, kv_cache, length, cached, pushed_as
                        )
        self._stats.prompt_tokens += length
        count = job.max_tokens or max(DEFAULT_MAX_TOKENS, job.min_tokens)
        result = Result(
            [answers.letters(state, count) for state in states], length, kv_params=kv_params
        )
        if job.top_logprobs is not None:
            logprobs = answers.logprobs(states[0], count, self._settings.noise, noise_seeds)
            result = replace(result, logprobs=logprobs)
        return answers.stopped(result, job) if self._settings.engine == "vllm" else result

    async def _receive_kv(self, job: Job) -> Json | None:
        """Returns the KV cache from the prefill worker, or None if the request had no prefill."""
        if self._settings.engine == "sglang":
            return await rooms.take(self._store, _room(job))
        if not job.kv_params.get("do_remote_prefill"):
            return None
        if self._settings.kv_connector == "mooncake":
            owner = str(job.kv_params.get("remote_engine_id")).rpartition("_dp")[0]
            if not self._store.engines.get(owner):
                raise transfer_failed()
            return await rooms.take(self._store, rooms.mooncake_room(job.kv_params))
        if self._settings.kv_connector == "nixl_push":
            if not (name := job.kv_params.get("transfer_id")):
                return None
            room = leases.push_room(job.kv_params.get("remote_engine_id"), name)
            return await rooms.take(self._store, room)
        return leases.claim(self._store, job.kv_params)

    async def _send_kv_sglang(self, job: Job, kv_cache: Json) -> None:
        room = f"{self.bootstrap}/{_room(job).rpartition('/')[2]}"
        rooms.put(self._store, room, self.id, kv_cache)
        await rooms.wait_until_taken(self._store, room)

    def _send_kv_mooncake(self, job: Job, kv_cache: Json, length: int, rank: int) -> Result:
        """Mooncake keeps the blocks only of a request that ends on the length limit."""
        text = answers.letters(kv_cache["state"], job.max_tokens or DEFAULT_MAX_TOKENS)
        if any(
            stop in text if isinstance(stop, str) else stop in map(ord, text) for stop in job.stops
        ):
            return Result([text] * job.choices, length, "stop")
        own = {
            "remote_bootstrap_addr": f"http://{self.bootstrap}",
            "remote_engine_id": self.rank_id(rank),
        }
        rooms.put(self._store, rooms.mooncake_room(job.kv_params | own), self.id, kv_cache)
        return Result([text] * job.choices, length)

    async def _embeddings(
        self, job: Job, prompt: Prompt, rank: int, sequence: Sequence | None, noise_seeds: list[int]
    ) -> list[str | None]:
        """Returns the content that reaches the model, which may be other media than was sent.

        A stored embedding keeps its encoder's noise, so its seed is added to `noise_seeds`.
        """
        features = features_of(prompt)
        wanted = [feature.identifier for feature in features if not feature.is_embedding]
        loaded: dict[str, Json] = {}
        loads = self.role == "decode" and self._settings.decoders_load_embeddings
        if wanted and (loads or self.role in ("prefill", "prefill_decode")):
            loaded = await self._connector.load(wanted, job.ec_params, rank)
            self._stats.embeddings_loaded += len(loaded)
        contents = []
        for feature in features:
            if stored := loaded.get(feature.identifier):
                if feature.tokens > stored["tokens"]:
                    raise self.die()
                # As in vLLM, the worker's own encoder cache comes before the store.
                contents.append(self._encoded.get(feature.identifier) or stored["content"])
                noise_seeds.append(stored.get("noise_seed", 0))
                continue
            if feature.content is None:
                raise transfer_failed()
            embedded = self._embedded(feature, job)
            if sequence is not None and not feature.is_embedding:
                end = prompt_length(prompt[: prompt.index(feature) + 1])
                sequence.encodes.append((end, partial(self._encode_in_batch, embedded)))
            elif not feature.is_embedding:
                await self._encode(embedded)
            contents.append(self._encoded.get(feature.identifier) or embedded.content)
        return contents

    async def _prefill(self, job: Job, prompt: Prompt, rank: int) -> int:
        """Spends the time for the uncached tokens, and returns the number of cached ones."""
        blocks, length = _blocks(job, prompt, rank), prompt_length(prompt)
        self._count_prompt(length, cached := self._blocks.hits(blocks, length), rank)
        await pause(self._settings.timing.prefill_token * (length - cached))
        self._blocks.add(blocks)
        return cached


def _blocks(job: Job, prompt: Prompt, rank: int) -> Pieces:
    tokens, size = b"".join(map(token_bytes, prompt)), BLOCK_TOKENS * TOKEN_BYTES
    key, keys = hash((job.cache_salt, rank)), []
    for end in range(size, len(tokens), size):  # The last token is always computed.
        keys.append((key := hash((key, tokens[end - size : end])), end // TOKEN_BYTES))
    return keys


def rank_count(role: Role, settings: Settings) -> int:
    return 1 if role in ("encode", "plain") else settings.dp_size


async def pause(seconds: float) -> None:
    if seconds > 0:
        await asyncio.sleep(seconds)


def _room(job: Job) -> str:
    if job.room is None:
        raise WorkerError("A disaggregated request needs a bootstrap_room.")
    return job.room
