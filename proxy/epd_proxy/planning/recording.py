"""The requests of a log's busiest stretch, and how each was served. Times are in seconds."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import accumulate, islice, takewhile
from pathlib import Path
from typing import NamedTuple
from zlib import crc32

from epd_proxy.config.schema import STAGES
from epd_proxy.errors import ConfigError
from epd_proxy.loadgen.request_log import read_log
from epd_proxy.planning.layouts import Layout
from epd_proxy.testing.batching import Pieces
from epd_proxy.wire.body import Json
from epd_proxy.wire.prefix import USUAL_TOKENS

STRETCH_REQUESTS = 4000  # Only one stretch is kept, which bounds the memory for any log.
_LEAST_OF_A_TENANT = 30
# These stand in for what a line of version 1 lacks.
_TEXT_TOKENS, _PIXELS_PER_BYTE, _TOKEN_MS = 256, 3, 30
_GUESSES = (
    "So the lengths of prompts and answers are guessed, and nothing is taken to repeat. "
    "The figures are rough; record a new log with this release."
)


class Item(NamedTuple):
    name: int
    pixels: int  # For a video or a sound, this is an estimate from its size.
    piece: int
    is_picture: bool = True

    @property
    def tokens(self) -> float:
        """The item's size in units of 32 x 32 pixels. A real model's token count may differ."""
        return self.pixels * USUAL_TOKENS[2]

    @property
    def pairs(self) -> float:
        """The token pairs that attention compares. A clip's frames attend only to themselves."""
        return self.tokens**2 * self.is_picture


class Prompt(NamedTuple):
    tokens: int
    output: int  # The tokens of its answer.
    pieces: Pieces
    items: tuple[Item, ...] = ()
    is_stream: bool = True


class Call(NamedTuple):
    stage: str
    worker: str
    start: float
    end: float  # When its first token came, or its whole reply if that is not streamed.
    items: tuple[Item, ...] = ()  # The items that this worker had to encode itself.


@dataclass(slots=True)
class Served:
    prompt: Prompt
    at: float
    calls: list[Call] = field(default_factory=list)
    first: float = 0  # When the first token came. A log shows this only for a stream.
    end: float = 0
    cached: int = 0  # The prompt tokens that the worker reported as cached.
    tenant: str | None = None

    @property
    def ttft(self) -> float:
        return self.first - self.at

    @property
    def tpot(self) -> float:
        return (self.end - self.first) / max(self.prompt.output - 1, 1)


@dataclass
class Recording:
    requests: list[Served]  # In the order of their arrival.
    in_log: int = 0  # The number of usable requests in the whole log.
    stored: frozenset[int] = frozenset()  # The items that were encoded before the stretch began.
    cache_tokens: int | None = None  # The size of a worker's KV cache, if known; 0 for no caching.
    has_bypassed: bool = False
    has_held: bool = False
    notes: list[str] = field(default_factory=list)

    @property
    def is_guessed(self) -> bool:
        return _GUESSES in self.notes

    @property
    def seconds(self) -> float:
        return max(self.requests[-1].at - self.requests[0].at, 0.001)

    @property
    def rate(self) -> float:
        return max(len(self.requests) - 1, 1) / self.seconds

    def of_tenant(self, name: str) -> "Recording":
        own = [each for each in self.requests if each.tenant == name]
        if len(own) < _LEAST_OF_A_TENANT:
            counts = Counter(each.tenant for each in self.requests if each.tenant).most_common(10)
            others = ", ".join(f"{tenant} ({count:,})" for tenant, count in counts) or "no tenant"
            raise ConfigError(
                f"--tenant: a plan needs {_LEAST_OF_A_TENANT} requests of {name}, and the log's "
                f"busiest stretch has {others}. Give a part of the log in which it is busier."
            )
        return replace(self, requests=own)

    def layout(self) -> Layout:
        """The most workers that were in use at one time, since workers may be replaced."""
        times: dict[tuple[str, str], list[float]] = defaultdict(list)
        for call in (call for request in self.requests for call in request.calls):
            times[call.stage, call.worker] += (call.start, call.end)
        spans = [(stage, min(each), max(each)) for (stage, _), each in times.items()]
        return Layout(*(most_at_once(s[1:] for s in spans if s[0] == stage) for stage in STAGES))


