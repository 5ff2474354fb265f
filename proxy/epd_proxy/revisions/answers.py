"""Whether two answers come from the same weights, although GPUs add noise to every answer."""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import combinations
from statistics import fmean

from epd_proxy.wire.body import Json

# The log probabilities of the likeliest first tokens. Tokens that are spelled alike are numbered.
Answer = dict[tuple[str, int], float]

TOP_TOKENS = 20  # The most that vLLM gives by default.
MOST_SAMPLES = 5
_LEAST_TOLERANCE = 1e-3
_MOST_TOLERANCE = 1  # Otherwise a worker that answers at random would agree with all the others.
_NOISE_FACTOR = 3
# In 16 bits, a model's largest logits are multiples of one of these.
_ROUNDING_STEPS = [2.0**-power for power in range(3, 10)]
_LEAST_VALUES = 5  # Fewer could be multiples of a step by chance.
_LOWEST_LOGPROB = -100  # Workers write -9999 for a token that is ruled out.


def read_answer(reply: Json) -> Answer | None:
    match reply:
        case {"choices": [{"logprobs": {"content": [dict(first), *_]}}, *_]}:
            listed = first.get("top_logprobs")
        case _:
            return None
    answer: Answer = {}
    seen: Counter[str] = Counter()
    for entry in listed[:TOP_TOKENS] if isinstance(listed, list) and listed else [first]:
        match entry:
            case {"token": str(token), "logprob": int(value) | float(value)} if (
                -math.inf < value < 2**63
            ):
                seen[token] += 1
                answer[token, seen[token]] = max(value, _LOWEST_LOGPROB)
    return answer or None


def distance(one: Answer, other: Answer) -> float:
    """The mean gap in log probability. A missing token is at most as likely as a list's last."""
    if one.keys().isdisjoint(other):
        return math.inf
    gaps = [abs(value - other[token]) for token, value in one.items() if token in other]
    for has, lacks in ((one, other), (other, one)):
        last = min(lacks.values())
        gaps += [max(value - last, 0) for token, value in has.items() if token not in lacks]
    return fmean(gaps)


def agrees(samples: Sequence[Answer], reference: Answer) -> bool:
    """Whether any sample is within noise of `reference`. The samples' spread shows the noise."""
    return min(distance(sample, reference) for sample in samples) <= tolerance(samples)


def tolerance(samples: Sequence[Answer]) -> float:
    noise = max((distance(*pair) for pair in combinations(samples, 2)), default=0)
    # An idle GPU repeats itself exactly, but another kind of GPU still rounds differently.
    least = max(_rounding_step(samples[0]), _LEAST_TOLERANCE)
    return min(max(_NOISE_FACTOR * noise, least), _MOST_TOLERANCE)


def typical(samples: Sequence[Answer]) -> Answer:
    return min(samples, key=lambda one: sum(min(distance(one, each), 1) for each in samples))


def _rounding_step(answer: Answer) -> float:
    """The step to which the model rounds its logits, as the log probabilities' gaps show it."""
    top = max(answer.values())
    gaps = {top - value for value in answer.values()}
    for step in _ROUNDING_STEPS if len(gaps) >= _LEAST_VALUES else ():
        if all(abs(math.remainder(gap, step)) < 2e-5 for gap in gaps):
            return step
    return 0
