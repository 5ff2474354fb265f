"""One data-parallel rank of an engine: it spends the time that requests take, and counts them."""

import asyncio
import sys
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from .batching import BLOCK_TOKENS, Batch, Sequence
from .job import WaitForTokens
from .options import Settings

_COUNTERS = ("prompt_tokens", "generation_tokens", "prefix_cache_queries", "prefix_cache_hits")
_CATCH_UP_SECONDS = 0.1


class Rank:
    def __init__(self, settings: Settings) -> None:
        self.counts: Counter[str] = Counter()
        self._token_seconds = 0.0
        self.lost_seconds = 0.0  # How far this machine has fallen behind the batching model.
        self._settings = settings
        self._batch = Batch(settings.timing)
        self._delivered: dict[Sequence, tuple[list[int], asyncio.Event]] = {}
        self._stepping: asyncio.Task[None] | None = None

    @asynccontextmanager
    async def slot(self, slots: asyncio.Semaphore) -> AsyncIterator[None]:
        """Without batching, a request only waits for a slot, and takes its time alone."""
        self.counts["waiting"] += 1
        try:
            await slots.acquire()
        finally:
            self.counts["waiting"] -= 1
        self.counts["running"] += 1
        try:
            yield
        finally:
            self.counts["running"] -= 1
            slots.release()

    @asynccontextmanager
    async def batched(self, sequence: Sequence) -> AsyncIterator[WaitForTokens]:
        """Enters once the sequence has its first token."""
        count, changed = self._delivered[sequence] = [0], asyncio.Event()

        async def wait_for_tokens(tokens: int) -> None:
            while count[0] < tokens:
                changed.clear()
                await changed.wait()

        self._batch.waiting.append(sequence)
        if self._stepping is None or self._stepping.done():
            self._stepping = asyncio.create_task(self._keep_stepping())
        try:
            await wait_for_tokens(1)
            yield wait_for_tokens
        finally:
            del self._delivered[sequence]
            self._batch.remove(sequence)
            if not self._delivered and self._stepping is not None:
                self._stepping.cancel()
                self._stepping = None

    def count_prompt(self, tokens: int, cached: int) -> None:
        self.counts.update(
            prompt_tokens=tokens, prefix_cache_queries=tokens, prefix_cache_hits=cached
        )

    def count_output(self, tokens: int, seconds: float) -> None:
        self.counts["generation_tokens"] += tokens
        self._token_seconds += seconds

    def metrics(self, number: int) -> list[str]:
        """The lines of vLLM's metrics that routers read."""
        counts, batch, timing = self.counts, self._batch, self._settings.timing
        most = timing.prefix_cache_tokens or sys.maxsize
        values = {
            "num_requests_running": counts["running"] + len(batch.running),
            "num_requests_waiting": counts["waiting"] + len(batch.waiting),
            "kv_cache_usage_perc": min(batch.used_tokens / most, 1),
            "inter_token_latency_seconds_count": counts["generation_tokens"],
            "inter_token_latency_seconds_sum": self._token_seconds,
            **{f"{name}_total": counts[name] for name in _COUNTERS},
        }
        model = self._settings.model.translate({34: r"\"", 92: r"\\", 10: r"\n"})
        labels = f'engine="{number}",model_name="{model}"'
        cache = (
            f'block_size="{BLOCK_TOKENS}",enable_prefix_caching="{timing.prefix_cache_tokens > 0}",'
            f'engine="{number}",num_gpu_blocks="{timing.prefix_cache_tokens // BLOCK_TOKENS}"'
        )
        lines = [f"vllm:{name}{{{labels}}} {float(value)}\n" for name, value in values.items()]
        return [*lines, f"vllm:cache_config_info{{{cache}}} 1.0\n"]

    async def _keep_stepping(self) -> None:
        due = time.monotonic()
        while self._batch.waiting or self._batch.running:
            seconds = self._batch.begin_step()
            # A step starts when the previous step was due, so that late wake-ups do not add up.
            behind = max(time.monotonic() - due - _CATCH_UP_SECONDS, 0)
            self.lost_seconds += behind
            due += behind + seconds
            await asyncio.sleep(max(due - time.monotonic(), 0))
            self.count_output(self._batch.decoding, self._batch.decoding * seconds)
            self._batch.end_steps()
            for sequence, (count, changed) in self._delivered.items():
                if (generated := self._batch.generated(sequence)) > count[0]:
                    count[0] = generated
                    changed.set()
