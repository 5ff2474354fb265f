"""Finds the requests that continue from what a client has, with the most exact one first.

Workers make tokens before they send the text: they keep back half a character, and whatever might
begin a stop string or a marker. A resume point lies before all that, so it is generated again.
"""

import os
import re
from array import array
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace

from epd_proxy.pipeline.resume.tokenizer import Tokenizer
from epd_proxy.wire.body import Json
from epd_proxy.wire.request import JsonRequest, Request
from epd_proxy.wire.resume.stitcher import ResumePoint
from epd_proxy.wire.resume.transcript import Obstacle, Transcript

_TAIL = 32  # This many characters or tokens are enough to recognise a position.
_MAX_STEPS_BACK = 512
_LAST_WORD = re.compile(r"(?<=\S)\s+\S{0,24}\Z|.\Z", re.DOTALL)
_CONTINUED = {"continue_final_message": True, "add_generation_prompt": False}


async def continuations(
    request: Request, said: Transcript, tokenizer: Tokenizer
) -> AsyncIterator[tuple[Request, ResumePoint]]:
    if said.default_penalties:
        defaults = await tokenizer.default_sampling()
        if any(map(defaults.get, said.default_penalties)):
            said.give_up(Obstacle.PENALTIES)
            return
    chats = said.as_chats(request)
    if not said.prompt_ids and (text := said.text_prompt(request)):
        if not (prompt := await tokenizer.ids(text, is_prompt=True)):
            return
        said.prompt_ids = array("I", prompt)
    ids = said.ids.tolist()
    if said.content and not (ids or chats):
        ids = await tokenizer.ids(said.content) or []
    if ids:
        async for point in _token_points(ids, said, tokenizer):
            takes_ids = not chats or tokenizer.takes_prompt_ids()
            if takes_ids and _has_room(said, point) and (made := said.with_ids(request, point)):
                yield made, replace(point, prompt_end=(point.ids or ())[-_TAIL:])
            for chat in chats:
                if way := await _by_text(chat, point, said, tokenizer):
                    yield way
        return
    for chat in chats:
        for point in await _text_points(chat.tree, said, tokenizer):
            if way := await _by_text(chat, point, said, tokenizer):
                yield way


def _has_room(said: Transcript, point: ResumePoint) -> bool:
    return said.limit is None or point.tokens < said.limit


async def _token_points(
    ids: list[int], said: Transcript, tokenizer: Tokenizer
) -> AsyncIterator[ResumePoint]:
    whole = await tokenizer.text(ids) if said.shows_text or said.stops else None
    sent = None if whole is None else _sent(whole, said) if said.shows_text else len(whole)
    if whole is None or sent is None:
        # Without stops or reasoning no text is kept back, so all the ids can be used.
        text = said.content if whole is None else whole
        if not (said.stops or said.reasoning) and len(text) >= len(said.content):
            yield ResumePoint(ids, text, len(ids))
        return
    # A worker looks for stop strings only in what it has written itself.
    end = min(sent, len(whole) - _begun_stop(whole, said.stops))
    # Some templates drop the white space at the end of a message.
    for limit in dict.fromkeys((end, len(whole[:end].rstrip()))):
        if (cut := await _longest_start(ids, whole, limit, tokenizer)) is None:
            return
        count, text = cut
        again = whole[len(text) : sent] if said.shows_text else ""
        yield ResumePoint(ids[:count], text, count, again, ids[count:] if said.shows_tokens else ())
        # A sampler may choose other tokens this time, so also try forcing the client's text.
        if again and limit == sent and not said.shows_tokens:
            forced = [*ids[:count], *(await tokenizer.ids(again) or ())]
            if await tokenizer.text(forced) == whole[:sent]:
                yield ResumePoint(forced, whole[:sent], len(forced))


def _sent(whole: str, said: Transcript) -> int | None:
    """How much of the tokens' text the client has, or None if that is unclear."""
    spoken, start = said.content or said.reasoning, 0
    if said.content and (reasoning := said.reasoning.strip()):
        start = whole.find(reasoning) + len(reasoning) if reasoning in whole else 0
    elif whole.startswith(spoken):
        return len(spoken)
    if spoken and not said.stops and whole.endswith(spoken):
        return len(whole)
    # Some tokenizers drop a leading space. An ambiguous match counts as no match.
    for end in filter(None, (spoken, spoken.removeprefix(" "), spoken[-_TAIL:])):
        if (at := whole.find(end, start)) >= 0:
            return at + len(end) if whole.find(end, at + 1) < 0 else None
    return None


def _begun_stop(text: str, stops: Sequence[str]) -> int:
    """How many characters at the end could be the start of a stop string."""
    starts = (stop[:size] for stop in stops for size in range(1, min(len(stop), _MAX_STEPS_BACK)))
    return max(map(len, filter(text.endswith, starts)), default=0)


