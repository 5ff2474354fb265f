"""A recording's requests, as endless traffic for trials at any rate.

A trial may need more requests than were recorded, so it repeats them in rounds. Identical prompts
would all hit the caches, and wholly new prompts would hide popular content. So content that many
users sent keeps its hash, while content that only one or two sent gets a new hash in each round.
"""

import math
from collections import Counter
from collections.abc import Iterable
from itertools import accumulate, pairwise
from statistics import fmean

from epd_proxy.planning.recording import Prompt, Recording, Served
from epd_proxy.tenants.directory import UNNAMED, Tenant
from epd_proxy.wire.apis import APIS
from epd_proxy.wire.media import Media
from epd_proxy.wire.prefix import Prefix
from epd_proxy.wire.request import Request

_HASH_MULTIPLIER = 0x9E3779B97F4A7C15
# A turn starts a new session if it comes more than 5 s after the last answer, or 20 s after the
# first turn. A trial would otherwise end before most turns were sent.
_PAUSE_SECONDS, _SESSION_SECONDS = 5, 20
_SURE_DEVIATIONS, _FEW_USERS = 2.5, 2
_NEIGHBOURS = 100  # The local rate is measured over this many arrivals on either side.


class Replayed(Request):
    """The fields of a request that the scheduler reads. Trials share it, and never change it."""

    tenant = Tenant(UNNAMED)

    def __init__(self, prompt: Prompt) -> None:
        super().__init__(APIS["/v1/chat/completions"], None, 0)
        self.prompt, self.is_stream = prompt, prompt.is_stream
        self.items = {_media(item.name): item for item in prompt.items}
        self.media = list(self.items)
        self.chain = _RecordedPrefix(self)

    def can_hand_off(self) -> bool:
        return True

    def client(self) -> int:
        return 0


class _RecordedPrefix(Prefix):
    __slots__ = ()

    def __init__(self, request: Replayed) -> None:
        pieces = request.prompt.pieces
        self.hashes = [key & 0xFFFFFFFF for key, _ in pieces]
        self.ends = [0, *(end for _, end in pieces)]
        self.tokens, self.sizes = request.prompt.tokens, (0, 0, 0, 0)
        in_piece = Counter(item.piece for item in request.items.values())
        self.media = [
            (at, media, (self.ends[at + 1] - self.ends[at]) / in_piece[at])
            for media, (_, _, at, _) in request.items.items()
        ]


def _media(name: int) -> Media:
    media = Media("", "image", "", {})
    media.uuid, media.data = f"{name * _HASH_MULTIPLIER % 2**64:016x}", b""
    return media


# One user's requests, each with the pause between the answer before it and its own arrival.
Session = list[tuple[float, Replayed]]


class TrialTraffic:
    def __init__(self, recording: Recording) -> None:
        requests = recording.requests
        prompts = [request.prompt for request in requests]
        before = _turns_before(prompts)
        for place, turn in before.items():
            prompts[place] = _continuing(prompts[place], requests[turn].prompt)
        self.prompts = _with_fewer_pieces(prompts)
        self._sessions = _sessions(requests, before)
        self._inner = {key for prompt in self.prompts for key, _ in prompt.pieces[:-1]}
        starts = [requests[session[0][1]].at for session in self._sessions]
        self._gaps = _at_a_steady_rate([after - before for before, after in pairwise(starts)])
        ages = (
            requests[place].at - start
            for start, session in zip(starts, self._sessions, strict=True)
            for _, place in session
        )
        self.mean_age = fmean(ages)  # How long after its session's start a request arrives.
        self._users = _count_users(self.prompts)
        self._made: dict[int, Session] = {}
        sizes = {
            key: end - start
            for prompt in self.prompts
            for (_, start), (key, end) in pairwise([(0, 0), *prompt.pieces])
        }
        self.new_tokens = sum(sizes.values())  # A token that several prompts share counts once.
        once, twice = (sum(sizes[k] for k in self._inner if self._users[k] == n) for n in (1, 2))
        # This is Chao's estimate of how many unseen things there are for each that was seen once.
        is_finite = twice and _new_content_dwindles(self.prompts)
        self._variants = 1 + once / (2 * twice) if is_finite else math.inf
        # If new content never runs out, content that two users share is short-lived too.
        self._max_users_to_rename = 1 if is_finite else _FEW_USERS

    @property
    def has_finite_catalogue(self) -> bool:
        """Whether faster traffic is taken to find more of its prompts and media cached."""
        return self._variants < math.inf

    def arrivals(self, count: int, rate: float, skipped: float) -> list[tuple[float, Session]]:
        """Sessions with `count` requests in all. `skipped` is a fraction of the recording."""
        number, sessions, gaps = round(skipped * len(self._sessions)), list[Session](), [0.0]
        left = count
        while left > 0:
            sessions.append(self._session(number))
            gaps.append(self._gaps[number % len(self._gaps)])
            number, left = number + 1, left - len(sessions[-1])
        scale = (count - left) / rate / sum(gaps)
        return list(zip((at * scale for at in accumulate(gaps)), sessions, strict=False))

    def _session(self, number: int) -> Session:
        if number not in self._made:
            round_, place = divmod(number, len(self._sessions))
            self._made[number] = [
                (pause, Replayed(self._renamed(self.prompts[turn], round_)))
                for pause, turn in self._sessions[place]
            ]
        return self._made[number]

    def _renamed(self, prompt: Prompt, round_: int) -> Prompt:
        if not round_:
            return prompt
        users = self._users
        own = next((key for key, _ in prompt.pieces if users[key] == 1), None)
        name = round_
        if own is not None and self.has_finite_catalogue:
            name = int(hash((own, round_)) * _HASH_MULTIPLIER % 2**64 / 2**64 * self._variants)

        def renamed(key: int, name: int) -> int:
            return hash((key, name)) if name and users[key] <= self._max_users_to_rename else key

        # Even a second user of a document asks a question of their own.
        pieces = [
            (renamed(k, name if k in self._inner else -round_ - 1), e) for k, e in prompt.pieces
        ]
        items = tuple(item._replace(name=renamed(item.name, name)) for item in prompt.items)
        return prompt._replace(pieces=pieces, items=items)


