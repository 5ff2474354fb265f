"""Compares an encoder with a revision's consumers, and finds the name of its embeddings.

New weights at an old path change no signal, so the name also has a *generation*: 0, 1, 2 and so on.
The store keeps one fixed picture for each. A revision has the first generation whose picture is
absent, or gives the answer that a new encoding gives. So every replica, a restarted proxy and a
rollback arrive at the same name without being told.
"""

import asyncio
import logging
import random
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import Literal

from epd_proxy.fleet.broadcast import probe_id
from epd_proxy.fleet.failures import Cause, WorkerError
from epd_proxy.fleet.fleets import Fleet
from epd_proxy.fleet.worker import WorkerState
from epd_proxy.revisions import samples
from epd_proxy.revisions.answers import MOST_SAMPLES, Answer, agrees, distance, tolerance
from epd_proxy.revisions.groups import OTHER_WEIGHTS, Finding, Group, Groups
from epd_proxy.revisions.probe import Probe
from epd_proxy.revisions.revision import unshared_name
from epd_proxy.revisions.signals import Signals, difference, name_of
from epd_proxy.store.entries import KEPT_NAME
from epd_proxy.store.manager import StoreManager

log = logging.getLogger(__name__)

_Modality = Literal["image", "audio"]
_MODALITIES: tuple[_Modality, ...] = ("image", "audio")
_MOST_GENERATIONS = 1000
_TURN_SECONDS = 1
_BARRED_SECONDS = 3600
_FATAL = "its model: a consumer's engine died of its embedding"


class Matcher:
    """Compares the encoders of one survey with its groups."""

    def __init__(self, probe: Probe, groups: Groups, stores: StoreManager) -> None:
        self.probe, self.groups, self.stores = probe, groups, stores
        self._naming = asyncio.Lock()
        # An embedding from a model of another width kills an engine, and no signal may show that.
        self._barred: dict[tuple[Group, object], float] = {}

    async def match(self, encoder: WorkerState, finding: Finding, group: Group) -> str | None:
        """How the encoder differs from the group, or None if it does not. Raises WorkerError."""
        if found := difference(finding.result.signals, group.signals):
            return found
        if self.is_barred(group, source := (encoder, encoder.incarnation)):
            return _FATAL
        if not self.probe.fleet.engine.can_be_compared:
            return None
        match = _Match(self, encoder, finding, group)
        for modality in match.modalities:
            if not await match.guarded(source, match.agrees(modality, group.answers[modality])):
                return OTHER_WEIGHTS
        finding.is_verified |= bool(match.modalities)
        # Replicas that start together on a new store must name two revisions in one order.
        unnamed = [_first_url(each) for each in self.groups.live() if not each.named_by]
        if not group.named_by and (earlier := sum(url < _first_url(group) for url in unnamed)):
            await asyncio.sleep(earlier * _TURN_SECONDS)
        async with self._naming:
            return await match.name()

    def is_barred(self, group: Group, source: object) -> bool:
        return monotonic() < self._barred.get((group, source), 0)

    def bar(self, group: Group, source: object) -> None:
        now = monotonic()
        self._barred = {key: until for key, until in self._barred.items() if now < until}
        self._barred[group, source] = now + _BARRED_SECONDS


