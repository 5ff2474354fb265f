#!/usr/bin/env python3
"""Requests lost while workers die, freeze, refuse and slow down, and one client misbehaves.

Requests arrive at a fixed rate and faults follow the clock, so we and vLLM's example proxy meet the
same seeded schedule. Every answer is compared with a plain server's. Exits 1 if epd-proxy loses or
spoils a request of the other clients, is slow to take a worker back, misses a reload, leaves a
counter above zero or keeps growing. With --replicas, all but the first of them are killed in turn,
and their Valkey or Redis is killed and frozen.
"""

import argparse
import asyncio
import base64
import json
import random
import re
import signal
import sys
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import median

import aiohttp
import uvloop
from harness import script, workers
from harness.bad_client import FAULTS as BAD_CLIENTS_FAULTS
from harness.bad_client import BadClient
from harness.chat import answer, get
from harness.costly import MODEL
from harness.peers import OURS, VLLM_EXAMPLE, Peer
from harness.pictures import stand_in
from harness.processes import Child, Server, free_ports, serve
from harness.simulated import Fleet, simulate
from harness.state import state_server
from harness.tables import table

from epd_proxy.loadgen.client import Reply, ask, client
from epd_proxy.loadgen.workload import user
from epd_proxy.testing.store import Store
from epd_proxy.wire.body import Json

POOLS = {"encode": 2, "prefill": 2, "decode": 2}
TIMING = {"encode_item": 0.02, "prefill_token": 0.0005, "decode_token": 0.02}
OUTAGES = ("kill", "freeze", "freeze, then kill")
REFUSALS = (503, 404, 429, 401)
SLOWDOWN = 10
KINDS = (*OUTAGES, "refuse", "slow")
MAX_RETURN_S = 5
#: Besides the outage, a round has time for a staggered start, a restart and the worker's return.
ROUND_EXTRA_S = 6.5
CLIENT_TIMEOUT_S = 15
CACHE_ITEMS = 256
#: The heap keeps the high-water mark of the bad client's largest bodies and bursts.
MAX_GROWTH = 0.1
#: In a shorter run, memory is still warming up.
MIN_REQUESTS_FOR_MEMORY = 5000

RIGHT, HUNG_UP, BROKEN = "right", "hung up on purpose", "broken after first token, error event"
SILENT, LOST, WRONG = "broken after first token, no error event", "lost before first token", "wrong"
CUT_OFF = "open on a replica when it was killed"
OUTCOMES = (RIGHT, HUNG_UP, BROKEN, CUT_OFF, SILENT, LOST, WRONG)

Action = Callable[[], Awaitable[None]]


@dataclass
class Question:
    body: Json
    answer: str = ""

    @property
    def has_media(self) -> bool:
        return len(self.body["messages"][0]["content"]) > 1


@dataclass(frozen=True)
class Request:
    question: Question
    stream: bool
    hang_up_after: float | None


@dataclass
class Replicas:
    """The replicas besides the first proxy, behind a balancer that knows at once which are up."""

    state: Child | None = None
    all: list[Child] = field(default_factory=list)
    up_since: dict[str, float] = field(default_factory=dict)  # By URL.


def make_requests(rng: random.Random, count: int, resumes: bool) -> list[Request]:
    """A third of the questions are new, to keep encoders busy and turn the reply cache over."""
    pictures: list[str] = []
    questions: list[Question] = []

    def picture() -> str:
        if pictures and rng.random() < 0.3:
            return rng.choice(pictures[-50:])
        pictures.append(stand_in(rng, rng.choice((56, 112, 168)), 112, 4096))
        return pictures[-1]

    def video() -> str:
        return "data:video/mp4;base64," + base64.b64encode(rng.randbytes(8192)).decode()

    mixes: list[Callable[[], list[str]]] = [
        list,
        lambda: [picture()],
        lambda: [picture() for _ in range(rng.randint(2, 4))],
        lambda: [picture()] * 2,
        lambda: [video()],
        lambda: [video(), picture()],
    ]
    requests = []
    for number in range(count):
        if not questions or rng.random() < 1 / 3:
            message = user(f"Question {number}", *rng.choices(mixes, (4, 6, 5, 2, 2, 1))[0]())
            question = Question(
                {"model": "m", "max_tokens": 24 if resumes else 8, "messages": [message]}
            )
            questions.append(question)
        else:
            question = rng.choice(questions[-200:])
        hang_up_after = rng.uniform(0, 0.2) if rng.random() < 0.05 else None
        requests.append(Request(question, rng.random() < 0.5 or resumes, hang_up_after))
    return requests