def _turns_before(prompts: list[Prompt]) -> dict[int, int]:
    """Maps each turn's index to its previous turn's: a shorter prompt whose end it continues."""
    before: dict[int, int] = {}
    last_pieces: dict[int, int] = {}
    seen: set[int] = set()
    for place, prompt in enumerate(prompts):
        keys = [key for key, _ in prompt.pieces]
        turn = next((last_pieces[key] for key in reversed(keys) if key in last_pieces), place)
        if len(keys) > len(prompts[turn].pieces):
            before[place] = turn
            for key, _ in prompts[turn].pieces[-2:]:
                last_pieces.pop(key, None)
        last_pieces |= {key: place for key in keys[-2:] if key not in seen}
        seen.update(keys)
    return before


def _continuing(prompt: Prompt, before: Prompt) -> Prompt:
    """Adds the previous turn's last piece, which the prompt repeats but the log cannot match."""
    at, last = len(before.pieces) - 1, before.pieces[-1]
    if (
        last[0] == prompt.pieces[at][0]
        or not prompt.pieces[at - 1][1] < last[1] < prompt.pieces[at][1]
    ):
        return prompt
    items = tuple(item._replace(piece=item.piece + (item.piece >= at)) for item in prompt.items)
    return prompt._replace(pieces=[*prompt.pieces[:at], last, *prompt.pieces[at:]], items=items)


def _sessions(requests: list[Served], before: dict[int, int]) -> list[list[tuple[float, int]]]:
    """Each session lists its requests as (pause, index)."""
    sessions: list[list[tuple[float, int]]] = []
    by_last: dict[int, list[tuple[float, int]]] = {}
    for place, request in enumerate(requests):
        turn = before.get(place, place)
        session, pause = by_last.pop(turn, []), request.at - requests[turn].end
        age = request.at - requests[session[0][1]].at if session else math.inf
        if not (0 <= pause <= _PAUSE_SECONDS and age <= _SESSION_SECONDS):
            session, pause = [], 0
            sessions.append(session)
        session.append((pause, place))
        by_last[place] = session
    return sessions


def _at_a_steady_rate(gaps: list[float]) -> list[float]:
    """Keeps the bursts, and takes out long silences and the slow changes of a day."""
    if not gaps:
        return [1]
    longest = sorted(gaps)[int((len(gaps) - 1) * 0.99)]
    gaps = [min(gap, longest) + 1e-6 for gap in gaps]
    sums = [0, *accumulate(gaps)]
    bounds = ((max(n - _NEIGHBOURS, 0), min(n + _NEIGHBOURS, len(gaps))) for n in range(len(gaps)))
    return [gap * (b - a) / (sums[b] - sums[a]) for gap, (a, b) in zip(gaps, bounds, strict=True)]


def _new_content_dwindles(prompts: list[Prompt]) -> bool:
    """Whether new content is clearly rarer in the second half. Mere repeats do not show that."""
    seen: set[int] = set()
    is_new = []
    for prompt in prompts:
        keys = {key for key, _ in prompt.pieces[:-1]} | {item.name for item in prompt.items}
        is_new.append(not keys <= seen)
        seen |= keys
    half, mean = len(is_new) // 2, fmean(is_new)
    fall = fmean(is_new[:half]) - fmean(is_new[half:]) if half else 0
    return fall > _SURE_DEVIATIONS * math.sqrt(2 * mean * (1 - mean) / (half or 1))


def _count_users(prompts: Iterable[Prompt]) -> Counter[int]:
    """Counts each key's users. A prompt longer than the key's last is the same user's turn."""
    users: Counter[int] = Counter()
    lengths: dict[int, float] = {}
    for prompt in prompts:
        length = len(prompt.pieces)
        for key in {key for key, _ in prompt.pieces} | {item.name for item in prompt.items}:
            users[key] += length <= lengths.get(key, math.inf)
            lengths[key] = length
    return users


def _with_fewer_pieces(prompts: list[Prompt]) -> list[Prompt]:
    """Joins the pieces that always come together, which makes trials several times as fast."""
    followers: dict[int, int] = {}
    needed: set[int] = set()
    for prompt in prompts:
        keys = [key for key, _ in prompt.pieces]
        needed.update(
            key for key, then in pairwise(keys) if followers.setdefault(key, then) != then
        )
        needed.update(keys[-2:], *(keys[max(i.piece - 1, 0) : i.piece + 1] for i in prompt.items))
    shorter = []
    for prompt in prompts:
        kept = [at for at, (key, _) in enumerate(prompt.pieces) if key in needed]
        items = tuple(item._replace(piece=kept.index(item.piece)) for item in prompt.items)
        shorter.append(prompt._replace(pieces=[prompt.pieces[at] for at in kept], items=items))
    return shorter
