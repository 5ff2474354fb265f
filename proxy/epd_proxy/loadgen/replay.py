"""Turns a trace into requests. Content that the trace omits is generated to its recorded size."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from hashlib import sha256
from itertools import cycle, groupby, islice

from epd_proxy.loadgen.media import SyntheticMedia
from epd_proxy.loadgen.tokens import words
from epd_proxy.loadgen.traces.recorded import Piece, Recorded
from epd_proxy.loadgen.workload import Conversation, Traffic, Turn, media_part, text_part
from epd_proxy.wire.body import Json

_UNKNOWN_TOKENS = 32  # The text of a prompt whose length was not recorded.
_SHORTEST_SPAN = 0.001


@dataclass(frozen=True, kw_only=True)
class Replay(Traffic):
    """If a run needs more requests than the trace has, it repeats the trace with new content."""

    trace: Sequence[Recorded]

    @property
    def recorded_rate(self) -> float | None:
        """Requests a second, or None if the trace has no times."""
        if self.trace[0].at is None:
            return None
        if self.is_paced_by_delays:
            return max(self.requests - 1, 1) / self._span()
        starts = self._starts()
        gaps = max(len(starts) - 1, 1)
        return self.requests / len(starts) * gaps / max(starts[-1], _SHORTEST_SPAN)

    @property
    def is_paced_by_delays(self) -> bool:
        """Whether the sessions all begin early, so that their delays set the rate."""
        return self.trace[0].at is not None and self._span() > 2 * self._starts()[-1]

    def arrivals(self, rate: float, round_number: int) -> list[float]:
        starts = self._starts()
        if starts[-1] and (recorded := self.recorded_rate):
            return [start * recorded / rate for start in starts]
        if self.trace[0].at is not None and any(request.pause for request in self.trace):
            return starts  # The sessions begin together, and their pauses make the rate.
        return self._poisson(rate * len(starts) / self.requests, len(starts), round_number)

    def conversations(self, model: str, run: str) -> list[Conversation]:
        result: list[Conversation] = []
        current: dict[tuple[int, str | None], Conversation] = {}
        histories: dict[tuple[int, str | None], list[object]] = {}
        lengths: dict[str, int] = {}
        for number, (lap, request, begins) in enumerate(self._laps()):
            salt, session = f"{self.seed} {run} lap {lap}", (lap, request.session)
            messages = [*histories.get(session, ()), *request.messages]
            if request.shape:
                messages.append({"role": "user", "content": self._parts(request, salt, lengths)})
            if request.has_history:
                length = self.counts.words_for(request.output_tokens or self.max_tokens)
                answer = partial(words, [(f"{salt} answer {number}", length)])
                histories[session] = [*messages, {"role": "assistant", "content": answer}]
            if begins:
                current[session] = []
                result.append(current[session])
            body = self.body(model, messages, **_fields(request, salt))
            current[session].append(Turn(body, request.pause))
        return result

    def media_to_measure(self) -> Sequence[SyntheticMedia] | None:
        if not any(request.shape or request.has_history for request in self.trace):
            return None
        return [
            item for each in self.trace for item in each.shape if isinstance(item, SyntheticMedia)
        ]

    def _laps(self) -> Iterator[tuple[int, Recorded, bool]]:
        """Each request with its pass through the trace, and whether it waits for no other turn."""
        sessions = set()
        for number, request in enumerate(islice(cycle(self.trace), self.requests)):
            lap = number // len(self.trace)
            yield lap, request, request.at is not None or (lap, request.session) not in sessions
            sessions.add((lap, request.session))

    def _span(self) -> float:
        """When the last session would end, if replies took no time."""
        ends: dict[tuple[int, str | None], float] = {}
        starts = iter(self._starts())
        for lap, request, begins in self._laps():
            session = (lap, request.session)
            ends[session] = next(starts) if begins else ends[session] + request.pause
        return max(ends.values())

    def _starts(self) -> list[float]:
        times = [request.at for request in self.trace if request.at is not None] or [0]
        period = (times[-1] - times[0]) * len(times) / max(len(times) - 1, 1)
        return [
            lap * period + (request.at or 0) - times[0]
            for lap, request, begins in self._laps()
            if begins
        ]

    def _parts(self, request: Recorded, salt: str, lengths: dict[str, int]) -> list[Json]:
        self._divide_tokens(request, lengths)
        parts = []
        for is_text, group in groupby(request.shape, lambda item: isinstance(item, Piece)):
            if is_text:
                runs = [(f"{salt} {piece.key}", lengths[piece.key]) for piece in group]
                parts.append(text_part(partial(words, runs)))
            else:
                media = (item for item in group if isinstance(item, SyntheticMedia))
                parts += (media_part(item.modality, item.url(salt)) for item in media)
        return parts

    def _divide_tokens(self, request: Recorded, lengths: dict[str, int]) -> None:
        """Divides the remaining tokens among new pieces. Known pieces keep their shared text."""
        counts, new = self.counts, []
        left = (request.prompt_tokens or 0) - counts.template
        for item in request.shape:
            if isinstance(item, SyntheticMedia):
                left -= counts.of(item)
            elif item.key in lengths:
                left -= lengths[item.key] * counts.per_word
            else:
                new.append(item)
        left = _UNKNOWN_TOKENS if request.prompt_tokens is None else left
        weight = sum(piece.weight for piece in new)
        for piece in new:
            lengths[piece.key] = counts.words_for(left * piece.weight / weight)
            left, weight = left - lengths[piece.key] * counts.per_word, weight - piece.weight


def _fields(request: Recorded, salt: str) -> Json:
    fields = dict(request.fields)
    if request.output_tokens:
        fields = {"max_tokens": request.output_tokens, "ignore_eos": True, **fields}
    if request.messages:  # Real content cannot change from run to run, but its salt can.
        fields["cache_salt"] = sha256(f"{fields.get('cache_salt')} {salt}".encode()).hexdigest()
    return fields
