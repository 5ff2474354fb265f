"""Runs calls to workers that wait for one another."""

import asyncio
from collections.abc import Callable, Coroutine, Iterable
from typing import Any, cast

from epd_proxy.fleet.failures import WorkerError
from epd_proxy.pipeline.links.base import Reply


async def together(
    earlier: Iterable[Callable[[], Coroutine[Any, Any, Any]]],
    last: Callable[[], Coroutine[Any, Any, Reply]],
) -> Reply:
    """Runs the calls at once. If one fails, the rest are cancelled, or they would wait minutes."""
    tasks = [asyncio.create_task(call()) for call in (*earlier, last)]
    try:
        await asyncio.gather(*tasks)
        return cast(Reply, tasks[-1].result())
    except BaseException:
        for task in tasks:
            task.cancel()
            task.add_done_callback(_discard)
        await asyncio.wait(tasks)
        raise
    finally:
        tasks.clear()  # Breaks a cycle of tasks, error and traceback that would keep the body.


def _discard(task: asyncio.Task[Any]) -> None:
    if task.cancelled():
        return
    if isinstance(error := task.exception(), WorkerError):
        error.drop_frames()
    elif error is None and isinstance(reply := task.result(), Reply) and reply.stream:
        reply.stream.close()
