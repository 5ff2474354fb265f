"""Replicas' copies agree, whatever the order in which they meet the server."""

import json
import random
from pathlib import Path

import pytest

from epd_proxy.cluster.ledger import Ledger
from epd_proxy.config.schema import WorkerConfig
from epd_proxy.fleet.membership import Drain, Membership, Registration, Removal
from tests.support import configured

CONFIG = configured({"auth": {"admin_key": "a"}, "fleets": {"f": {"dynamic_registration": True}}})
URL = "http://d1:8003"


class Replica:
    def __init__(self, skew=0):
        self.ledger, self.membership, self.skew = Ledger(), Membership(CONFIG), skew

    def change(self, change, now):
        before, (self.membership, _) = self.membership, self.membership.changed(change)
        self.ledger.record(before, self.membership, change, now + self.skew)

    def meet(self, server, now, up=()):
        news = self.ledger.merge(server)
        lacking, old = self.ledger.lacking(server, now)
        news = [key for key in news if key not in old]
        self.ledger.vouch(news, self.membership, set(up), now)
        self.membership = self.ledger.applied(self.membership, news)
        server.update(lacking)
        for key in old:
            server.pop(key, None)

    def view(self):
        return set(self.membership.registrations), self.membership.drained


def joins(url):
    return Registration("f", "prefill_decode", WorkerConfig(url=url))


@pytest.mark.parametrize("seed", range(20))
def test_copies_agree_in_the_end(seed):
    rng, server = random.Random(seed), {}
    replicas = [Replica(rng.uniform(-5, 5)) for _ in range(3)]
    for now in range(60):
        url = f"http://d{rng.randrange(3)}:1"
        change = rng.choice([joins(url), joins(url), Removal(url), Drain(url), Drain(url, False)])
        rng.choice(replicas).change(change, now)
        if rng.random() < 0.4:
            rng.choice(replicas).meet(server, now)
        if rng.random() < 0.05:
            server.clear()
    for replica in [*replicas, *replicas, new := Replica()]:
        replica.meet(server, 60)
    assert all(replica.view() == new.view() for replica in replicas)


@pytest.mark.parametrize(("has_expired", "stays"), [(True, True), (False, False)])
def test_one_replica_that_cannot_reach_a_worker_does_not_take_it_from_all(has_expired, stays):
    cut_off, other, server = Replica(), Replica(), {}
    cut_off.change(joins(URL), 0)
    for now, replica in enumerate((cut_off, other)):
        replica.meet(server, now)
    cut_off.change(Removal(URL, has_expired), 2)
    for replica in (cut_off, other, other, cut_off):
        replica.meet(server, 3, up=[URL] if replica is other else [])
    assert cut_off.view() == other.view() == ({joins(URL)} if stays else set(), set())


def test_old_removals_are_dropped_and_foreign_entries_left_alone():
    replica, server = Replica(), {"registered x": b"{", "later kind": b'{"at":1,"more":2}'}
    for now, change in enumerate((joins(URL), Removal(URL))):
        replica.change(change, now)
        replica.meet(server, now)
    replica.meet(server, 10**6)
    assert server.keys() == {"registered x", "later kind"}


def test_what_a_release_stored_is_read():
    stored = json.loads((Path(__file__).parents[1] / "released/state-1.json").read_text())
    (replica := Replica()).meet({key: text.encode() for key, text in stored.items()}, 2)
    assert replica.view() == ({joins(URL)}, {URL})