async def _longest_start(
    ids: list[int], whole: str, limit: int, tokenizer: Tokenizer
) -> tuple[int, str] | None:
    """The longest run of leading tokens that is whole characters within `limit`, and its text."""
    count, text = len(ids), whole
    for step in range(_TAIL):
        if len(text) <= limit and whole.startswith(text) and not text.endswith("\ufffd"):
            return count, text
        # Only a tool call keeps much text back, and steps over that need not be exact.
        count -= max(1, min((len(text) - limit) // _TAIL * 2, count)) + step // 24
        if count < 0 or (shorter := await tokenizer.text(ids[:count])) is None:
            break
        text = shorter
    return None


async def _text_points(chat: Json, said: Transcript, tokenizer: Tokenizer) -> list[ResumePoint]:
    if (text := await _with_markers(chat, said, tokenizer)) is None:
        return []
    whole = ResumePoint(None, text, 0)
    last = _LAST_WORD.search((said.content or said.reasoning)[-_TAIL:])
    if last is None or said.shows_tokens or not text.endswith(last[0]):
        return [whole]
    shorter = ResumePoint(None, text.removesuffix(last[0]), 0, last[0])
    # With stop strings the text may end within a token, and a model continues badly from there.
    return [shorter, whole] if said.stops else [whole, shorter]


async def _with_markers(chat: Json, said: Transcript, tokenizer: Tokenizer) -> str | None:
    """The answer as the model wrote it, with the template's markers round the reasoning."""
    if not said.reasoning:
        return said.content
    reasoning, content = os.urandom(8).hex(), os.urandom(8).hex()
    answer = {"role": "assistant", "reasoning": reasoning, "content": content}
    answered = chat | {"messages": [*chat["messages"], answer], "add_generation_prompt": False}
    before, after = [await _rendered(each, tokenizer) for each in (chat, answered)]
    if not (before and after and after.startswith(before)):
        return None
    if not (found := re.match(f"(.*){reasoning}(.*){content}", after[len(before) :], re.DOTALL)):
        return None
    # A parser may or may not have passed on the white space beside a marker.
    opening, closing = found.groups()
    if not said.content:
        return opening + said.reasoning.lstrip()
    return opening + said.reasoning.strip() + closing + said.content.lstrip()


async def _rendered(chat: Json, tokenizer: Tokenizer) -> str | None:
    return await tokenizer.text(ids) if (ids := await tokenizer.prompt(chat)) else None


async def _by_text(
    chat: JsonRequest, point: ResumePoint, said: Transcript, tokenizer: Tokenizer
) -> tuple[Request, ResumePoint] | None:
    """A chat whose prompt is the original plus the point's text, if the template allows one."""
    tree = chat.tree
    if not (first := await tokenizer.prompt(tree)):
        return None
    async for messages in _continued_messages(tree, point.text, first, tokenizer):
        longer = tree | {"messages": messages} | (_CONTINUED if point.text else {})
        if not (ids := await tokenizer.prompt(longer)):
            continue
        # The last tokens of the first prompt may merge with the answer's.
        start = max(len(first) - _TAIL, 0)
        if ids != [*first, *(point.ids or ())] or (point.ids is None and point.text):
            before, after = [await tokenizer.text(each[start:]) for each in (first, ids)]
            if ids[:start] != first[:start] or before is None or after != before + point.text:
                continue
        added = len(ids) - len(first)
        tokens = added if point.ids is None else point.tokens
        point = replace(
            point, tokens=tokens, added_tokens=added, prompt_end=ids[len(first) :][-_TAIL:]
        )
        if not _has_room(said, point):
            break
        return chat.translated(chat.api, said.lowered(longer, point)), point
    return None


async def _continued_messages(
    chat: Json, text: str, first: list[int], tokenizer: Tokenizer
) -> AsyncIterator[list[Json]]:
    """Yields lists of messages that may render to a prompt which ends in the answer's text."""
    messages = chat["messages"]
    if not text:
        yield messages
        return
    if not chat.get("continue_final_message"):
        # Some templates write the space that a model's first token has.
        for content in dict.fromkeys((text, text.removeprefix(" "))):
            yield [*messages, {"role": "assistant", "content": content}]
    # Reasoning templates rewrite an assistant's message, but never the message before it. So that
    # one gets all the rest as text: its own end, the answer's heading and the answer.
    if not (
        cut := await tokenizer.prompt(chat | {"messages": _extended(messages, ".")} | _CONTINUED)
    ):
        return
    start = max(min(len(first), len(cut)) - _TAIL, 0)
    whole, part = [await tokenizer.text(each[start:]) for each in (first, cut)]
    if whole and part and whole.startswith(part[:-1]):
        yield _extended(messages, whole[len(part) - 1 :] + text)


def _extended(messages: list[Json], text: str) -> list[Json]:
    match content := messages[-1].get("content") or "":
        case str():
            content += text
        case [*parts, {"type": "text", "text": str(last)}]:
            content = [*parts, {"type": "text", "text": last + text}]
        case list():
            content = [*content, {"type": "text", "text": text}]
    return [*messages[:-1], messages[-1] | {"content": content}]
