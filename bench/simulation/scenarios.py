"""A scenario is a fleet, its traffic and its faults. `draw` makes a scenario from a seed."""

import random
from dataclasses import dataclass, field, replace
from itertools import islice
from statistics import fmean
from typing import Any, NamedTuple

from epd_proxy.config import Config, load_config
from epd_proxy.config.schema import STAGES
from epd_proxy.loadgen.mix import Mix
from epd_proxy.planning.card import Card, Costs
from epd_proxy.planning.layouts import Layout
from epd_proxy.planning.synthetic import sessions_of

from .mixes import MIXES
from .network import Link

# The cards are made up. One has linear costs, and two have attention and a front end.
CARDS = {
    "linear": Card(
        Costs(0.002, 0.022, 250e-6, 8e-8, 90e-6, 0.008, 0.07, 0, 0.002, 3e-6), 140_000, 96
    ),
    "slow": Card(
        Costs(0.002, 0.025, 60e-6, 2e-7, 65e-6, 0.002, 0.03, 0, 0.002, 3e-6)._replace(
            attention_pair=2e-9, picture_pair=10e-9, front_end_token=30e-6, load_token=6e-6
        ),
        *(150_000, 64, 4096),
    ),
    "fast": Card(
        Costs(0.002, 0.008, 15e-6, 5e-8, 20e-6, 0.001, 0.008, 0, 0.002, 2e-6)._replace(
            attention_pair=0.5e-9, picture_pair=4e-9, front_end_token=30e-6, load_token=6e-6
        ),
        *(350_000, 256, 8192),
    ),
}
WORKER_FAULTS = ("spoils", "errors", "refuses", "slow", "restarts")
METRICS_FAULTS = ("missing", "frozen", "inflated")
ADAPTER = "adapter"


class Client(NamedTuple):
    """Some traffic of one tenant: an open loop at `rate`, or `users` in a closed one."""

    mix: Mix
    rate: float = 0
    users: int = 0
    tenant: str = ""
    stream_share: float = 1
    model: str | None = None
    begins_at: float = 0
    is_bad: bool = False  # If so, each of its streams ends in an error, on any worker.
    overestimate: float = 1  # Its prompts look this many times as long as they are.
    is_burst: bool = False  # If so, each user sends only once.


@dataclass(frozen=True)
class Scenario:
    layout: Layout
    card: Card
    clients: tuple[Client, ...]
    seconds: float = 40  # Clients send requests for this long.
    seed: int = 0
    objective: dict[str, float] = field(default_factory=dict)
    bypass: bool = False
    policy: str = "least_work"
    ranks: int = 1
    queue_seconds: float = 30
    tenants: dict[str, dict[str, Any]] = field(default_factory=dict)
    load: float | None = None  # The open loops' rate, over what the fleet serves with no cache.
    adapter_holders: int = 0  # This many decoders, counted from the first, have the adapter.
    adapter_seconds: float = 0  # A request waits this long on a decoder for the adapter to load.
    faults: dict[int, str] = field(default_factory=dict)  # By a decoder's number.
    metrics: dict[int, str] = field(default_factory=dict)
    replicas: int = 1
    link: Link = field(default_factory=Link)
    is_pinned: bool = False  # If so, each client's requests all reach one replica.
    restarts_at: float | None = None  # At this time, a new replica replaces the first replica.

    def config(self) -> Config:
        fleet: dict[str, Any] = {"objective": self.objective}
        for stage, count in zip(STAGES, self.layout, strict=True):
            if count:
                size = self.ranks if stage == "decode" else 1
                workers = [{"url": url(stage, n), "dp_size": size} for n in range(count)]
                fleet[stage] = {"workers": workers, "policy": self.policy}
                fleet[stage] |= {"bypass": "auto"} if self.bypass and stage != "decode" else {}
        tenants = {name: {"keys": [name], **own} for name, own in self.tenants.items()}
        settings = {"timeouts": {"queue": self.queue_seconds}, "fleets": {"simulated": fleet}}
        return load_config(settings | ({"tenants": tenants} if tenants else {}))

    def uncached_capacity(self, mix: Mix) -> float:
        """The rate at which its busiest pool would never be idle, if nothing were ever cached."""
        card, costs, (encoders, prefillers, decoders) = self.card, self.card.costs, self.layout
        prompts = [
            p for session in islice(sessions_of(mix, random.Random(0)), 40) for _, p in session
        ]
        sizes = [[item.tokens for item in each.items] for each in prompts]
        media, tokens = fmean(map(sum, sizes)), fmean(each.tokens for each in prompts)
        encode = fmean(costs.encoding(each.items) for each in prompts)
        prefill = fmean(costs.prefill(each.tokens) for each in prompts)
        prefill += costs.load_token * media if encoders else encode
        output, decoders = fmean(each.output for each in prompts), decoders * self.ranks
        decode = output * (costs.decode_sequence + costs.context_token * tokens)
        decode += 0 if prefillers else prefill
        slots = max(min(card.sequences, card.cache_tokens / (tokens + output)), 1)
        by_pace = 1 - costs.step / self.objective.get("tpot", 1e9)
        rates = [
            decoders * by_pace / decode,
            decoders / (decode + costs.step * (output + 1) / slots),
        ]
        rates.append((encoders or prefillers or decoders) / (costs.front_end_token * media or 1e-9))
        rates += [prefillers / (prefill + costs.step)] * bool(prefillers)
        return min(rates + [encoders / (encode + costs.encoder_call)] * bool(encoders))


