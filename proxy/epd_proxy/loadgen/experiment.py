"""Measures every URL at every load, or searches for the highest load that each can take."""

import sys
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Never

import aiohttp
from tqdm import tqdm

from epd_proxy.loadgen import capacity
from epd_proxy.loadgen.client import Reply, ask, client, find_model
from epd_proxy.loadgen.driver import Driver, Run
from epd_proxy.loadgen.media import SyntheticMedia
from epd_proxy.loadgen.summary import Objective, summarise
from epd_proxy.loadgen.tokens import measure_counts
from epd_proxy.loadgen.workload import Traffic, media_part, user
from epd_proxy.wire.body import Json

_IDLE_REQUESTS = 5
# Fewer requests could not show a percentile, and more would take too much memory.
_TRIAL_REQUESTS = (20, 100_000)


@dataclass(frozen=True)
class Experiment:
    workload: Traffic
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
        steps, requests = self._steps(list(urls)), self.workload.requests
        runs: dict[tuple[float | None, str], list[Run]] = defaultdict(list)
        async with self._prepared(urls, len(steps) * requests) as runner:
            for number, (round_number, rate, url) in enumerate(steps):
                load = (rate, round_number) if rate else self.concurrency
                runs[rate, url].append(await runner.run(url, f"run {number}", requests, load))
        return [
            self._result(url, runner.models[url], rate, self.concurrency, rounds)
            for (rate, url), rounds in runs.items()
        ]

    async def find_capacity(self, urls: Sequence[str], seconds: float) -> list[Json]:
        """One result for each trial. `holds` says whether its rate is within the capacity."""
        results, names = [], (f"trial {number}" for number in count())
        async with self._prepared(urls, None) as runner:
            for url, model in runner.models.items():
                # Sending one request at a time gives a rate to start from, or shows that none can
                # pass.
                run = await runner.run(url, next(names), _IDLE_REQUESTS, 1)
                results.append(idle := self._result(url, model, None, 1, [run]))
                trials: dict[float, bool] = {}
                is_hopeless = idle["failed"] or not idle["met_objective"]
                first = 0 if is_hopeless else idle["requests_per_s"]
                while rate := capacity.next_rate(first, trials):
                    run, trials[rate] = await self._trial(runner, url, next(names), rate, seconds)
                    results.append(self._result(url, model, rate, 1, [run]))
                    results[-1]["holds"] = trials[rate]
                    verdict = "holds" if trials[rate] else "too much"
                    tqdm.write(f"{url}: {rate:g} requests a second: {verdict}", file=sys.stderr)
        return results

    async def _trial(
        self, runner: "_Runner", url: str, name: str, rate: float, seconds: float
    ) -> tuple[Run, bool]:
        fewest, most = _TRIAL_REQUESTS
        requests = min(max(round(rate * seconds), fewest), most)
        # True counts late requests, and False counts failed requests.
        misses: Counter[bool] = Counter()

        def holds() -> bool:
            return capacity.holds(requests, late=misses[True], failed=misses[False])

        def may_go_on(reply: Reply) -> bool:
            misses[reply.end == "done"] += not self.objective.is_met(reply)
            return holds()

        runner.bar.reset(requests)
        return await runner.run(url, name, requests, (rate, 0), may_go_on), holds()

    @asynccontextmanager
    async def _prepared(self, urls: Sequence[str], total: int | None) -> AsyncIterator["_Runner"]:
        async with client(None, total=self.timeout, api_key=self.api_key) as session:
            models = {url: await find_model(session, url, self.model) for url in urls}
            total = total and total + len(urls) * self.warmup
            # disable=None draws the bar only on a terminal.
            with tqdm(total=total, unit="req", disable=None, leave=False) as bar:
                runner = _Runner(session, models, self.workload, bar)
                await runner.learn_counts(urls[0])
                for number, url in enumerate(urls):
                    await runner.run(url, f"warm-up {number}", self.warmup, 1)
                yield runner

    def _result(
        self, url: str, model: str, rate: float | None, users: int, runs: list[Run]
    ) -> Json:
        return {
            "url": url,
            "model": model,
            "rate_per_s": rate,
            "concurrency": None if rate else users,
            **summarise(runs, self.objective),
            "rounds": [summarise([run], self.objective) for run in runs],
        }

    def _steps(self, urls: list[str]) -> list[tuple[int, float | None, str]]:
        """The URLs take turns to go first, so that drift in the machine favours none."""
        rates: list[float | None] = [*self.rates] or [None]
        return [
            (number, rate, urls[(number + place) % len(urls)])
            for number in range(self.rounds)
            for rate in rates
            for place in range(len(urls))
        ]


@dataclass
class _Runner:
    """What the runs of one experiment share."""

    session: aiohttp.ClientSession
    models: dict[str, str]
    traffic: Traffic
    bar: "tqdm[Never]"
    failed: int = 0

    async def learn_counts(self, url: str) -> None:
        """Only one server is asked, so that all of them get prompts of the same size."""
        traffic = self.traffic

        async def count_tokens(text: str, item: SyntheticMedia | None) -> int | None:
            parts = [media_part(item.modality, item.url(f"{traffic.seed} probe"))] if item else []
            body = traffic.body(self.models[url], [user(text, *parts)], max_tokens=1)
            return (await ask(self.session, url, body)).prompt_tokens

        if (media := traffic.media_to_measure()) is not None:
            self.traffic = replace(traffic, counts=await measure_counts(count_tokens, media))

    async def run(
        self,
        url: str,
        name: str,
        requests: int,
        load: int | tuple[float, int],
        may_go_on: Callable[[Reply], bool] = lambda _: True,
    ) -> Run:
        """`load` is a number of users, or a rate and the round that seeds its arrivals."""

        def on_reply(reply: Reply) -> None:
            if reply.end != "done":
                self.failed += 1
                self.bar.set_postfix(failed=self.failed, refresh=False)
            self.bar.update()
            if not may_go_on(reply):
                driver.stop()

        traffic = replace(self.traffic, requests=requests)
        conversations = traffic.conversations(self.models[url], name)
        arrivals = load if isinstance(load, int) else traffic.arrivals(*load)
        driver = Driver(self.session, [url], on_reply)
        if isinstance(arrivals, int):
            return await driver.with_users(conversations, arrivals)
        return await driver.on_schedule(conversations, arrivals)