def most_at_once(spans: Iterable[tuple[float, float]]) -> int:
    changes = sorted(change for start, end in spans for change in ((start, 0), (end, 1)))
    return max(accumulate(1 - 2 * is_end for _, is_end in changes), default=0)


def read_recording(path: Path, fleet: str | None) -> Recording:
    """Without `fleet`, this reads the fleet of the first request that was served."""
    notes: list[str] = []
    lines = _served_lines(read_log(path, notes), fleet, notes)
    stretch = latest = list(islice(lines, STRETCH_REQUESTS))
    count = len(stretch)
    if not count:
        where = f" by fleet {fleet}" if fleet else ""
        raise ConfigError(f"{path} holds no request that was answered{where}. {' '.join(notes)}")
    while more := list(islice(lines, STRETCH_REQUESTS // 4)):
        count, latest = count + len(more), latest[len(more) :] + more
        stretch = min(stretch, latest, key=_duration)
    stretch.sort(key=lambda line: line["time"])
    if any(line["tokens"] is None for line in stretch):
        notes.append(_GUESSES)
    elif sum(line["tokens"]["estimated"] for line in stretch) > len(stretch) / 2:
        notes.append("Most token counts are estimates, since the workers reported no usage.")
    ends: dict[int, int] = {}  # A piece must end at the same token in every prompt that has it.
    requests = [_served(line, stretch[0]["time"], ends) for line in stretch]
    outcomes: dict[int, str] = {}
    for line, request in zip(stretch, requests, strict=True):
        for item, entry in zip(request.prompt.items, line["items"], strict=False):
            outcomes.setdefault(item.name, entry["outcome"])
    sizes = [line["kv_cache_tokens"] for line in stretch if line["kv_cache_tokens"] is not None]
    return Recording(
        requests,
        count,
        frozenset(name for name, outcome in outcomes.items() if outcome == "cached"),
        min(sizes, default=None),
        any(line.get("bypassed") for line in stretch),
        any("hold" in line["stages_ms"] for line in stretch),
        notes,
    )


def _duration(lines: list[Json]) -> float:
    """Measures between end times, because the log is in the order in which requests ended."""
    first, last = (line["time"] + line["ms"] / 1000 for line in (lines[0], lines[-1]))
    return float(abs(last - first))


def _served_lines(lines: Iterator[Json], fleet: str | None, notes: list[str]) -> Iterator[Json]:
    fleets: Counter[str] = Counter()
    unserved = 0
    for line in lines:
        is_answered = line["first_token_ms"] is not None and "decode" in line["workers"]
        if line["format_version"] > 1:
            is_answered &= any(
                (c["stage"], c["outcome"]) == ("decode", "ok") for c in line["calls"]
            )
        fleet = fleet or (line["fleet"] if is_answered else None)
        if line["fleet"] != fleet and is_answered:
            fleets[line["fleet"]] += 1
        elif not is_answered:
            unserved += line["fleet"] in (None, fleet)
        elif line["format_version"] == 1 or (line["tokens"] and line["tokens"]["output"]):
            yield line
    if fleets:
        others = ", ".join(f"{name} ({count:,})" for name, count in fleets.most_common(5))
        notes.append(f"The requests of other fleets were left out: {others}. See --fleet.")
    if unserved:
        notes.append(f"{unserved:,} of the requests got no answer, and were left out.")


def _served(line: Json, began: float, known: dict[int, int]) -> Served:
    if line["tokens"] is None:
        line = _with_guesses(line)
    at, prompt = line["time"] - began, _prompt(line, known)
    # Of several calls to one worker, the last is kept.
    calls = {(each["stage"], each["worker"]): each for each in line["calls"]}
    consumer = "prefill" if "prefill" in line["workers"] else "decode"
    # `items` is empty when the encoders were bypassed, and otherwise in the prompt's order.
    encoders = [e.get("encoder") if e["outcome"] == "encoded" else None for e in line["items"]]
    served = Served(prompt, at, [], at + line["first_token_ms"] / 1000, at + line["ms"] / 1000)
    for (stage, worker), call in calls.items():
        if call["outcome"] == "ok" and stage in STAGES:
            items = prompt.items if stage == consumer and not encoders else ()
            if stage == "encode":
                pairs = zip(prompt.items, encoders, strict=False)
                items = tuple(item for item, encoder in pairs if encoder == worker)
            start = at + call["start_ms"] / 1000
            served.calls.append(Call(stage, worker, start, start + call["ms"] / 1000, items))
    served.cached = min(line["tokens"]["cached"], prompt.tokens)
    served.tenant = line.get("tenant")
    return served


def _pieces(line: Json, tokens: int, known: dict[int, int]) -> Pieces:
    """The log's piece lengths are estimates, so new pieces are scaled to the worker's count."""
    chain = line["prefix"] or [(f"{line['time']} {line['ms']}", tokens)]
    keys = [_key(name) for name, _ in chain]
    estimates = [0, *accumulate((end for _, end in chain), max)]
    pieces = [(k, known[k]) for k in takewhile(lambda k: known.get(k, tokens) < tokens, keys[:-1])]
    start, since = pieces[-1][1] if pieces else 0, estimates[len(pieces)]
    scale = (tokens - start) / (estimates[-1] - since or 1)
    for key, end in zip(keys[len(pieces) :], estimates[len(pieces) + 1 :], strict=True):
        pieces.append((key, start + round((end - since) * scale)))
        known.setdefault(*pieces[-1])
    return pieces


def _prompt(line: Json, known: dict[int, int]) -> Prompt:
    pieces = _pieces(line, tokens := max(line["tokens"]["prompt"], 1), known)
    items = tuple(
        Item(
            _key(e["hash"]), e["pixels"], min(e["piece"], len(pieces) - 1), e["modality"] == "image"
        )
        for e in line["inputs"]
    )
    return Prompt(tokens, line["tokens"]["output"], pieces, items, bool(line["stream"]))


def _key(name: str) -> int:
    """Python's own hash of a text differs between runs, and a plan should not."""
    data = name.encode(errors="replace")
    return crc32(data) << 28 ^ crc32(data[::-1])


def _with_guesses(line: Json) -> Json:
    """A line of version 1 in the form of version 2."""
    stages, streamed = line["stages_ms"], max(line["ms"] - line["first_token_ms"], 0)
    inputs = [
        {"hash": f"{line['time']} {place}", "pixels": item["bytes"] * _PIXELS_PER_BYTE}
        | {"modality": "image", "piece": 0}
        for place, item in enumerate(line["items"])
    ]
    media_tokens = sum(item["bytes"] for item in line["items"]) * _PIXELS_PER_BYTE * USUAL_TOKENS[2]
    is_stream = streamed > _TOKEN_MS
    output = (streamed if is_stream else stages.get("decode", 0)) / _TOKEN_MS
    prompt = round(line["estimated_tokens"] or _TEXT_TOKENS + media_tokens)
    workers = [("encode", str(item["encoder"])) for item in line["items"] if item.get("encoder")]
    workers += [each for each in line["workers"].items() if each[0] in STAGES]
    calls = []
    for stage, worker in workers:
        since = sum(stages.get(later, 0) for later in STAGES[STAGES.index(stage) :])
        start = max(line["first_token_ms"] - since, 0)
        times = {"start_ms": start, "ms": stages.get(stage, 0)}
        calls.append({"stage": stage, "worker": worker, "outcome": "ok", **times})
    tokens = {"prompt": prompt, "cached": 0, "output": round(output) + 1}
    return line | {"tokens": tokens, "inputs": inputs, "calls": calls, "stream": is_stream}