async def learn_answers(plain: str, requests: list[Request]) -> None:
    async with client() as session:
        for question in (request.question for request in requests):
            question.answer = question.answer or (await answer(session, plain, question.body)).text


def judge(reply: Reply, right: str) -> str:
    if reply.end == "done":
        return RIGHT if reply.text == right else WRONG
    if not right.startswith(reply.text):
        return WRONG
    if reply.end == "hung up":
        return HUNG_UP
    if not reply.text:
        return LOST
    return BROKEN if reply.end == "error event" else SILENT


def settings(slack: float) -> Json:
    """Shorter than the defaults, so that many outages fit in one run."""
    return {
        "probes": {"interval": 0.25, "timeout": slack, "fail_threshold": 2, "quarantine": 1},
        "timeouts": {
            "stream_idle": 2 * slack,
            **dict.fromkeys(("encode", "prefill", "decode"), 4 * slack),
        },
        "cache": {"max_items": CACHE_ITEMS},
    }


def write_config(
    fleet: Fleet, sink: str, args: argparse.Namespace, version: int, state: Child | None
) -> Path:
    """Each version changes weights and policies. Its new admin key shows that it has loaded."""
    pools = {
        role: {
            "policy": ("affinity", "least_loaded", "affinity", "round_robin")[version % 4],
            "workers": [
                {"url": url, "weight": 1 + (version + index) % 2}
                for index, url in enumerate(fleet.urls(role))
            ],
        }
        for role in POOLS
    }
    # Costly bodies go to a sink, because they would freeze a simulated worker.
    costly = {
        "models": [MODEL],
        "encode": {"workers": [f"{sink}/e1", f"{sink}/e2"]},
        "decode": {"workers": [sink]},
    }
    fleets = {"sim": {"models": ["m"], "resume_streams": args.resume, **pools}, "costly": costly}
    config = {"fleets": fleets, "auth": {"admin_key": f"key-{version}"}, **settings(args.slack)}
    config |= {"state": {"url": state.url}} if state else {}
    draft = fleet.store / "draft.yaml"
    draft.write_text(json.dumps(config))
    return draft.replace(fleet.store / "proxy.yaml")


