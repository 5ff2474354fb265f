"""The simulated model. Its state is a prompt's hash and the number of letters answered so far."""

import math
import random
from dataclasses import replace
from string import ascii_lowercase

from blake3 import blake3

from .job import AnswerPrefixTokens, Feature, Job, Prompt, Result, digest

_LETTERS = bytes(ord("a") + byte % 26 for byte in range(256))
# At most this many letters before an answer's prefix may belong to the prompt itself.
_MAX_OWN_LETTERS = 64


def letters(state: str, count: int) -> str:
    seed, _, said = state.partition(":")
    return blake3(seed.encode()).digest(count, seek=int(said or 0)).translate(_LETTERS).decode()


def logprobs(
    state: str, count: int, noise: float, noise_seeds: list[int]
) -> list[dict[str, float]]:
    """The likeliest letter comes first. Each seed adds its own noise, as each batch does."""
    sources, found = [random.Random(seed) for seed in noise_seeds], []
    for position, letter in enumerate(letters(state, count)):
        rng = random.Random(f"{state} {position}")
        logits = {each: 3 * rng.random() for each in ascii_lowercase} | {letter: 4}
        logits = {k: v + sum(s.gauss(0, noise) for s in sources) for k, v in logits.items()}
        total = math.log(sum(map(math.exp, logits.values())))
        found.append({k: logits[k] - total for k in sorted(logits, key=lambda k: -logits[k])})
    return found


def state_after(prompt: Prompt, contents: list[str | None]) -> str:
    """A prompt that ends in the start of its own answer gets the rest, as from a real model."""
    if not (prompt and isinstance(prefix := prompt[-1], AnswerPrefixTokens)):
        return digest(prompt_hash(prompt), contents)
    *start, _ = prompt
    last = start.pop() if start and isinstance(start[-1], bytes) else None
    for own in (*range(min(len(prefix), _MAX_OWN_LETTERS)), len(prefix)):
        text = (last if isinstance(last, bytes) else b"") + prefix[:own]
        pieces = start if last is None and not own else [*start, text]
        seed, said = digest(prompt_hash(pieces), contents), len(prefix) - own
        if letters(seed, said).encode() == prefix[own:]:
            break
    return f"{seed}:{said}"


def prompt_hash(prompt: Prompt) -> str:
    """Hashes the text and the placeholders, which is all a worker knows without embeddings."""
    hasher = blake3()
    for piece in prompt:
        if isinstance(piece, Feature):
            values = {key: list(map(float, value)) for key, value in piece.metadata.items()}
            piece = digest(piece.modality, values).encode()
        hasher.update(piece + b"\n")
    return hasher.hexdigest()


def stopped(result: Result, job: Job) -> Result:
    """The answer up to its first stop string."""
    stops, text = [stop for stop in job.stops if isinstance(stop, str) and stop], result.choices[0]
    if not stops:
        return result
    result = replace(result, withheld=max(map(len, stops)) - 1)
    places = ((text.find(stop, max(job.min_tokens + 1 - len(stop), 0)), stop) for stop in stops)
    if not (ends := [(at + len(stop), stop) for at, stop in places if at >= 0]):
        return result
    end, stop = min(ends)
    choices = [choice[:end] for choice in result.choices]
    return replace(result, choices=choices, finish_reason="stop", stop=stop)
