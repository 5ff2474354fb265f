"""Whose turn it is, and who gives up a place."""

from collections import Counter

import pytest

from epd_proxy.config.schema import Objective, TenantConfig
from epd_proxy.scheduling.events import Charged, Configured, Ended, Left
from epd_proxy.scheduling.jobs import SideCall
from epd_proxy.scheduling.shares import PATIENCE_PART, most_over_share
from epd_proxy.tenants.directory import Tenant, work_of
from tests.pipeline.fleets import Model, prompt_of

PROMPT, OUTPUT = prompt_of("a", 1), 1000


def tenant(name, **settings):
    made = Tenant(name)
    made.config = TenantConfig(keys=[name], **settings)
    return made


class Line:
    """Tenants that always have requests in the queue. `sizes` gives each one's usual answer."""

    def __init__(self, sizes, patience=1e9):
        self.model, self.sizes, self.now = Model("d1"), sizes, 0
        self.scheduler = self.model.scheduler
        self.scheduler.apply(Configured(Objective(), patience / PATIENCE_PART, True, True))
        in_the_way = self.model.send(self.model.d1, prompt_of("z", 50_000))
        self.ask(*sizes, *sizes)
        self.scheduler.apply(Ended(in_the_way, 0))

    def ask(self, *tenants):
        for each in tenants:
            job = SideCall(self.model.d1.engines)
            job.prompt, job.may_wait, job.arrived_at = PROMPT, True, self.now
            job.tenant, job.output = each, OUTPUT * self.sizes.get(each, 1)
            assert self.scheduler.choose(job, self.now) is None

    def serve(self, turns):
        """There is one turn a second. Returns who had each."""
        order = []
        for _ in range(turns):
            job, _ = next(self.scheduler.tick(self.now))
            self.ask(job.tenant)
            order.append(job.tenant.name)
            self.now += 1
        return order


@pytest.mark.parametrize(
    ("weights", "sizes", "ratio"),
    [((1, 1), (1, 1), 1), ((3, 1), (1, 1), 3), ((1, 1), (50, 1), 1), ((3, 1), (1, 20), 3)],
)
def test_work_follows_the_weights_whatever_the_requests_size(weights, sizes, ratio):
    works = {tenant(n, weight=w): size for n, w, size in zip("ab", weights, sizes, strict=True)}
    turns = Counter(Line(works).serve(5000))
    assert turns["a"] * sizes[0] / (turns["b"] * sizes[1]) == pytest.approx(ratio, rel=0.03)


def test_a_wrong_estimate_is_made_good():
    line, turns = Line({(a := tenant("a")): 1, tenant("b"): 1}), Counter()
    for _ in range(1000):
        turns.update(order := line.serve(1))
        if order == ["a"]:
            line.scheduler.apply(Charged(a, 3 * work_of(0, OUTPUT)))
    assert turns["b"] == pytest.approx(4 * turns["a"], rel=0.02)


def test_priority_comes_first_but_starves_nobody():
    line = Line({tenant("low", priority=1, weight=100): 1, tenant("high"): 1}, patience=3.5)
    assert " ".join(line.serve(9)) == "high high high high low high high high low"


def test_a_newcomer_goes_first_once_and_is_owed_nothing_more():
    line, new = Line({tenant("old"): 1}), tenant("new")
    line.serve(100)
    line.ask(new, new)
    order = line.serve(11)
    assert (order[0], order.count("new")) == ("new", 6)


def test_what_was_lent_is_not_owed_back_while_a_lower_priority_keeps_the_queue():
    old, new = tenant("old"), tenant("new")
    line = Line({old: 1, tenant("low", priority=1): 1})
    line.serve(100)
    for job in [job for job in line.scheduler.queue.waiters if job.tenant is old]:
        line.scheduler.apply(Left(job))
    line.ask(new, new, old, old)
    assert line.serve(10).count("old") == 5


@pytest.mark.parametrize(
    ("taken", "loser"),
    [
        ([(9, {}), (1, {})], 0),
        ([(6, {"weight": 3}), (4, {})], 1),
        ([(9, {}), (1, {"priority": 5})], 0),
        ([(9, {}), (8, {"priority": 5}), (1, {})], 1),
        ([(1, {}), (1, {"priority": 5})], 1),
    ],
)
def test_who_gives_up_a_place(taken, loser):
    amounts = {tenant(str(n), **settings): amount for n, (amount, settings) in enumerate(taken)}
    assert most_over_share(amounts).name == str(loser)
