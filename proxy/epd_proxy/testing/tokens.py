"""The tokenizer. A token id is up to four bytes of text, so a letter's id is its ASCII code."""

from string import ascii_lowercase
from typing import Annotated

from pydantic import Field

from .job import AnswerPrefix, AnswerPrefixTokens, Feature, Prompt, digest

TOKEN_BYTES = 4
PLACEHOLDER = 0
Token = Annotated[int, Field(ge=0, lt=256**TOKEN_BYTES)]


def prompt_length(prompt: Prompt) -> int:
    return sum(map(_length, prompt))


def _length(piece: bytes | Feature) -> int:
    if isinstance(piece, AnswerPrefixTokens):
        return len(piece)
    return piece.tokens if isinstance(piece, Feature) else -(-len(piece) // TOKEN_BYTES)


def token_bytes(piece: bytes | Feature) -> bytes:
    """Returns the tokens for the prefix cache, where each identifier has its own placeholder."""
    if isinstance(piece, Feature):
        return bytes.fromhex(digest(piece.identifier))[:TOKEN_BYTES] * piece.tokens
    return piece.ljust(_length(piece) * TOKEN_BYTES)


def tokenize(prompt: Prompt) -> list[int]:
    ids: list[int] = []
    for piece in prompt:
        if isinstance(piece, AnswerPrefixTokens):
            ids += piece
        elif isinstance(piece, bytes):
            starts = range(0, len(piece), TOKEN_BYTES)
            ids += (int.from_bytes(piece[at : at + TOKEN_BYTES], "little") for at in starts)
        else:
            ids += [PLACEHOLDER] * piece.tokens
    return ids


def detokenize(ids: list[int]) -> str:
    data = b"".join(token.to_bytes(TOKEN_BYTES, "little").rstrip(b"\0") for token in ids)
    return data.decode(errors="replace")


def from_ids(ids: list[int]) -> list[str]:
    """A prompt's parts. Any ids of single letters at its end may be the start of the answer."""
    end = len(ids)
    while end and ord("a") <= ids[end - 1] <= ord("z"):
        end -= 1
    return [detokenize(ids[:end]), *([AnswerPrefix(detokenize(ids[end:]))] if ids[end:] else [])]


def continued(text: str) -> list[str]:
    """The parts of a message that the model is asked to go on with."""
    start = text.rstrip(ascii_lowercase)
    return [part for part in (start, AnswerPrefix(text[len(start) :])) if part]
