"""One timer stands in for an `asyncio.timeout` around each call."""

import asyncio

import pytest

from epd_proxy.fleet.deadlines import Deadlines


@pytest.fixture
def deadlines():
    table = Deadlines()
    yield table
    table.close()


async def call(deadlines, seconds, answer=None):
    task = asyncio.current_task()
    cancels = deadlines.start(task, seconds)
    try:
        await (answer or asyncio.Event()).wait()
    except asyncio.CancelledError:
        if deadlines.end(task, cancels):
            return "overdue"
        raise
    return "overdue" if deadlines.end(task, cancels) else "answered"


async def started(coroutine):
    task = asyncio.create_task(coroutine)
    await asyncio.sleep(0)
    return task


async def test_each_call_keeps_its_own_deadline_in_any_order(deadlines):
    answer = asyncio.Event()
    limits = [3600, 0.06, 0.02, 3600, 0.04, 0.041]
    calls = [await started(call(deadlines, seconds, answer)) for seconds in limits]
    await asyncio.wait([task for task, seconds in zip(calls, limits, strict=True) if seconds < 1])
    answer.set()
    expected = ["overdue" if seconds < 1 else "answered" for seconds in limits]
    assert await asyncio.gather(*calls) == expected


async def test_a_call_that_has_ended_leaves_the_next_its_full_time(deadlines):
    answered, later = asyncio.Event(), asyncio.Event()
    answered.set()
    assert await call(deadlines, 0.01, answered) == "answered"
    asyncio.get_running_loop().call_later(0.05, later.set)
    assert await call(deadlines, 3600, later) == "answered"
    assert await call(deadlines, 0.01) == "overdue"
    assert not asyncio.current_task().cancelling()


@pytest.mark.parametrize("expires_too", [False, True])
async def test_a_hang_up_is_never_taken_for_a_time_out(deadlines, expires_too):
    task = await started(call(deadlines, 3600))
    if expires_too:
        deadlines.expire_all()
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled()
