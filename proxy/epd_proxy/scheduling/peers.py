"""Applies other processes' news. Their calls are load like ours, and their claims join our queue.

No process leads. Each leaves an engine to any claim that is ahead of its own requests, so all the
queues act as one.
"""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field

from epd_proxy.scheduling import news
from epd_proxy.scheduling.engines import Engine, Work
from epd_proxy.scheduling.events import Heard
from epd_proxy.scheduling.jobs import Job, Plan
from epd_proxy.scheduling.queue import Queue

SILENT_SECONDS = 2.5 * news.SUMMARY_SECONDS
_CLAIM_LIFE_SECONDS = 3 * news.CLAIM_SECONDS
_CLOCK_DRIFT = 1e-3  # Two clocks may run apart by this part of the time.
_UNHEARD = "unheard"  # The `reason` of a call that is known only from a summary.


class _Claimant(Job):
    is_claim = True
    sender: str

    def kind(self) -> Hashable:
        return _Claimant, self.sender


@dataclass(slots=True)
class _Peer:
    number: int = 0
    heard_at: float = 0
    claimed_at: float = 0
    offset: float = math.inf  # Our clock minus the peer's, from its quickest batch.
    calls: dict[int, Work] = field(default_factory=dict)
    claims: list[Job] = field(default_factory=list)


class Peers:
    def __init__(self, queue: Queue) -> None:
        self.engines: dict[int, Engine] = {}  # The engines that are in service, by name.
        self._queue = queue
        self._peers: dict[str, _Peer] = {}

    def hear(self, heard: Heard) -> None:
        batch, now = heard.news, heard.at
        peer = self._peers.get(heard.sender) or self._peers.setdefault(heard.sender, _Peer())
        if batch.number <= peer.number:
            return
        offset = min(peer.offset + (now - peer.heard_at) * _CLOCK_DRIFT, now - batch.at)
        peer.number, peer.heard_at, peer.offset = batch.number, now, offset
        calls = peer.calls
        for record in batch.records:
            if type(record) is news.CallBegan:
                self._begin(calls, record, min(record.at + offset, now))
            elif type(record) is news.CallAnswered:
                if (work := calls.get(record.call)) and not work.answered_at:
                    if work.reason is _UNHEARD:
                        work.engine.assume_answered(work, now)
                    else:
                        work.engine.answer(work, min(record.at + offset, now), record.tokens)
            elif type(record) is news.CallEnded:
                if work := calls.pop(record.call, None):
                    _end(work, min(record.at + offset, now), record.is_whole)
            elif type(record) is news.Charge:
                if tenant := heard.tenants.get(record.tenant):
                    at = now if record.is_turn else None
                    self._queue.shares[record.encodes].charge(tenant, record.tokens, at)
            elif type(record) is news.Jump:
                if tenant := heard.tenants.get(record.tenant):
                    self._queue.put_off_jumps(tenant, record.encodes, now + record.seconds)
            elif type(record) is news.Claims:
                peer.claimed_at = batch.at + offset
                self._claim(peer, record.claims, heard)
            elif type(record) is news.Summary:
                self._repair(calls, record, now)
                for tenant in filter(None, map(heard.tenants.get, record.tenants)):
                    self._queue.note_sender(tenant, now)

    def forget_silent(self, now: float) -> None:
        """Drops silent peers. If one still sends requests, the workers' metrics show them."""
        for name, peer in list(self._peers.items()):
            if peer.claims and now - peer.claimed_at > _CLAIM_LIFE_SECONDS:
                self._replace_claims(peer, [])
            if now - peer.heard_at > SILENT_SECONDS:
                del self._peers[name]
                for work in peer.calls.values():
                    _end(work, now, False)

    def _begin(self, calls: dict[int, Work], began: news.CallBegan, at: float) -> None:
        if (engine := self.engines.get(began.engine)) is None or began.call in calls:
            return
        work, costs = Work(engine), engine.pool.costs
        work.tokens, work.is_watched, work.amounts = began.tokens, began.is_watched, began.amounts
        work.prompt, work.cached_blocks = began.prompt, began.cached_blocks
        work.seconds = costs.seconds(began.amounts) * engine.slowness
        work.front_end = began.amounts[2] * costs.front_end
        calls[began.call], engine.heard = work, engine.heard + 1
        engine.start(work, at)

    def _repair(self, calls: dict[int, Work], summary: news.Summary, now: float) -> None:
        for call in calls.keys() - summary.calls.keys():
            _end(calls.pop(call), now, False)
        for call, (name, tokens, is_answered) in summary.calls.items():
            if (work := calls.get(call)) is None:
                began = news.CallBegan(call, now, name, tokens, False, (0, 0, 0, 0), None, 0)
                self._begin(calls, began, now)
                if (work := calls.get(call)) is None:
                    continue
                work.reason = _UNHEARD
            if is_answered and not work.answered_at:
                work.engine.assume_answered(work, now)

    def _claim(self, peer: _Peer, claims: list[news.Claim], heard: Heard) -> None:
        jobs: list[Job] = []
        for claim in claims:
            if (tenant := heard.tenants.get(claim.tenant)) is None:
                continue
            job = _Claimant()
            job.sender, job.tenant, job.priority = heard.sender, tenant, claim.priority
            job.is_aged, job.is_late, job.gives_way = claim.is_aged, claim.is_late, claim.gives_way
            job.arrived_at = claim.arrived_at + peer.offset
            awaited = [*filter(None, map(self.engines.get, claim.awaited))]
            plan = Plan(None, claim.seconds, 0, awaited, claim.encodes)
            lane = self._queue.add(job, plan, math.inf, heard.at).lane
            lane.since, lane.work = claim.since + peer.offset, claim.work
            jobs.append(job)
        self._replace_claims(peer, jobs)

    def _replace_claims(self, peer: _Peer, jobs: list[Job]) -> None:
        """Removes the old claims. The new ones have joined first, so tenants keep their turns."""
        for job in peer.claims:
            self._queue.remove(job)
        peer.claims = jobs


def _end(work: Work, now: float, is_whole: bool) -> None:
    work.engine.heard -= 1
    work.engine.end(work, now, is_whole)
