"""Messages between the supervisor and a serving process, over a socket pair of their own."""

import asyncio
import itertools
import pickle
import socket
from dataclasses import dataclass
from typing import Any, Self

from epd_proxy.errors import ProxyError
from epd_proxy.front.replies import as_proxy_error

_UNANSWERED = (503, "Another process of the proxy did not answer", None)


@dataclass
class _Ask:
    number: int
    method: str
    arguments: tuple[object, ...]


@dataclass
class _Answer:
    number: int
    value: object
    refusal: tuple[int, str, str | None] | None  # The arguments of a ProxyError.


class Channel:
    """Either side may call a method of the object that the other side serves."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._numbers = itertools.count()
        self._asked: dict[int, asyncio.Future[_Answer]] = {}

    @classmethod
    async def open(cls, end: socket.socket) -> Self:
        return cls(*await asyncio.open_unix_connection(sock=end))

    async def ask(self, seconds: float, method: str, *arguments: object) -> Any:
        """Raises the other side's ProxyError, or a 503 if it does not answer."""
        number = next(self._numbers)
        asked = self._asked[number] = asyncio.Future()
        try:
            if self._writer.is_closing():
                raise TimeoutError
            self._send(_Ask(number, method, arguments))
            async with asyncio.timeout(seconds):
                answer = await asked
        except TimeoutError:
            raise ProxyError(*_UNANSWERED) from None
        finally:
            del self._asked[number]
        if answer.refusal:
            raise ProxyError(*answer.refusal)
        return answer.value

    async def serve(self, target: object) -> None:
        """Returns once the other side has gone, and closes ours."""
        async with asyncio.TaskGroup() as answering:
            try:
                while (message := await self._receive()) is not None:
                    if isinstance(message, _Ask):
                        answering.create_task(self._answer(message, target))
                    else:
                        self._settle(message)
            finally:
                self._writer.close()
                for number in self._asked:
                    self._settle(_Answer(number, None, _UNANSWERED))

    async def _answer(self, ask: _Ask, target: object) -> None:
        try:
            value = await getattr(target, ask.method)(*ask.arguments)
            self._send(_Answer(ask.number, value, None))
        except Exception as fault:
            error = as_proxy_error(fault)
            self._send(_Answer(ask.number, None, (error.status, error.message, error.param)))

    def _settle(self, answer: _Answer) -> None:
        if (asked := self._asked.get(answer.number)) is not None and not asked.done():
            asked.set_result(answer)

    def _send(self, message: _Ask | _Answer) -> None:
        if not self._writer.is_closing():
            data = pickle.dumps(message)
            self._writer.write(len(data).to_bytes(4) + data)

    async def _receive(self) -> _Ask | _Answer | None:
        try:
            size = int.from_bytes(await self._reader.readexactly(4))
            message: _Ask | _Answer = pickle.loads(await self._reader.readexactly(size))
        except (asyncio.IncompleteReadError, ConnectionError):
            return None
        return message
