"""Measures every URL at every load. Within each round, the URLs take turns."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import aiohttp
from tqdm import tqdm

from epd_proxy.loadgen.client import Reply, client, find_model
from epd_proxy.loadgen.driver import Driver, Run
from epd_proxy.loadgen.summary import Objective, summarise
from epd_proxy.loadgen.workload import Workload
from epd_proxy.wire.body import Json


@dataclass(frozen=True)
class Experiment:
    workload: Workload
    #: Requests a second. If empty, `concurrency` users each send again when their reply ends.
    rates: Sequence[float] = ()
    concurrency: int = 8
    rounds: int = 1
    warmup: int = 0
    objective: Objective = field(default_factory=Objective)
    model: str | None = None
    api_key: str | None = field(default=None, repr=False)
    timeout: float = 300

    async def measure(self, urls: Sequence[str]) -> list[Json]:
        """One result for each load and URL."""
        async with client(None, total=self.timeout, api_key=self.api_key) as session:
            models = {url: await find_model(session, url, self.model) for url in urls}
            runs = await self._run_all(session, models)
        return [
            {
                "url": url,
                "model": models[url],
                "rate_per_s": rate,
                "concurrency": None if rate else self.concurrency,
                **summarise(rounds, self.objective),
                "rounds": [summarise([run], self.objective) for run in rounds],
            }
            for (rate, url), rounds in runs.items()
        ]

    async def _run_all(
        self, session: aiohttp.ClientSession, models: dict[str, str]
    ) -> dict[tuple[float | None, str], list[Run]]:
        steps = self._steps(list(models))
        runs: dict[tuple[float | None, str], list[Run]] = defaultdict(list)
        total = len(steps) * self.workload.requests + len(models) * self.warmup
        # disable=None draws the bar only on a terminal.
        with tqdm(total=total, unit="req", disable=None, leave=False) as bar:
            failed = 0

            def count(reply: Reply) -> None:
                nonlocal failed
                if reply.end != "done":
                    failed += 1
                    bar.set_postfix(failed=failed, refresh=False)
                bar.update()

            warmup = replace(self.workload, requests=self.warmup)
            for number, (url, model) in enumerate(models.items()):
                conversations = warmup.conversations(model, f"warm-up {number}")
                await Driver(session, url, count).with_users(conversations, 1)
            for number, (round_number, rate, url) in enumerate(steps):
                conversations = self.workload.conversations(models[url], f"run {number}")
                arrivals = self.workload.arrivals(rate, round_number) if rate else None
                driver = Driver(session, url, count)
                runs[rate, url].append(
                    await driver.on_schedule(conversations, arrivals)
                    if arrivals
                    else await driver.with_users(conversations, self.concurrency)
                )
        return runs

    def _steps(self, urls: list[str]) -> list[tuple[int, float | None, str]]:
        """The URLs take turns to go first, so that drift in the machine favours none."""
        rates: list[float | None] = [*self.rates] or [None]
        return [
            (number, rate, urls[(number + place) % len(urls)])
            for number in range(self.rounds)
            for rate in rates
            for place in range(len(urls))
        ]