class _Match:
    def __init__(
        self, matcher: Matcher, encoder: WorkerState, finding: Finding, group: Group
    ) -> None:
        self._matcher, self._probe, self._group = matcher, matcher.probe, group
        self._encoder, self._result = encoder, finding.result
        self._finding = finding
        self._consumer, self._judged = _judge(matcher, group, encoder)
        self._model = self._judged.result.model
        self._samples: dict[_Modality, list[Answer]] = {
            modality: []
            for modality in _MODALITIES
            if modality in self._result.answers and self._judged.result.answers.get(modality)
        }
        self._has_store = True

    @property
    def modalities(self) -> list[_Modality]:
        return list(self._samples)

    async def agrees(self, modality: _Modality, reference: Answer) -> bool:
        """Whether the encoder's embedding gives `reference`. It asks again to rule out noise."""
        taken, media = self._samples[modality], samples.fixed(modality)
        while not (taken and agrees(taken, reference)):
            if len(taken) == MOST_SAMPLES:
                return False
            answer, self._has_store = await self._probe.answer_through(
                self._encoder, self._consumer, self._result.model, self._model, media
            )
            self._check_unchanged()
            taken.append(answer)
        return True

    async def guarded(self, source: object, asking: Awaitable[bool]) -> bool:
        """Awaits a probe, and bars `source` from being sent again if it kills the consumer."""
        try:
            return await asking
        except WorkerError as error:
            is_suspect = error.worker is self._consumer and error.cause is Cause.FAILED
            if is_suspect and not await self._probe.is_alive(self._consumer):
                self._matcher.bar(self._group, source)
                log.error("%s died of an embedding from another model", self._consumer)
            raise

    async def name(self) -> str | None:
        """Names the revision. Returns why the encoder cannot share its peers' name, if so."""
        group, signals = self._group, self._signals()
        if any(each.stage == "encode" for each in group.revision.workers - {self._encoder}):
            if found := difference(signals, group.named_by):
                return found
            signals = group.named_by
        start = name_of(signals)
        if not (self._samples and self._has_store):
            # If the generation cannot be told, the name must not be that of any generation.
            name = f"{start}-unstored" if self._samples else f"{start}-unverified"
            if signals is group.named_by:
                return None
        else:
            name = await self._generation(start)
        self._check_unchanged()
        group.revision.name, group.named_by = name, signals
        return None

    def _signals(self) -> Signals:
        """An encoder that reports no sizes is taken to have its consumer's."""
        own, theirs = self._result.signals, self._judged.result.signals
        if any(isinstance(value, int) for value in own.values()):
            return own
        return {**own, **{name: size for name, size in theirs.items() if isinstance(size, int)}}

    async def _generation(self, start: str) -> str:
        names = [f"{start}-{number}" for number in range(_MOST_GENERATIONS)]
        # Try the current name first, so that one false alarm does not move it to and fro.
        current = self._group.revision.name
        for name in dict.fromkeys([current] * (current in names) + names):
            is_barred = self._matcher.is_barred(self._group, name)
            if not is_barred and await self.guarded(name, self._fits_store(name)):
                # An encoder may overwrite a stored picture, so store only after the check.
                for modality in self._samples:
                    await self._store(modality, name, is_decoy=False)
                return name
        return unshared_name()

    async def _fits_store(self, name: str) -> bool:
        """Whether the pictures stored under `name` come from these weights, or are absent.

        A consumer that finds no stored picture encodes the one that it is sent, and so agrees. That
        would free a name whose picture was deleted. So if other weights are known to have had the
        name, the consumer is sent a decoy, which does not agree.
        """
        is_taken = name != self._group.revision.name and any(
            group.revision.name == name for group in self._matcher.groups.all
        )
        for modality, taken in self._samples.items():
            ask = self._asker(modality, is_decoy=is_taken)
            stored = await ask(_uuid(name, modality))
            if not await self.agrees(modality, stored):
                if is_taken and distance(stored, await ask(probe_id())) <= tolerance(taken):
                    await self._store(modality, name, is_decoy=True)  # This warns other replicas.
                return False
        return True

    def _asker(self, modality: _Modality, *, is_decoy: bool) -> Callable[[str], Awaitable[Answer]]:
        media = samples.fixed(modality, is_decoy=is_decoy)
        return lambda uuid: self._probe.own_answer(self._consumer, self._model, media, uuid)

    async def _store(self, modality: _Modality, name: str, *, is_decoy: bool) -> None:
        self._check_unchanged()
        media, model = samples.fixed(modality, is_decoy=is_decoy), self._result.model
        encoding = await self._probe.publish(self._encoder, model, media, _uuid(name, modality), {})
        if (store := self._probe.fleet.config.store) is not None:
            await self._matcher.stores.keep(store, [each.identifier for each in encoding.features])

    def _check_unchanged(self) -> None:
        is_same = self._matcher.groups.findings.get(self._encoder) is self._finding
        if not (is_same and self._consumer in self._group.revision.workers):
            raise _unjudged(self._encoder)


def _judge(matcher: Matcher, group: Group, encoder: WorkerState) -> tuple[WorkerState, Finding]:
    """The consumer to test the encoder with: the least busy of those that answer the most."""
    if not (able := judges(group, matcher.probe.fleet)):
        raise _unjudged(encoder)
    random.shuffle(able)
    findings = matcher.groups.findings
    best = min(able, key=lambda w: (-sum(map(bool, findings[w].result.answers.values())), w.load))
    return best, findings[best]


def judges(group: Group, fleet: Fleet) -> list[WorkerState]:
    """The workers of the group that load embeddings, and can be asked just now."""
    stage = (fleet.prefill or fleet.decode).stage
    return [each for each in group.revision.workers if each.stage == stage and each.health.is_up]


def _first_url(group: Group) -> str:
    return min((worker.url for worker in group.consumers()), default="")


def _uuid(name: str, modality: _Modality) -> str:
    return f"{KEPT_NAME}-{name}-{modality}"


def _unjudged(encoder: WorkerState) -> WorkerError:
    return WorkerError(encoder, Cause.BROKEN, 503, "A worker changed during the probe", 0)
