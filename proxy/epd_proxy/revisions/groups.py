"""Sorts what the probes have found into revisions. Nothing here does I/O."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from epd_proxy.fleet.worker import WorkerState
from epd_proxy.revisions.answers import Answer, agrees, typical
from epd_proxy.revisions.probe import ProbeResult, Subject
from epd_proxy.revisions.revision import Revision
from epd_proxy.revisions.signals import Signals, difference

_KEPT_GROUPS = 16  # Empty groups are remembered, so that a restart renames nothing.
OTHER_WEIGHTS = "the weights"


@dataclass(eq=False)
class Group:
    """What the workers of one revision have in common, as its prefill or decode workers show it."""

    revision: Revision = field(default_factory=Revision)
    signals: dict[str, str | int] = field(default_factory=dict)
    answers: dict[Subject, Answer] = field(default_factory=dict)
    named_by: Signals = field(default_factory=dict)  # The signals that are in the revision's name.

    def consumers(self) -> set[WorkerState]:
        return {worker for worker in self.revision.workers if worker.stage != "encode"}

    def difference(self, result: ProbeResult) -> str | None:
        """How a prefill or decode worker differs from the group, or None if it does not."""
        is_same = all(
            agrees(samples, self.answers[subject])
            for subject, samples in result.answers.items()
            if samples and subject in self.answers
        )
        return difference(result.signals, self.signals) or (None if is_same else OTHER_WEIGHTS)

    def adopt(self, result: ProbeResult) -> None:
        """Adds what this worker shows and the others did not, as when they have no vision model."""
        self.signals = {**result.signals, **self.signals}
        for subject, samples in result.answers.items():
            if samples and subject not in self.answers:
                self.answers[subject] = typical(samples)


@dataclass
class Finding:
    """A worker's probe result and how it compares. Valid until the worker may have restarted."""

    result: ProbeResult
    at: float
    # How the worker differs from each group that it was compared with; None if it does not.
    differences: dict[Group, str | None] = field(default_factory=dict)
    is_verified: bool = False  # Whether answers were compared, and not only signals.

    def groups(self) -> set[Group]:
        return {group for group, found in self.differences.items() if found is None}


class Groups:
    def __init__(self) -> None:
        self.all: list[Group] = []  # The oldest is first.
        self.findings: dict[WorkerState, Finding] = {}

    def live(self) -> list[Group]:
        return [group for group in self.all if group.consumers()]

    def is_settled(self, result: ProbeResult) -> bool:
        """False if more samples may show that a difference is only noise."""
        alike = [each for each in self.all if not difference(result.signals, each.signals)]
        apart = [each for each in alike if each.difference(result)]
        return not apart or (len(apart) < len(alike) and not any(g.consumers() for g in apart))

    def place(self, consumer: WorkerState, result: ProbeResult, now: float) -> None:
        """Puts a consumer in every group that it fits, or else in a new group."""
        is_verified = any(result.answers.values())
        finding = self.findings[consumer] = Finding(result, now, is_verified=is_verified)
        for group in self.all:
            _compare(finding, group)
        if not finding.groups():
            self.all.append(group := Group())
            _compare(finding, group)
            for worker, other in self.findings.items():
                if worker.stage != "encode":
                    _compare(other, group)

    def drop(self, worker: WorkerState) -> None:
        self.findings.pop(worker, None)
        for group in self.all:
            group.revision.workers.discard(worker)
            group.revision.is_whole = False

    def sort(self, workers: Iterable[WorkerState]) -> None:
        """Rebuilds each revision's set of workers. `workers` are all that the fleet has."""
        members: dict[Group, set[WorkerState]] = {group: set() for group in self.all}
        for worker, finding in self.findings.items():
            for group in finding.groups().intersection(members):
                members[group].add(worker)
        for group, its_own in members.items():
            group.revision.workers = its_own
        # A false alarm makes a group whose workers later agree with another group as well.
        consumers = {group: group.consumers() for group in self.all}
        for group in reversed(self.all):
            own = consumers.pop(group)
            if own and not any(own <= others for others in consumers.values()):
                consumers[group] = own
            else:
                group.revision.workers = set()
        everyone = set(workers)
        for group in self.all:
            group.revision.is_whole = everyone <= group.revision.workers
        for group in [each for each in self.all if each not in consumers][:-_KEPT_GROUPS]:
            self.all.remove(group)

    def differences(self) -> Mapping[WorkerState, str]:
        """How each worker outside the largest revision differs from that revision."""
        if not (live := self.live()):
            return {}
        main = max(live, key=lambda group: len(group.revision.workers))
        example = min(main.consumers(), key=lambda worker: worker.url)
        return {
            worker: f"it differs from {example.url} in {found}"
            for worker, finding in self.findings.items()
            if (found := finding.differences.get(main))
        }


def _compare(finding: Finding, group: Group) -> None:
    if (found := group.difference(finding.result)) is None:
        group.adopt(finding.result)
    finding.differences[group] = found