class Run:
    """One proxy under the schedule."""

    def __init__(
        self,
        args: argparse.Namespace,
        fleet: Fleet,
        sink: str,
        proxy: Server,
        replicas: Replicas,
        session: aiohttp.ClientSession,
    ) -> None:
        self.sink, self.bad_client = sink, BadClient(proxy.url, session)
        self.replicas, self.rng = replicas, random.Random(args.seed)
        # The slowest return of a worker, for each kind of fault.
        self.returns: dict[str, float] = {}
        self.args, self.fleet, self.proxy, self.session = args, fleet, proxy, session
        self.is_ours = proxy.name == OURS.name
        self.start = time.monotonic()
        self.outcomes = dict.fromkeys(OUTCOMES, 0)
        self.faults: Counter[str] = Counter()
        self.failures: list[Json] = []
        self.rss: list[int] = []
        self.version = self.missed_reloads = self.without_media = self.broken_by_wipe = 0
        self.wiped_at = 0.0

    async def until(self, moment: float) -> None:
        await asyncio.sleep(self.start + moment - time.monotonic())

    def urls(self) -> list[str]:
        return [self.proxy.url, *self.replicas.up_since]

    async def kill_replica(self, replica: Child) -> None:
        self.faults["replica: kill"] += 1
        del self.replicas.up_since[replica.url]
        replica.signal(signal.SIGKILL)
        await asyncio.sleep(self.args.outage / 2)
        replica.start()
        await asyncio.to_thread(replica.wait)
        self.replicas.up_since[replica.url] = time.monotonic()

    async def stop_state(self, state: Child, is_frozen: bool) -> None:
        self.faults["state: freeze" if is_frozen else "state: kill"] += 1
        state.signal(signal.SIGSTOP if is_frozen else signal.SIGKILL)
        await asyncio.sleep(self.args.outage)
        if is_frozen:
            state.signal(signal.SIGCONT)
        else:
            state.start()

    async def send(self, request: Request) -> None:
        reply, sent = Reply(), time.monotonic() - self.start
        body = {**request.question.body, "stream": request.stream}
        up_since = self.replicas.up_since
        began_at = up_since.get(url := self.rng.choice(self.urls()))
        try:
            async with asyncio.timeout(request.hang_up_after):
                await ask(self.session, url, body, reply)
        except TimeoutError:
            reply.end = "hung up"
        outcome = judge(reply, request.question.answer)
        if outcome in (SILENT, LOST) and up_since.get(url) != began_at:
            outcome = CUT_OFF
        self.outcomes[outcome] += 1
        self.without_media += outcome != HUNG_UP and not request.question.has_media
        if outcome == BROKEN and request.question.has_media and sent < self.wiped_at:
            self.broken_by_wipe += 1  # An open stream keeps no media to encode again.
        elif outcome in (SILENT, LOST, WRONG) or (outcome == BROKEN and self.args.resume):
            self.failures.append(
                {"sent": sent, "outcome": outcome, "end": reply.end, "detail": reply.detail[:300]}
            )

    async def set_faults(self, worker: Child, *faults: Json) -> None:
        faults = (*(BAD_CLIENTS_FAULTS if self.is_ours else ()), *faults)
        async with self.session.put(f"{worker.url}/sim/faults", json=faults) as response:
            response.raise_for_status()

    async def outage(self, worker: Child, kind: str, number: int) -> None:
        self.faults[f"{worker.name}: {kind}"] += 1
        if kind == "refuse":
            await self.set_faults(worker, {"status": REFUSALS[number % len(REFUSALS)]})
        elif kind == "slow":
            delay = (SLOWDOWN - 1) * TIMING["encode_item"]
            await self.set_faults(worker, {"slowdown": SLOWDOWN, "delay": delay})
        else:
            worker.signal(signal.SIGKILL if kind == "kill" else signal.SIGSTOP)
        await asyncio.sleep(self.args.outage)
        if kind == "freeze":
            worker.signal(signal.SIGCONT)
        elif kind in OUTAGES:
            worker.start()
        await asyncio.to_thread(worker.wait)
        await self.set_faults(worker)
        ended_at = time.monotonic()
        while self.is_ours and time.monotonic() < ended_at + 4 * MAX_RETURN_S * self.args.slack:
            if await self.is_whole(worker.name):
                break
            await asyncio.sleep(0.1)
        self.returns[kind] = max(self.returns.get(kind, 0), time.monotonic() - ended_at)
        await asyncio.sleep(2.5 - (time.monotonic() - ended_at))

    async def is_whole(self, stage: str) -> bool:
        """A worker at reduced weight counts as back. During a reload, the key may be refused."""
        headers = {"X-API-Key": f"key-{self.version}"}
        async with self.session.get(f"{self.proxy.url}/status?data", headers=headers) as response:
            return response.status == 200 and all(
                each["state"] in ("up", "reduced")
                for each in (await response.json())["workers"]
                if (each["fleet"], each["stage"]) == ("sim", stage)
            )

    async def wipe(self) -> None:
        self.faults["store wiped"] += 1
        await asyncio.to_thread(Store(self.fleet.store).clear)
        self.wiped_at = time.monotonic() - self.start

    async def reload(self, by_signal: bool) -> None:
        if not self.is_ours:
            return
        self.faults["reload: SIGHUP" if by_signal else "reload: file change"] += 1
        self.version += 1
        write_config(self.fleet, self.sink, self.args, self.version, self.replicas.state)
        if by_signal:
            self.proxy.process.send_signal(signal.SIGHUP)
        headers = {"X-API-Key": f"key-{self.version}"}
        for _ in range(100):
            async with self.session.get(f"{self.proxy.url}/instances", headers=headers) as response:
                if response.status == 200:
                    return
            await asyncio.sleep(0.1)
        self.missed_reloads += 1

    def schedule(self, duration: float) -> list[list[tuple[float, Action]]]:
        """Each lane runs its actions in turn, so a pool never has two workers out at once."""
        rng = random.Random(self.args.seed)
        rounds = max(1, int(duration / (self.args.outage + ROUND_EXTRA_S)))
        length = duration / rounds

        def lane(actions: list[Action], within: float) -> list[tuple[float, Action]]:
            step = duration / len(actions)
            return [(n * step + rng.uniform(0, within), act) for n, act in enumerate(actions)]

        lanes = [
            lane([self.wipe] * rounds, length),
            lane([partial(self.reload, n % 2 == 0) for n in range(2 * rounds)], length / 2),
        ]
        for shift, pool in enumerate(self.fleet.pools.values()):
            numbers = rng.sample(range(shift, shift + rounds), rounds)
            outages: list[Action] = [
                partial(
                    self.outage, rng.choice(pool), KINDS[n % len(KINDS)], n // len(KINDS) + shift
                )
                for n in numbers
            ]
            lanes.append(lane(outages, 2))
        if state := self.replicas.state:
            victims = (rng.choice(self.replicas.all) for _ in range(rounds))
            lanes.append(lane([partial(self.kill_replica, each) for each in victims], length / 2))
            stops = [partial(self.stop_state, state, n % 2 == 1) for n in range(-(-rounds // 2))]
            lanes.append(lane([*stops], length))
        if self.is_ours:
            bad = self.bad_client
            lanes += [
                lane([bad.fail] * 4 * rounds, length / 4),
                lane([bad.burst] * rounds, length),
                lane([partial(bad.stall_uploads, length / 4)] * rounds, length / 2),
                lane([bad.send_costly] * 6 * rounds, length / 6),
            ]
        return lanes

    async def follow(self, lane: list[tuple[float, Action]]) -> None:
        for moment, action in lane:
            await self.until(moment)
            await action()

    async def resumes(self) -> Json:
        """Counts resumes by outcome, and gives the mean pause of the streams that resumed."""
        key = {"X-API-Key": f"key-{self.version}"}
        async with self.session.get(f"{self.proxy.url}/metrics", headers=key) as response:
            text = await response.text()
        found = dict(re.findall(r'^epd_resumes_total.*outcome="(\w+)"\} (\S+)', text, re.MULTILINE))
        pauses = dict(re.findall(r"^epd_resume_seconds_(sum|count)\S* (\S+)", text, re.MULTILINE))
        if pauses:
            found["mean pause, ms"] = round(1000 * float(pauses["sum"]) / float(pauses["count"]))
        return found

    async def load_at_rest(self) -> Json:
        for _ in range(50):
            loads = [(await get(self.session, f"{url}/health"))["load"] for url in self.urls()]
            load: Json = {name: sum(each[name] for each in loads) for name in loads[0]}
            if not any(load.values()):
                break
            await asyncio.sleep(0.1)
        return load

    async def play(self, requests: list[Request]) -> Json:
        for pool in self.fleet.pools.values():
            for worker in pool:
                await self.set_faults(worker)
        async with asyncio.TaskGroup() as tasks:
            for lane in self.schedule(len(requests) / self.args.rate):
                tasks.create_task(self.follow(lane))
            for number, request in enumerate(requests):
                await self.until(number / self.args.rate)
                tasks.create_task(self.send(request))
                if number % max(1, len(requests) // 100) == 0:
                    self.rss.append(self.proxy.process.memory_info().rss)
        size = len(self.rss) / 4
        return {
            "proxy": self.proxy.name,
            "outcomes": self.outcomes,
            "without_media": self.without_media,
            "broken_by_wipe": self.broken_by_wipe,
            "lost_by": Counter(f["end"] for f in self.failures if f["outcome"] == LOST),
            "first_failures": self.failures[:20],
            "faults": dict(sorted(self.faults.items())),
            "seconds_until_whole": self.returns,
            "bad_client": dict(sorted(self.bad_client.statuses.items())),
            "resumes": await self.resumes() if self.is_ours else {},
            "missed_reloads": self.missed_reloads,
            "load": await self.load_at_rest() if self.is_ours else None,
            "rss_by_quarter": [
                median(self.rss[int(n * size) : int((n + 1) * size)]) for n in range(4)
            ],
        }


def run(peer: Peer, args: argparse.Namespace, requests: list[Request]) -> Json:
    async def play(proxy: Server) -> Json:
        async with client(CLIENT_TIMEOUT_S * args.slack) as session:
            return await Run(args, fleet, sink.url, proxy, replicas, session).play(requests)

    print(f"Running {peer.name}", file=sys.stderr)
    replicas = Replicas()
    with (
        simulate(POOLS, **TIMING) as fleet,
        serve("sink", partial(workers.command, "sink")) as sink,
        ExitStack() as stack,
    ):
        if peer is OURS:
            replicas.state = stack.enter_context(state_server()) if args.replicas > 1 else None
            config = write_config(fleet, sink.url, args, 0, replicas.state)
            command = [*peer.install(), "--config", str(config), "--host", "127.0.0.1"]
            for port in free_ports(args.replicas - 1):
                replica = Child("replica", port, [*command, "--port", str(port)])
                replicas.all.append(stack.enter_context(closing(replica)))
                replica.start()
                replicas.up_since[replica.wait().url] = 0
            server = serve(peer.name, lambda port: [*command, "--port", str(port)])
        else:
            prefills = "--prefill-servers-urls", ",".join(fleet.urls("prefill"))
            server = peer.serve(fleet.urls("encode"), fleet.urls("decode"), *prefills)
        with server as proxy:
            return uvloop.run(play(proxy))


def measure(args: argparse.Namespace) -> Json:
    requests = make_requests(random.Random(args.seed), args.requests, args.resume)
    with simulate({"plain": 1}) as fleet:
        uvloop.run(learn_answers(fleet.urls("plain")[0], requests))
    runs = [run(peer, args, requests) for peer in [OURS, VLLM_EXAMPLE][: 2 - args.ours_only]]
    ours = runs[0]
    checks = {
        "no wrong answer": not ours["outcomes"][WRONG],
        "nothing lost before its first token": not ours["outcomes"][LOST],
        "every broken stream ends with an error event": not ours["outcomes"][SILENT],
        f"each pool is whole within {MAX_RETURN_S * args.slack:g} s of a fault's end": (
            max(ours["seconds_until_whole"].values()) <= MAX_RETURN_S * args.slack
        ),
        "the bad client never gets a 500": not any("500" in key for key in ours["bad_client"]),
        "every reload took effect": not ours["missed_reloads"],
        "every load counter ends at zero": not any(ours["load"].values()),
    }
    if args.resume:
        checks["no stream breaks, unless its embedding was wiped while it ran"] = (
            ours["outcomes"][BROKEN] == ours["broken_by_wipe"]
        )
    if args.requests >= MIN_REQUESTS_FOR_MEMORY:
        _, second, _, last = ours["rss_by_quarter"]
        name = f"memory levels off (last quarter at most {MAX_GROWTH:.0%} above the second)"
        checks[name] = last <= second * (1 + MAX_GROWTH)
    return {
        **{
            name: getattr(args, name) for name in ("seed", "requests", "rate", "outage", "replicas")
        },
        "pools": POOLS,
        "settings": settings(args.slack),
        "client_timeout": CLIENT_TIMEOUT_S * args.slack,
        "runs": runs,
        "checks": checks,
        "met": all(checks.values()),
    }


def render(report: Json) -> str:
    def listed(counts: Json) -> str:
        return "; ".join(f"{name} {count}" for name, count in counts.items())

    runs, ours = report["runs"], report["runs"][0]
    rows = [[name, *(f"{run['outcomes'][name]:,}" for run in runs)] for name in OUTCOMES]
    for end in sorted({end for run in runs for end in run["lost_by"]}):
        rows.insert(-1, [f"  {end}", *(f"{run['lost_by'].get(end, 0):,}" for run in runs)])
    memory = (" ".join(f"{rss / 2**20:.1f}" for rss in run["rss_by_quarter"]) for run in runs)
    rows.append(["median RSS in each quarter, MiB", *memory])
    returns = {kind: f"{seconds:.1f}" for kind, seconds in ours["seconds_until_whole"].items()}
    return "\n".join(
        [
            f"{report['requests']:,} requests at {report['rate']:g}/s, seed {report['seed']}",
            f"Simulated workers: {listed(report['pools'])}",
            f"Faults (reloads for {OURS.name} only): {listed(ours['faults'])}",
            f"An outage lasts {report['outage']:g} s; clients give up after "
            f"{report['client_timeout']:g} s of silence",
            f"Settings of {OURS.name}: {json.dumps(report['settings'])}",
            "",
            table(["outcome", *(run["proxy"] for run in runs)], rows),
            "",
            f"The bad client ({OURS.name} only): {listed(ours['bad_client'])}",
            f"Most seconds until a pool was whole: {listed(returns)}",
            f"Requests without media, other than those hung up: {ours['without_media']:,}",
            f"Broken streams with media that ran during a wipe: {ours['broken_by_wipe']}",
            f"Streams that lost their worker: {listed(ours['resumes']) or 'not counted'}",
            f"Load at the end: {listed(ours['load'])}",
            *(f"{'met' if met else 'FAILED':6} {name}" for name, met in report["checks"].items()),
            *(json.dumps(failure) for failure in ours["first_failures"]),
        ]
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--requests", type=int, default=20_000, help="default: 20,000")
    add("--rate", type=float, default=100, help="requests a second; default: 100")
    add("--outage", type=float, default=6, help="seconds that a worker stays down; default: 6")
    add("--slack", type=float, default=1, help="multiplies the time-outs, for a busy machine")
    add("--resume", action="store_true", help="only longer streams, with resume_streams on")
    add("--replicas", type=int, default=1, help="of our proxy; default: 1")
    add("--seed", type=int, default=1)
    add("--ours-only", action="store_true", help="leave out the example proxy")
    add("--json", type=Path, metavar="FILE", help="also write the results here")
    args = parser.parse_args()
    if args.requests < 4 or min(args.rate, args.outage, args.slack, args.replicas) <= 0:
        parser.error("--requests must be at least 4; the other numbers positive")
    report = measure(args)
    print(render(report))
    script.save(report, args.json)
    return int(not report["met"])


if __name__ == "__main__":
    script.run(main)