def url(stage: str, number: int) -> str:
    return f"http://{stage}{number}"


def draw(seed: int) -> Scenario:
    rng = random.Random(seed)
    size = rng.choices((1, 2, 3, 4, 8, 20, 64, 600), (10, 15, 15, 25, 12, 4, 2, 0.3))[0]
    ranks = rng.choice((2, 4)) if size in (4, 8, 600) and rng.random() < 0.2 else 1
    split = rng.choices(((0, 0), (1, 0), (0, 1), (1, 1)), (14, 3, 2, 1))[0]
    layout = Layout(*(each * max(size // 3, 1) for each in split), size // ranks)
    card = rng.choice(list(CARDS.values()))
    card = replace(card, sequences=rng.choice((4, 8, card.sequences, card.sequences)))
    objective = rng.choice(({}, {"ttft": 1}, {"ttft": 2, "tpot": 0.1}, {"ttft": 3, "tpot": 0.07}))
    policies = ("least_work", "affinity", "least_loaded", "round_robin")
    (policy,) = rng.choices(policies, (17, 1, 1, 1))
    seconds, bypass = rng.uniform(15, 25), rng.random() < 0.5
    scenario = Scenario(
        layout, card, (), seconds, seed, objective, bypass, policy, ranks, queue_seconds=12
    )
    (add_clients,) = rng.choices((_steady, _closed_loop, _rivals, _conversations), (10, 3, 6, 1))
    scenario = _within_budget(add_clients(scenario, rng))
    return _with_replicas(_with_faults(scenario, rng), rng)


def _with_replicas(scenario: Scenario, rng: random.Random) -> Scenario:
    replicas = rng.choices((1, 2, 3, 8), (14, 2, 3, 0.5))[0]
    if replicas == 1 or scenario.layout.decode * scenario.ranks > 100:
        return scenario
    at = rng.uniform(0.2, 0.6) * scenario.seconds
    links = (Link(), Link(delay=0.1), Link(loss=0.1), Link(partition=(at, at + 3)))
    return replace(
        scenario,
        replicas=replicas,
        link=rng.choices(links, (5, 1, 1, 1))[0],
        is_pinned=bool(scenario.tenants) and rng.random() < 0.5,
        restarts_at=at if rng.random() < 0.2 else None,
    )


def _streams(rng: random.Random) -> float:
    return rng.choice((0, 0.5, 1, 1))


def _steady(scenario: Scenario, rng: random.Random) -> Scenario:
    mix, load = rng.choice(list(MIXES.values())), rng.choice((0.2, 0.5, 0.5, 0.9, 2))
    clients = [Client(mix, load * scenario.uncached_capacity(mix), stream_share=_streams(rng))]
    if rng.random() < 0.2:  # As many long prompts at once as there are decoders.
        users = scenario.layout.decode * scenario.ranks
        clients.insert(0, Client(Mix((3000, 6000)), users=users, is_burst=True))
    return replace(scenario, clients=tuple(clients), load=load)


def _closed_loop(scenario: Scenario, rng: random.Random) -> Scenario:
    """Users who keep the fleet busy with short prompts, and one long prompt among them."""
    users = min(scenario.layout.prefill or scenario.layout.decode * scenario.ranks, 20) * 12
    short = Client(
        Mix((900, 1100), (2, rng.choice((4, 30)))), users=users, stream_share=_streams(rng)
    )
    long = Client(Mix((12_000, 12_000)), users=1, begins_at=1, is_burst=True)
    return replace(scenario, clients=(short, long), load=0.5, queue_seconds=18)


def _rivals(scenario: Scenario, rng: random.Random) -> Scenario:
    """Two tenants, of which the first wants more than the whole fleet can serve."""
    one, other = (MIXES[name] for name in rng.choices(("photos", "scans", "essays"), k=2))
    full = [scenario.uncached_capacity(mix) for mix in (one, other)]
    is_light, has_adapter = rng.random() < 0.6, rng.random() < 0.3 and not scenario.layout.prefill
    tenants = {"a": {"weight": rng.choice((1, 3))}, "b": {"priority": -rng.randint(0, is_light)}}
    clients = (
        Client(one, 1.5 * full[0], 0, "a", _streams(rng), ADAPTER if has_adapter else None),
        Client(other, (0.15 if is_light else 1.5) * full[1], 0, "b", _streams(rng), begins_at=1),
    )
    if has_adapter and rng.random() < 0.5:
        clients = (clients[0]._replace(rate=0.7), clients[1]._replace(rate=0.3 * full[1]))
        scenario = replace(scenario, adapter_seconds=6)
    return replace(scenario, clients=clients, tenants=tenants, adapter_holders=int(has_adapter))


def _conversations(scenario: Scenario, rng: random.Random) -> Scenario:
    """Light traffic with one system prompt, which in time outgrows one worker's cache."""
    mix = Mix((200, 400), (2, 4), system=rng.choice((500, 3000)), turns=(4, 8), pause=0.05)
    card = replace(scenario.card, cache_tokens=12_000)
    return replace(scenario, card=card, clients=(Client(mix, users=1),), load=0.1, seconds=40)


def _within_budget(scenario: Scenario) -> Scenario:
    """A large or fast fleet is run for less time, so that every seed is quick."""
    rate = sum(each.rate + 2 * each.users * (not each.is_burst) for each in scenario.clients)
    return replace(scenario, seconds=min(scenario.seconds, 1200 / rate))


def _with_faults(scenario: Scenario, rng: random.Random) -> Scenario:
    decoders, clients = scenario.layout.decode, list(scenario.clients)
    if decoders > 2 and not scenario.adapter_holders and rng.random() < 0.3:
        scenario = replace(scenario, faults={rng.randrange(decoders): rng.choice(WORKER_FAULTS)})
    elif rng.random() < 0.15:
        rate = rng.choice((0.1, 0.5)) * (clients[-1].rate or 5)
        clients.append(Client(Mix(system=500), rate, 0, clients[-1].tenant, is_bad=True))
    # A false gauge cannot be told from a true one while requests do wait, for their adapter.
    if rng.random() < 0.3 and not scenario.adapter_seconds:
        struck = range(decoders) if rng.random() < 0.5 else [rng.randrange(decoders)]
        scenario = replace(scenario, metrics=dict.fromkeys(struck, rng.choice(METRICS_FAULTS)))
    elif rng.random() < 0.15:
        cut = Client(Mix((1000, 1000), (500, 500)), 0, 1, clients[-1].tenant, 0, is_burst=True)
        clients.append(cut._replace(overestimate=100, begins_at=2))
    return replace(scenario, clients=tuple(clients))
