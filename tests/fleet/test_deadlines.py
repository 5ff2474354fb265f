"""One timer stands in for an `asyncio.timeout` around each call."""

import asyncio

import pytest

from epd_proxy.config.schema import PoolConfig, Probes
from epd_proxy.fleet.calls import Call, Calls
from epd_proxy.fleet.dispatch import Dispatcher
from epd_proxy.fleet.failures import WorkerError
from epd_proxy.fleet.leases import Target
from epd_proxy.fleet.pool import Pool

CONFIG = PoolConfig(workers=["http://w:1"])


@pytest.fixture
async def calls():
    calls = Calls(None, None)
    calls.pool = Pool("f", "decode", Dispatcher())
    calls.pool.configure(CONFIG, CONFIG.workers, Probes(interval=0))
    yield calls
    calls.close()


class Upstream:
    def __init__(self, answer):
        self.answer, self.failure = answer, None
        self.waiting = asyncio.ensure_future(answer.wait())

    def fail(self, failure):
        self.failure = failure
        self.waiting.cancel()

    def close(self):
        self.waiting.cancel()

    async def read(self):
        await asyncio.wait([self.waiting])
        if self.failure:
            raise self.failure


async def call(calls, seconds, answer=None):
    try:
        with Call(calls, Target(calls.pool, calls.pool.up[0]), seconds, None) as made:
            made.adopt(upstream := Upstream(answer or asyncio.Event()))
            await upstream.read()
    except WorkerError as error:
        return {"timeout": "overdue"}[error.cause]
    return "answered"


async def started(coroutine):
    task = asyncio.create_task(coroutine)
    await asyncio.sleep(0)
    return task


async def test_each_call_keeps_its_own_deadline_in_any_order(calls):
    answer = asyncio.Event()
    limits = [3600, 0.06, 0.02, 3600, 0.04, 0.041]
    tasks = [await started(call(calls, seconds, answer)) for seconds in limits]
    await asyncio.wait([task for task, seconds in zip(tasks, limits, strict=True) if seconds < 1])
    answer.set()
    expected = ["overdue" if seconds < 1 else "answered" for seconds in limits]
    assert await asyncio.gather(*tasks) == expected


async def test_a_call_that_has_ended_leaves_the_next_its_full_time(calls):
    answered, later = asyncio.Event(), asyncio.Event()
    answered.set()
    assert await call(calls, 1, answered) == "answered"
    asyncio.get_running_loop().call_later(1.05, later.set)
    assert await call(calls, 3600, later) == "answered"
    assert await call(calls, 0.01) == "overdue"
    assert not asyncio.current_task().cancelling()


@pytest.mark.parametrize("expires_too", [False, True])
async def test_a_hang_up_is_never_taken_for_a_time_out(calls, expires_too):
    task = await started(call(calls, 3600))
    if expires_too:
        calls.abandon(calls.pool.up[0], 0, has_stand_in=True)
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled()
