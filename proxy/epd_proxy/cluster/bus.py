"""One member's end of the bus: typed messages to all, and questions to some."""

import asyncio
import contextlib
import enum
import itertools
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Collection
from functools import partial
from types import CoroutineType
from typing import Any, Generic, NamedTuple, TypeVar

from msgspec import DecodeError, Raw, Struct, msgpack
from pydantic import BaseModel

log = logging.getLogger(__name__)

VERSION = 1  # A frame's first byte. The second is its reach.
MAX_FRAME_BYTES = 16 * 2**20
_MOST_ANSWERING = 1024

Body = TypeVar("Body")
Answer = TypeVar("Answer")


class Reach(enum.IntEnum):
    REPLICA = 0
    CLUSTER = 1
    ECHOED = 2  # The sender gets the frame too, once it is on its way to every other member.


class Topic(Generic[Body, Answer]):
    def __init__(self, name: str, reach: Reach, body: Any, answer: Any = None) -> None:
        """Messages and answers that arrive are validated against the types `body` and `answer`."""
        self.name, self.reach = name, reach
        self.decode = msgpack.Decoder(body, dec_hook=_to_model).decode
        self.decode_answer = msgpack.Decoder(answer, dec_hook=_to_model).decode


class _Envelope(Struct, array_like=True, gc=False):
    sender: str
    topic: str | None  # None in an answer.
    to: list[str] | None
    question: int  # 0 if no answer is wanted.
    body: Raw


class _Question(NamedTuple):
    topic: Topic[Any, Any]
    awaited: set[str]
    answers: dict[str, Any]
    is_answered: asyncio.Event


def _to_model(kind: type[BaseModel], fields: object) -> BaseModel:
    return kind.model_validate(fields)


_encode = msgpack.Encoder(enc_hook=lambda model: model.model_dump(mode="json")).encode
_decode = msgpack.Decoder(_Envelope).decode


def replica_of(member: str) -> str:
    """A replica is named after its `Control`, and its processes' names begin with that."""
    return member.partition(".")[0]


def is_member(process: str) -> bool:
    """False for a process of an earlier release, which has no bus and another kind of name."""
    return replica_of(process) != process


class Bus:
    def __init__(self, name: str, send: Callable[[bytes], object]) -> None:
        self.name, self.replica = name, replica_of(name)
        self.dropped = Counter[str]()  # Dropped messages, by cause.
        self._send = send
        self._handlers: dict[str, tuple[Topic[Any, Any], Callable[[str, Any], Any]]] = {}
        self._questions: dict[int, _Question] = {}
        self._numbers = itertools.count(1)
        self._answering: set[asyncio.Task[Any]] = set()

    def on(
        self, topic: Topic[Body, Answer], handle: Callable[[str, Body], Answer | Awaitable[Answer]]
    ) -> None:
        """`handle` is given the sender and the body."""
        self._handlers[topic.name] = (topic, handle)

    def publish(self, topic: Topic[Body, Any], body: Body) -> None:
        self._post(topic.reach, topic.name, None, 0, body)

    async def ask(
        self, topic: Topic[Body, Answer], body: Body, members: Collection[str], seconds: float
    ) -> dict[str, Answer]:
        """Asks the members, and returns the answers that come within `seconds`, by member."""
        if not members:
            return {}
        question = _Question(topic, set(members), {}, asyncio.Event())
        self._questions[number := next(self._numbers)] = question
        try:
            self._post(self._reach(topic, members), topic.name, [*members], number, body)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await question.is_answered.wait()
        finally:
            del self._questions[number]
        return question.answers

    def receive(self, frame: bytes) -> None:
        try:
            envelope = _decode(memoryview(frame)[2:])
            if envelope.to is not None and self.name not in envelope.to:
                return None
            if envelope.topic is None:
                return self._take_answer(envelope)
            if (known := self._handlers.get(envelope.topic)) is None:
                return None
            topic, handle = known
            if topic.reach is Reach.REPLICA and replica_of(envelope.sender) != self.replica:
                raise DecodeError
            body = topic.decode(envelope.body)
        except (DecodeError, UnicodeError, RecursionError):
            self.dropped["malformed"] += 1
            return None
        try:
            self._answer(topic, envelope, handle(envelope.sender, body))
        except Exception:  # One bad message must not end the task that reads them all.
            log.exception("a message about %s failed", topic.name)

    async def close(self) -> None:
        self._handlers.clear()
        for task in self._answering:
            task.cancel()
        await asyncio.gather(*self._answering, return_exceptions=True)

    def _answer(self, topic: Topic[Any, Any], asked: _Envelope, answer: Any) -> None:
        if not isinstance(answer, CoroutineType):
            if asked.question:
                to = [asked.sender]
                self._post(self._reach(topic, to), None, to, asked.question, answer)
        elif len(self._answering) >= _MOST_ANSWERING:
            self.dropped["overflow"] += 1
            answer.close()
        else:
            self._answering.add(task := asyncio.create_task(answer))
            task.add_done_callback(partial(self._answer_when_done, topic, asked))

    def _answer_when_done(
        self, topic: Topic[Any, Any], asked: _Envelope, task: asyncio.Task[Any]
    ) -> None:
        self._answering.discard(task)
        if not task.cancelled():
            self._answer(topic, asked, task.result())  # The event loop logs a fault.

    def _take_answer(self, envelope: _Envelope) -> None:
        question, sender = self._questions.get(envelope.question), envelope.sender
        if question is not None and sender in question.awaited:
            question.answers[sender] = question.topic.decode_answer(envelope.body)
            question.awaited.remove(sender)
            if not question.awaited:
                question.is_answered.set()

    def _reach(self, topic: Topic[Any, Any], members: Collection[str]) -> Reach:
        is_near = all(replica_of(each) == self.replica for each in members)
        return Reach.REPLICA if is_near else topic.reach

    def _post(
        self, reach: Reach, topic: str | None, to: list[str] | None, question: int, body: object
    ) -> None:
        frame = bytes((VERSION, reach)) + _encode((self.name, topic, to, question, body))
        if reach is not Reach.REPLICA and len(frame) > MAX_FRAME_BYTES:
            self.dropped["overflow"] += 1
        else:
            self._send(frame)
